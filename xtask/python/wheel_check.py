"""Installs the package as a new user would, outside the checkout, and runs programs with it.

Each step makes a new environment, starts the server that it installed, and runs the README's
program and a short program for CUDA against it.

  wheel   the wheel of the checkout
  oldest  the same wheel, beside the oldest PyTorch that pyproject.toml allows
  git     pip install git+file://CHECKOUT, which takes the last commit
  sdist   the source distribution

Cargo builds in CARGO_TARGET_DIR, or else in target/wheel-check.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from environment import PROJECT, ROOT
from served import clean_variables, served

STEPS = ["wheel", "oldest", "git", "sdist"]
ANSWER = "y = 3.00 x + 2.00"
# Without a server, the README's program would give its answer too.
PROOF_OF_SERVER = 'assert teletensor.stats(device)["bytes_sent"] > 0\n'
CUDA_PROGRAM = ROOT / "crates/teletensor-python/tests/cuda_program.py"
NEWEST_TORCH = next(it for it in PROJECT["dependency-groups"]["test"] if it.startswith("torch=="))
OLDEST_TORCH = PROJECT["project"]["optional-dependencies"]["torch"][0].replace(">=", "==")


def run(*command: str | Path, folder: Path, **variables: str) -> str:
    """Gives the command's standard output."""
    variables = clean_variables(**variables)
    done = subprocess.run(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{' '.join(map(str, command))} ended with {done.returncode}")
    return done.stdout


def build_wheel(work: Path) -> Path:
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=work)
    (wheel,) = work.glob("*.whl")
    return wheel


def check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    modules = [name for name in names if name.endswith(".so")]
    is_typed = {"teletensor/py.typed", "teletensor/_native.pyi"} <= set(names)
    if "-cp310-abi3-" not in wheel.name or len(modules) != 1 or not is_typed:
        sys.exit(f"{wheel.name} is not a typed abi3 wheel with one native module: {names}")
    print(f"{wheel.name} has {wheel.stat().st_size >> 20} MiB")


def unpack_sdist(work: Path) -> Path:
    run(sys.executable, "-m", "uv", "build", "--quiet", "--sdist", "-o", work, ROOT, folder=work)
    (sdist,) = work.glob("*.tar.gz")
    # With the archive's own dates, cargo would take an earlier build for a build of these files.
    run("tar", "-xmzf", sdist, folder=work)
    return work / sdist.name.removesuffix(".tar.gz")


def try_package(source: str | Path, torch: str, folder: Path, base: Path | None = None) -> None:
    """Installs `torch` too, unless the environment is made on a `base` that has its own."""
    folder.mkdir()
    inherit = ["--system-site-packages"] if base else []
    run(base or sys.executable, "-m", "venv", *inherit, "venv", folder=folder)
    python = folder / "venv/bin/python"
    run(python, "-m", "pip", "install", source, folder=folder)
    # The server starts before PyTorch is installed, as it must need none.
    with served(folder / "venv/bin/teletensor") as client:
        if base is None:
            install = ["-m", "uv", "pip", "install", "--quiet", "--python", str(python)]
            run(sys.executable, *install, torch, "numpy", folder=folder)
        program = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
        (folder / "first.py").write_text(program + PROOF_OF_SERVER)
        said = run(python, "first.py", folder=folder, **client).strip()
        if said != ANSWER:
            sys.exit(f"with {source}, the README's program said: {said}")
        said = run(python, "-m", "teletensor", CUDA_PROGRAM, folder=folder, **client)
    print(f"with {source}, the README's program runs, and {said.strip()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("steps", nargs="*", metavar="STEP", help="default: all")
    parser.add_argument("--wheel", type=Path, metavar="FILE", help="a wheel that is already built")
    parser.add_argument(
        "--oldest-python",
        type=Path,
        metavar="FILE",
        help="for `oldest`, an interpreter with a PyTorch of its own, such as conda's",
    )
    arguments = parser.parse_args()
    steps = arguments.steps or STEPS
    if unknown := set(steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()}; there are {', '.join(STEPS)}")
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target/wheel-check"))
    os.environ["CARGO_TARGET_DIR"] = str(target.resolve())

    with tempfile.TemporaryDirectory(prefix="teletensor-wheel-") as name:
        work = Path(name)
        if "wheel" in steps or "oldest" in steps:
            wheel = arguments.wheel.resolve() if arguments.wheel else build_wheel(work)
            check_contents(wheel)
            if "wheel" in steps:
                try_package(wheel, NEWEST_TORCH, work / "wheel")
            if "oldest" in steps:
                base = arguments.oldest_python and arguments.oldest_python.absolute()
                try_package(wheel, OLDEST_TORCH, work / "oldest", base)
        if "git" in steps:
            try_package(f"git+{ROOT.as_uri()}", NEWEST_TORCH, work / "git")
        if "sdist" in steps:
            try_package(unpack_sdist(work), NEWEST_TORCH, work / "sdist")


if __name__ == "__main__":
    main()
