"""Dense MLA prefill for Hopper, at DeepSeek-V3's head sizes. `prefill.py` makes the chunks and their jobs.

One warp loads keys and values by TMA. Two consumer warpgroups take half of a job's queries each, so that one is in its
softmax while the other uses the tensor cores.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trunkline.worker.kernels.fast.attention.gluon_common import barrier, softmax_step
from trunkline.worker.kernels.fast.attention.gluon_pipeline import BY_ROWS, CONSUMER_ROWS, await_full, free, round_probs
from trunkline.worker.kernels.fast.attention.triton import LOG2_E
from trunkline.worker.kernels.fast.mla.prefill import TritonLatentPrefill
from trunkline.worker.kernels.fast.runtime.gluon_rings import await_slot, copy_block, make_barriers
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync, sm_major

_BLOCK, _DIM, _ROPE = gl.constexpr(128), gl.constexpr(128), gl.constexpr(64)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_ACC_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


@gluon.jit
def _make_ring(dtype: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [2, _BLOCK, _DIM], _SWIZZLED), make_barriers(2, 1), make_barriers(2, 2)


@gluon.jit
def _produce(both, entries, first_key, blocks, shared, RANK: gl.constexpr):
    _, _, pe_keys, keys_ring, values_ring = shared
    keys, keys_full, keys_empty = keys_ring
    values, values_full, values_empty = values_ring
    column = gl.program_id(1) * (2 * _DIM)
    for block in range(blocks):
        row, slot = first_key + block * _BLOCK, await_slot(keys_empty, block, 1)
        mbarrier.expect(keys_full.index(slot), _BLOCK * (_DIM + _ROPE) * 2)
        copy_block(both, [row, column], keys_full.index(slot), keys.index(slot))
        copy_block(entries, [row, RANK], keys_full.index(slot), pe_keys.index(slot))
        await_slot(values_empty, block, 1)
        mbarrier.expect(values_full.index(slot), _BLOCK * _DIM * 2)
        copy_block(both, [row, column + _DIM], values_full.index(slot), values.index(slot))


@gluon.jit
def _own_rows(row, PART: gl.constexpr, HEADS: gl.constexpr, layout: gl.constexpr):
    """A consumer's queries, counted within the job, and their places among all tokens' heads."""
    offsets = PART * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
    return offsets, (row + offsets).to(gl.int64) * HEADS + gl.program_id(1)


@gluon.jit
def _consume(query, job, blocks, out, lses, scale, shared, HEADS: gl.constexpr, PART: gl.constexpr):
    q_nope, q_pe, pe_keys, keys, values = shared
    row, count, own, key_count = gl.load(job), gl.load(job + 1), gl.load(job + 3), gl.load(job + 4)
    offsets, places = _own_rows(row, PART, HEADS, BY_ROWS)
    starts, present = query + places[:, None] * (_DIM + _ROPE), offsets[:, None] < count
    channels: gl.constexpr = gl.SliceLayout(0, BY_ROWS)
    q_nope.index(PART).store(gl.load(starts + gl.arange(0, _DIM, channels)[None, :], present, 0.0))
    q_pe.index(PART).store(gl.load(starts + _DIM + gl.arange(0, _ROPE, channels)[None, :], present, 0.0))
    hopper.fence_async_shared()
    barrier()
    offsets, places = _own_rows(row, PART, HEADS, _ACC_LAYOUT)
    columns, resumes = gl.arange(0, _DIM, gl.SliceLayout(0, _ACC_LAYOUT))[None, :], offsets < gl.load(job + 5) * count
    acc = gl.load(out + places[:, None] * _DIM + columns, resumes[:, None], 0.0).to(gl.float32)
    row_max = gl.load(lses + places, resumes, -1e30)
    row_sum = gl.zeros_like(row_max) + 1  # Without earlier scores, the first rescaling makes it 0.
    whole = gl.minimum(own + 1, key_count) // _BLOCK
    for masked in gl.static_range(2):
        for block in range(whole if masked else 0, blocks if masked else whole):
            unused = gl.zeros([CONSUMER_ROWS, _BLOCK], gl.float32, _ACC_LAYOUT)
            stored = await_full(keys, block).permute((1, 0))
            qk = hopper.warpgroup_mma(q_nope.index(PART), stored, unused, use_acc=False, is_async=True)
            qk = hopper.warpgroup_mma(q_pe.index(PART), pe_keys.index(block % 2).permute((1, 0)), qk, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, deps=[qk])
            free(keys, block)
            if masked:
                last = gl.minimum(own + offsets, key_count - 1) - block * _BLOCK
                scores = gl.where(columns <= last[:, None], scores, float("-inf"))
            probs, rescale, row_max = softmax_step(scores, row_max, scale)
            row_sum = gl.fma(row_sum, rescale, gl.sum(probs, 1))
            rounded = round_probs(probs, q_nope.dtype, gl.DotOperandLayout(0, _ACC_LAYOUT, 2))
            pv = hopper.warpgroup_mma(rounded, await_full(values, block), acc * rescale[:, None], is_async=True)
            acc, rounded = hopper.warpgroup_mma_wait(0, deps=[pv, rounded])
            free(values, block)
    acc *= (1 / row_sum)[:, None]
    gl.store(out + places[:, None] * _DIM + columns, acc.to(out.dtype.element_ty), offsets[:, None] < count)
    gl.store(lses + places, row_max + gl.log2(row_sum), offsets < count)


@gluon.jit
def _attend_chunk(
    query, both, entries, jobs, out, lses, scale, HEADS: gl.constexpr, RANK: gl.constexpr, PDL: gl.constexpr
):
    dtype: gl.constexpr = query.dtype.element_ty
    shared = (
        gl.allocate_shared_memory(dtype, [2, CONSUMER_ROWS, _DIM], _SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, CONSUMER_ROWS, _ROPE], _SWIZZLED),
        gl.allocate_shared_memory(dtype, [2, _BLOCK, _ROPE], _SWIZZLED),
        _make_ring(dtype),
        _make_ring(dtype),
    )
    pdl_sync(PDL)
    job = jobs + gl.program_id(0) * 6
    blocks = gl.cdiv(gl.minimum(gl.load(job + 3) + gl.load(job + 1), gl.load(job + 4)), _BLOCK)
    gl.warp_specialize(
        [
            (_consume, (query, job, blocks, out, lses, scale, shared, HEADS, gl.constexpr(0))),
            (_consume, (query, job, blocks, out, lses, scale, shared, HEADS, gl.constexpr(1))),
            (_produce, (both, entries, gl.load(job + 2), blocks, shared, RANK)),
        ],
        [4, 1],
        [240, 24],  # Registers for each thread.
    )


class GluonLatentPrefill(TritonLatentPrefill):
    def unsupported_reason(self) -> str | None:
        if sm_major(self.device) != 9:
            return "it needs a Hopper GPU"
        if (self.nope_dim, self.rope_dim, self.value_dim) != (_DIM.value, _ROPE.value, _DIM.value):
            return "it needs keys of 128 channels and 64 more with RoPE, and values of 128"
        return super().unsupported_reason()

    @property
    def job_queries(self) -> int:
        return 2 * CONSUMER_ROWS.value

    def attend(self, query: Tensor, entries: Tensor, both: Tensor, jobs: Tensor, out: Tensor, lses: Tensor) -> None:
        keys_and_values = TensorDescriptor.from_tensor(both, [_BLOCK.value, _DIM.value], _SWIZZLED.value)
        pe_keys = TensorDescriptor.from_tensor(entries, [_BLOCK.value, _ROPE.value], _SWIZZLED.value)
        _attend_chunk[(len(jobs), self.heads)](
            query, keys_and_values, pe_keys, jobs, out, lses, self.scale * LOG2_E, self.heads, self.rank,
            enable_fp_fusion=False, **pdl_args(self.device),
        )  # fmt: skip
