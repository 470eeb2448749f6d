"""A mixture of SwiGLU experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.kernels.ops.moe import Experts, Route
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import DUMMY_OUTPUT_GAIN, Linear


@dataclass(frozen=True)
class ExpertShape:
    experts: int
    top_k: int
    hidden: int
    width: int


@dataclass(frozen=True)
class ExpertNames:
    """How a checkpoint names a layer's router and experts."""

    router: str
    experts: str  # Holds the modules "J.gate_proj", "J.up_proj" and "J.down_proj", or two stacked tensors.
    stacked: tuple[str, str] | None = None  # The names of stacked gate-up and down tensors, where they are unusual.


class MixtureOfExperts:
    def __init__(
        self, builder: Builder, layer: int, shape: ExpertShape, names: ExpertNames, *, renormalize: bool
    ) -> None:
        if shape.top_k > shape.experts:
            raise StartupError(f"The model's config picks {shape.top_k} of only {shape.experts} experts")
        self.shape = shape
        self.layer = layer
        self._router = Linear(builder, shape.hidden, {names.router: shape.experts}, out_dtype=torch.float32)
        self._route = builder.op(Route, experts=shape.experts, top_k=shape.top_k, renormalize=renormalize)
        self._gate_up, self._down = _expert_weights(builder, shape, names)
        self._experts = builder.op(Experts, **vars(shape))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ids, out = batch.routes[self.layer], torch.empty_like(x)
        weights = self._route(self._router(x), batch.is_padding, ids)
        self._experts(x, ids, weights, self._gate_up, self._down, out)
        return out


def _expert_weights(builder: Builder, shape: ExpertShape, names: ExpertNames) -> tuple[Tensor, Tensor]:
    weights, experts, hidden, width = builder.weights, shape.experts, shape.hidden, shape.width
    gate_up = weights.declare(experts, 2 * width, hidden, dummy=Dummy(std=hidden**-0.5))
    down = weights.declare(experts, hidden, width, dummy=Dummy(std=DUMMY_OUTPUT_GAIN * width**-0.5))
    halves = gate_up.view(experts, width, 2, hidden).transpose(1, 2)  # Ours alternate; stored ones have gate first.
    gate_up_name, down_name = names.stacked or (f"{names.experts}.gate_up_proj", f"{names.experts}.down_proj")
    if names.stacked or weights.has(gate_up_name):
        weights.read_into(halves, gate_up_name, tuple(gate_up.shape))
        weights.read_into(down, down_name)
    else:
        for part, stack in (("gate", halves[:, 0]), ("up", halves[:, 1]), ("down", down)):
            for expert, matrix in enumerate(stack):
                weights.read_into(matrix, f"{names.experts}.{expert}.{part}_proj.weight")
    return gate_up, down
