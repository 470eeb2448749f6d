"""All-to-all over symmetric memory, which moves a token only between its rank and those of its experts.

Each rank has a mailbox with a fixed row for every token of every rank, so no sizes are exchanged, and a CUDA graph can
replay the kernels. A round has three:

1. `send` writes each token to the mailboxes that need it, and signals.
2. `receive` waits for those signals, and takes the ids out, which leaves every row marked as empty again.
3. `combine`, after the experts, signals and waits. It then reads each token's results, and adds them in rank order.

A rank that has passed either wait knows that its peers have ended the kernels before it. So nothing is overwritten
while it is still read: not the tokens by the next `send`, and not the results by the next layer's experts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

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
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE
from trunkline.worker.quantization.fp8 import E4M3

__all__ = ["MAX_RANKS", "SIGNAL_WORDS", "MailboxShape", "TokenExchange"]

_ALIGNMENT = 256
_E4M3_MAX = tl.constexpr(torch.finfo(E4M3).max)


class Mailbox(NamedTuple):
    """Flat tensors. Token t of rank r has row r * capacity + t, by the capacity of the round."""

    tokens: Tensor
    results: Tensor
    scales: Tensor  # Of tokens in FP8.
    ids: Tensor  # Each plus one, so that zeros are an empty row.
    weights: Tensor


class MailboxShape(NamedTuple):
    rows: int
    dim: int
    dtype: torch.dtype
    top_k: int
    min_fp8_block: int

    @property
    def bytes(self) -> int:
        return sum(size for size, _ in self._parts())

    def view(self, memory: Tensor) -> Mailbox:
        sizes, dtypes = zip(*self._parts(), strict=True)
        return Mailbox(*map(Tensor.view, memory.split(sizes), dtypes))

    def _parts(self) -> list[tuple[int, torch.dtype]]:
        widths = [(self.dim, self.dtype)] * 2 + [(self.dim // self.min_fp8_block, torch.float32)]
        widths += [(self.top_k, EXPERT_ID_DTYPE), (self.top_k, torch.float32)]
        return [(-(-self.rows * width * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT, dtype) for width, dtype in widths]


@triton.jit
def _ranks_of(ids, LOCAL: tl.constexpr, TOP_K: tl.constexpr):
    """A bit for each rank that holds one of a token's experts."""
    bits = 0
    for k in tl.static_range(TOP_K):
        expert = tl.load(ids + k).to(tl.int32)
        bits |= (expert >= 0).to(tl.int32) << (tl.maximum(expert, 0) // LOCAL)
    return bits


@triton.jit(do_not_specialize=["tokens", "capacity", "rank"], do_not_specialize_on_alignment=["ids", "weights"])
def _send(
    x, ids, weights, token_boxes, scale_boxes, id_boxes, weight_boxes, signals, signal_addresses, tokens, capacity,
    rank, DIM: tl.constexpr, LOCAL: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """BLOCK is the number of FP8 values for each scale, or 0."""
    RANKS: tl.constexpr = len(token_boxes)
    ks = tl.arange(0, triton.next_power_of_2(TOP_K))
    if BLOCK:
        groups = tl.arange(0, triton.next_power_of_2(DIM // BLOCK))[:, None]
        columns = groups * BLOCK + tl.arange(0, BLOCK)
    else:
        columns = tl.arange(0, triton.next_power_of_2(DIM))
    peer_signals = peer_pointers(signal_addresses, RANKS)
    pdl_sync(PDL)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        targets, row = _ranks_of(ids + token * TOP_K, LOCAL, TOP_K), tl.cast(rank * capacity + token, tl.int64)
        marks = tl.load(ids + token * TOP_K + ks, ks < TOP_K) + 1
        shares = tl.load(weights + token * TOP_K + ks, ks < TOP_K)
        values = tl.load(x + tl.cast(token, tl.int64) * DIM + columns, columns < DIM, 0.0)
        if BLOCK:
            scales = tl.maximum(tl.max(tl.abs(values.to(tl.float32)), 1, keep_dims=True), 1e-30) / _E4M3_MAX
            values = (values.to(tl.float32) * (1 / scales)).to(tl.float8e4nv)
        for peer in tl.static_range(RANKS):
            if (targets >> peer) & 1:
                tl.store(token_boxes[peer] + row * DIM + columns, values, columns < DIM)
                tl.store(id_boxes[peer] + row * TOP_K + ks, marks, ks < TOP_K)
                tl.store(weight_boxes[peer] + row * TOP_K + ks, shares, ks < TOP_K)
                if BLOCK:
                    tl.store(scale_boxes[peer] + row * (DIM // BLOCK) + groups, scales, groups < DIM // BLOCK)
    signal_peers(peer_signals, tl.load(own_epoch(signals), volatile=True) + 1, rank, RANKS)


@triton.jit(do_not_specialize=["capacity", "timeout_ns"])
def _receive(
    token_box, scale_box, id_box, weight_box, x, ids, weights, signals, signal_addresses, capacity,
    timeout_ns: tl.int64, RANKS: tl.constexpr, DIM: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The grid's second axis is the rank that sent. Only FP8 tokens are written to `x`."""
    ks = tl.arange(0, triton.next_power_of_2(TOP_K))
    peer_signals = peer_pointers(signal_addresses, RANKS)
    pdl_sync(PDL)
    await_peers(signals, peer_signals, tl.load(own_epoch(signals), volatile=True) + 1, timeout_ns, RANKS)
    for token in range(tl.program_id(0), capacity, tl.num_programs(0)):
        row = tl.cast(tl.program_id(1) * capacity + token, tl.int64)
        pairs = row * TOP_K + ks
        marks = tl.load(id_box + pairs, ks < TOP_K, 0, cache_modifier=".cg")
        tl.store(ids + pairs, marks - 1, ks < TOP_K)
        tl.store(weights + pairs, tl.load(weight_box + pairs, marks > 0, 0.0, cache_modifier=".cg"), ks < TOP_K)
        if BLOCK:  # noqa: SIM102  (the outer test is decided at compile time)
            if tl.max(marks) > 0:
                groups = tl.arange(0, triton.next_power_of_2(DIM // BLOCK))
                places, inside = row * DIM + groups[:, None] * BLOCK + tl.arange(0, BLOCK), groups < DIM // BLOCK
                scales = tl.load(scale_box + row * (DIM // BLOCK) + groups, inside, cache_modifier=".cg")
                values = tl.load(token_box + places, inside[:, None], cache_modifier=".cg")
                tl.store(x + places, values.to(tl.float32) * scales[:, None], inside[:, None])
        tl.debug_barrier()  # Every warp has read the marks.
        tl.store(id_box + pairs, 0, ks < TOP_K)


@triton.jit(do_not_specialize=["tokens", "capacity", "rank", "timeout_ns"], do_not_specialize_on_alignment=["ids"])
def _combine(
    result_boxes, ids, out, signals, signal_addresses, tokens, capacity, rank, timeout_ns: tl.int64,
    DIM: tl.constexpr, LOCAL: tl.constexpr, TOP_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    RANKS: tl.constexpr = len(result_boxes)
    columns = tl.arange(0, triton.next_power_of_2(DIM))
    peer_signals = peer_pointers(signal_addresses, RANKS)
    pdl_sync(PDL)
    epoch = tl.load(own_epoch(signals), volatile=True) + 2
    signal_peers(peer_signals, epoch, rank, RANKS)
    await_peers(signals, peer_signals, epoch, timeout_ns, RANKS)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        sources = _ranks_of(ids + token * TOP_K, LOCAL, TOP_K)
        places = tl.cast(rank * capacity + token, tl.int64) * DIM + columns
        total = tl.zeros(columns.shape, tl.float32)
        for peer in tl.static_range(RANKS):
            wanted = columns < ((sources >> peer) & 1) * DIM
            total += tl.load(result_boxes[peer] + places, wanted, 0.0, cache_modifier=".cg")
        tl.store(out + tl.cast(token, tl.int64) * DIM + columns, total, columns < DIM)
    tl.store(own_epoch(signals), epoch)


class TokenExchange(PeerBarrier):
    def __init__(
        self, shape: MailboxShape, rank: int, memory: list[Tensor], signals: list[Tensor], timeout_seconds: float
    ) -> None:
        """Takes every rank's `shape.bytes` zeros of uint8, and its SIGNAL_WORDS zeros of int64."""
        super().__init__(rank, signals, timeout_seconds)
        boxes = [shape.view(each) for each in memory]
        self.mailbox, self._dim, self._ranks = boxes[rank], shape.dim, len(boxes)
        self._tokens, self._results, *self._routes = zip(*boxes, strict=True)
        self._fp8_tokens = tuple(tokens.view(E4M3) for tokens in self._tokens)
        self._launch = {"num_warps": min(max(triton.next_power_of_2(shape.dim) // 512, 1), 16)}
        self._launch |= pdl_args(memory[rank].device)

    def send(self, x: Tensor, ids: Tensor, weights: Tensor, capacity: int, local_experts: int, fp8_block: int) -> None:
        _send[(self._programs(capacity),)](
            x, ids, weights, self._fp8_tokens if fp8_block else self._tokens, *self._routes, *self.signal_arguments,
            len(x), capacity, self.rank, self._dim, local_experts, ids.shape[1], fp8_block, **self._launch,
        )  # fmt: skip

    def receive(self, capacity: int, top_k: int, fp8_block: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The experts' inputs, ids, weights and output. A row that no token came to has no experts."""
        box, rows = self.mailbox, self._ranks * capacity
        x, results = (flat[: rows * self._dim].view(rows, self._dim) for flat in (box.tokens, box.results))
        ids, weights = box.ids.new_empty(rows, top_k), box.weights.new_empty(rows, top_k)
        fp8_tokens, x = (self._fp8_tokens[self.rank], torch.empty_like(x)) if fp8_block else (None, x)
        warps = min(self._launch["num_warps"], 4) if fp8_block else 1
        _receive[(self._programs(capacity), self._ranks)](
            fp8_tokens, box.scales, box.ids, box.weights, x, ids, weights, *self.signal_arguments,
            capacity, self.timeout_ns, self._ranks, self._dim, top_k, fp8_block, **self._launch | {"num_warps": warps},
        )  # fmt: skip
        return x, ids, weights, results

    def combine(self, ids: Tensor, capacity: int, local_experts: int, out: Tensor) -> None:
        """`ids` are those that `send` took."""
        _combine[(self._programs(capacity),)](
            self._results, ids, out, *self.signal_arguments, len(out), capacity, self.rank, self.timeout_ns,
            self._dim, local_experts, ids.shape[1], **self._launch,
        )  # fmt: skip

    def _programs(self, capacity: int) -> int:
        return min(capacity, self.max_programs)
