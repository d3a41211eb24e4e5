"""Times PyTorch programs through a server process, each beside its peer in the same run.

Each side has a process of its own, so a peer on the CPU is a PyTorch that nothing has hooked.
"""

import argparse
import json
import multiprocessing
import secrets
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from served import clean_variables, served

THREADS = 2
ADDS = 100_000
ROUND_TRIP = 0.05
# The goal of `served-op`.
OP_MICROSECONDS = 10.0
COMMAND = [sys.executable, "-m", "teletensor._command"]
PYTORCH, UNCOMPILED, NEAR = "PyTorch", "uncompiled", "without the delay"


@dataclass
class Row:
    # A function of workloads.py.
    workload: str
    peer: str
    # The timed calls in each round.
    runs: int
    # How far any number of a result may be from the peer's.
    tolerance: float
    arguments: dict[str, Any] = field(default_factory=dict)
    # Whether the peer takes the faster of its two memory formats.
    chooses_format: bool = False


ROWS = {
    "torch-op": Row("chained_adds", PYTORCH, 3, 0, {"count": ADDS}),
    "torch-generate": Row("generate", PYTORCH, 2, 0),
    "torch-lora": Row("lora_step", PYTORCH, 2, 1e-2),
    "torch-encode": Row("encode", PYTORCH, 3, 1e-3),
    "torch-resnet": Row("resnet", PYTORCH, 9, 5e-3, {"batch_size": 1}, chooses_format=True),
    "torch-resnet-16": Row("resnet", PYTORCH, 3, 5e-3, {"batch_size": 16}, chooses_format=True),
    "torch-mobilenet": Row("mobilenet", PYTORCH, 5, 1e-3, chooses_format=True),
    "torch-resnet-train": Row("resnet_step", PYTORCH, 3, 1e-2, chooses_format=True),
    "torch-cnn-train": Row("cnn_step", PYTORCH, 9, 2e-3, chooses_format=True),
    "torch-attention": Row("attention", PYTORCH, 3, 1e-4, {"has_backward": False}),
    "torch-attention-backward": Row("attention", PYTORCH, 3, 1e-4, {"has_backward": True}),
    "torch-compiled": Row("small_ops", UNCOMPILED, 9, 1e-5, {"is_compiled": True}),
    "torch-far-generate": Row("generate", NEAR, 2, 0),
    "torch-far-train": Row("training_loop", NEAR, 2, 1e-5),
}
# The same programs on a server of the PyTorch backend, with both sides in the default format.
ROWS |= {
    f"served-{name}": replace(ROWS[f"torch-{name}"], chooses_format=False)
    for name in ["op", "generate", "lora", "encode", "resnet-train"]
}


@dataclass
class Setting:
    # What the server hosts, if not the row's own device.
    server: str | None
    # PyTorch's device for the peer, and for the server of a `served-` row.
    torch_device: str
    has_random_weights: bool


# In a side's process, what `set_up` has made.
make_work: Callable[..., Callable[[], list[float]]]
work: Callable[[], list[float]]


def set_up(
    workload: str, arguments: dict[str, Any], spec: str | None, token: str, setting: Setting
) -> None:
    import torch
    import workloads

    import teletensor

    global make_work, work
    torch.set_num_threads(THREADS)
    # Our convolutions keep to the precision of matmuls.
    torch.backends.cudnn.allow_tf32 = False
    workloads.has_random_weights = setting.has_random_weights
    device = torch.device(setting.torch_device) if spec is None else teletensor.connect(spec, token)
    torch.manual_seed(0)
    make_work = partial(getattr(workloads, workload), device, **arguments)
    work = make_work()
    work()
    if spec is not None and teletensor.stats(device)["cpu_fallbacks"] > 0:
        raise RuntimeError(f"{workload} ran an op on the client's CPU")


def choose_memory_format(runs: int) -> None:
    """Times both formats in turns, and sets the work up again in the faster."""
    global work
    works = {False: work, True: make_work(is_channels_last=True)}
    works[True]()
    turns = [{key: timeit.timeit(it, number=1) for key, it in works.items()} for _ in range(runs)]
    is_channels_last = min(works, key=lambda key: statistics.median(it[key] for it in turns))
    # Training has changed the weights, and must be as far along as the other side's.
    work = make_work(is_channels_last=is_channels_last)
    work()


