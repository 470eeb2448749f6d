"""A barrier between ranks inside a kernel, over symmetric memory, with a time limit.

Program p of a rank waits only for program p of its peers. Each counts its barriers (the epoch) in device memory, so a
CUDA graph can replay the kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import num_sms

MAX_RANKS = 8
_MAX_PROGRAMS = 128
# A rank's signals: the failure flag, then for each program its own epoch and the epoch that each peer has reached.
_STRIDE = tl.constexpr(16)
_REACHED = tl.constexpr(8)
SIGNAL_WORDS = (1 + _MAX_PROGRAMS) * _STRIDE.value

# In PTX, so that each thread waits by itself. A Triton loop holds barriers, and threads that disagreed about the
# clock would hang in them.
_SPIN = tl.constexpr("""{
    .reg .pred p;
    .reg .b64 value, deadline;
    .reg .b32 late;
    mov.u32 late, 0;
    mov.u64 deadline, %globaltimer;
    add.u64 deadline, deadline, $4;
AGAIN:
    ld.acquire.sys.global.b64 value, [$1];
    setp.ge.s64 p, value, $2;
    @p bra DONE;
    ld.relaxed.sys.global.b64 value, [$3];
    setp.eq.s64 p, value, 0;
    mov.u64 value, %globaltimer;
    setp.lt.and.u64 p, value, deadline, p;
    @p bra AGAIN;
    mov.u32 late, 1;
DONE:
    mov.u32 $0, late;
}""")
_RAISE_FLAG = tl.constexpr(
    "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p st.relaxed.sys.global.b64 [$1], 1; mov.u32 $0, 0; }"
)


@triton.jit
def signal_peers(peer_signals, epoch, rank, RANKS: tl.constexpr):
    """Tells the peers that this program's reads and writes so far have ended."""
    slots = peer_signals + (1 + tl.program_id(0)) * _STRIDE + _REACHED + rank
    tl.debug_barrier()
    tl.atomic_xchg(slots, epoch, tl.arange(0, peer_signals.shape[0]) < RANKS, sem="release", scope="sys")


@triton.jit
def await_peers(signals, peer_signals, epoch, timeout_ns, RANKS: tl.constexpr):
    """After `timeout_ns` it gives up and sets every rank's failure flag. Once that is set, nothing waits again."""
    peers = tl.minimum(tl.arange(0, peer_signals.shape[0]), RANKS - 1)
    slots = signals + (1 + tl.program_id(0)) * _STRIDE + _REACHED + peers
    late = tl.inline_asm_elementwise(_SPIN, "=r,l,l,l,l", [slots, epoch, signals, timeout_ns], tl.int32, False, 1)
    tl.inline_asm_elementwise(_RAISE_FLAG, "=r,l,r", [peer_signals, tl.max(late)], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def peer_pointers(signal_addresses, RANKS: tl.constexpr):
    peers = tl.minimum(tl.arange(0, triton.next_power_of_2(RANKS)), RANKS - 1)
    return tl.load(signal_addresses + peers).to(tl.pointer_type(tl.int64))


@triton.jit
def own_epoch(signals):
    """Where this program keeps the epoch of its last barrier."""
    return signals + (1 + tl.program_id(0)) * _STRIDE


class PeerBarrier:
    """What a kernel with such barriers is launched with."""

    def __init__(self, rank: int, signals: list[Tensor], timeout_seconds: float) -> None:
        """Takes every rank's SIGNAL_WORDS zeros of int64."""
        self.rank, self._signals, device = rank, signals, signals[rank].device
        self.signal_arguments = signals[rank], torch.tensor([words.data_ptr() for words in signals], device=device)
        self.timeout_ns = int(timeout_seconds * 1e9)
        self.failure = signals[rank][:1]
        # All programs must be resident at once, or one could wait for a peer's program that is not yet scheduled.
        self.max_programs = min(_MAX_PROGRAMS, num_sms(device))
