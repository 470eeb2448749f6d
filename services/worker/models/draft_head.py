"""A checkpoint's multi-token prediction (MTP) head. From the state at position i and token i + 1, it predicts i + 2."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.kernels.ops.norms import ConcatNorms
from trunkline.worker.layers.batch import Batch, Selection
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.embedding import EmbeddingAndHead
from trunkline.worker.layers.linear import Linear
from trunkline.worker.layers.token_shard import token_sharder
from trunkline.worker.models.stack import Stack
from trunkline.worker.parallel.communicator import Partial, Placement


class DraftHead:
    def __init__(self, builder: Builder, embed_head: EmbeddingAndHead, make: Callable[[], "MtpLayers"]) -> None:
        states, captures = len(builder.states), len(builder.captures)
        with builder.weights.declaring_draft_head():
            self._input, self._stack = make()
            embed_head.add_fp8_copy(builder)
        self.expert_layers = self._stack.expert_layers
        builder.states[states:] = [replace(entry, is_draft=True) for entry in builder.states[states:]]
        self.reuses_selection = builder.spec.mtp_reuses_selection  # Later drafts attend to the first's entries.
        del builder.captures[captures:]  # The head's layers are not captured.
        self._embed_head, self._communicator = embed_head, builder.communicator
        self._shard_tokens = token_sharder(builder)
        self.target_states = builder.buffer("model states", *self._input.state_shape)  # Of the latest step's tokens.

    def __call__(self, states: Tensor, step: Batch) -> tuple[Tensor, Tensor]:
        """`step.token_ids` are those that follow its positions. Returns the logits' input, and the new states."""
        tokens = self._shard_tokens(step)
        batch = tokens.batch
        hidden, states = self._stack(*self._inputs(tokens.own(states), batch), batch)
        if self.reuses_selection and batch.selection and not step.reuses_selection:
            step.selection = Selection(tokens.whole(batch.selection.entries), step.positions)
        return tokens.whole(hidden), tokens.whole(states)

    def store(self, step: Batch) -> None:
        """Only fills the head's KV cache, for the tokens of the model's latest step."""
        tokens, states = self._shard_tokens(step), self.target_states[: len(step.token_ids)]
        self._stack.store(*self._inputs(tokens.own(states), tokens.batch), tokens.batch)

    def _inputs(self, states: Tensor, batch: Batch) -> tuple[Partial, Any]:
        """What the first join adds, which is nothing, and the residual."""
        embedded = self._embed_head.embed(batch.token_ids)
        summed = self._communicator.join_by(lambda total, out: out.copy_(total), embedded, Placement.OWN)
        nothing = self._communicator.output(len(states))
        nothing.values.zero_()
        return nothing, self._stack.first_join.residual_from(self._input(summed, states))


class _Norm:
    def __init__(self, builder: Builder, op: AddNorm, name: str) -> None:
        self._op = op
        self._weight = builder.weights.parameter(f"{name}.weight", op.dim, dummy=1.0 - op.norm_offset, dtype=op.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self._op.dim)
        out = torch.empty_like(rows)
        self._op(rows, 1.0, torch.zeros_like(rows), self._weight, out)
        return out.view_as(x)


class ConcatMtpInput:
    """Normalises both inputs, concatenates them and projects the result."""

    def __init__(self, builder: Builder, op: AddNorm, embedding_norm: str, state_norm: str, module: str) -> None:
        self.state_shape: tuple[int, ...] = (op.dim,)
        self._norms = builder.op(ConcatNorms, dim=op.dim, eps=op.eps)
        self._norm_weights = builder.norm_weights([embedding_norm, state_norm], op.dim)
        self._projection = Linear(builder, Shard.whole(2 * op.dim), [(module, builder.hidden)], quantizable=False)

    def __call__(self, embedded: Tensor, state: Tensor) -> Tensor:
        return self._projection(self._norms(embedded, state, self._norm_weights))


class StreamsMtpInput:
    """Projects each residual stream, and adds a projection of the embedding."""

    def __init__(self, builder: Builder, op: AddNorm, state_op: AddNorm, *names: str) -> None:
        """`state_op` norms one stream, or all together. `names` are the two norms and then the two projections."""
        embedding_norm, state_norm, of_embedding, of_state = names
        assert builder.spec.hyper_connection
        streams = builder.spec.hyper_connection.streams
        self.state_shape: tuple[int, ...] = (streams, op.dim)
        self._embedding_norm, self._state_norm = (
            _Norm(builder, op, embedding_norm),
            _Norm(builder, state_op, state_norm),
        )
        hidden, tokens = builder.hidden, builder.limits.step_tokens
        self._of_embedding = Linear(builder, hidden, [(of_embedding, hidden)])
        self._of_state = Linear(builder, hidden, [(of_state, hidden)], max_tokens=streams * tokens)

    def __call__(self, embedded: Tensor, state: Tensor) -> Tensor:
        streams = self._of_state(self._state_norm(state).flatten(0, 1)).view_as(state)
        return streams + self._of_embedding(self._embedding_norm(embedded))[:, None]


MtpLayers = tuple[ConcatMtpInput | StreamsMtpInput, Stack]  # What makes the head's first residual, and its layer.
