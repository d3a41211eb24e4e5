"""Tells a loop, once, that its reads spend much of its time on round trips."""

import linecache
import sys
import sysconfig
import traceback
from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType

from teletensor import _latency, _native

_READS_TO_JUDGE = 10
_COSTLY_SHARE = 0.2

# Reading less often is no remedy for the reads below these.
_EXEMPT = (
    "safetensors.",
    "teletensor._fallback.",
    "torch.nn.modules.module._apply",
    "torch.serialization.",
    "torch.storage.",
    "transformers.generation.",
)
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")


def install() -> None:
    """Starts to listen to reads."""
    _native.set_wait_listener(_Advisor())


@dataclass
class _Waits:
    """The waits of one line since `start`."""

    start: float
    seconds: list[float] = field(default_factory=list)


class _Advisor:
    def __init__(self) -> None:
        self._waits: dict[tuple[int, str], _Waits] = {}
        self._has_told = False

    def __call__(self, device: int, seconds: float) -> None:
        if self._has_told:
            return
        callers = _callers(sys._getframe())
        if not callers:
            return
        key = (device, _place(callers[0]))
        waits = self._waits.get(key)
        if waits is None:
            self._waits[key] = _Waits(perf_counter())
            return
        waits.seconds.append(seconds)
        if len(waits.seconds) < _READS_TO_JUDGE:
            return

        self._waits.pop(key, None)
        elapsed = perf_counter() - waits.start
        if not _latency.is_long(device):
            return
        # What a wait has beyond a round trip is compute, which no remedy saves.
        trip = _latency.round_trip(device)
        share = sum(min(wait, trip) for wait in waits.seconds) / elapsed
        if share >= _COSTLY_SHARE:
            self._has_told = True
            print(_advice(callers, trip, share), file=sys.stderr)


def _callers(innermost: FrameType) -> list[FrameType]:
    """The frames outside PyTorch and this package, innermost first. Empty for an exempt read."""
    callers = []
    for frame, _ in traceback.walk_stack(innermost):
        module = str(frame.f_globals.get("__name__"))
        if f"{module}.{frame.f_code.co_name}".startswith(_EXEMPT):
            return []
        if module.partition(".")[0] not in ("teletensor", "torch"):
            callers.append(frame)
    return callers


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


def _advice(callers: list[FrameType], trip: float, share: float) -> str:
    reader = callers[0]
    user = next((frame for frame in callers if not _is_library(frame)), reader)
    line = _place(user)
    if text := linecache.getline(user.f_code.co_filename, user.f_lineno).strip():
        line += f" `{text}`"
    if user is not reader:
        line += f" (through {_place(reader)})"
    return (
        f"teletensor: {line} reads from the device in a loop, and each read waits a round trip of "
        f"{trip * 1000:.0f} ms: {share:.0%} of the loop's time. Read less often: keep the value on "
        "the device (`total += loss.detach()`), and read it every 50 steps or so."
    )
