"""Gemma 4's MoE, which runs beside a dense MLP. Each has norms of its own, so each needs its own all-reduce."""

import torch
from torch import Tensor

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.checkpoints.shard_loaders import copy_stored
from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Mlp
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layers.moe.routers import SoftmaxRouter
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.layers.sandwich_join import branch_buffer
from trunkline.worker.parallel.communicator import Partial, Placement


class MoeBesideMlp(MixtureOfExperts):
    """It takes the residual's norm without weights, and returns the experts' sum. The next join adds the MLP's."""

    def __init__(self, builder: Builder, spec: MoeSpec, index: int, layer: str) -> None:
        weights, hidden = builder.weights, builder.hidden
        storage = usual_experts(weights, f"{layer}.experts", stacked=True)
        super().__init__(builder, spec, index, SoftmaxRouter(builder, spec, f"{layer}.router.proj"), storage)
        assert spec.shared
        self._mlp, self._mlp_total = Mlp(builder, spec.shared, f"{layer}.mlp"), branch_buffer(builder)
        self._expert_scales = weights.parameter(f"{layer}.router.per_expert_scale", spec.experts, dummy=1.0)
        self._input_weights = rows = weights.declare(3, 1, hidden.size, dummy=Dummy(1.0), dtype=torch.float32)
        weights.read_into(rows[0, 0], f"{layer}.pre_feedforward_layernorm.weight")
        weights.read_into(rows[1, 0], f"{layer}.pre_feedforward_layernorm_2.weight")

        def load_router_scale(stored: Tensor) -> None:
            copy_stored(rows[2, 0], stored)
            rows[2].mul_(hidden.size**-0.5)

        weights.read(f"{layer}.router.scale", (hidden,), load_router_scale)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        for_mlp, for_experts, for_router = torch.mul(x, self._input_weights, out=x.new_empty(3, *x.shape))
        ids = batch.routes[self.layer]
        weights = self._router(for_router, batch, ids) * self._expert_scales[ids.long()]
        dense = self._mlp(self._communicator.own_rows(for_mlp, self.placement), batch)
        self._communicator.join_by(lambda total, _: self._mlp_total[: len(total)].copy_(total), dense, Placement.OWN)
        return self._send(for_experts, ids, weights)(self._run)
