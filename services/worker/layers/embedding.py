"""The embedding and the LM head, both sharded by vocabulary over an attention group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.norms import CapLogits
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Gemm, Linear
from trunkline.worker.parallel.communicator import Partial
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import FP8_BLOCK, OnlineRowFp8
from trunkline.worker.quantization.unquantized import PLAIN


class EmbeddingAndHead:
    def __init__(self, builder: Builder, embedding_name: str, head_name: str | None) -> None:
        """A pipeline stage has only what it uses."""
        weights, spec, hidden = builder.weights, builder.spec, builder.spec.hidden_size
        self.size = spec.vocab_size
        self._shard, self.rows = builder.sharding.vocabulary(self.size)
        self.embedding_bytes = self.rows * hidden * weights.dtype.itemsize
        is_needed_last = spec.tied_embeddings or builder.limits.needs_draft_head
        if builder.layers.start == 0 or (builder.is_last_stage and is_needed_last):
            self._embedding, name = weights.declare(self.rows, hidden, dummy=Dummy(std=1.0)), f"{embedding_name}.weight"
            weights.read_into(self._embedding[: self._shard.size], name, self._shard, builder.hidden)
        self._logit_scale, self._communicator = spec.logit_scale, builder.communicator
        self._cap = None
        if spec.logit_cap:
            self._cap = builder.op(CapLogits, vocabulary=self.size, scale=spec.logit_scale, cap=spec.logit_cap)
        options: dict[str, Any] = {"out_dtype": torch.float32, "max_tokens": builder.limits.logit_rows}
        self._head: Callable[[Tensor, Tensor], object] | None
        self._fp8_head: Gemm | None = None
        self._head_name = embedding_name if spec.tied_embeddings else head_name
        if not (builder.is_last_stage and head_name):
            self._head = None
        elif spec.tied_embeddings:
            weights.ignore(f"{head_name}.weight")  # Some tied checkpoints store it again.
            gemm, matrix = builder.op(GemmOp, inputs=hidden, outputs=self.rows, **options), Matrix(self._embedding)
            self._head = lambda states, out: gemm(states, matrix, out)
        else:
            outputs, padding = [(head_name, self._shard)], self.rows - self._shard.size
            self._head = Linear(builder, builder.hidden, outputs, quantizable=False, padding=padding, **options)

    def add_fp8_copy(self, builder: Builder) -> None:
        """For drafts. Reading the LM head is most of a draft's cost, and its rounding cannot change the output."""
        limits, name = builder.limits, self._head_name
        if not (name and limits.converts_fp8) or limits.deterministic or builder.hidden.size % FP8_BLOCK:
            return
        if builder.quantization.format_of(builder.weights, name, quantizable=False).kind == PLAIN:
            options: dict[str, Any] = {"out_dtype": torch.float32, "max_tokens": limits.drafting_sequences}
            outputs, padding = [(name, self._shard)], self.rows - self._shard.size
            self._fp8_head = Gemm(builder, OnlineRowFp8(), builder.hidden, outputs, padding=padding, **options)

    def embed(self, token_ids: Tensor) -> Partial:
        output, (total, start, size) = self._communicator.output(len(token_ids)), self._shard
        if size == total:
            torch.index_select(self._embedding, 0, token_ids, out=output.values)
        else:
            rows = token_ids - start
            torch.index_select(self._embedding, 0, rows.clamp(0, self.rows - 1), out=output.values)
            output.values.masked_fill_(((rows < 0) | (rows >= size))[:, None], 0)
        return output

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """A stage before a pipeline's last leaves `out` as it is."""
        return self._logits(self._head, hidden, out) if self._head else out

    def draft_logits(self, hidden: Tensor) -> Tensor:
        assert self._head
        out = hidden.new_empty(len(hidden), self.size, dtype=torch.float32)
        return self._logits(self._fp8_head or self._head, hidden, out)

    def _logits(self, head: Callable[[Tensor, Tensor], object], hidden: Tensor, out: Tensor) -> Tensor:
        head(hidden, self._communicator.logit_shard(out))
        self._communicator.gather_logits(out)
        if self._cap:
            return self._cap(out)
        return out if self._logit_scale == 1 else out.mul_(self._logit_scale)
