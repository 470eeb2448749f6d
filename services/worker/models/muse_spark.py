"""Muse Spark: latent experts, a norm on each sublayer's output, and a gate by channel in place of the residual add."""

import torch
from torch import Tensor

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.checkpoints.shard_loaders import copy_stored
from trunkline.worker.checkpoints.weights import Dummy
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.latent import NormedLatentMoe
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.layers.sandwich_join import SandwichJoin
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.stack import MakeJoin
from trunkline.worker.parallel.communicator import Placement

_LEAST_KEPT = 1e-3  # Of the residual's variance.


class MuseSpark(Decoder):
    def __init__(self, builder: Builder) -> None:
        for tower in ("model.vision_", "model.audio_tower."):
            builder.weights.ignore(tower)
        super().__init__(builder, "model.language_model.")

    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> NormedLatentMoe:
        storage = usual_experts(self.builder.weights, f"{layer}.mlp.experts", stacked=True)
        return NormedLatentMoe(self.builder, spec, index, f"{layer}.mlp", storage)

    def make_joins(self, layers: list[str], final_prefix: str) -> MakeJoin:
        builder, dim = self.builder, self.builder.spec.hidden_size
        norms = [f"{layer}.{norm}" for layer in layers for norm in ("input_layernorm", "pre_feedforward_layernorm")]

        def make_join(index: int, placement: Placement) -> SandwichJoin:
            if index < len(norms):
                [following] = builder.norm_weights([norms[index]], dim)
            else:  # Only the final norm multiplies by its plain weight.
                following = builder.weights.parameter(f"{final_prefix}norm.weight", dim, dummy=1.0)
            if not index:  # The embedding's norm.
                return SandwichJoin(builder, placement, builder.spec.norm_eps, next=following)
            post = f"{layers[(index - 1) // 2]}.post_{'attention' if index % 2 else 'feedforward'}"
            kept, added = self._residual_gate(f"{post}_residual_gate.gate")
            scaled = {} if index % 2 else {"before": builder.norm_weights([f"{post}_layernorm"], dim)[0]}
            return SandwichJoin(builder, placement, None, next=following, kept=kept, after=added, **scaled)

        return make_join

    def _residual_gate(self, name: str) -> tuple[Tensor, Tensor]:
        """The shares of the residual and of the sublayer's output, whose squares add up to 1."""
        weights, hidden, temperature = (
            self.builder.weights,
            self.builder.hidden,
            self.builder.spec.residual_gate_temperature,
        )
        assert temperature
        kept, added = (weights.declare(hidden.size, dummy=Dummy(mean), dtype=torch.float32) for mean in (1.0, 0.05))

        def load(stored: Tensor) -> None:
            copy_stored(added, stored)
            logits = added / temperature
            added.copy_(logits.sigmoid())
            kept.copy_(((-logits).sigmoid() * (1 + added)).clamp(min=_LEAST_KEPT).sqrt())

        weights.read(name, (hidden,), load)
        return kept, added
