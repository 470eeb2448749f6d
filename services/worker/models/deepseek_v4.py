"""DeepSeek-V4 Flash and Pro, under the publisher's tensor names.

Attention reads a short window, and most layers also read the history at 1/4 or 1/128 of its length. The residual is
several streams. The first layers route by token id.
"""

import dataclasses

from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.quantization import FP8, MXFP4
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.kernels.ops.moe import Activation
from trunkline.worker.kernels.ops.scored_route import SQRT_SOFTPLUS
from trunkline.worker.layers.attention.compressed import CompressedAttention
from trunkline.worker.layers.attention.indexer import rotated_width
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.hyper_join import HyperJoin
from trunkline.worker.layers.linear import FeedForward
from trunkline.worker.layers.moe.layer import ExpertShape, MixtureOfExperts
from trunkline.worker.layers.moe.routers import ScoredRouter
from trunkline.worker.layers.moe.weights import SeparateExperts
from trunkline.worker.layers.rope import cos_sin_table
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_head import MtpInput, StreamsMtpInput
from trunkline.worker.models.stack import MakeJoin, Stack, Sublayer
from trunkline.worker.parallel.communicator import Placement

_WINDOW_ONLY, _SPARSE, _HEAVY = 0, 4, 128
_GATE_UP_DOWN = ("w1", "w3", "w2")


def deepseek_v4(builder: Builder, config: Config) -> Decoder:
    builder = _stored_as(builder, builder.quantization.kind)
    builder.weights.ignore("mtp.")
    layers, ratios = config.size("num_hidden_layers"), config.get(list, "compress_ratios")
    if len(ratios) < layers or any(type(r) is not int or r not in (_WINDOW_ONLY, _SPARSE, _HEAVY) for r in ratios):
        raise StartupError(f"compress_ratios in the model's config should be 0, 4 or 128 for all {layers} layers")
    limit = config.get(float, "swiglu_limit")
    shape = ExpertShape(
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        hidden=config.size("hidden_size"),
        width=config.size("moe_intermediate_size"),
        activation=Activation(limit=limit),
    )
    config.expect("n_shared_experts", 1)

    def experts(index: int, name: str) -> Sublayer:
        hashed = index < min(config.get(int, "num_hash_layers"), layers)
        guide = "tid2eid" if hashed else "bias"
        router = ScoredRouter(builder, config, f"{name}.gate", shape, SQRT_SOFTPLUS, guide, hashed=hashed)
        shared = FeedForward(
            builder, f"{name}.shared_experts", shape.hidden, shape.width, parts=_GATE_UP_DOWN, limit=limit
        )
        routed = SeparateExperts(f"{name}.experts", _GATE_UP_DOWN)
        own_format = _stored_as(builder, MXFP4) if _is_four_bit(builder, config, routed) else builder
        return MixtureOfExperts(own_format, index, shape, router, routed, shared)

    def layer(index: int, name: str) -> tuple[Sublayer, Sublayer]:
        ratio = ratios[index] if index < layers else _WINDOW_ONLY
        cos_sin = _angles(builder, config, compressed=ratio != _WINDOW_ONLY)
        attention = CompressedAttention(builder, config, f"{name}.attn", cos_sin, ratio=ratio, sparse=ratio == _SPARSE)
        return attention, experts(index, f"{name}.ffn")

    def head(norm: AddNorm) -> tuple[MtpInput, Stack]:
        inlet = StreamsMtpInput(builder, norm, "mtp.0", config.size("hc_mult"))
        return inlet, Stack([*layer(layers, "mtp.0")], _joins(builder, config, ["mtp.0"], "mtp.0."))

    # Some releases keep another kind of drafter under the same prefix.
    has_head = builder.weights.is_dummy or builder.weights.has("mtp.0.e_proj.weight")
    joins = _joins(builder, config, [f"layers.{index}" for index in range(layers)], "")
    return Decoder(
        builder,
        config,
        layer,
        prefix="",
        tables=("embed", "head"),
        make_join=joins,
        make_head=head if has_head else None,
    )


def _joins(builder: Builder, config: Config, layers: list[str], last_prefix: str) -> MakeJoin:
    def join(sublayer: int, placement: Placement) -> HyperJoin:
        if sublayer == 2 * len(layers):
            return HyperJoin(builder, config, f"{last_prefix}hc_head", f"{last_prefix}norm", placement, is_last=True)
        name, kind = layers[sublayer // 2], ("attn", "ffn")[sublayer % 2]
        return HyperJoin(builder, config, f"{name}.hc_{kind}", f"{name}.{kind}_norm", placement, is_last=False)

    return join


def _stored_as(builder: Builder, kind: str) -> Builder:
    quantization = dataclasses.replace(builder.quantization, kind=kind, scale_suffix=".scale")
    return dataclasses.replace(builder, quantization=quantization)


def _is_four_bit(builder: Builder, config: Config, routed: SeparateExperts) -> bool:
    """The config says only FP8, and not every release with four-bit experts has `expert_dtype`."""
    if builder.quantization.kind != FP8 or builder.quantization.while_loading:
        return False
    if builder.weights.is_dummy:
        return config.get(str, "expert_dtype", default="fp4") == "fp4"
    return builder.weights.holds_bytes(f"{routed.sample_module}.weight")


def _angles(builder: Builder, config: Config, *, compressed: bool) -> Tensor:
    """Only layers that read the history stretch their positions, and they never correct the magnitude."""
    stretched = config.get(dict, "rope_scaling", default={}) | {"attention_factor": 1.0}
    rope = Config(
        {
            "max_position_embeddings": config.size("max_position_embeddings"),
            "rope_theta": config.get(float, "compress_rope_theta" if compressed else "rope_theta"),
            "rope_scaling": stretched if compressed else None,
        }
    )
    rotated, context = rotated_width(config), builder.limits.context_length
    return builder.shared(("rope", compressed), lambda: cos_sin_table(rope, rotated, context))
