"""How long a device's link is."""

import functools

from teletensor import _native

LONG_LINK = 0.010
"""The seconds of a round trip from which a link counts as long."""

_SAMPLES = 4


@functools.cache
def round_trip(device: int) -> float:
    """The seconds of a round trip with nothing queued. Only the first call measures, and waits."""
    # The first sample waits for what is queued, and any may meet a busy machine.
    shortest = float("inf")
    for _ in range(_SAMPLES):
        shortest = min(shortest, _native.round_trip(device))
        if shortest < LONG_LINK / 10:
            break
    return shortest


def is_long(device: int) -> bool:
    """Whether reads cost enough here to be worth avoiding."""
    return round_trip(device) >= LONG_LINK
