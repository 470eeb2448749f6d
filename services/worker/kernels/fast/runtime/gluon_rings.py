"""Rings of shared memory, which some warps of a Gluon kernel fill while others read."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from trunkline.worker.kernels.fast.runtime.wait_limit import limit_gluon_waits

limit_gluon_waits()

# Triton has renamed these since 3.6.
copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

COPIERS = gl.constexpr(128)  # Each of these threads reports its own copies.


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def await_slot(barriers, count, LAG: gl.constexpr = 0):
    """Waits for the use of a ring of barriers that has this number, or with a LAG of 1, for the lap before."""
    gl.assume(count >= 0)
    slot = count % barriers.shape[0]
    mbarrier.wait(barriers.index(slot), (count // barriers.shape[0] + LAG) & 1)
    return slot


@gluon.jit
def announce_copies(barrier):
    async_copy.mbarrier_arrive(barrier, increment_count=False)
