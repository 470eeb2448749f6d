"""All-reduce over symmetric memory, with the residual add and RMSNorm in the same kernel.

Every rank adds the inputs in rank order and rounds once, so all get the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.norm_activation import add_norm_row, norm_warps
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.fast.runtime.peer_barrier import (
    MAX_RANKS,
    SIGNAL_WORDS,
    PeerBarrier,
    await_peers,
    own_epoch,
    peer_pointers,
    signal_peers,
)
from trunkline.worker.kernels.ops.dense import AddNorm

__all__ = ["MAX_RANKS", "SIGNAL_WORDS", "SymmetricAllReduce"]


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
    peer_signals = peer_pointers(signal_addresses, RANKS)
    pdl_sync(PDL)
    count = own_epoch(signals)
    epochs = tl.load(count, volatile=True)
    signal_peers(peer_signals, epochs + 1, rank, RANKS)
    await_peers(signals, peer_signals, epochs + 1, timeout_ns, RANKS)
    if TWO_SHOT:
        # Of each RANKS rows this rank sums one, and writes it over that row on every rank. Nobody else reads it.
        for token in range(program * RANKS + rank, tokens, programs * RANKS):
            row = tl.cast(token, tl.int64) * DIM + columns
            total = _sum_of_ranks(buffers, row, inside)
            for peer in tl.static_range(RANKS):
                tl.store(buffers[peer] + row, total, inside)
        signal_peers(peer_signals, epochs + 2, rank, RANKS)
        await_peers(signals, peer_signals, epochs + 2, timeout_ns, RANKS)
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
        signal_peers(peer_signals, epochs + 2, rank, RANKS)
        await_peers(signals, peer_signals, epochs + 2, timeout_ns, RANKS)
    tl.store(count, epochs + 2)


class SymmetricAllReduce(PeerBarrier):
    def __init__(
        self, norm: AddNorm, rank: int, buffers: list[Tensor], signals: list[Tensor], timeout_seconds: float
    ) -> None:
        """Takes every rank's [tokens, dim] buffer, and its SIGNAL_WORDS zeros of int64."""
        super().__init__(rank, signals, timeout_seconds)
        self._norm, self._buffers, self.buffer = norm, tuple(buffers), buffers[rank]

    def __call__(
        self, scale: float, residual: Tensor | None, weight: Tensor | None, out: Tensor, *, two_shot: bool
    ) -> None:
        """Sums the first len(out) rows of the buffers. With a residual it goes on as AddNorm does."""
        norm, tokens = self._norm, len(out)
        programs = min(triton.cdiv(tokens, len(self._buffers)) if two_shot else tokens, self.max_programs)
        _all_reduce[(programs,)](
            self._buffers, self.buffer, *self.signal_arguments, residual, weight, out,
            scale, norm.eps, tokens, self.rank, self.timeout_ns, norm.dim, norm.norm_offset, two_shot,
            num_warps=min(2 * norm_warps(norm.dim), 16), **pdl_args(norm.device),
        )  # fmt: skip
