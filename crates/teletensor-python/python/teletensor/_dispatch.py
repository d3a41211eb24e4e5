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

from teletensor import _decompositions, _fallback, _native, _schema, _variants

Step = Callable[..., Any]
AnyStep = TypeVar("AnyStep", bound=Step)

# PyTorch's kernels for these claim to suit every device, but need a kernel or memory that we lack.
_NOT_PORTABLE = (
    "kaiser_window.beta",
    "_grid_sampler_2d_cpu_fallback",
    "_grid_sampler_2d_cpu_fallback_backward",
)

_kernels: dict[OpOverload, Step] = {}
_composed: dict[OpOverload, list[Step]] = {}
_registered: set[OpOverload] = set()
_libraries: dict[str, torch.library.Library] = {}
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
    from teletensor import _compositions

    _compositions.load()
    for name in _native.kernel_names():
        op = _schema.find(name)
        if op is not None:
            parameters = [(each.name, each.default_value) for each in op._schema.arguments]
            _kernels[op] = _native.Kernel(name, parameters, functools.partial(_run, op))
            _register(op, _kernels[op])
    for op in _composed:
        _register_composed(op)
    for op in filter(None, map(_schema.find, _NOT_PORTABLE)):
        _register(op, functools.partial(_run, op))
    _library("_").fallback(_run, "PrivateUse1")
    # The fused inference path of `nn.Transformer` would be a fallback, or need nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)


def _library(namespace: str) -> torch.library.Library:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def _register(op: OpOverload, kernel: Step) -> None:
    if op not in _registered:
        _registered.add(op)
        _library(op.namespace).impl(op, kernel, "PrivateUse1")


def _register_composed(op: OpOverload) -> None:
    # A structured op keeps PyTorch's own kernel, which checks the arguments, lays out the results
    # and calls the `out` form. That brings it to the composition.
    is_structured = op.has_kernel_for_dispatch_key(DispatchKey.CPU) and (
        op.has_kernel_for_dispatch_key(DispatchKey.CompositeExplicitAutogradNonFunctional)
    )
    if not is_structured or op._schema.is_mutable:
        _register(op, functools.partial(_run, op))


def _run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    # The caller's op has been through autocast and `__torch_function__`; its parts must not be.
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():  # type: ignore[attr-defined]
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
        if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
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
    seed = int(torch.randint(2**63 - 1, (), generator=generator, device=generator.device))
    with _generator_lock:
        state = _native.rng_state(device)
        _native.set_rng_state(device, seed, 0)
        try:
            return op(*args, **kwargs)
        finally:
            _native.set_rng_state(device, *state)
