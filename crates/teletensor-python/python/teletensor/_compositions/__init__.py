"""PyTorch's ops, composed from those that have native kernels.

A composition returns NotImplemented for a call that is wrong, so that the CPU words the error.
"""

import importlib
import pkgutil


def load() -> None:
    """Imports each module, whose `implements` decorators do the rest."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
