"""Rust's own tests, unchanged, against servers of `torch:cpu`.

They start the `teletensor` that lies beside them, so each runs from a folder in which that is
torch_command.py. `RUST_PROGRAMS` names the folder of Cargo's profile, if that is not xtask's.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from teletensor._torch_backend.kernels import KERNELS

TESTS = Path(__file__).parent
PROGRAMS = Path(os.environ.get("RUST_PROGRAMS", Path(sys.prefix).parent / "debug"))

CONFORMANCE = "sessions::ws::a_server_passes_the_conformance_suite"
SCENARIOS = [
    "sessions::ws::eight_threads_share_tensors_and_leave_no_memory_in_use",
    "sessions::ws::many_sessions_and_killed_clients_leave_nothing_behind",
    "sessions::ws::a_failed_op_fails_only_the_reads_that_depend_on_it",
    "sessions::ws::a_second_client_is_served_while_the_first_runs_a_long_job",
    "sessions::ws::an_async_service_answers_200_requests_of_which_some_are_cancelled",
    "sessions::ws::decoding_never_copies_the_cache",
    "sessions::ws::a_tensor_larger_than_the_window_goes_up_and_comes_down_whole",
    "sessions::ws::a_read_that_times_out_fails_alone_and_its_late_reply_is_discarded",
    "limits::ws::an_op_past_a_quota_or_the_memory_fails_with_both_sizes_and_all_else_goes_on",
    "store::each_token_has_its_own_weights_and_its_sessions_share_one_copy",
]
# The first device of this one's server is the GPU, and the second is our CPU backend.
RANDOM_STREAMS = "unchecked_ops::the_gpu_and_the_cpu_agree_on_a_random_stream_of_instructions"
BAD_POSITIONS = (
    "unchecked_ops::a_block_past_the_cache_or_a_position_past_the_end_fails_that_op_alone"
)


def binary_with(target, test):
    found = [it for it in PROGRAMS.glob(f"deps/{target}-*") if not it.suffix]
    for path in sorted(found, key=lambda it: -it.stat().st_mtime):
        listed = subprocess.run([path, "--list"], capture_output=True, text=True, check=False)
        if f"{test}: test" in listed.stdout:
            return path
    assert "REQUIRE_TOOLS" not in os.environ, f"{PROGRAMS} has no {test}"
    pytest.skip("Rust's tests are not built; `cargo xtask test` builds them")


def run_on_torch(target, *tests, **variables):
    binary = binary_with(target, tests[0])
    # A program finds its own path through symbolic links, and a hard one must stay on its disk.
    with tempfile.TemporaryDirectory(dir=PROGRAMS) as name:
        folder = Path(name)
        os.link(binary, folder / target)
        command = shlex.join([sys.executable, str(TESTS / "torch_command.py")])
        (folder / "teletensor").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "teletensor").chmod(0o755)
        done = subprocess.run(
            [folder / target, "--exact", *tests],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            check=False,
        )
    assert f"ok. {len(tests)} passed" in done.stdout, done.stdout + done.stderr
    if "skipped" in done.stderr.lower():
        pytest.skip(done.stderr)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda it: it.rpartition(":")[2])
def test_a_scenario_passes(scenario):
    run_on_torch("remote", scenario)


def test_random_streams_of_instructions_agree_with_our_cpu_backend():
    run_on_torch("remote", RANDOM_STREAMS)


@pytest.mark.parametrize("model", ["smollm2", "distilgpt2"])
def test_a_model_gives_the_reference_tokens(model):
    test = f"reference::{model}_gives_the_reference_tokens_in_process_and_through_a_server"
    run_on_torch("generate", test)


def test_conformance_passes_with_kernels_that_stay_on_their_device_and_see_no_bad_index(tmp_path):
    # The suite ends with indices, positions, blocks and divisors that are wrong in every way.
    log = tmp_path / "audit"
    run_on_torch("remote", CONFORMANCE, BAD_POSITIONS, AUDIT_LOG=str(log))
    lines = [line.split(": ", 1) for line in log.read_text().splitlines()]
    found = {kind: {it for of, it in lines if of == kind} for kind in ["fault", "ran", "indexed"]}
    assert found["fault"] == set()
    assert found["ran"] == set(KERNELS)
    indexing = {
        "gather",
        "scatter",
        "index",
        "index_select",
        "index_add",
        "index_copy",
        "index_put",
    }
    assert found["indexed"] >= indexing
