"""Keeps libraries away from packages of CUDA kernels, which cannot read a remote tensor.

A library that finds CUDA available and one of these installed would use it unasked.
"""

import logging
import sys

PACKAGES = (
    "apex",
    "causal_conv1d",
    "fla",
    "flash_attn",
    "flash_attn_interface",
    "flashinfer",
    "liger_kernel",
    "mamba_ssm",
    "sageattention",
    "triton",
    "xformers",
)


def hide() -> None:
    """Makes them look uninstalled, to `import` and to `importlib.util.find_spec`."""
    for name in PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    logging.getLogger("torch.utils.flop_counter").addFilter(
        lambda record: "triton not found" not in record.getMessage()
    )


def explain(error: BaseException) -> None:
    """Gives the cause to an error that came from importing one of them."""
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        if package in PACKAGES:
            error.msg = (
                f"{package} runs CUDA kernels in this process, so it cannot use a Teletensor "
                "device: use PyTorch's own ops in its place"
            )
