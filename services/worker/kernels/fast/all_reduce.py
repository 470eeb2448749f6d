"""All-reduce over symmetric memory, with the residual add and RMSNorm in the same kernel.

Program p of a rank waits only for program p of its peers. Each counts its barriers (the epoch) in device memory, so a
CUDA graph can replay the kernel. Every rank adds the inputs in rank order and rounds once, so all get the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.norm_activation import add_norm_row, norm_warps
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync
from trunkline.worker.kernels.ops.dense import AddNorm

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
def _signal_peers(peer_signals, epoch, rank, RANKS: tl.constexpr):
    """Tells the peers that this program's reads and writes so far have ended."""
    slots = peer_signals + (1 + tl.program_id(0)) * _STRIDE + _REACHED + rank
    tl.debug_barrier()
    tl.atomic_xchg(slots, epoch, tl.arange(0, peer_signals.shape[0]) < RANKS, sem="release", scope="sys")


@triton.jit
def _await_peers(signals, peer_signals, epoch, timeout_ns, RANKS: tl.constexpr):
    """After `timeout_ns` it gives up and sets every rank's failure flag. Once that is set, nothing waits again."""
    peers = tl.minimum(tl.arange(0, peer_signals.shape[0]), RANKS - 1)
    slots = signals + (1 + tl.program_id(0)) * _STRIDE + _REACHED + peers
    late = tl.inline_asm_elementwise(_SPIN, "=r,l,l,l,l", [slots, epoch, signals, timeout_ns], tl.int32, False, 1)
    tl.inline_asm_elementwise(_RAISE_FLAG, "=r,l,r", [peer_signals, tl.max(late)], tl.int32, False, 1)
    tl.debug_barrier()


@triton.jit
def _sum_of_ranks(buffers, row, inside):
    total = tl.zeros(row.shape, tl.float32)
    for peer in tl.static_range(len(buffers)):
        total += tl.load(buffers[peer] + row, inside, 0.0, cache_modifier=".cg")
    return total.to(buffers[0].dtype.element_ty)


@triton.jit
def _finish(total, scale, residual, norm_weight, out, row, inside, eps, DIM: tl.constexpr):
    if residual is None:
        tl.store(out + row, total, inside)
    else:
        add_norm_row(total, scale, residual + row, norm_weight, out + row, inside, eps, DIM)


@triton.jit(do_not_specialize=["tokens", "rank", "timeout_ns"])
def _all_reduce(
    buffers, own, signals, signal_addresses, residual, weight, out, scale, eps, tokens, rank, timeout_ns: tl.int64,
    DIM: tl.constexpr, NORM_OFFSET: tl.constexpr, TWO_SHOT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    RANKS: tl.constexpr = len(buffers)
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns = tl.arange(0, triton.next_power_of_2(DIM))
    inside = columns < DIM
    norm_weight = 0.0
    if weight is not None:
        norm_weight = tl.load(weight + columns, inside).to(tl.float32) + NORM_OFFSET
    peers = tl.minimum(tl.arange(0, triton.next_power_of_2(RANKS)), RANKS - 1)
    peer_signals = tl.load(signal_addresses + peers).to(tl.pointer_type(tl.int64))
    pdl_sync(PDL)
    count = signals + (1 + program) * _STRIDE
    epochs = tl.load(count, volatile=True)
    _signal_peers(peer_signals, epochs + 1, rank, RANKS)
    _await_peers(signals, peer_signals, epochs + 1, timeout_ns, RANKS)
    if TWO_SHOT:
        # Of each RANKS rows this rank sums one, and writes it over that row on every rank. Nobody else reads it.
        for token in range(program * RANKS + rank, tokens, programs * RANKS):
            row = tl.cast(token, tl.int64) * DIM + columns
            total = _sum_of_ranks(buffers, row, inside)
            for peer in tl.static_range(RANKS):
                tl.store(buffers[peer] + row, total, inside)
        _signal_peers(peer_signals, epochs + 2, rank, RANKS)
        _await_peers(signals, peer_signals, epochs + 2, timeout_ns, RANKS)
        for first in range(program * RANKS, tokens, programs * RANKS):
            for token in range(first, tl.minimum(first + RANKS, tokens)):
                row = tl.cast(token, tl.int64) * DIM + columns
                total = tl.load(own + row, inside, 0.0, cache_modifier=".cg")
                _finish(total, scale, residual, norm_weight, out, row, inside, eps, DIM)
    else:
        for token in range(program, tokens, programs):
            row = tl.cast(token, tl.int64) * DIM + columns
            _finish(_sum_of_ranks(buffers, row, inside), scale, residual, norm_weight, out, row, inside, eps, DIM)
        # The next layer overwrites this rank's buffer, so the peers must have read it.
        _signal_peers(peer_signals, epochs + 2, rank, RANKS)
        _await_peers(signals, peer_signals, epochs + 2, timeout_ns, RANKS)
    tl.store(count, epochs + 2)


class SymmetricAllReduce:
    def __init__(
        self, norm: AddNorm, rank: int, buffers: list[Tensor], signals: list[Tensor], timeout_seconds: float
    ) -> None:
        """Takes every rank's [tokens, dim] buffer, and its SIGNAL_WORDS zeros of int64."""
        self._norm, self._rank, self._buffers, self._signals = norm, rank, tuple(buffers), signals
        self._addresses = torch.tensor([words.data_ptr() for words in signals], device=norm.device)
        self._timeout_ns = int(timeout_seconds * 1e9)
        self.buffer = buffers[rank]
        self.failure = signals[rank][:1]
        # All programs must be resident at once, or one could wait for a peer's program that is not yet scheduled.
        self.max_programs = min(_MAX_PROGRAMS, num_sms(norm.device))

    def __call__(
        self, scale: float, residual: Tensor | None, weight: Tensor | None, out: Tensor, *, two_shot: bool
    ) -> None:
        """Sums the first len(out) rows of the buffers. With a residual it goes on as AddNorm does."""
        norm, tokens = self._norm, len(out)
        programs = min(triton.cdiv(tokens, len(self._buffers)) if two_shot else tokens, self.max_programs)
        _all_reduce[(programs,)](
            self._buffers, self.buffer, self._signals[self._rank], self._addresses, residual, weight, out,
            scale, norm.eps, tokens, self._rank, self._timeout_ns, norm.dim, norm.norm_offset, two_shot,
            num_warps=min(2 * norm_warps(norm.dim), 16), **pdl_args(norm.device),
        )  # fmt: skip
