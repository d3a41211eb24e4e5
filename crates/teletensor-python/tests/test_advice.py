"""A loop that reads at each step over a long link is told so, once."""

import inspect
import io
import re
import runpy

import pytest
import torch
from links import Link

import teletensor
from teletensor import _advice, _latency


@pytest.fixture(scope="session")
def far(server):
    with Link(server.spec, delay=0.025) as link:
        yield teletensor.connect(link.spec)


@pytest.fixture(autouse=True)
def not_yet_told():
    _advice.install()


def read_each_step(device, steps):
    weight = torch.ones(4, device=device)
    for _ in range(steps):
        loss = (weight * weight).sum()
        loss.item()  # the line that reads
    return inspect.currentframe().f_lineno - 1


def test_a_loop_that_reads_is_told_once_with_its_line(far, capsys):
    line = read_each_step(far, 35)
    (advice,) = capsys.readouterr().err.splitlines()
    assert f"{__file__}:{line} `loss.item()  # the line that reads`" in advice
    assert int(re.search(r"round trip of (\d+) ms", advice)[1]) >= 50
    assert "Read less often" in advice


def test_a_read_in_a_library_is_traced_to_the_users_line(far, capsys, tmp_path):
    path = tmp_path / "site-packages" / "trainer.py"
    path.parent.mkdir()
    path.write_text("def train(x):\n    for _ in range(25):\n        x.sum().item()")
    library = runpy.run_path(str(path))
    library["train"](torch.ones(4, device=far))
    advice = capsys.readouterr().err
    assert '`library["train"](torch.ones(4, device=far))`' in advice
    assert f"(through {path}:3)" in advice


def test_a_loop_on_loopback_is_not_told(device, capsys):
    matrix = torch.ones(600, 600, device=device)
    for _ in range(25):
        (matrix @ matrix).sum().item()
    read_each_step(device, 100)
    assert capsys.readouterr().err == ""


def test_waits_for_compute_are_not_blamed_on_the_link(far, capsys, monkeypatch):
    assert _latency.is_long(far.index)

    def wait_each_step(seconds):
        advisor = _advice._Advisor()
        for step in range(25):
            with monkeypatch.context() as patch:
                patch.setattr(_advice, "perf_counter", lambda now=step * seconds: now)
                advisor(far.index, seconds)
        return capsys.readouterr().err

    assert wait_each_step(20 * _latency.round_trip(far.index)) == ""
    assert "50% of the loop's time" in wait_each_step(2 * _latency.round_trip(far.index))


def test_saving_many_tensors_is_not_a_loop_to_mend(far, capsys):
    torch.save([torch.randn(4, device=far) for _ in range(14)], io.BytesIO())
    assert capsys.readouterr().err == ""
