"""Qwen3-Next and Qwen3-Coder-Next. The text model of Qwen3.5-MoE is the same, but stores its weights differently."""

from trunkline.common.models.specs import DeltaNetSpec, LayerSpec
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.attention.gated_delta_net import GatedDeltaNet
from trunkline.worker.layers.builder import Builder
from trunkline.worker.models.decoder import Decoder, usual_attention, usual_layer, usual_mlp
from trunkline.worker.models.draft_head import ConcatMtpInput, MtpInput
from trunkline.worker.models.stack import Stack, Sublayer, usual_joins


def qwen3_5_moe(builder: Builder) -> Decoder:
    builder.weights.ignore("model.visual.")
    text_only = builder.weights.has("model.embed_tokens.weight")
    return qwen3_next(builder, "model" if text_only else "model.language_model", is_next=False)


def qwen3_next(builder: Builder, prefix: str = "model", *, is_next: bool = True) -> Decoder:
    builder.weights.ignore("mtp.")
    layers = enumerate(builder.spec.layers)
    delta_nets = [f"{prefix}.layers.{i}.linear_attn" for i, (spec, _) in layers if isinstance(spec, DeltaNetSpec)]

    def layer(builder: Builder, spec: LayerSpec, index: int, name: str) -> list[Sublayer]:
        attention = (
            GatedDeltaNet(builder, spec[0], f"{name}.linear_attn", delta_nets, grouped=is_next)
            if isinstance(spec[0], DeltaNetSpec)
            else usual_attention(builder, spec[0], name)
        )
        return [attention, usual_mlp(builder, spec[1], index, name, stacked=not is_next)]

    def head(norm: AddNorm) -> tuple[MtpInput, Stack]:
        mtp_input = ConcatMtpInput(builder, norm, "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc")
        sublayers = usual_layer(builder, builder.spec.mtp_layers[0], 0, "mtp.layers.0")
        return mtp_input, Stack(sublayers, usual_joins(builder, ["mtp.layers.0"], "mtp.norm"))

    has_head = builder.weights.is_dummy or builder.weights.has("mtp.fc.weight")
    return Decoder(builder, layer, prefix=prefix, make_head=head if has_head else None)
