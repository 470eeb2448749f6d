"""Divides a step of dense MLA between its two forms: long spans up-project the KV cache, and the rest is absorbed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.mla_prefill import LatentPrefill
from trunkline.worker.layers.attention.indexer import PagedCache
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.quantization.base import Matrix

_ABSORBED_ROWS = 2048  # At a time, which bounds their activations whatever the step that sized the memory was like.


class DenseMlaPrefill:
    def __init__(
        self,
        builder: Builder,
        cache: PagedCache,
        kv_up: Matrix,
        absorbed: Callable[[Tensor, Batch], Tensor],
        **shapes: Any,
    ) -> None:
        self._op = op = builder.op(LatentPrefill, **shapes)
        self._cache, self._kv_up, self._absorbed = cache, kv_up, absorbed
        self._query = builder.buffer("query", op.heads, op.nope_dim + op.rope_dim)
        self._attended = builder.buffer("attended", op.heads, op.value_dim)

    def takes(self, batch: Batch) -> bool:
        """A CUDA graph that is too small for a long span stays in one piece."""
        least = self._op.min_span
        return bool(least and len(batch.slots) >= least and (batch.spans or batch.graph_break))

    def __call__(self, query: Tensor, batch: Batch) -> Tensor:
        self._query[: len(query)].copy_(query)
        batch.run_eagerly(self._attend)
        return self._attended[: len(query)]

    def _attend(self, batch: Batch) -> None:
        plan, others = batch.once(self._op, lambda: self._plan(batch))
        for rows, part in others:
            self._attended.index_copy_(0, rows, self._absorbed(self._query.index_select(0, rows), part))
        if plan:
            self._op(self._query, self._cache(batch), self._kv_up, plan, self._attended)

    def _plan(self, batch: Batch) -> tuple[Any, list[tuple[Tensor, Batch]]]:
        """The op's plan for the long spans, and the other tokens as their rows and a batch of them."""
        assert self._op.min_span
        long, others, row = dict[int, Span](), [*range(batch.decodes)], batch.decodes
        for span in batch.spans:
            if span.count >= self._op.min_span:
                long[row] = span
            else:
                others += range(row, row + span.count)
            row += span.count
        parts = upload(others, torch.int64, self._op.device).split(_ABSORBED_ROWS) if others else ()
        batches = (dataclasses.replace(batch, slots=batch.slots[at], positions=batch.positions[at]) for at in parts)
        return self._op.plan(long), [*zip(parts, batches, strict=True)]
