"""`python -m teletensor`: runs a program in which `cuda` means the device of TELETENSOR_DEVICE."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from types import ModuleType, TracebackType
from typing import NoReturn

from teletensor import _cuda_packages

USAGE = """\
usage: python -m teletensor SCRIPT [ARGS]
       python -m teletensor -m MODULE [ARGS]

Runs a PyTorch program in which "cuda" means the device that TELETENSOR_DEVICE names.
Without that variable, the device is this machine's."""


def fail(message: str, code: int) -> NoReturn:
    print(f"teletensor: {message}", file=sys.stderr)
    sys.exit(code)


def check(arguments: list[str]) -> None:
    """Answers what needs no PyTorch, which takes seconds to import."""
    if not arguments:
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    first = arguments[0]
    if first in ("-h", "--help"):
        print(USAGE)
        sys.exit(0)
    if first == "-m":
        if len(arguments) == 1:
            fail("-m needs the name of a module: python -m teletensor -m MODULE [ARGS]", 2)
    elif first.startswith("-"):
        fail(f"unknown option {first}: Python's options go before -m teletensor", 2)
    elif not os.path.exists(first):
        fail(f"there is no file {first!r}: give the path of a script, or -m MODULE", 2)
    elif not os.access(first, os.R_OK):
        fail(f"cannot read {first!r}: check its permissions", 2)


def start() -> None:
    _cuda_packages.hide()
    try:
        import torch  # noqa: F401
    except ImportError as error:
        fail(f"cannot import PyTorch ({error}): run `pip install torch`", 1)
    from teletensor import _cuda

    try:
        _cuda.install()
    except (OSError, RuntimeError, ValueError) as error:
        fail(str(error), 1)


def set_search_path(script: str) -> None:
    """Puts the script's folder where Python's `-m` has put the working directory."""
    is_package = pkgutil.get_importer(script) is not None
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = script if is_package else os.path.dirname(os.path.realpath(script))
    elif is_package:
        sys.path.insert(0, script)


def hide_our_frames(traceback: TracebackType | None) -> None:
    """Makes the exception that ends the program print with `traceback`, which starts in it."""
    report = sys.excepthook
    sys.excepthook = lambda kind, error, _: report(kind, error.with_traceback(traceback), traceback)


def main(arguments: list[str]) -> None:
    check(arguments)
    is_module = arguments[0] == "-m"
    script = os.path.abspath(arguments[0])
    if not is_module:
        set_search_path(script)
    start()

    # `runpy.run_path` would take `__main__` away again before threads and exit handlers end.
    program = sys.modules["__main__"] = ModuleType("__main__")
    vars(program)["__builtins__"] = builtins
    run_as_main = vars(runpy)["_run_module_as_main"]
    sys.argv[:] = ["-m", *arguments[2:]] if is_module else arguments
    try:
        if is_module:
            run_as_main(arguments[1])
        elif pkgutil.get_importer(script) is not None:
            run_as_main("__main__", alter_argv=False)
        else:
            loader = importlib.machinery.SourceFileLoader("__main__", script)
            vars(program).update(__file__=script, __loader__=loader, __cached__=None)
            code = compile(loader.get_data(script), script, "exec", dont_inherit=True)
            exec(code, vars(program))  # noqa: S102
    except BaseException as error:
        _cuda_packages.explain(error)
        hide_our_frames(error.__traceback__ and error.__traceback__.tb_next)
        raise


if __name__ == "__main__":
    main(sys.argv[1:])
