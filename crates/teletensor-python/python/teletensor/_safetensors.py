"""Lets safetensors load onto the device, whose name its native code refuses."""

import contextlib
import sys
from types import ModuleType
from typing import Any

import torch

from teletensor import _factories, _imports, _transfer


class _Slice:
    """A tensor of a file, of which only what is indexed is read."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source = source
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        with _transfer.loading_weights():
            tensor: torch.Tensor = self._source[index].to(self._device)
        return tensor


class _File:
    """A file that is open for the CPU, and gives its tensors on `device`."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source = source
        self._device = device
        self._contexts = contextlib.ExitStack()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_File":  # noqa: PYI034
        self._contexts.enter_context(self._source)
        # So that a loop of `get_tensor` offers its weights together, and not a round trip apart.
        self._contexts.enter_context(_transfer.gathering_weights())
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.close()

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        with _transfer.loading_weights():
            tensor: torch.Tensor = self._source.get_tensor(name).to(self._device)
        return tensor

    def get_tensors(self) -> dict[str, torch.Tensor]:
        with _transfer.loading_weights():
            return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def _replace_safe_open(module: ModuleType) -> None:
    original = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        target = _factories.translate(device)
        is_ours = isinstance(target, int) or str(target).startswith("teletensor")
        if is_ours and framework in ("pt", "torch", "pytorch"):
            return _File(original(filename, framework, "cpu", **options), torch.device(target))
        return original(filename, framework, device, **options)

    safe_open.__doc__ = original.__doc__
    # A program imports the name before it connects.
    for importer in list(sys.modules.values()):
        if isinstance(importer, ModuleType) and vars(importer).get("safe_open") is original:
            vars(importer)["safe_open"] = safe_open


def install() -> None:
    _imports.when_imported("safetensors", _replace_safe_open)
