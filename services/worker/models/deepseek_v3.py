"""DeepSeek-V3 and R1: latent attention, and experts that are picked from a few groups, beside a shared one.

V3.2 adds an indexer to each layer, which picks the tokens that attention reads.
"""

from trunkline.worker.checkpoints.config import Config
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.kernels.ops.scored_route import SIGMOID
from trunkline.worker.layers.attention.mla import MultiHeadLatentAttention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import FeedForward
from trunkline.worker.layers.moe.layer import ExpertShape, MixtureOfExperts
from trunkline.worker.layers.moe.routers import ScoredRouter
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.models.decoder import Decoder, one_layer
from trunkline.worker.models.draft_head import JoinedMtpInput, MtpInput
from trunkline.worker.models.stack import Stack, Sublayer


def deepseek_v3(builder: Builder, config: Config) -> Decoder:
    return _decoder(builder, config, sparse=False)


def deepseek_v32(builder: Builder, config: Config) -> Decoder:
    return _decoder(builder, config, sparse=True)


def _decoder(builder: Builder, config: Config, *, sparse: bool) -> Decoder:
    config.expect("moe_layer_freq", 1)
    layers = config.size("num_hidden_layers")
    for extra in range(config.get(int, "num_nextn_predict_layers", default=1)):
        builder.weights.ignore(f"model.layers.{layers + extra}.")
    mtp = f"model.layers.{layers}"
    shape = ExpertShape(
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        hidden=config.size("hidden_size"),
        width=config.size("moe_intermediate_size"),
    )

    def feed_forward(index: int, name: str) -> Sublayer:
        if index < config.get(int, "first_k_dense_replace"):
            return FeedForward(builder, name, shape.hidden, config.size("intermediate_size"))
        router = ScoredRouter(builder, config, f"{name}.gate", shape, SIGMOID, "e_score_correction_bias", hashed=False)
        routed = usual_experts(builder, f"{name}.experts")
        shared = FeedForward(
            builder, f"{name}.shared_experts", shape.hidden, config.size("n_shared_experts") * shape.width
        )
        return MixtureOfExperts(builder, index, shape, router, routed, shared)

    def layer(index: int, name: str) -> tuple[Sublayer, Sublayer]:
        attention = MultiHeadLatentAttention(builder, config, f"{name}.self_attn", sparse=sparse)
        return attention, feed_forward(index, f"{name}.mlp")

    def head(norm: AddNorm) -> tuple[MtpInput, Stack]:
        inlet = JoinedMtpInput(builder, norm, f"{mtp}.enorm", f"{mtp}.hnorm", f"{mtp}.eh_proj")
        return inlet, one_layer(builder, shape.hidden, mtp, layer(layers, mtp), f"{mtp}.shared_head.norm")

    has_head = builder.weights.is_dummy or builder.weights.has(f"{mtp}.eh_proj.weight")
    return Decoder(builder, config, layer, make_head=head if has_head else None)
