"""Checks and times this machine's GPU on both backends, from the folder of `cargo xtask gpu-check`.

A step that fails is named at the end, and the others still run.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from bench import COMMAND, ROWS
from served import clean_variables, served


def passes(*command: str, **variables: str) -> bool:
    return subprocess.run(command, env=clean_variables(**variables), check=False).returncode == 0


def is_present(device: str) -> bool:
    listed = subprocess.check_output([*COMMAND, "devices"], env=clean_variables(), text=True)
    return not {device, f"{device}:0"}.isdisjoint([*listed.split(), "torch:cpu"])


def conforms(device: str, torch_device: str) -> bool:
    if not device.startswith("torch:"):
        peer = ["--python", sys.executable, "--torch-device", torch_device]
        return passes("./gpu-check", device, *peer)
    try:
        with served(*COMMAND, device=device) as client:
            return passes("./gpu-check", client["TELETENSOR_DEVICE"], **client)
    except SystemExit as refusal:
        print(refusal, file=sys.stderr)
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-device", default="cuda:0", help="default: cuda:0")
    parser.add_argument("--wgpu-device", default="wgpu:0", help="default: wgpu:0")
    arguments = parser.parse_args()
    # A server imports the package from its working folder.
    os.chdir(Path(__file__).parent)

    failed = []
    wanted = [f"torch:{arguments.torch_device}", arguments.wgpu_device]
    present = [device for device in wanted if is_present(device)]
    for device in present:
        print(f"\n{device}", flush=True)
        if not conforms(device, arguments.torch_device):
            failed.append(f"conformance on {device}")
        flags = ["--server", device, "--torch-device", arguments.torch_device, "--random-weights"]
        for row in (it for it in ROWS if it.startswith("served-")):
            if not passes(sys.executable, "bench.py", row, *flags):
                failed.append(f"{row} on {device}")
    if absent := [device for device in wanted if device not in present]:
        print(f"\nnot checked, since this machine has no such device: {', '.join(absent)}")
    if not present:
        sys.exit("there is no GPU to check")
    if failed:
        sys.exit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
