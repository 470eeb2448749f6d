"""The start-up check, with a CPU standing in for the GPU and Python for the kernels."""

import logging
import threading
import types

import pytest
import torch

from trunkline.common.errors import StartupError
from trunkline.worker.kernels import registry, table
from trunkline.worker.kernels.invariance import InvariantTable
from trunkline.worker.kernels.ops.dense import SwiGlu
from trunkline.worker.kernels.ops.moe import MapExperts
from trunkline.worker.kernels.table import CrashGuard, KernelTable

OP = SwiGlu(dtype=torch.float32, device=torch.device("cpu"), dim=8)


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
def select(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(table, "is_gpu", lambda device: True)
    for name in ("get_device_name", "synchronize", "set_device"):
        monkeypatch.setattr(torch.cuda, name, lambda device: "stand-in")

    def run(*kinds, max_tokens=8448, requested=None, guard=None, others=None):
        for module in (registry, table):
            listed = [("swiglu", kind.__name__, f"x.{kind.__name__}", registry.GPU) for kind in kinds]
            monkeypatch.setattr(module, "KERNELS", listed)
        module = types.SimpleNamespace(**{kind.__name__: kind for kind in kinds})
        monkeypatch.setattr(registry, "importlib", types.SimpleNamespace(import_module=lambda name: module))
        kernels = KernelTable({"swiglu": requested} if requested else {}, guard or CrashGuard())
        kernels.choose(OP, max_tokens)
        kernels.select(others)
        return kernels.choices["swiglu"]

    return run


def test_a_kernel_that_is_wrong_only_at_large_sizes_is_passed_over(select, caplog):
    assert select(WrongWhenLarge, Right, max_tokens=4000) == "WrongWhenLarge"
    with caplog.at_level(logging.WARNING):
        assert select(WrongWhenLarge, Right, max_tokens=4001) == "Right"
    assert "WrongWhenLarge" in caplog.text and "at 4001 tokens" in caplog.text


def test_the_reference_runs_when_every_kernel_fails(select):
    assert select(Raises, WrongWhenLarge) == "torch"


@pytest.mark.parametrize(("kind", "message"), [(WrongWhenLarge, "a row is off"), (Raises, "no such instruction")])
def test_a_requested_kernel_that_fails_stops_the_start(select, kind, message):
    with pytest.raises(StartupError, match=message):
        select(kind, Right, requested=kind.__name__)


def test_an_error_beside_other_checks_gets_a_second_try_but_a_wrong_result_does_not(select):
    assert select(RaisesAmongOthers, Right) == "RaisesAmongOthers"
    assert select(WrongAmongOthers, Right) == "Right"


def test_a_kernel_that_crashed_is_not_tried_again(select):
    announced = []
    assert select(Right, guard=CrashGuard(("several kernels",), announced.append)) == "Right"
    assert select(Right, guard=CrashGuard((announced[0],))) == "torch"


def test_a_pass_is_remembered(select, monkeypatch):
    assert select(Right) == "Right"
    monkeypatch.setattr(Right, "__call__", lambda self, x: SwiGlu.__call__(self, x) * len(x))
    assert select(Right) == "Right"
    assert select(Right, max_tokens=9000) == "torch"
    monkeypatch.setattr(Right, "__call__", Raises.__call__)
    assert select(Right) == "torch"


def test_a_kernel_that_fails_on_another_rank_is_dropped_here_too(select):
    said = []
    assert select(Raises, Right, others=lambda holds: said.append(holds) or holds) == "Right"
    assert said.count(False) == 1
    from_that_rank = iter(said)
    assert select(WrongWhenLarge, Right, max_tokens=9, others=lambda holds: next(from_that_rank) and holds) == "Right"


def test_a_gpu_kernel_that_is_requested_on_a_cpu_stops_the_start():
    kernels = KernelTable({"swiglu": "triton"}, CrashGuard())
    kernels.choose(OP, 1)
    with pytest.raises(StartupError, match="triton kernel for swiglu was asked for, but it needs a GPU"):
        kernels.select()


def test_deterministic_mode_refuses_an_op_that_has_no_invariant_kernel():
    kernels = InvariantTable(CrashGuard())
    kernels.choose(MapExperts(dtype=OP.dtype, device=OP.device, experts=4, top_k=2, max_copies=2), 1)
    with pytest.raises(StartupError, match="map_experts has no kernel"):
        kernels.select()
