"""`python -m teletensor` runs a program as Python does, and `cuda` is the device there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("cuda_checks.py")
NAMES = re.findall(r"^def (check_\w+)", CHECKS.read_text(), re.MULTILINE)

PROGRAM = """\
import atexit, sys
import sibling

atexit.register(lambda: print(sys.modules["__main__"].fail.__name__))
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path)
print(sorted(globals().keys() - {"__annotations__"}))

def fail():
    raise KeyError("missing")

sys.exit(7) if "--exit" in sys.argv else fail()
"""


def python(*arguments, spec="cpu", **options):
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, "TELETENSOR_DEVICE": spec},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
        **options,
    )


@pytest.fixture(scope="module")
def failures(server, tmp_path_factory):
    report = tmp_path_factory.mktemp("cuda") / "report.json"
    result = python("-m", "teletensor", CHECKS, report, *NAMES, spec=server.spec)
    assert result.returncode == 0, result.stderr
    return json.loads(report.read_text())


@pytest.mark.parametrize("name", NAMES)
def test_code_for_cuda(name, failures):
    if failures[name]:
        pytest.fail(failures[name], pytrace=False)


@pytest.mark.parametrize(
    ("arguments", "folder", "code"),
    [(["app/program.py", "-m", "two words"], ".", 1), (["-m", "program", "--exit"], "app", 7)],
)
def test_a_program_runs_as_python_runs_it(arguments, folder, code, server, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/program.py").write_text(PROGRAM)
    (tmp_path / "app/sibling.py").touch()
    expected = python(*arguments, cwd=tmp_path / folder)
    actual = python("-m", "teletensor", *arguments, spec=server.spec, cwd=tmp_path / folder)
    assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)
    assert actual.returncode == expected.returncode == code


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["absent.py"], "no file 'absent.py'"), (["-m"], "name of a module"), (["-u", "x"], "-u")],
)
def test_bad_arguments_give_one_line(arguments, cause):
    result = python("-m", "teletensor", *arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and cause in line


def test_usage():
    asked, bare = python("-m", "teletensor", "--help"), python("-m", "teletensor")
    assert (asked.returncode, bare.returncode) == (0, 2)
    assert asked.stdout == bare.stderr and "TELETENSOR_DEVICE" in asked.stdout


def test_a_bad_device_gives_one_line_before_the_script_starts(run_script):
    result = run_script("print('started')", cuda=True, spec="nonsense")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "") and "nonsense" in line


def test_importing_triton_says_why_it_fails(run_script):
    result = run_script("import triton.language", cuda=True)
    assert result.returncode == 1
    assert "triton runs CUDA kernels in this process" in result.stderr.splitlines()[-1]


def test_a_script_that_a_launcher_starts_has_the_device_too(run_script):
    source = """
        import os, sys, torch

        if "LOCAL_RANK" in os.environ:
            print("the child has", torch.ones(1).cuda().device)
        else:
            from torch.distributed.run import main

            main(["--master-addr", "127.0.0.1", "--master-port", "0", __file__])
    """
    done = run_script(source, cuda=True)
    assert "the child has teletensor:0" in done.stdout, done.stderr
