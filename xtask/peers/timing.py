"""What the Python peers share."""

import statistics
import timeit
from collections.abc import Callable

THREADS = 2


def median_seconds(runs: int, work: Callable[[], object]) -> float:
    """The median time of `runs` calls, after one to warm up."""
    return statistics.median(timeit.repeat(work, number=1, repeat=runs + 1)[1:])
