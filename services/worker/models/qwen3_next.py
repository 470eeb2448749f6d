"""Qwen3-Next and Qwen3-Coder-Next. The text models of Qwen3.5 to 3.8 store the same layers differently."""

from trunkline.common.models.specs import AttentionSpec, DeltaNetSpec
from trunkline.worker.layers.attention.gated_delta_net import GatedDeltaNet, delta_nets
from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_head import ConcatMtpInput, MtpLayers
from trunkline.worker.models.stack import Sublayer


class Qwen3Next(Decoder):
    grouped_projections = True

    def __init__(self, builder: Builder, prefix: str = "model.") -> None:
        builder.weights.ignore("mtp.")
        self._peers = delta_nets(builder, prefix, "linear_attn")
        has_mtp = builder.weights.is_dummy or builder.weights.has("mtp.pre_fc_norm_hidden.weight")
        builder.weights.conversions.renames["model."] = prefix  # A trainer may hold only the language model.
        super().__init__(builder, prefix, has_mtp=has_mtp)

    def make_attention(self, spec: AttentionSpec, layer: str) -> Sublayer:
        if not isinstance(spec, DeltaNetSpec):
            return super().make_attention(spec, layer)
        return GatedDeltaNet(self.builder, spec, f"{layer}.linear_attn", self._peers, grouped=self.grouped_projections)

    def make_mtp(self) -> MtpLayers:
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        mtp_input = ConcatMtpInput(self.builder, self.add_norm, *norms, "mtp.fc")
        return mtp_input, self.make_stack({"mtp.layers.0": self.builder.spec.mtp_layers[0]}, "mtp.")


class Qwen35(Qwen3Next):
    grouped_projections = False

    def __init__(self, builder: Builder) -> None:
        builder.weights.ignore("model.visual.")
        text_only = builder.weights.has("model.embed_tokens.weight")
        super().__init__(builder, "model." if text_only else "model.language_model.")

    def stacks_experts(self, layer: str) -> bool:
        return not layer.startswith("mtp.")
