"""The `teletensor` command of the wheel, and the programs that `cargo xtask wheel-check` runs."""

import signal
import socket
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
COMMAND = [sys.executable, "-m", "teletensor._command"]


def test_the_readme_program_runs_on_the_server(run_script):
    readme = (TESTS.parents[2] / "README.md").read_text()
    program = readme.split("```python\n")[1].split("```")[0]
    done = run_script(program + 'assert teletensor.stats(device)["bytes_sent"] > 0')
    # A fallback would be named on standard error.
    assert (done.returncode, done.stdout, done.stderr) == (0, "y = 3.00 x + 2.00\n", "")


def test_the_short_program_for_cuda_passes(run_script):
    done = run_script((TESTS / "cuda_program.py").read_text(), cuda=True)
    assert done.returncode == 0, done.stderr
    assert "passes" in done.stdout


def test_the_command_runs_without_pytorch():
    source = "import sys; sys.modules['torch'] = None; from teletensor._command import main; main()"
    said = subprocess.check_output([sys.executable, "-c", source, "--help"], text=True)
    assert "Usage: teletensor " in said


def test_the_command_gives_its_exit_code():
    status = [*COMMAND, "status", "no server"]
    done = subprocess.run(status, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1


def test_ctrl_c_stops_a_server_cleanly(start_server):
    server = start_server()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait() == 0


def test_ctrl_c_ends_a_command_that_waits():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        status = [*COMMAND, "status", f"ws://127.0.0.1:{silent.getsockname()[1]}"]
        # A shell starts a background job with SIGINT ignored, and a child would inherit that.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(status, stderr=subprocess.PIPE)
        signal.signal(signal.SIGINT, handler)
        with silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert process.communicate()[1] == b""
    assert process.returncode == -signal.SIGINT
