"""How a device's counts grow over a block of code."""

import contextlib

import teletensor


@contextlib.contextmanager
def growth(device):
    """Gives a dict that, after the block, holds how much each of `teletensor.stats` grew."""
    grown = {}
    before = teletensor.stats(device)
    yield grown
    after = teletensor.stats(device)
    grown.update({name: after[name] - before[name] for name in before})