def take_turn(runs: int) -> tuple[float, list[float]]:
    """The median seconds of `runs` calls, and all of their results."""
    seconds, results = [], []
    for _ in range(runs):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
        results += result
    return statistics.median(seconds), results


def delayed(spec: str, stack: ExitStack) -> str:
    """The device string of a proxy, in a process of its own, that makes the link long."""
    from environment import ROOT

    sys.path.append(str(ROOT / "crates/teletensor-python/tests"))
    from links import Link

    return str(stack.enter_context(Link(spec, delay=ROUND_TRIP / 2)).spec)


def server_seconds_per_op(client: dict[str, str]) -> float:
    """The time for which the server's one session has kept its device busy, for each of its ops."""
    said = subprocess.check_output([*COMMAND, "status", "--json"], env=clean_variables(**client))
    (session,) = json.loads(said)["session_list"]
    return float(session["device_seconds"] / session["ops"])


def measure(name: str, rounds: int, setting: Setting) -> tuple[float, float]:
    """The milliseconds of our side, and of the peer's. For `served-op`, an op's and its goal's µs."""
    row = ROWS[name]
    with ExitStack() as stack:
        token = secrets.token_hex(32)
        hosted = f"torch:{setting.torch_device}" if name.startswith("served-") else "cpu"
        server = served(*COMMAND, device=setting.server or hosted, TELETENSOR_TOKEN=token)
        client = stack.enter_context(server)
        spec = client["TELETENSOR_DEVICE"]
        spawn = multiprocessing.get_context("spawn")
        ours, peer = (stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2))
        our_spec = delayed(spec, stack) if row.peer == NEAR else spec
        peer_spec = None if row.peer == PYTORCH else spec
        peer_arguments = {"is_compiled": False} if row.peer == UNCOMPILED else row.arguments
        for ready in [
            ours.submit(set_up, row.workload, row.arguments, our_spec, token, setting),
            peer.submit(set_up, row.workload, peer_arguments, peer_spec, token, setting),
        ]:
            ready.result()
        # Our side is idle by now, and does not disturb the timing.
        if row.chooses_format:
            peer.submit(choose_memory_format, row.runs).result()

        turns = []
        # The sides take turns, so that a machine whose speed drifts treats them alike.
        for _ in range(rounds):
            our_time, our_results = ours.submit(take_turn, row.runs).result()
            peer_time, peer_results = peer.submit(take_turn, row.runs).result()
            for got, expected in zip(our_results, peer_results, strict=True):
                if not abs(got - expected) <= row.tolerance:
                    sys.exit(f"{name} gave {got}, and its peer {expected}")
            turns.append((1e3 * our_time, 1e3 * peer_time))
        if name == "served-op":
            return 1e6 * server_seconds_per_op(client), OP_MICROSECONDS
    # The round with the median ratio: two medians might come from times of different speed.
    return sorted(turns, key=lambda turn: turn[0] / turn[1])[rounds // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=3, help="the turns of each side; default: 3")
    parser.add_argument("--figures", action="store_true", help="print lines of `side milliseconds`")
    parser.add_argument(
        "--torch-device", default="cpu", help="of the peer, and of `served-` rows; default: cpu"
    )
    parser.add_argument("--server", metavar="SPEC", help="what the server hosts, in every row")
    parser.add_argument("--random-weights", action="store_true", help="download no model")
    arguments = parser.parse_args()
    setting = Setting(arguments.server, arguments.torch_device, arguments.random_weights)
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; there are {', '.join(ROWS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    for name in arguments.rows or ROWS:
        ours, peer = measure(name, arguments.rounds, setting)
        if arguments.figures:
            print(f"ours {ours}\npeer {peer}")
        else:
            unit, versus = ("µs", "a goal") if name == "served-op" else ("ms", ROWS[name].peer)
            figures = f"{ours:9.1f} {unit} {peer:9.1f} {unit} {peer / ours:6.2f}×"
            print(f"{name:25}{figures}  ({versus})", flush=True)


if __name__ == "__main__":
    main()
