"""Autocast on the device, with the policy that PyTorch documents for CUDA."""

import functools
import threading
from typing import Any

import torch

from teletensor import _schema
from teletensor._builtins import Function, wrap

# The whole recurrent layers stand for cuDNN's, which CUDA runs in the lower precision.
_LOWER_PRECISION = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution _convolution _convolution.deprecated
    einsum linalg_multi_dot linalg_vecdot linear matmul mm mv prelu scaled_dot_product_attention
    gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
    gru.data gru.input lstm.data lstm.input rnn_relu.data rnn_relu.input rnn_tanh.data
    rnn_tanh.input
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp pow.Scalar pow.Tensor_Scalar
    pow.Tensor_Tensor reciprocal rsqrt sinh softplus tan
    group_norm layer_norm native_layer_norm rms_norm
    cdist cosine_similarity dist frobenius_norm.dim norm.Scalar norm.ScalarOpt_dim nuclear_norm
    nuclear_norm.dim pdist renorm
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div
    l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss
    nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
_FLOAT32_BY_DEFAULT = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

_KEY = "AutocastPrivateUse1"
_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_libraries: list[torch.library.Library] = []

Op = torch._ops.OpOverload


class _Casts(threading.local):
    """The weights cast in the outermost autocast region, so that a loop casts each once."""

    def __init__(self) -> None:
        # An entry holds its weight, so that no other tensor takes the id.
        self.by_weight: dict[object, tuple[torch.Tensor, int, torch.Tensor]] = {}


_casts = _Casts()


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and value.device.type == "teletensor"
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = type(value) is torch.nn.Parameter and value.requires_grad
    if not is_weight or not torch.is_autocast_cache_enabled() or value.is_inference():
        return value.to(dtype)
    key = (id(value), dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    entry = _casts.by_weight.get(key)
    if entry is None or entry[1] != value._version:
        entry = _casts.by_weight[key] = (value, value._version, value.to(dtype))
    return entry[2]


def _run_as(dtype: torch.dtype, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        return op(*[_cast(value, dtype) for value in args], **kwargs)


def _lower_precision(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return _run_as(torch.get_autocast_dtype("teletensor"), op, args, kwargs)


def _float32(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return _run_as(torch.float32, op, args, kwargs)


def _float32_by_default(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """For an op with a `dtype` parameter, which the caller may have set."""
    has_dtype = "dtype" in kwargs or isinstance(args[-1], torch.dtype)
    if _is_eligible(args[0]) and not has_dtype:
        kwargs["dtype"] = torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        return op(*args, **kwargs)


def _widest(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    lower = torch.get_autocast_dtype("teletensor")
    is_lower = all(value.dtype == lower for value in args if _is_eligible(value))
    return _run_as(lower if is_lower else torch.float32, op, args, kwargs)


def _banned(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, as their gradients overflow f16: "
        "drop the sigmoid and use binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )


def _clearing_casts(original: Function) -> Function:
    def call() -> None:
        _casts.by_weight.clear()
        original()

    return call


def install() -> None:
    library: Any = torch.library.Library
    every_op = library("_", "IMPL")
    every_op.fallback(torch.library.fallthrough_kernel, _KEY)
    aten = library("aten", "IMPL")
    policies: dict[Function, str] = {
        _lower_precision: _LOWER_PRECISION,
        _float32: _FLOAT32,
        _float32_by_default: _FLOAT32_BY_DEFAULT,
        _widest: _WIDEST,
        _banned: "binary_cross_entropy",
    }
    for policy, names in policies.items():
        for op in filter(None, map(_schema.find, names.split())):
            aten.impl(op, functools.partial(policy, op), _KEY)
    # A library's kernels go when it does.
    _libraries.extend([every_op, aten])
    wrap(torch, "clear_autocast_cache", _clearing_casts)
