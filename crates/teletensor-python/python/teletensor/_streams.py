"""Streams and events. A device has one queue, so all of its streams are the same, and in order."""

import contextlib
import time
from typing import Any, NamedTuple

import torch
from typing_extensions import Self

from teletensor import _devices, _native
from teletensor._devices import Device, index_of


class Stream(torch.Stream):
    """A device's queue."""

    def __new__(cls, device: Device = None, priority: int = 0, **_: Any) -> Self:
        device_type = int(torch._C._autograd.DeviceType.PrivateUse1)  # type: ignore[call-overload]
        return super().__new__(
            cls, stream_id=0, device_index=index_of(device), device_type=device_type
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def synchronize(self) -> None:
        _native.synchronize(self.device_index)

    def query(self) -> bool:
        """Only the server knows, and its answer comes after the queued work. So this waits."""
        self.synchronize()
        return True

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: torch.Stream) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event


class _Timing(NamedTuple):
    drained: float
    resumed: float
    round_trip: float


class Event:
    """A point in a device's queue. With `enable_timing`, recording it waits for the device."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.device: torch.device | None = None
        self._is_timed = enable_timing
        self._is_pending = False
        self._timing: _Timing | None = None

    def record(self, stream: torch.Stream | None = None) -> None:
        self.device = (current_stream() if stream is None else stream).device
        self._is_pending = True
        if self._is_timed:
            self.synchronize()
            drained = time.perf_counter()
            round_trip = _native.round_trip(self.device.index)
            self._timing = _Timing(drained, time.perf_counter(), round_trip)

    def wait(self, stream: torch.Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        if self._is_pending:
            _native.synchronize(index_of(self.device))
            self._is_pending = False

    def query(self) -> bool:
        """Waits, as `Stream.query` does."""
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """The milliseconds until `end_event`, less the round trip that recording it cost."""
        start, end = self._timing, end_event._timing
        if start is None or end is None:
            raise RuntimeError("both events must have enable_timing=True, and have been recorded")
        if end.drained < start.drained:
            return -end_event.elapsed_time(self)
        return max(end.drained - start.resumed - end.round_trip, 0.0) * 1e3


def current_stream(device: Device = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def set_stream(stream: torch.Stream) -> None:
    _devices.set_device(stream.device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    return _devices.device(-1 if stream is None else stream.device)
