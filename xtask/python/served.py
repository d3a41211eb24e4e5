"""A `teletensor serve` process that a check or a benchmark runs programs against."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def clean_variables(**more: str) -> dict[str, str]:
    """This process's variables, without the user's settings for Teletensor and for imports."""
    dropped = ("TELETENSOR_", "PYTHONPATH")
    return {name: it for name, it in os.environ.items() if not name.startswith(dropped)} | more


@contextmanager
def served(*command: str | Path, device: str = "cpu", **variables: str) -> Iterator[dict[str, str]]:
    """Runs `COMMAND serve` on loopback with two kernel threads. Gives its clients' variables."""
    flags = ["--device", device, "--threads", "2", "--listen", "127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
        variables["TELETENSOR_HOME"] = home
        with subprocess.Popen(
            [*command, "serve", *flags],
            env=clean_variables(**variables),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as server:
            try:
                assert server.stdout is not None
                name, _, spec = server.stdout.readline().strip().partition("=")
                if name != "TELETENSOR_DEVICE":
                    log.seek(0)
                    raise SystemExit(f"the server did not start: {log.read()}")
                yield variables | {name: spec}
            finally:
                server.kill()
