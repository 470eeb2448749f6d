"""Runs Gluon kernels in Triton's interpreter, which knows only plain Triton.

Layouts are ignored, and each set of warps is a thread. A copy spoils its target when it begins and fills it only when
it is awaited, and a product reads its operands only when it is awaited, so a missing wait gives NaNs.
"""

import collections
import importlib.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton
import triton.language as tl

_PATIENCE_SECONDS = 20
_THREADS = 128


class _Shared:
    def __init__(self, cells, shape, dtype):
        self.cells, self.shape, self.dtype, self._is_transposed = cells, shape, dtype, False

    def index(self, index):
        return _Shared([self.cells[index]], self.shape[1:], self.dtype)

    def permute(self, _):
        self._is_transposed = True
        return self

    def load(self, _=None):
        return tl.trans(self.cells[0].block) if self._is_transposed else self.cells[0].block


class _Machine:
    """Stands for `gl`, `hopper`, `async_copy` and `mbarrier` at once."""

    constexpr, MBarrierLayout = tl.constexpr, tuple

    def __init__(self):
        self._changed, self._begun, self._groups = threading.Condition(), [], collections.deque()
        self.async_copy = self.mbarrier = self.hopper = self

    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") or name in ("barrier", "assume") else getattr(tl, name)

    def arange(self, start, end, _):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, _):
        return tl.full(shape, value, dtype)

    def zeros(self, shape, dtype, _):
        return tl.zeros(shape, dtype)

    def convert_layout(self, value, _, assert_trivial=False):
        return value

    def allocate_shared_memory(self, dtype, shape, _):
        return _Shared([SimpleNamespace() for _ in range(shape[0])], shape, dtype)

    def async_load(self, target, pointers, mask):
        target.cells[0].block = tl.full(target.shape, np.nan, target.dtype)
        self._begun.append((target.cells[0], tl.load(pointers, mask, 0.0)))

    def commit_group(self):
        self._groups.append(self._begun)
        self._begun = []

    def wait_group(self, outstanding):
        while len(self._groups) > outstanding:
            for cell, block in self._groups.popleft():
                cell.block = block

    def mbarrier_arrive(self, barrier, increment_count):
        self.commit_group()
        self.wait_group(0)
        self.arrive(barrier, 0 if increment_count else _THREADS)

    def init(self, barrier, count):
        barrier.cells[0].needed, barrier.cells[0].arrived = int(count), 0

    def arrive(self, barrier, count=1):
        with self._changed:
            barrier.cells[0].arrived += count
            self._changed.notify_all()

    def wait(self, barrier, phase):
        (cell,), phase = barrier.cells, int(tl.to_tensor(phase))
        with self._changed:
            assert self._changed.wait_for(lambda: cell.arrived // cell.needed % 2 != phase, _PATIENCE_SECONDS)

    def mma_v2(self, left, right, total):
        return tl.dot(left, right, total)

    def warpgroup_mma(self, left, right, total, use_acc=True, is_async=False):
        return lambda: tl.dot(left.load() if isinstance(left, _Shared) else left, right.load(), total)

    def warpgroup_mma_wait(self, _, deps):
        product, *others = deps
        return (product(), *others) if others else product()

    def warp_specialize(self, partitions, *_):
        with ThreadPoolExecutor(len(partitions)) as pool:
            for running in [pool.submit(function, *arguments) for function, arguments in partitions]:
                running.result()


def _jit(function=None, **_):
    if function is None:
        return _jit
    kernel = triton.jit(function)
    kernel.rewrite().__annotations__ = function.__annotations__  # As text, only `tl.constexpr` would be understood.
    return kernel


def interpreted(name):
    """A private copy of that module."""
    machine, spec = _Machine(), importlib.util.find_spec(name)
    gluon = SimpleNamespace(jit=_jit, language=machine)
    stand_ins = {
        "triton.experimental": SimpleNamespace(gluon=gluon),
        "triton.experimental.gluon": gluon,
        "triton.experimental.gluon.language.nvidia": machine,
        "triton.experimental.gluon.language.nvidia.hopper": machine,
    }
    module = importlib.util.module_from_spec(spec)
    module.tl, tl.block_type.layout = tl, None
    importlib.import_module("trunkline.worker.kernels.fast.attention")  # Imported within the patch, it would be lost.
    with mock.patch.dict(sys.modules, stand_ins):
        spec.loader.exec_module(module)
    return module
