"""Qwen3: Llama with an RMSNorm on each query and key head. Qwen3-MoE has experts for its feed-forward blocks."""

from collections.abc import Callable

from trunkline.worker.checkpoints.config import Config
from trunkline.worker.layers.attention.gqa import Attention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import FeedForward
from trunkline.worker.layers.moe.layer import ExpertShape, MixtureOfExperts, SoftmaxRouter
from trunkline.worker.layers.moe.weights import usual_experts
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.stack import Sublayer


def _dense_block(builder: Builder, config: Config, name: str) -> Sublayer:
    return FeedForward(builder, name, config.size("hidden_size"), config.size("intermediate_size"))


def _decoder(builder: Builder, config: Config, feed_forward: Callable[[int, str], Sublayer]) -> Decoder:
    config.expect("use_sliding_window", False)

    def layer(index: int, name: str) -> tuple[Sublayer, Sublayer]:
        return Attention(builder, config, f"{name}.self_attn", head_norms=True), feed_forward(index, f"{name}.mlp")

    return Decoder(builder, config, layer)


def qwen3(builder: Builder, config: Config) -> Decoder:
    return _decoder(builder, config, lambda _, name: _dense_block(builder, config, name))


def qwen3_moe(builder: Builder, config: Config) -> Decoder:
    shape = ExpertShape(
        experts=config.size("num_experts", "num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        hidden=config.size("hidden_size"),
        width=config.size("moe_intermediate_size"),
    )
    renormalize = config.get(bool, "norm_topk_prob", default=False)
    dense_layers = config.get(list, "mlp_only_layers", default=[])
    period = config.size("decoder_sparse_step", default=1)

    def feed_forward(index: int, name: str) -> Sublayer:
        if index in dense_layers or (index + 1) % period:
            return _dense_block(builder, config, name)
        router = SoftmaxRouter(builder, f"{name}.gate", shape, renormalize=renormalize)
        return MixtureOfExperts(builder, index, shape, router, usual_experts(builder, f"{name}.experts"))

    return _decoder(builder, config, feed_forward)
