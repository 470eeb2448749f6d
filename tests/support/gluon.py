"""Runs Gluon kernels in Triton's interpreter, which knows only plain Triton.

Layouts are ignored, and each set of warps is a thread. A copy spoils its target when it begins and fills it only when
it is awaited, and a product reads its operands only when it is awaited, so a missing wait gives NaNs.
"""

import collections
import importlib.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

_PATIENCE_SECONDS = 20
_THREADS = 128
_PACKAGE = "trunkline.worker.kernels.fast"
_SHARED_MODULES = ["runtime.gluon_rings"]
_SHARED_MODULES += [f"attention.gluon_{name}" for name in ("common", "pipeline", "prefixes", "gathered")]


def _tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, [*data.shape]))


class _Shared:
    def __init__(self, cells, shape, dtype):
        self.cells, self.shape, self.dtype, self._is_transposed, self._part = cells, shape, dtype, False, ...

    def index(self, index):
        return _Shared([self.cells[index]], self.shape[1:], self.dtype)

    def permute(self, _):
        self._is_transposed = True
        return self

    def slice(self, start, count, dim=0):
        self._part = (*[slice(None)] * dim, slice(int(start), int(start + count)))
        return self

    def reinterpret(self, dtype, shape, _):
        return _Shared([SimpleNamespace(block=_tensor(self.load().handle.data.view(np.int16), dtype))], shape, dtype)

    def store(self, block):
        if self._part is not ...:
            before = getattr(self.cells[0], "block", None)
            whole = np.full([*map(int, self.shape)], np.nan) if before is None else before.handle.data
            whole = whole.astype(block.handle.data.dtype)
            whole[self._part] = block.handle.data
            block = _tensor(whole, block.dtype)
        self.cells[0].block = block

    def load(self, _=None):
        whole = self.cells[0].block
        block = _tensor(whole.handle.data[self._part], whole.dtype)
        return tl.trans(block) if self._is_transposed else block


class _Machine:
    """Stands for `gl`, `hopper`, `async_copy` and `mbarrier` at once."""

    constexpr, MBarrierLayout, shared_memory_descriptor = tl.constexpr, tuple, _Shared

    def __init__(self):
        self._changed, self._begun, self._groups = threading.Condition(), [], collections.deque()
        self.async_copy = self.mbarrier = self.hopper = self
        self.tma = SimpleNamespace(async_load=self._load_block)

    def __getattr__(self, name):
        is_ignored = name.endswith("Layout") or name in ("barrier", "assume", "fence_async_shared")
        return (lambda *_: None) if is_ignored else getattr(tl, name)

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

    def async_load(self, target, pointers, mask=None):
        self._begin(target, tl.load(pointers, mask, None if mask is None else 0.0))

    def _load_block(self, descriptor, corner, barrier, target):
        self._begin(target, descriptor.load(corner))
        barrier.cells[0].bytes_due -= np.prod([*map(int, target.shape)]) * target.dtype.primitive_bitwidth // 8
        if barrier.cells[0].needed == 1 and not barrier.cells[0].bytes_due:  # No thread's copies are awaited too.
            self.mbarrier_arrive(barrier, increment_count=True)
            self.arrive(barrier)

    def _begin(self, target, block):
        target.cells[0].block = tl.full(target.shape, np.nan, tl.float32).to(target.dtype)
        self._begun.append((target.cells[0], block))

    def expect(self, barrier, count):
        barrier.cells[0].bytes_due += int(count)
        self.arrive(barrier, int(barrier.cells[0].needed > 1))

    def commit_group(self):
        self._groups.append(self._begun)
        self._begun = []

    def wait_group(self, outstanding):
        while len(self._groups) > outstanding:
            for cell, block in self._groups.popleft():
                cell.block = block

    def mbarrier_arrive(self, barrier, increment_count):
        assert barrier.cells[0].bytes_due == 0
        self.commit_group()
        self.wait_group(0)
        self.arrive(barrier, 0 if increment_count else _THREADS)

    def init(self, barrier, count):
        vars(barrier.cells[0]).update(needed=int(count), arrived=0, bytes_due=0)

    def arrive(self, barrier, count=1):
        with self._changed:
            barrier.cells[0].arrived += count
            self._changed.notify_all()

    def wait(self, barrier, phase):
        (cell,), phase = barrier.cells, int(tl.to_tensor(phase))
        with self._changed:
            assert self._changed.wait_for(lambda: cell.arrived // cell.needed % 2 != phase, _PATIENCE_SECONDS)

    def inline_asm_elementwise(self, text, _, operands, *__, **___):
        text = str(getattr(text, "value", text))
        if "e4m3x2" in text:
            codes = operands[0].handle.data.copy().view(np.uint8)
            return [_tensor(codes[:, at::2].copy(), tl.float8e4nv).to(tl.float16) for at in range(2)]
        if text.startswith("cvt.rn.f16x2"):
            return operands[0].to(tl.float16)
        assert text.startswith("fma.")
        return operands[0] * operands[1] + operands[2]

    def mma_v2(self, left, right, total):
        return tl.dot(left, right, total)

    def warpgroup_mma(self, left, right, total, use_acc=True, is_async=False):
        def multiply():
            before = total() if callable(total) else total if use_acc else None
            return tl.dot(left.load() if isinstance(left, _Shared) else left, right.load(), before)

        return multiply

    def warpgroup_mma_wait(self, _, deps):
        results = [each() if callable(each) else each for each in deps]
        return results if len(results) > 1 else results[0]

    def warp_specialize(self, partitions, *_):
        with ThreadPoolExecutor(len(partitions)) as pool:
            for running in as_completed([pool.submit(function, *arguments) for function, arguments in partitions]):
                running.result()


def _jit(function=None, **_):
    if function is None:
        return _jit
    kernel = triton.jit(function)
    kernel.rewrite().__annotations__ = function.__annotations__  # As text, only `tl.constexpr` would be understood.
    return kernel


def interpreted(name):
    """A private copy of that module."""
    machine, specs = (
        _Machine(),
        [importlib.util.find_spec(f"{_PACKAGE}.{each}") for each in (*_SHARED_MODULES, name)],
    )
    gluon = SimpleNamespace(jit=_jit, constexpr_function=lambda function: function, language=machine)
    stand_ins = {
        "triton.experimental": SimpleNamespace(gluon=gluon),
        "triton.experimental.gluon": gluon,
        "triton.experimental.gluon.language.nvidia": machine,
        "triton.experimental.gluon.language.nvidia.hopper": machine,
        "triton.experimental.gluon.nvidia.hopper": SimpleNamespace(
            TensorDescriptor=SimpleNamespace(from_tensor=lambda *given: TensorDescriptor.from_tensor(*given[:2]))
        ),
    }
    tl.block_type.layout = None
    for plain in (
        "attention.triton",
        "moe.experts",
        "mla.prefill",
        "mla.attention",
    ):  # Imported within the patch, they would be lost.
        importlib.import_module(f"{_PACKAGE}.{plain}")
    with mock.patch.dict(sys.modules, stand_ins):
        for spec in specs:
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            module.tl = tl
            spec.loader.exec_module(module)
    return module
