"""The start-up check, with a CPU standing in for the GPU and Python for the kernels."""

import logging
import threading
import types

import pytest
import torch

from trunkline.common.errors import StartupError
from trunkline.worker.kernels import table
from trunkline.worker.kernels.ops.dense import SwiGlu
from trunkline.worker.kernels.table import CrashGuard, KernelTable

OP = SwiGlu(dtype=torch.float32, device=torch.device("cpu"), width=8)


class Right(SwiGlu):
    pass


class WrongWhenLarge(SwiGlu):
    def __call__(self, gate_up):
        out = super().__call__(gate_up)
        out[4000:4001] = out[0]
        return out


class Raises(SwiGlu):
    def __call__(self, gate_up):
        raise RuntimeError("no such instruction")


class RaisesAmongOthers(SwiGlu):
    def __call__(self, gate_up):
        if threading.current_thread() is not threading.main_thread():
            raise ImportError("partially initialized module")
        return super().__call__(gate_up)


class WrongAmongOthers(SwiGlu):
    def __call__(self, gate_up):
        return super().__call__(gate_up) + (threading.current_thread() is not threading.main_thread())


@pytest.fixture
def settle(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(table, "runs_fast_kernels", lambda device: True)
    for name in ("get_device_name", "synchronize", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda device: "stand-in")

    def run(*kinds, most_tokens=8448, requested=None, guard=None, others=None):
        for listing in (table.FAST_KERNELS, table._ALL_KERNELS):
            monkeypatch.setitem(listing, "swiglu", {kind.__name__: f"x.{kind.__name__}" for kind in kinds})
        module = types.SimpleNamespace(**{kind.__name__: kind for kind in kinds})
        monkeypatch.setattr(table, "importlib", types.SimpleNamespace(import_module=lambda name: module))
        kernels = KernelTable({"swiglu": requested} if requested else {}, guard or CrashGuard())
        kernels.choose(OP, most_tokens)
        kernels.settle(others)
        return kernels.choices["swiglu"]

    return run


def test_a_kernel_that_is_wrong_only_at_large_sizes_is_passed_over(settle, caplog):
    assert settle(WrongWhenLarge, Right, most_tokens=4000) == "WrongWhenLarge"
    with caplog.at_level(logging.WARNING):
        assert settle(WrongWhenLarge, Right, most_tokens=4001) == "Right"
    assert "WrongWhenLarge" in caplog.text and "at 4001 tokens" in caplog.text


def test_the_reference_runs_when_every_kernel_fails(settle):
    assert settle(Raises, WrongWhenLarge) == "torch"


@pytest.mark.parametrize(("kind", "message"), [(WrongWhenLarge, "a row is off"), (Raises, "no such instruction")])
def test_a_requested_kernel_that_fails_stops_the_start(settle, kind, message):
    with pytest.raises(StartupError, match=message):
        settle(kind, Right, requested=kind.__name__)


def test_an_error_beside_other_checks_gets_a_second_try_but_a_wrong_result_does_not(settle):
    assert settle(RaisesAmongOthers, Right) == "RaisesAmongOthers"
    assert settle(WrongAmongOthers, Right) == "Right"


def test_a_kernel_that_crashed_is_not_tried_again(settle):
    announced = []
    assert settle(Right, guard=CrashGuard(("several kernels",), announced.append)) == "Right"
    assert settle(Right, guard=CrashGuard((announced[0],))) == "torch"


def test_a_pass_is_remembered(settle, monkeypatch):
    assert settle(Right) == "Right"
    monkeypatch.setattr(Right, "__call__", lambda self, x: SwiGlu.__call__(self, x) * len(x))
    assert settle(Right) == "Right"
    assert settle(Right, most_tokens=9000) == "torch"
    monkeypatch.setattr(Right, "__call__", Raises.__call__)
    assert settle(Right) == "torch"


def test_a_kernel_that_fails_on_another_rank_is_dropped_here_too(settle):
    said = []
    assert settle(Raises, Right, others=lambda holds: said.append(holds) or holds) == "Right"
    assert said.count(False) == 1
    from_that_rank = iter(said)
    assert settle(WrongWhenLarge, Right, most_tokens=9, others=lambda holds: next(from_that_rank) and holds) == "Right"
