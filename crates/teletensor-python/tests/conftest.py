"""Servers on loopback, a device on one of them, and scripts in interpreters of their own."""

import os
import secrets
import subprocess
import sys
import textwrap

import pytest

import teletensor


def command_after(prelude):
    """The `teletensor` command, in an interpreter that first runs `prelude`."""
    rest = "import sys, teletensor._command as it; sys.exit(it.main())"
    return [sys.executable, "-c", f"{textwrap.dedent(prelude)}\n{rest}"]


class Server:
    """A `teletensor serve` process with one CPU device."""

    def __init__(self, *flags, prelude=""):
        command = [*command_after(prelude), "serve", "--device", "cpu"]
        if "--listen" not in flags:
            command += ["--listen", "127.0.0.1:0"]
        command += ["--log-level", "error", *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.spec = self.next_spec()

    def next_spec(self):
        """The device string of the next transport. The first is WebSocket's."""
        for line in self.process.stdout:
            if line.startswith("TELETENSOR_DEVICE="):
                return line.strip().removeprefix("TELETENSOR_DEVICE=").strip("'\"")
        raise RuntimeError(f"the server ended with code {self.process.wait()}")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """Keeps the user's own settings, tokens and weight store out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TELETENSOR_")]:
            patch.delenv(name)
        patch.setenv("TELETENSOR_HOME", str(tmp_path_factory.mktemp("home")))
        # A client finds a server's own token by its address, which a proxy changes.
        patch.setenv("TELETENSOR_TOKEN", secrets.token_hex(32))
        yield


@pytest.fixture(scope="session")
def server(environment):
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def start_server(environment):
    """Starts a server with more flags, which lasts until the test ends."""
    servers = []

    def start(*flags, **options):
        servers.append(Server(*flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


# Every test has it, so that it is `teletensor:0` in whatever order they run.
@pytest.fixture(scope="session", autouse=True)
def device(server):
    return teletensor.connect(server.spec)


@pytest.fixture
def no_fallback(device):
    before = teletensor.stats(device)["cpu_fallbacks"]
    yield
    assert teletensor.stats(device)["cpu_fallbacks"] == before, "an op ran on the client's CPU"


@pytest.fixture(scope="session")
def run_script(server, tmp_path_factory):
    """Runs `source` with `TELETENSOR_DEVICE` set; with `cuda`, by `python -m teletensor`."""

    def run(source, *, cuda=False, spec=None):
        script = tmp_path_factory.mktemp("script") / "script.py"
        script.write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, *(["-m", "teletensor"] if cuda else []), script],
            env={**os.environ, "TELETENSOR_DEVICE": spec or server.spec},
            cwd=script.parent,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    return run
