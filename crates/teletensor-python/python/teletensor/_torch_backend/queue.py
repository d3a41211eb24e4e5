"""One session's transfers, and the checks whose outcomes come back with them."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

# A smaller upload is not worth a stream of its own.
_OVERLAPPED_BYTES = 1 << 16
# PyTorch never gives pinned memory back, so a larger read goes without, and waits.
_MAX_PINNED_BYTES = 1 << 26


@dataclass
class Download:
    host: Tensor | None
    # The least and the greatest number of each check since the download before.
    extremes: Tensor | None
    arrived: torch.Event | None = None


class Queue:
    """For a device whose transfers are over when their call returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._extremes: list[Tensor] = []
        self._downloads: deque[Download] = deque()

    def clamp(self, index: Tensor, bounds: tuple[int, int]) -> Tensor:
        """`index` within `bounds`, as `int64`. This is a check."""
        index = index.long().contiguous()
        extremes = torch.aminmax(index)
        clamped = index.clamp(*bounds)
        self._extremes += extremes
        return clamped

    def check_divisor(self, divisor: Tensor) -> None:
        """A check whose number is 1 if `divisor` has a zero, and else 0."""
        self._extremes += [(divisor == 0).any().long()] * 2

    def stage(self, target: Tensor) -> Tensor:
        """Memory of the host to put the bytes of `target` in."""
        return target if target.is_cpu else torch.empty(target.shape, dtype=target.dtype)

    def upload(self, staged: Tensor, target: Tensor) -> None:
        if staged is not target:
            target.copy_(staged)

    def download(self, source: Tensor | None) -> Download:
        extremes = torch.stack(self._extremes).view(-1, 2) if self._extremes else None
        download = self._start(source, extremes)
        self._extremes.clear()
        if extremes is not None:
            self._downloads.append(download)
        return download

    def _start(self, source: Tensor | None, extremes: Tensor | None) -> Download:
        if source is None:
            self.end_slice()
        host, extremes = (None if it is None else it.cpu() for it in [source, extremes])
        return Download(host, extremes)

    def poll(self, download: Download) -> list[list[int]] | None:
        """None until `download` has arrived, and then the extremes that have come since."""
        if not _has_arrived(download):
            return None
        extremes = []
        while self._downloads and _has_arrived(self._downloads[0]):
            found = self._downloads.popleft().extremes
            assert found is not None
            extremes += found.tolist()
        return extremes

    def end_slice(self) -> None:
        """Waits until the device has at most one slice of this session's work left."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)


def _has_arrived(download: Download) -> bool:
    return download.arrived is None or download.arrived.query()


class StreamQueue(Queue):
    """Transfers go through pinned memory, on streams beside the one that all sessions compute on.

    PyTorch's allocator keeps pinned memory from reuse until the copies on it are over.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._compute = torch.accelerator.current_stream(device)
        self._uploads = torch.Stream(device)
        self._reads = torch.Stream(device)
        self._last_slice: torch.Event | None = None

    def stage(self, target: Tensor) -> Tensor:
        return torch.empty(target.shape, dtype=target.dtype, pin_memory=True)

    def upload(self, staged: Tensor, target: Tensor) -> None:
        if staged.nbytes >= _OVERLAPPED_BYTES:
            # Queued kernels may still use the memory that `target` has got, so the bytes wait in a
            # buffer of the other stream.
            with self._uploads:
                staged = staged.to(self._device, non_blocking=True)
            self._compute.wait_stream(self._uploads)
            staged.record_stream(self._compute)
        target.copy_(staged, non_blocking=True)

    def _start(self, source: Tensor | None, extremes: Tensor | None) -> Download:
        self._reads.wait_stream(self._compute)
        with self._reads:
            host, extremes = self._fetch(source), self._fetch(extremes)
        return Download(host, extremes, self._reads.record_event())

    def _fetch(self, source: Tensor | None) -> Tensor | None:
        if source is None:
            return None
        if source.nbytes > _MAX_PINNED_BYTES:
            return source.cpu()
        source.record_stream(self._reads)
        host = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
        return host.copy_(source, non_blocking=True)

    def end_slice(self) -> None:
        earlier, self._last_slice = self._last_slice, self._compute.record_event()
        if earlier is not None:
            earlier.synchronize()
