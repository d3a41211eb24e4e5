"""Makes `cuda` mean the device in the processes that a program starts."""

import functools
import multiprocessing
import multiprocessing.spawn
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any


def follow(install: Callable[[], None]) -> None:
    _follow_workers(install)
    _follow_scripts()


def _follow_workers(install: Callable[[], None]) -> None:
    """A spawned worker runs the script's top level again, after it unpickles this data."""
    prepare = multiprocessing.spawn.get_preparation_data

    class InstallsWhenUnpickled:
        def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
            return install, ()

    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**prepare(name), "teletensor": InstallsWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = get_preparation_data
    # A fork server would run the script before it gets that data.
    if "forkserver" in multiprocessing.get_all_start_methods():
        multiprocessing.set_forkserver_preload([])


def _follow_scripts() -> None:
    """`torchrun`, `accelerate launch` and sweeps start the training script as a command."""
    popen: Any = subprocess.Popen
    original = popen.__init__

    @functools.wraps(original)
    def init(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        # A child that is kept from the device's variables is kept from the device.
        kept = os.environ if options.get("env") is None else options["env"]
        inherits = all(name in kept for name in os.environ if name.startswith("TELETENSOR_"))
        if inherits and isinstance(args, list | tuple) and not options.get("shell"):
            args = _with_runner(list(args))
        original(self, args, *rest, **options)

    popen.__init__ = init


def _with_runner(command: list[Any]) -> list[Any]:
    """With `-m teletensor`, if it has this Python run a script that is no installed package's."""
    words = [os.fsdecode(word) for word in command]
    place = next((at for at, word in enumerate(words) if at and word not in ("-u", "-B", "-O")), 0)
    if not (place and words[place].endswith(".py") and _is_this_python(words[0])):
        return command
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    if any(map(Path(words[place]).is_relative_to, libraries)):
        return command
    return [*command[:place], "-m", "teletensor", *command[place:]]


def _is_this_python(program: str) -> bool:
    found, own = Path(shutil.which(program) or program), Path(sys.executable)
    # The interpreters of all environments are links to one file.
    return found.absolute().parent == own.parent and found.resolve() == own.resolve()
