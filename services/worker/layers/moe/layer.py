"""A mixture of gated experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.moe import Activation, Experts, TopKOp
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import DUMMY_OUTPUT_GAIN, Linear
from trunkline.worker.layers.matrices import declare_matrix, format_for, input_multiple, stored_kind
from trunkline.worker.layers.moe.weights import ExpertStacks, ExpertStorage
from trunkline.worker.layers.side_stream import side_by_side
from trunkline.worker.parallel.communicator import Partial


class SharedExpert(Protocol):
    def term(self, x: Tensor) -> Tensor: ...

    def add_term(self, x: Tensor, term: Tensor, total: Tensor) -> None:
        """In place, to this rank's term of the routed experts' result."""


@dataclass(frozen=True)
class ExpertShape:
    experts: int
    top_k: int
    hidden: int
    width: int
    activation: Activation = Activation()  # noqa: RUF009  (immutable)

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise StartupError(f"The model's config picks {self.top_k} of only {self.experts} experts")


def router_logits(builder: Builder, name: str, shape: ExpertShape, *, bias: bool = False) -> Linear:
    return Linear(
        builder,
        Shard.whole(shape.hidden),
        [(name, Shard.whole(shape.experts))],
        bias=bias,
        quantizable=False,
        out_dtype=torch.float32,
        most_tokens=builder.limits.expert_tokens,
    )


class SoftmaxRouter:
    def __init__(
        self, builder: Builder, name: str, shape: ExpertShape, *, renormalize: bool, bias: bool = False
    ) -> None:
        tokens = builder.limits.expert_tokens
        self._logits = router_logits(builder, name, shape, bias=bias)
        self._route = builder.op(
            TopKOp, experts=shape.experts, top_k=shape.top_k, renormalize=renormalize, most_tokens=tokens
        )

    def __call__(self, x: Tensor, batch: Batch, ids: Tensor) -> Tensor:
        """Writes each token's experts to `ids`, and returns their weights."""
        return self._route(self._logits(x), batch.route_modes, ids)


class MixtureOfExperts:
    def __init__(
        self,
        builder: Builder,
        layer: int,
        shape: ExpertShape,
        router: Callable[[Tensor, Batch, Tensor], Tensor],
        storage: ExpertStorage,
        shared: SharedExpert | None = None,
    ) -> None:
        self.shape, self.layer = shape, layer
        self.placement = builder.communicator.expert_placement
        self._router, self._shared, self._communicator = router, shared, builder.communicator
        kind = stored_kind(builder, [storage.sample_module])
        held = builder.shares.experts(shape.experts)
        width = builder.shares.expert_width(shape.width, multiple=input_multiple(kind))
        format, bias = format_for(kind, [width.size]), storage.has_bias
        self._first_expert = held.start
        first_read = len(builder.weights.reads)
        gate_up, down = (
            declare_matrix(builder, format, held.size, outputs, inputs, has_bias=bias, dummy_gain=gain)
            for outputs, inputs, gain in (
                (2 * width.size, shape.hidden, 1),
                (shape.hidden, width.size, DUMMY_OUTPUT_GAIN),
            )
        )
        storage.read(builder, ExpertStacks(format, held, width, Shard.whole(shape.hidden), gate_up, down))
        self._experts = builder.op(
            Experts,
            **vars(shape) | {"width": width.size},
            held=held.size,
            format=format,
            has_bias=bias,
            most_tokens=builder.limits.expert_tokens,
        )
        self._packing = builder.weights.packed(first_read, self._experts.repack, gate_up, down)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        if not (shared := self._shared):
            return self._routed(x, batch)
        own = self._communicator.own_rows(x, self.placement)
        output, term = side_by_side(x, lambda: self._routed(x, batch), lambda: shared.term(own))
        shared.add_term(own, term, self._communicator.own_rows(output.values, self.placement))
        return output

    def _routed(self, x: Tensor, batch: Batch) -> Partial:
        ids = batch.routes[self.layer]
        return self._communicator.run_experts(self.shape.experts, self._run, x, ids, self._router(x, batch, ids))

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        gate_up, down = self._packing.live
        self._experts(x, ids, weights, self._first_expert, gate_up, down, out)
