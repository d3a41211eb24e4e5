"""`environment.py FOLDER` makes a virtual environment there, for the tests and the lints.

It has the dependency groups of pyproject.toml, and imports the package from the checkout.
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

if sys.version_info < (3, 11):
    sys.exit(f"the tests need Python 3.11 or later as `python3`, and this is {sys.version}")

import tomllib

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# It unpacks PyTorch once, and links each environment to that copy.
UV = "uv==0.13.15"


def install(folder: Path) -> None:
    wanted = [UV, *(pin for group in PROJECT["dependency-groups"].values() for pin in group)]
    stamp, description = folder / "installed", "\n".join([sys.version, *wanted])
    if not stamp.exists() or stamp.read_text() != description:
        print(f"Installing PyTorch and the tests' other packages in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        python = folder / "bin/python"
        subprocess.run([python, "-m", "pip", "install", "--quiet", UV], check=True)
        subprocess.run([python, "-m", "uv", "pip", "install", "--quiet", *wanted], check=True)
        stamp.write_text(description)
    # Several checkouts may share a target folder, so this is written each time.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    source = ROOT / PROJECT["tool"]["maturin"]["python-source"]
    (packages / "teletensor.pth").write_text(f"{source}\n")


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
