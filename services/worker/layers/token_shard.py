"""Context parallelism: each rank runs the forward pass for a shard of a step's tokens.

To the joins and the MoE, a shard is like a DP attention group's step. Attention gathers the new KV cache entries.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.host_copy import staged
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.moe import PADDING
from trunkline.worker.layers.batch import Batch, ContextTokens, Selection, Work
from trunkline.worker.layers.builder import Builder
from trunkline.worker.parallel.communicator import Communicator


class Share(NamedTuple):
    """One rank's tokens, before padding."""

    rows: np.ndarray  # In the step.
    decodes: int
    spans: list[Span]


def divide(decodes: int, spans: list[Span], ranks: int) -> list[Share]:
    """Divides a step's tokens round-robin, so that the ranks' counts differ by at most one.

    A span is cut in zigzag order: the rank with its first piece also has its last. That balances the causal work.
    """
    rows = [[np.arange(rank, decodes, ranks)] for rank in range(ranks)]
    pieces: list[list[Span]] = [[] for _ in range(ranks)]
    first = decodes
    for span in spans:
        counts = [len(range((rank - first) % ranks, span.count, ranks)) for rank in range(ranks)]
        front = [(rank, count // 2) for rank, count in enumerate(counts)]
        done = 0
        for rank, count in front + [(rank, counts[rank] - count) for rank, count in reversed(front)]:
            if count:
                rows[rank].append(np.arange(count) + first + done)
                pieces[rank].append(Span(span.slot, span.start + done, count))
                done += count
        first += span.count
    return [Share(np.concatenate(own), len(own[0]), its) for own, its in zip(rows, pieces, strict=True)]


class WholeStep:
    """Without context parallelism, a rank has all of its attention group's tokens."""

    def __init__(self, step: Batch) -> None:
        self.batch = step  # What the layers see.

    def own(self, rows: Tensor) -> Tensor:
        """This rank's part of a tensor with a row for each of the step's tokens."""
        return rows

    def whole(self, rows: Tensor) -> Tensor:
        """The inverse of `own`, on every rank."""
        return rows

    def finish(self) -> None:
        """Gives the step its routed experts and its other captures."""


class TokenShard(WholeStep):
    def __init__(self, step: Batch, communicator: Communicator, padding_slot: int, indices: Tensor) -> None:
        """`indices` is a static buffer of two rows, which a graph for mixed steps reads."""
        self._step, self._communicator, self._group = step, communicator, communicator.context
        ranks, size = self._group.size, len(step.token_ids)
        self._count = count = -(-size // ranks)
        self._indices = indices[:, : ranks * count]
        if step.spans or step.graph_break:
            step.run_eagerly(self._write_indices)
            self._order, self._places = self._indices
        else:  # Round-robin, as in `divide`, but on the device, so that a CUDA graph can capture it.
            rows = torch.arange(ranks * count, device=indices.device)
            self._order, self._places = rows.view(count, ranks).T.flatten(), rows.view(ranks, count).T.flatten()
        self._places = self._places[:size]
        gathered = dataclasses.replace(
            step, positions=self._ordered(step.positions), slots=self._ordered(step.slots, padding_slot)
        )
        # Copies, since Triton compiles again for a pointer that is aligned differently.
        positions, slots = (self._group.own_rows(each).clone() for each in (gathered.positions, gathered.slots))
        share = self._shares(step)[self._group.rank]
        self.batch = Batch(
            self.own(step.token_ids),
            positions,
            slots,
            communicator.for_experts(self.own(step.route_modes, PADDING)),
            self._routes(),
            share.decodes,
            share.spans,
            step.state,
            graph_break=self._break_graph if step.graph_break else None,
            captures={name: (self._places[tokens] % count, rows) for name, (tokens, rows) in step.captures.items()},
            selection=Selection(*map(self.own, step.selection)) if step.selection else None,
            reuses_selection=step.reuses_selection,
            context=ContextTokens(gathered, self._group.gather),
        )

    def own(self, rows: Tensor, padding: int = 0) -> Tensor:
        return self._padded(rows, padding)[self._group.own_rows(self._order)]

    def whole(self, rows: Tensor) -> Tensor:
        return self._group.gather(rows)[self._places]

    def finish(self) -> None:
        routes = self._communicator.own_rows(self.batch.routes.transpose(0, 1), self._communicator.expert_placement)
        self._step.routes.copy_(self.whole(routes).transpose(0, 1))
        for tokens, rows in self._step.captures.values():
            is_others = self._places[tokens] // self._count != self._group.rank
            own = rows.masked_fill(is_others[:, None], 0).contiguous()
            self._group.all_reduce(own.view(torch.uint8))  # Only one rank has any bits set.
            rows.copy_(own)

    def _padded(self, rows: Tensor, padding: int) -> Tensor:
        missing = len(self._order) - len(rows)
        return functional.pad(rows, (0, 0) * (rows.dim() - 1) + (0, missing), value=padding) if missing else rows

    def _ordered(self, rows: Tensor, padding: int = 0) -> Tensor:
        return self._padded(rows, padding)[self._order]

    def _routes(self) -> Tensor:
        """This rank's routes, which may hold experts to replay. Padding gives every layer's part the same alignment."""
        routes = self._communicator.for_experts(self.own(self._step.routes.transpose(0, 1))).transpose(0, 1)
        layers, tokens, top_k = routes.shape
        return routes.new_empty(layers, -(-tokens // 8) * 8, top_k)[:, :tokens].copy_(routes)

    def _shares(self, step: Batch) -> list[Share]:
        return step.once("token shares", lambda: divide(step.decodes, step.spans, self._group.size))

    def _write_indices(self, step: Batch) -> None:
        order = np.full((self._group.size, self._count), -1)
        for rank, share in enumerate(self._shares(step)):
            order[rank, : len(share.rows)] = share.rows
        order[order < 0] = np.arange((order >= 0).sum(), order.size)  # The step's padding follows its tokens.
        indices = np.stack([order.ravel(), order.ravel().argsort()])
        for target, values in zip(self._indices, staged(indices, torch.int64, self._indices.device), strict=True):
            target.copy_(values, non_blocking=True)

    def _break_graph(self, work: Work) -> None:
        self._step.run_eagerly(lambda step: work(step.once("token shard", lambda: self._replayed(step))))

    def _replayed(self, step: Batch) -> Batch:
        share = self._shares(step)[self._group.rank]
        return dataclasses.replace(self.batch, decodes=share.decodes, spans=share.spans)


def token_sharder(builder: Builder) -> Callable[[Batch], WholeStep]:
    if (ranks := builder.sharding.token_shards) == 1:
        return WholeStep
    rows = builder.limits.step_tokens + ranks
    indices = builder.shared("token shards", lambda: torch.zeros(2, rows, dtype=torch.int64))
    return functools.partial(
        TokenShard, communicator=builder.communicator, padding_slot=builder.limits.sequences, indices=indices
    )
