"""Gemma 4: a norm before and after each sublayer, and a scalar on the residual after each layer."""

from torch import Tensor

from trunkline.common.models.specs import MoeSpec
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.join import Join
from trunkline.worker.layers.moe.beside_mlp import MoeBesideMlp
from trunkline.worker.layers.sandwich_join import SandwichJoin
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.stack import MakeJoin
from trunkline.worker.parallel.communicator import Placement


class Gemma4(Decoder):
    def __init__(self, builder: Builder) -> None:
        for tower in ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio"):
            builder.weights.ignore(f"model.{tower}.")
        text_only = builder.weights.has("model.embed_tokens.weight")
        super().__init__(builder, "model." if text_only else "model.language_model.")

    def make_moe(self, spec: MoeSpec, index: int, layer: str) -> MoeBesideMlp:
        return MoeBesideMlp(self.builder, spec, index, layer)

    def make_joins(self, layers: list[str], final_prefix: str) -> MakeJoin:
        builder, spec = self.builder, self.builder.spec
        inputs = [*(f"{layer}.input_layernorm" for layer in layers), f"{final_prefix}norm"]
        has_experts = isinstance(spec.layers[0][1], MoeSpec)

        def norm(name: str) -> Tensor:
            return builder.weights.parameter(f"{name}.weight", spec.hidden_size, dummy=1.0)

        def make_join(index: int, placement: Placement) -> Join:
            if not index:
                return Join(builder, inputs[0], spec.embedding_scale, placement)
            layer = layers[(index - 1) // 2]
            if index % 2:
                factors = {"after": norm(f"{layer}.post_attention_layernorm")}
                if not has_experts:
                    factors["next"] = norm(f"{layer}.pre_feedforward_layernorm")
                return SandwichJoin(builder, placement, None, **factors)
            post, scalar = f"{layer}.post_feedforward_layernorm", f"{layer}.layer_scalar"
            factors = {"after": norm(post), "next": norm(inputs[index // 2])}
            factors["scalar"] = builder.weights.parameter(scalar, 1, dummy=1.0)
            if has_experts:
                factors["branches"] = builder.norm_weights([f"{post}_2", f"{post}_1"], spec.hidden_size)
            return SandwichJoin(builder, placement, None, **factors)

        return make_join
