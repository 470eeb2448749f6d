"""Ring buffers in shared memory, which a Gluon kernel's producer warps fill while its consumer warps read."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from trunkline.worker.kernels.fast.runtime.wait_limit import limit_gluon_waits

limit_gluon_waits()

# Triton has renamed these since 3.6.
copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

COPIERS = gl.constexpr(128)  # The producer's threads. Each arrives at a slot's barrier when its own copies have landed.


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def await_slot(barriers, count, LAG: gl.constexpr = 0):
    """Waits at the barrier for the ring's use number `count`, or with a LAG of 1, for that slot's previous use."""
    gl.assume(count >= 0)
    slot = count % barriers.shape[0]
    mbarrier.wait(barriers.index(slot), (count // barriers.shape[0] + LAG) & 1)
    return slot


@gluon.jit
def announce_copies(barrier):
    async_copy.mbarrier_arrive(barrier, increment_count=False)
