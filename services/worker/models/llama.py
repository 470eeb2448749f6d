"""Llama: grouped-query attention and a SwiGLU feed-forward block."""

from trunkline.worker.checkpoints.config import Config
from trunkline.worker.layers.attention.gqa import Attention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import FeedForward
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.stack import Sublayer


def llama(builder: Builder, config: Config) -> Decoder:
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    bias = config.get(bool, "mlp_bias", default=False)

    def layer(index: int, name: str) -> tuple[Sublayer, Sublayer]:
        attention = Attention(builder, config, f"{name}.self_attn")
        return attention, FeedForward(builder, f"{name}.mlp", hidden, width, bias=bias)

    return Decoder(builder, config, layer)
