"""Checks PyTorch's `op_db` through a server, and that `op_db_exceptions.txt` is up to date.

    python op_db.py [NAME...] [--all-samples] [--entries COUNT]

Each sample runs in f32 and i64, forward and backward, as it is and not contiguous, against the
CPU. The first two of each dtype also run with `out` and in place.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import secrets
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
from conftest import Server
from op_db_samples import Verdict, judge
from torch.testing._internal.common_methods_invocations import op_db

import teletensor

ENTRIES = {entry.full_name: entry for entry in op_db}
EXCEPTIONS = Path(__file__).with_name("op_db_exceptions.txt")
FAILS, FALLS_BACK, ACCEPTS = "fails", "falls back", "accepts a bad call"
LEAST_SHARE_PASSING = 0.97
LEAST_ON_DEVICE = 480
HANG_SECONDS = 600


def read_exceptions():
    """For each listed entry, each way in which it is an exception, and why."""
    listed = {}
    for line in EXCEPTIONS.read_text().splitlines():
        if line and not line.startswith("#"):
            name, kind, reason = (field.strip() for field in line.split("|", 2))
            listed.setdefault(name, {})[kind] = reason
    return listed


def exceptions_of(verdict):
    found = {}
    if verdict.failure:
        found[FAILS] = " ".join(verdict.failure.split())[:500]
    elif verdict.fallbacks:
        found[FALLS_BACK] = " ".join(name.removeprefix("aten::") for name in verdict.fallbacks)
    if verdict.accepted:
        found[ACCEPTS] = "; ".join(" ".join(message.split()) for message in verdict.accepted)
    return found


def agree(found, listed):
    """The ops that fall back must be the same. The other reasons are in the list's own words."""
    return found.keys() == listed.keys() and found.get(FALLS_BACK) == listed.get(FALLS_BACK)


def work(spec, name, limit):
    faulthandler.enable()
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    warnings.simplefilter("ignore")
    return judge(ENTRIES[name], teletensor.connect(spec), limit)


def verdicts(spec, limits):
    """Judges each entry in a forked worker, which is replaced if it crashes."""
    worker = None
    for name, limit in limits.items():
        worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            yield name, worker.submit(work, spec, name, limit).result()
        except BrokenProcessPool:
            worker.shutdown()
            worker = None
            yield name, Verdict(samples=1, failure="the interpreter crashed or hung")
    if worker:
        worker.shutdown()


def check(spec, names, limit):
    """Prints where the list is wrong, and the totals. True if all is well."""
    listed = read_exceptions()
    # An exception may show in one sample only.
    limits = {
        name: None if listed.get(name, {}).keys() & {FAILS, FALLS_BACK} else limit for name in names
    }
    is_current = listed.keys() <= ENTRIES.keys()
    ran = []
    for name, verdict in verdicts(spec, limits):
        found = exceptions_of(verdict)
        if not agree(found, listed.get(name, {})):
            is_current = False
            lines = [f"{name} | {kind} | {reason}" for kind, reason in found.items()]
            print(*lines or [f"{name} is no exception now"], sep="\n", flush=True)
        if verdict.samples:
            ran.append(verdict)

    passed = [verdict for verdict in ran if not verdict.failure]
    on_device = [verdict for verdict in passed if not verdict.fallbacks]
    print(
        f"{len(ran)} entries run on a CPU; {len(passed)} pass, {len(on_device)} without a fallback;"
        f" {sum(bool(verdict.accepted) for verdict in ran)} accept a bad call;"
        f" {sum(verdict.samples for verdict in ran)} calls compared"
    )
    if not is_current:
        print(f"{EXCEPTIONS.name} is out of date")
    if len(names) < len(ENTRIES):
        return is_current and bool(ran)
    is_enough = len(passed) >= LEAST_SHARE_PASSING * len(ran) and len(on_device) >= LEAST_ON_DEVICE
    return is_current and is_enough


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="entries; the default is all")
    parser.add_argument("--all-samples", action="store_true", help="not only 3 for each dtype")
    parser.add_argument("--entries", type=int, metavar="COUNT", help="a seeded sample of entries")
    options = parser.parse_args()
    names = options.names or list(ENTRIES)
    if unknown := [name for name in names if name not in ENTRIES]:
        parser.error(f"op_db has no entry {unknown[0]}")
    if options.entries:
        names = random.Random(0).sample(names, min(options.entries, len(names)))

    # The workers are forked, which a pool of threads does not survive.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TELETENSOR_HOME=home, TELETENSOR_TOKEN=secrets.token_hex(32))
        server = Server()
        try:
            return check(server.spec, names, None if options.all_samples else 3)
        finally:
            server.stop()


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
