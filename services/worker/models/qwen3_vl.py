"""Qwen3-VL-MoE: Qwen3-MoE under other names, with deepstack features from its vision tower."""

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.models.decoder import Decoder


class Qwen3VlMoe(Decoder):
    def __init__(self, builder: Builder) -> None:
        builder.weights.ignore("model.visual.")
        builder.weights.conversions.renames["model."] = prefix = "model.language_model."
        super().__init__(builder, prefix)

    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MixtureOfExperts:
        """The publisher's stacks of experts are transposed, and those that transformers saves are not."""
        hidden = self.builder.spec.hidden_size
        shapes = {"gate_up_proj": (2 * spec.dim, hidden), "down_proj": (hidden, spec.dim)}
        self.builder.weights.allow_transposed({f"{layer}.mlp.experts.{name}": shape for name, shape in shapes.items()})
        return super().make_moe(spec, index, layer)

    def stacks_experts(self, layer: str) -> bool:
        return True
