"""Qwen3-Next: three gated delta nets to each gated attention, and many small experts beside a shared one.

Qwen3-Coder-Next is the same model. So is the text model of Qwen3.5-MoE, whose weights are stored differently.
"""

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layers.attention.gated_delta_net import GatedDeltaNet
from trunkline.worker.layers.attention.gqa import Attention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import ExpertShape, MixtureOfExperts, SoftmaxRouter
from trunkline.worker.layers.moe.shared_expert import GatedSharedExpert
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.models.decoder import Decoder, one_layer
from trunkline.worker.models.draft_head import JoinedMtpInput, MtpInput
from trunkline.worker.models.stack import Stack, Sublayer

_FULL, _LINEAR = "full_attention", "linear_attention"


def qwen3_next(builder: Builder, config: Config) -> Decoder:
    return _decoder(builder, config, "model", is_next=True)


def qwen3_5_moe(builder: Builder, config: Config) -> Decoder:
    builder.weights.ignore("model.visual.")
    text_only = builder.weights.has("model.embed_tokens.weight")
    return _decoder(builder, config, "model" if text_only else "model.language_model", is_next=False)


def _decoder(builder: Builder, config: Config, prefix: str, *, is_next: bool) -> Decoder:
    config.expect("mlp_only_layers", [])
    config.expect("decoder_sparse_step", 1)
    config.expect("attn_output_gate", True)
    builder.weights.ignore("mtp.")
    shape = ExpertShape(
        experts=config.size("num_experts"),
        top_k=config.size("num_experts_per_tok"),
        hidden=config.size("hidden_size"),
        width=config.size("moe_intermediate_size"),
    )
    shared_width, kinds = config.size("shared_expert_intermediate_size"), _layer_kinds(config)
    renormalize = config.get(bool, "norm_topk_prob", default=True)
    layers = range(config.size("num_hidden_layers"))
    delta_nets = [f"{prefix}.layers.{index}.linear_attn" for index in layers if kinds[index] == _LINEAR]

    def token_mixer(kind: str, name: str) -> Sublayer:
        if kind == _FULL:
            return Attention(builder, config, f"{name}.self_attn", head_norms=True, gain_offset=1.0, gated=True)
        return GatedDeltaNet(builder, config, f"{name}.linear_attn", delta_nets, grouped=is_next)

    def experts(index: int, name: str, *, stacked: bool) -> Sublayer:
        router = SoftmaxRouter(builder, f"{name}.gate", shape, renormalize=renormalize)
        routed = usual_experts(builder, f"{name}.experts", stacked=stacked)
        shared = GatedSharedExpert(
            builder, f"{name}.shared_expert", f"{name}.shared_expert_gate", shape.hidden, shared_width
        )
        return MixtureOfExperts(builder, index, shape, router, routed, shared)

    def layer(index: int, name: str) -> tuple[Sublayer, Sublayer]:
        return token_mixer(kinds[index], name), experts(index, f"{name}.mlp", stacked=not is_next)

    def head(norm: AddNorm) -> tuple[MtpInput, Stack]:
        inlet = JoinedMtpInput(builder, norm, "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc")
        sublayers = token_mixer(_FULL, "mtp.layers.0"), experts(0, "mtp.layers.0.mlp", stacked=False)
        return inlet, one_layer(builder, shape.hidden, "mtp.layers.0", sublayers, "mtp.norm")

    has_head = builder.weights.is_dummy or builder.weights.has("mtp.fc.weight")
    return Decoder(builder, config, layer, prefix=prefix, make_head=head if has_head else None, gain_offset=1.0)


def _layer_kinds(config: Config) -> list[str]:
    layers, period = config.size("num_hidden_layers"), config.size("full_attention_interval", default=4)
    kinds = config.get(list, "layer_types", default=[_LINEAR if (i + 1) % period else _FULL for i in range(layers)])
    if len(kinds) < layers or any(kind not in (_FULL, _LINEAR) for kind in kinds):
        raise StartupError(f"layer_types in the model's config should be {_FULL} or {_LINEAR} for all {layers} layers")
    return kinds
