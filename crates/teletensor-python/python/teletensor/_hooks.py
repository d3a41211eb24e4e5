"""The private and experimental parts of PyTorch that the device needs, checked before any use."""

import pkgutil

_HOOKS = [
    "torch.Tensor.__dlpack_c_exchange_api__",
    "torch.Tensor._is_zerotensor",
    "torch.Tensor._neg_view",
    "torch.UntypedStorage._byteswap",
    "torch._C.DisableTorchFunction",
    "torch._C.DispatchKeySet.raw_repr",
    "torch._C._AutoDispatchBelowAutograd",
    "torch._C._DisableAutocast",
    "torch._C._ExcludeDispatchKeyGuard",
    "torch._C._ImperativeEngine.run_backward",
    "torch._C._acc.DeviceGuard",
    "torch._C._accelerator_synchronizeDevice",
    "torch._C._are_functorch_transforms_active",
    "torch._C._autograd.DeviceType.PrivateUse1",
    "torch._C._autograd._profiler_enabled",
    "torch._C._dispatch_has_kernel_for_dispatch_key",
    "torch._C._dispatch_keys",
    "torch._C._dynamo.guards._reinterpret_tensor",
    "torch._C._get_fp32_precision_getter",
    "torch._C._get_privateuse1_backend_name",
    "torch._C._is_alias_of",
    "torch._C._is_torch_function_mode_enabled",
    "torch._C._is_tracing",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._nn._parse_to",
    "torch._C._set_cublas_allow_tf32",
    "torch._C._set_default_tensor_type",
    "torch._C._set_float32_matmul_precision",
    "torch._C._set_fp32_precision_setter",
    "torch._C._should_allow_numbers_as_tensors",
    "torch._TorchCompileInductorWrapper",
    "torch._decomp.decomposition_table",
    "torch._tensor_str.PRINT_OPTS",
    "torch._tensor_str._tensor_str",
    "torch.accelerator.memory._get_device_index",
    "torch.amp.autocast_mode._cast",
    "torch.autograd.Variable._execution_engine",
    "torch.autograd.forward_ad._current_level",
    "torch.cuda._lazy_init",
    "torch.jit._builtins._register_builtin",
    "torch.library.Library.fallback",
    "torch.library.get_kernel",
    "torch.nn.Module._apply",
    "torch.ops.aten._has_compatible_shallow_copy_type",
    "torch.ops.aten._scaled_dot_product_fused_attention_overrideable",
    "torch.ops.aten.view.default._op_dk",
    "torch.optim.adam:adam",
    "torch.optim.sgd:sgd",
    "torch.utils._device._device_constructors",
    "torch.utils.backend_registration._setup_privateuseone_for_python_backend",
]


def lacking(name: str | None) -> RuntimeError:
    import torch

    return RuntimeError(
        f"torch {torch.__version__} lacks {name}, which Teletensor needs: "
        "install a release that docs/pytorch.md lists as tested"
    )


def check() -> None:
    """Raises unless this interpreter's PyTorch can take the device. It changes nothing."""
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            "teletensor.connect needs PyTorch, and a CPU build will do: run `pip install torch`",
            name="torch",
        ) from None
    for hook in _HOOKS:
        try:
            pkgutil.resolve_name(hook)
        except (AttributeError, ImportError):
            raise lacking(hook) from None
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone" or hasattr(torch, owner):
        raise RuntimeError(
            f"PyTorch has room for one outside backend, and `{owner}` has taken it: do not import "
            "that one, and set TORCH_DEVICE_BACKEND_AUTOLOAD=0 if PyTorch loads it by itself"
        )
