"""Decides how each of PyTorch's ops runs on the device.

In order: a native kernel, a composition of ours, the functional form of an `out` or in-place op,
PyTorch's decomposition, and the CPU. Each step may return NotImplemented to pass the call on.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.library import Library

from teletensor import _decompositions, _fallback, _native, _schema, _variants

Step = Callable[..., Any]
AnyStep = TypeVar("AnyStep", bound=Step)

# PyTorch's kernels for these claim to suit every device, but need a kernel or memory that we lack.
_NOT_PORTABLE = """
    conj_physical_ mode.values range.out_ kaiser_window kaiser_window.periodic kaiser_window.beta
    _grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward _nnpack_spatial_convolution
    _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_initialize_state_ _sobol_engine_scramble_
    choose_qparams_optimized _saturate_weight_to_fp16 _rowwise_prune fbgemm_linear_quantize_weight
    fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_fp16_weight
    fbgemm_linear_fp16_weight_fp32_activation fbgemm_pack_gemm_matrix_fp16
    fbgemm_pack_quantized_matrix fbgemm_pack_quantized_matrix.KN
"""

_kernels: dict[OpOverload, Step] = {}
_composed: dict[OpOverload, list[Step]] = {}
_registered: set[OpOverload] = set()
_libraries: dict[str, Library] = {}
_generator_lock = threading.RLock()


def implements(*ops: OpOverload) -> Callable[[AnyStep], AnyStep]:
    """Gives these overloads a Python kernel, which also gets what a native kernel declines.

    It is called as the dispatcher calls: arguments that have their default are left out, and a
    number may stand for a tensor. An op may have several, which are tried in turn. It serves the
    op's `out` and in-place forms too.
    """

    def decorate(composition: AnyStep) -> AnyStep:
        for op in ops:
            _composed.setdefault(op, []).append(composition)
            if _libraries:
                _register_composed(op)
        _plan.cache_clear()
        return composition

    return decorate


def install() -> None:
    """Registers the kernels, the compositions and the fallback."""
    for name in _native.kernel_names():
        op = _schema.find(name)
        if op is not None:
            parameters = [(each.name, each.default_value) for each in op._schema.arguments]
            _kernels[op] = _native.Kernel(name, parameters, functools.partial(_run, op))
            _register(op, _kernels[op])
    for op in _composed:
        _register_composed(op)
    for op in filter(None, map(_schema.find, _NOT_PORTABLE.split())):
        _register(op, functools.partial(_run, op))
    _library("_").fallback(_run, "PrivateUse1")  # type: ignore[no-untyped-call]


def native_kernel(op: OpOverload) -> Step:
    return _kernels[op]


def _library(namespace: str) -> Library:
    if namespace not in _libraries:
        _libraries[namespace] = Library(namespace, "IMPL")  # type: ignore[no-untyped-call]
    return _libraries[namespace]


def _register(op: OpOverload, kernel: Step) -> None:
    if op not in _registered:
        _registered.add(op)
        _library(op.namespace).impl(op, kernel, "PrivateUse1")  # type: ignore[no-untyped-call]


def _register_composed(op: OpOverload) -> None:
    # A structured op keeps PyTorch's own kernel, which checks the arguments, lays out the results
    # and calls the `out` form. That brings it to the composition.
    is_structured = _has_kernel(op, DispatchKey.CPU) and _has_kernel(
        op, DispatchKey.CompositeExplicitAutogradNonFunctional
    )
    if not is_structured or op._schema.is_mutable:
        _register(op, functools.partial(_run, op))


def _has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    # The op's own method counts kernels that only a tracer has, and to call one of those segfaults.
    return torch._C._dispatch_has_kernel_for_dispatch_key(_schema.name(op), key)


def _run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    # The caller's op has been through autocast and `__torch_function__`; its parts must not be.
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return _first(_plan(op), *args, **kwargs)


def _first(steps: list[Step], /, *args: Any, **kwargs: Any) -> Any:
    for step in steps:
        result = step(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


@functools.cache
def _plan(op: OpOverload) -> list[Step]:
    """What to try for a call that no native kernel took."""
    steps: list[Step] = []
    if any(each.name == "generator" for each in op._schema.arguments):
        steps.append(functools.partial(_draw_from_generator, op))
    steps += _composed.get(op, [])
    functional = _variants.functional_form(op)
    if op in _kernels:
        if functional in _composed:
            compose = functools.partial(_first, _composed[functional])
            steps.append(functools.partial(_variants.run, op, compose))
        if _has_kernel(op, DispatchKey.CompositeImplicitAutograd):
            steps.append(functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd))
    elif functional is not None and (_schema.outs(op) or _runs_on_device(functional)):
        kernel = _kernels.get(functional) or functools.partial(_first, _plan(functional))
        steps.append(functools.partial(_variants.run, op, kernel))
    elif _decompositions.has(op):
        steps.append(functools.partial(_decompositions.run, op))
    return [*steps, functools.partial(_fallback.run, op)]


def _runs_on_device(op: OpOverload) -> bool:
    return op in _kernels or op in _composed or _decompositions.has(op)


def _draw_from_generator(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """A generator lives on the CPU, so it gives one seed, from which the device draws."""
    generator = next(
        (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None
    )
    if generator is None:
        return NotImplemented
    args = tuple(None if each is generator else each for each in args)
    kwargs = {name: None if each is generator else each for name, each in kwargs.items()}
    device = _schema.device_of(args, kwargs).index
    seed = int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))
    with _generator_lock:
        state = _native.rng_state(device)
        _native.set_rng_state(device, seed, 0)
        try:
            return op(*args, **kwargs)
        finally:
            _native.set_rng_state(device, *state)
