"""A seeded sample of PyTorch's `op_db`. `python op_db.py` runs all of it."""

import subprocess
import sys
from pathlib import Path

ENTRIES = 40


def test_a_sample_of_op_db_matches_the_cpu_and_the_list_of_exceptions():
    # In a process of its own, because importing PyTorch's test suite changes global settings.
    command = [sys.executable, Path(__file__).with_name("op_db.py"), "--entries", str(ENTRIES)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
