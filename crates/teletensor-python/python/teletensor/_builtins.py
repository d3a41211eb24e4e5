"""Wraps functions that PyTorch implements in C++, which much of PyTorch knows by identity."""

import functools
import pkgutil
from collections.abc import Callable
from types import CodeType, MethodType, ModuleType
from typing import Any

import torch.jit._builtins

from teletensor import _imports

Function = Callable[..., Any]


class Wrapped:
    """Calls `call`, and otherwise passes for `original`: it has its class, and equals it.

    `__torch_function__` handlers, default devices and Dynamo look functions up in tables, some
    made before the wrapping and some after. A plain function would miss half of them.
    """

    def __init__(self, original: Function, call: Function, path: str) -> None:
        functools.update_wrapper(self, original)
        self._original = original
        self._call = call
        self._path = path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._original.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> tuple[Function, tuple[str]]:
        return pkgutil.resolve_name, (self._path,)


class WrappedMethod(Wrapped):
    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self._call, instance)


def wrap(owner: ModuleType | type, name: str, wrapper: Callable[[Function], Function]) -> None:
    """Replaces a module's function or a class's method by what `wrapper` makes of it."""
    original = getattr(owner, name)
    call = wrapper(original)
    if isinstance(owner, ModuleType):
        wrapped = Wrapped(original, call, f"{owner.__name__}:{name}")
        torchscript: Any = torch.jit._builtins
        if op := torchscript._find_builtin(original):
            torchscript._register_builtin(wrapped, op)
    else:
        wrapped = WrappedMethod(original, call, f"{owner.__module__}:{owner.__name__}.{name}")
        call.__name__ = name
    setattr(owner, name, wrapped)
    never_compile(Wrapped.__call__.__code__)
    never_compile(WrappedMethod.__get__.__code__)
    never_compile(call.__code__)


@functools.cache
def never_compile(code: CodeType) -> None:
    """After a graph break, Dynamo would compile `code` and all that it calls, as the user's own."""

    def skip(frames: ModuleType) -> None:
        action = frames.FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames.FrameExecStrategy(action, action))

    _imports.when_imported("torch._dynamo", lambda dynamo: skip(dynamo.eval_frame))
