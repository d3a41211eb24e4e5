"""PyTorch in one process, on the workloads of xtask/bench/src/models.

`torch_model_peer.py WORKLOAD [MODEL_FOLDER]` prints lines of `row figure`.
`torch_model_peer.py reference` writes the results that both sides are checked against.
"""

import importlib
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from timing import THREADS, median_seconds

XTASK = Path(__file__).resolve().parents[1]
REFERENCE = XTASK / "bench/src/models/reference.json"
SAMPLES = 64

sys.path.append(str(XTASK / "python"))
workloads = importlib.import_module("workloads")


@dataclass
class Row:
    # A function of xtask/python/workloads.py.
    program: Callable[..., Callable[[], list[float]]]
    # The timed calls, after one to warm up.
    runs: int
    # How far any sample of a result may be from the reference.
    tolerance: float
    arguments: dict[str, Any] = field(default_factory=dict)
    # Whether each call has a result of its own.
    is_training: bool = False


ROWS = {
    "encode": Row(workloads.encode, 3, 1e-3),
    "resnet": Row(workloads.resnet, 9, 5e-3, {"batch_size": 1}),
    "resnet-16": Row(workloads.resnet, 3, 5e-3, {"batch_size": 16}),
    "mobilenet": Row(workloads.mobilenet, 5, 1e-3),
    "resnet-train": Row(workloads.resnet_step, 3, 2e-4, is_training=True),
    "cnn-train": Row(workloads.cnn_step, 9, 2e-4, is_training=True),
    "attention": Row(workloads.attention, 3, 1e-4, {"has_backward": False}),
    "attention-backward": Row(workloads.attention, 3, 1e-4, {"has_backward": True}),
}


def sample(result: list[float]) -> list[float]:
    """Evenly spaced numbers, from the first to the last."""
    if len(result) <= SAMPLES:
        return result
    return [result[i * (len(result) - 1) // (SAMPLES - 1)] for i in range(SAMPLES)]


def write_reference() -> None:
    lines = []
    for name, row in ROWS.items():
        work = row.program(torch.device("cpu"), **row.arguments)
        calls = row.runs + 1 if row.is_training else 1
        results = [[round(it, 6) for it in sample(work())] for _ in range(calls)]
        entry = {"runs": row.runs, "tolerance": row.tolerance, "results": results}
        lines.append(f'"{name}": {json.dumps(entry)}')
    REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def milliseconds(name: str, **arguments: Any) -> float:
    """The median time of a row's calls, each of which is checked."""
    row, reference = ROWS[name], json.loads(REFERENCE.read_text())[name]
    work = row.program(torch.device("cpu"), **row.arguments, **arguments)
    results = []
    seconds: float = median_seconds(reference["runs"], lambda: results.append(work()))
    for call, result in enumerate(results):
        wanted = reference["results"][call if row.is_training else 0]
        for got, expected in zip(sample(result), wanted, strict=True):
            if not abs(got - expected) <= reference["tolerance"]:
                sys.exit(f"call {call} of {name} gave {got}, and the reference has {expected}")
    return 1e3 * seconds


def in_faster_format(name: str) -> float:
    return min(milliseconds(name, is_channels_last=it) for it in [False, True])


def status_mebibytes(name: str) -> float | None:
    """A size such as `VmHWM` from this process's status, which only Linux has."""
    if sys.platform != "linux":
        return None
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"\n{name}:")[2].split()[0]) / 1024


def resnet_train(is_channels_last: bool) -> dict[str, float]:
    """The time of a step, and the peak of resident memory that the model and its steps add."""
    torch.set_num_threads(THREADS)
    # What these take does not count. An optimizer imports the first when it is made.
    for module in ["torch._dynamo", "torchvision"]:
        importlib.import_module(module)
    before = status_mebibytes("VmRSS")
    figures = {"resnet-train": milliseconds("resnet-train", is_channels_last=is_channels_last)}
    peak = status_mebibytes("VmHWM")
    if before is not None and peak is not None:
        figures["resnet-train-memory"] = peak - before
    return figures


def measure(workload: str, folder: str) -> dict[str, float]:
    match workload:
        case "encode":
            return {workload: milliseconds(workload, checkpoint=folder)}
        case "resnet":
            return {name: in_faster_format(name) for name in ["resnet", "resnet-16"]}
        case "mobilenet" | "cnn-train":
            return {workload: in_faster_format(workload)}
        case "resnet-train":
            # A peak is a process's, so each memory format has its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                channels_last = child.submit(resnet_train, True).result()
            return {name: min(it, channels_last[name]) for name, it in resnet_train(False).items()}
        case "attention":
            return {name: milliseconds(name) for name in ["attention", "attention-backward"]}
    sys.exit(f"there is no workload {workload}")


def main(workload: str, folder: str = workloads.ENCODER) -> None:
    torch.set_num_threads(THREADS)
    if workload == "reference":
        write_reference()
    else:
        for name, figure in measure(workload, folder).items():
            print(name, figure)


if __name__ == "__main__":
    main(*sys.argv[1:])
