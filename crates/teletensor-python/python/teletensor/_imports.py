"""Patches a library when the program imports it, so that nothing is imported for it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, list[Callable[[ModuleType], object]]] = {}


def when_imported(module_name: str, callback: Callable[[ModuleType], object]) -> None:
    """Calls `callback` with the module, once: now if it is imported, or else as its import ends."""
    module = sys.modules.get(module_name)
    if module is not None:
        _patch(module, callback)
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _callbacks.setdefault(module_name, []).append(callback)


def _patch(module: ModuleType, callback: Callable[[ModuleType], object]) -> None:
    """A release that lacks a private name must still import."""
    try:
        callback(module)
    except (AttributeError, KeyError) as error:
        if module.__name__.startswith("torch."):
            raise
        print(
            f"teletensor: this release of {module.__name__} is not one that docs/pytorch.md lists as "
            f"tested, and may not choose the device or use its weight store: {error!r}",
            file=sys.stderr,
        )


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        # Only the later ones, since an earlier finder that delegates may be the caller.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec, spec.loader)
                return spec
        return None


class _NotifyingLoader(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader) -> None:
        self._spec = spec
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        # A lazy package puts another object in its own place.
        imported = sys.modules.get(self._spec.name, module)
        for callback in _callbacks.pop(self._spec.name, []):
            _patch(imported, callback)


_finder = _Finder()
