"""GLM-5.3-Flash: KDA and sparse MLA between hyper-connections. The MTP head is one more layer, with one residual."""

from trunkline.common.models.specs import AttentionSpec, DeltaNetSpec
from trunkline.worker.layers.attention.gated_delta_net import delta_nets
from trunkline.worker.layers.attention.kda import KimiDeltaAttention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import HyperJoin, MeanJoin
from trunkline.worker.models.deepseek_v3 import DeepseekV3
from trunkline.worker.models.stack import MakeJoin, Sublayer
from trunkline.worker.parallel.communicator import Placement

_PREFIX = "model.language_model."
_SUBLAYERS = (("attn", "input_layernorm"), ("ffn", "post_attention_layernorm"))


class Glm5Next(DeepseekV3):
    def __init__(self, builder: Builder) -> None:
        builder.weights.ignore("model.visual.")
        builder.weights.conversions.renames[".forget_gate.f_"] = ".f_"
        super().__init__(builder, _PREFIX)

    def make_attention(self, spec: AttentionSpec, layer: str) -> Sublayer:
        if not isinstance(spec, DeltaNetSpec):
            return super().make_attention(spec, layer)
        return KimiDeltaAttention(
            self.builder, spec, f"{layer}.self_attn", delta_nets(self.builder, _PREFIX, "self_attn")
        )

    def make_joins(self, layers: list[str], final_prefix: str) -> MakeJoin:
        if final_prefix != _PREFIX:  # The MTP head.
            return super().make_joins(layers, final_prefix)

        def make_join(index: int, placement: Placement) -> HyperJoin:
            if index == 2 * len(layers):
                return MeanJoin(self.builder, f"{final_prefix}norm", placement)
            layer, (kind, norm) = layers[index // 2], _SUBLAYERS[index % 2]
            # The published name, or the one that transformers has in memory.
            projection = self.builder.weights.first_stored(f"{layer}.hc_{kind}_fn", f"{layer}.{kind}_hc.fn")
            return HyperJoin(self.builder, projection.removesuffix("fn"), f"{layer}.{norm}", placement, is_last=False)

        return make_join
