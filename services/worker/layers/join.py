"""A join lies between two sublayers: the all-reduce, the residual add and the next RMSNorm."""

import functools
import math

import torch
from torch import Tensor

from trunkline.common.models.specs import GatedStreamsSpec, HyperConnectionSpec
from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.kernels.ops.gated_streams import GatedStreams, InjectNorm, MixStreams
from trunkline.worker.kernels.ops.hyper_connection import HyperConnect, HyperWeights, Streams
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.ngram_embedding import NgramEmbedding
from trunkline.worker.parallel.communicator import Partial, Placement
from trunkline.worker.quantization.base import Matrix


class Join:
    def __init__(self, builder: Builder, norm_name: str, scale: float, placement: Placement) -> None:
        """`placement` is the one that the next sublayer takes."""
        self._weight = builder.weights.parameter(f"{norm_name}.weight", builder.hidden, dummy=1.0, dtype=builder.dtype)
        self._scale, self._placement, self._communicator = scale, placement, builder.communicator

    def empty_residual(self, embedded: Tensor) -> Tensor:
        return embedded.new_zeros(embedded.shape)

    def residual_from(self, state: Tensor) -> Tensor:
        """A residual that starts from an MTP head's input."""
        return state

    def draft_state(self, residual: Tensor, normed: Tensor) -> Tensor:
        """The hidden state that an MTP head reads after the last join."""
        return normed

    def __call__(self, output: Partial, residual: Tensor, batch: Batch) -> Tensor:
        """Adds a sublayer's scaled output to the residual, in place, and returns the next sublayer's input."""
        return self._communicator.join(output, self._scale, residual, self._weight, self._placement)


class HyperJoin:
    """A `Join` that mixes several residual streams by a hyper-connection, in place of the residual add."""

    def __init__(self, builder: Builder, prefix: str, norm_name: str, placement: Placement, *, is_last: bool) -> None:
        """`prefix` comes before "fn", "base" and "scale"."""
        model, spec = builder.spec, builder.spec.hyper_connection
        assert isinstance(spec, HyperConnectionSpec)
        self._connect = op = builder.op(
            HyperConnect,
            dim=model.hidden_size,
            streams=spec.streams,
            rounds=spec.sinkhorn_rounds,
            eps=spec.eps,
            norm_eps=model.norm_eps,
            is_last=is_last,
        )
        self._weights = self._make_weights(builder, prefix)
        self._norm_weight = builder.weights.parameter(f"{norm_name}.weight", op.dim, dummy=1.0)
        self._placement, self._communicator = placement, builder.communicator

    def empty_residual(self, embedded: Tensor) -> Streams:
        """The first join copies the embedding into each of these streams."""
        (tokens, dim), count = embedded.shape, self._connect.streams
        post = embedded.new_ones(tokens, count, dtype=torch.float32)
        return Streams(embedded.new_zeros(tokens, count, dim), post, post.new_zeros(tokens, count, count))

    def residual_from(self, state: Tensor) -> Streams:
        tokens, count, _ = state.shape
        kept = torch.eye(count, device=state.device).repeat(tokens, 1, 1)
        return Streams(state, kept.new_zeros(tokens, count), kept)

    def draft_state(self, residual: Streams, normed: Tensor) -> Tensor:
        return residual.values

    def __call__(self, output: Partial, residual: Streams, batch: Batch) -> Tensor:
        return self._communicator.join_by(functools.partial(self._mix, residual), output, self._placement)

    def _mix(self, residual: Streams, total: Tensor, out: Tensor) -> None:
        self._connect(total, residual, self._weights, self._norm_weight, out)

    def _make_weights(self, builder: Builder, prefix: str) -> HyperWeights:
        weights, op = builder.weights, self._connect
        mixes, inputs = sum(op.mixes), op.streams * op.dim
        projection = weights.declare(mixes, inputs, dummy=Dummy(std=inputs**-0.5), dtype=torch.float32)
        return HyperWeights(
            weights.read_into(projection, f"{prefix}fn"),
            weights.parameter(f"{prefix}base", mixes),
            weights.parameter(f"{prefix}scale", len(op.mixes), dummy=1.0),
        )


