"""The `teletensor` command, as the wheel installs it. It needs no PyTorch."""

import os
import signal
import sys

from teletensor import _native


def main() -> int:
    # Without a desktop, Mesa's layer for choosing an adapter prints an error that is none.
    os.environ["NODEVICE_SELECT"] = "1"
    # Python's handler only sets a flag, which nothing reads while the command runs. Python does
    # not install it if the parent ignores SIGINT, and then the signal stays ignored.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    code = _native.run_command(["teletensor", *sys.argv[1:]])
    if "teletensor._torch_backend.device" in sys.modules:
        # A session's thread may still be in a kernel, and would abort a Python that is shutting down.
        os._exit(code)
    return code


if __name__ == "__main__":
    sys.exit(main())
