"""A join that mixes several residual streams by a hyper-connection, in place of the residual add."""

import functools

import torch
from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.ops.hyper_connection import HyperConnect, HyperWeights, Streams
from trunkline.worker.layers.builder import Builder
from trunkline.worker.parallel.communicator import Partial, Placement


class HyperJoin:
    def __init__(self, builder: Builder, name: str, norm_name: str, placement: Placement, *, is_last: bool) -> None:
        model, spec = builder.spec, builder.spec.hyper_connection
        assert spec
        self._connect = op = builder.op(
            HyperConnect,
            dim=model.hidden_size,
            streams=spec.streams,
            rounds=spec.sinkhorn_rounds,
            eps=spec.eps,
            norm_eps=model.norm_eps,
            is_last=is_last,
        )
        weights, mixes, inputs = builder.weights, sum(op.mixes), op.streams * op.dim
        projection = weights.declare(mixes, inputs, dummy=Dummy(std=inputs**-0.5), dtype=torch.float32)
        self._weights = HyperWeights(
            weights.read_into(projection, f"{name}_fn"),
            weights.read_vector(f"{name}_base", mixes),
            weights.read_vector(f"{name}_scale", len(op.mixes), dummy=1.0),
        )
        self._norm_weight = weights.read_vector(f"{norm_name}.weight", op.dim, dummy=1.0)
        self._placement, self._communicator = placement, builder.communicator

    def empty_residual(self, embedded: Tensor) -> Streams:
        """The first join copies the embedding into each of these streams."""
        (tokens, width), count = embedded.shape, self._connect.streams
        post = embedded.new_ones(tokens, count, dtype=torch.float32)
        return Streams(embedded.new_zeros(tokens, count, width), post, post.new_zeros(tokens, count, count))

    def residual_from(self, state: Tensor) -> Streams:
        tokens, count, _ = state.shape
        kept = torch.eye(count, device=state.device).repeat(tokens, 1, 1)
        return Streams(state, kept.new_zeros(tokens, count), kept)

    def draft_state(self, residual: Streams, normed: Tensor) -> Tensor:
        return residual.values

    def __call__(self, output: Partial, residual: Streams) -> Tensor:
        return self._communicator.join_by(functools.partial(self._rule, residual), output, self._placement)

    def _rule(self, residual: Streams, total: Tensor, out: Tensor) -> None:
        self._connect(total, residual, self._weights, self._norm_weight, out)
