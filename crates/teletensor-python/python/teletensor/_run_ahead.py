"""A stop check for transformers' decoding loop that lets the loop run ahead of its reads."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from teletensor import _latency, _native

_MAX_DEPTH = 64


@dataclass(frozen=True)
class Plan:
    """What one call of `generate` allows."""

    horizon: float
    """From this length on, no step starts until all before it are read."""
    max_length: float
    can_stop_early: bool
    draws_random_numbers: bool


@dataclass(frozen=True)
class _Step:
    read: _native.Read
    rng_state: tuple[int, int]


class RunAheadStopCheck:
    """Queues a read of each step, and learns of the stop some steps late. It undoes those steps.

    `cache` is the cache if it outlives the call. It must be one that can be cropped.
    """

    def __init__(self, plan: Plan, input_ids: torch.Tensor, cache: Any, streamer: Any) -> None:
        self._plan = plan
        self._device = input_ids.device.index
        self._batch_size = input_ids.shape[0]
        self._cache = cache
        self._streamer = streamer
        self._unread: deque[_Step] = deque()
        self._call_times: deque[float] = deque(maxlen=9)
        self._steps_past_last_read = 0
        self._rng_state = _native.rng_state(self._device)
        # A sliding window drops old keys, which undoing a step needs again.
        layers = [] if cache is None else cache.layers
        self._windows = [layer for layer in layers if not getattr(layer, "record_past", True)]
        for layer in self._windows:
            layer.activate_past_recording()

    def __call__(self, unfinished: torch.Tensor, tokens: torch.Tensor, length: int) -> bool:
        """Takes a step's results, and says whether the loop should end."""
        is_last = length >= self._plan.max_length
        self._call_times.append(time.perf_counter())
        self._steps_past_last_read += 1
        if self._streamer is not None or (self._plan.can_stop_early and not is_last):
            read = _native.Read(torch.stack([tokens, unfinished]))
            self._unread.append(_Step(read, _native.rng_state(self._device)))

        depth = 0 if is_last or length >= self._plan.horizon else self._depth()
        while self._unread and (len(self._unread) > depth or self._unread[0].read.is_ready()):
            if self._receive():
                return True
        if is_last:
            self._steps_past_last_read = 0
        return is_last

    def finish(self) -> int:
        """Undoes the steps past the stop in the cache and the generator, and gives their number."""
        steps = self._steps_past_last_read
        if steps and self._plan.draws_random_numbers:
            _native.set_rng_state(self._device, *self._rng_state)
        if self._cache is not None:
            self._cache.crop(-steps)
        for layer in self._windows:
            layer.record_past = False
        return steps

    def _depth(self) -> int:
        """How many steps may be unread: those that fill a round trip, and one for the device."""
        if len(self._call_times) < 2:
            return 1
        # The median leaves out the wait for the prompt.
        pace = statistics.median(end - start for start, end in pairwise(self._call_times))
        steps_in_a_trip = _latency.round_trip(self._device) / pace
        # A trip of under a tenth of a step is not worth a step that may be wasted.
        return min(1 + math.ceil(steps_in_a_trip - 0.1), _MAX_DEPTH)

    def _receive(self) -> bool:
        """Reads the oldest step, streams its tokens, and says whether it was the last."""
        step = self._unread.popleft()
        results = torch.empty((2, self._batch_size), dtype=torch.int64, device="cpu")
        step.read.finish(results)
        self._steps_past_last_read -= 1
        self._rng_state = step.rng_state
        tokens, unfinished = results
        if self._streamer is not None:
            try:
                self._streamer.put(tokens)
            except BaseException:
                # Raising is how a streamer cancels, and its caller may go on with the cache.
                self.finish()
                raise
        return not unfinished.any()