class MeanJoin(HyperJoin):
    """A last hyper-connection without weights. It takes the streams' mean, and an MTP head reads the norm of that."""

    def __init__(self, builder: Builder, norm_name: str, placement: Placement) -> None:
        super().__init__(builder, "", norm_name, placement, is_last=True)

    def draft_state(self, residual: Streams, normed: Tensor) -> Tensor:
        return normed

    def _make_weights(self, builder: Builder, prefix: str) -> HyperWeights:
        op = self._connect
        share = 1 / op.streams - op.eps  # The op adds eps to the sigmoid of the base.
        zeros = builder.shared("mean projection", lambda: torch.zeros(op.streams, op.streams * op.dim))
        base = builder.shared("mean base", lambda: torch.full((op.streams,), math.log(share / (1 - share))))
        return HyperWeights(zeros, base, zeros[0, :1])


class GatedJoin:
    """A `Join` of several residual streams. A sublayer reads their gated mean, and adds its weighted output to each."""

    def __init__(
        self, builder: Builder, name: str, placement: Placement, embedding: NgramEmbedding | None, *, is_last: bool
    ) -> None:
        weights, spec, dim = builder.weights, builder.spec.hyper_connection, builder.spec.hidden_size
        assert isinstance(spec, GatedStreamsSpec)
        streams, rank, width = spec.streams, spec.rank, spec.streams * dim
        self._inject = builder.op(InjectNorm, dim=dim, streams=streams, eps=builder.spec.norm_eps)
        self._mix = builder.op(MixStreams, dim=dim, streams=streams, rank=rank)
        self._gemm = builder.op(GemmOp, inputs=width, outputs=self._mix.low_rank_dim, out_dtype=builder.dtype)
        self._norm_weight = builder.norm_weights([f"{name}.hc_norm"], width).view(streams, dim)
        # Rows that no tensor fills give columns that nothing reads.
        self._down = weights.declare(self._gemm.outputs, width, dummy=Dummy(std=width**-0.5))
        weights.read_into(self._down[:rank], f"{name}.input_mix_weight_down.weight")
        if not is_last:
            weights.read_into(self._down[rank : rank + streams], f"{name}.block_inject_weight.weight")
        self._up = weights.declare(width, rank, dummy=Dummy(std=rank**-0.5))
        weights.read_into(self._up, f"{name}.input_mix_weight_up.weight")
        self._embedding, self._placement, self._communicator = embedding, placement, builder.communicator

    def empty_residual(self, embedded: Tensor) -> GatedStreams:
        (tokens, dim), count = embedded.shape, self._mix.streams
        return GatedStreams(
            embedded.new_zeros(tokens, count, dim), embedded.new_ones(tokens, count, dtype=torch.float32)
        )

    def residual_from(self, state: Tensor) -> GatedStreams:
        return GatedStreams(state, state.new_zeros(state.shape[:2], dtype=torch.float32))

    def draft_state(self, residual: GatedStreams, normed: Tensor) -> Tensor:
        return residual.values

    def __call__(self, output: Partial, residual: GatedStreams, batch: Batch) -> Tensor:
        return self._communicator.join_by(functools.partial(self._update, residual, batch), output, self._placement)

    def _update(self, residual: GatedStreams, batch: Batch, total: Tensor, out: Tensor) -> None:
        if self._embedding:
            self._embedding(total, residual, batch)
        normed = self._inject(None if self._embedding else total, residual, self._norm_weight)
        low_rank = normed.new_empty(len(normed), self._gemm.outputs)
        self._gemm(normed, Matrix(self._down), low_rank)
        self._mix(normed, low_rank, self._up, residual.post, out)
