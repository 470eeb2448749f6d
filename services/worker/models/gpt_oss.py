"""gpt-oss: attention with sinks, every other layer within a window, and experts with biases and a clamped SwiGLU."""

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.kernels.ops.moe import Activation
from trunkline.worker.layers.attention.gqa import Attention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import ExpertShape, MixtureOfExperts, SoftmaxRouter
from trunkline.worker.layers.moe.weights import AlternatingExperts
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.stack import Sublayer

_LAYER_TYPES = ["sliding_attention", "full_attention"]


def gpt_oss(builder: Builder, config: Config) -> Decoder:
    shape = ExpertShape(
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok", "experts_per_token"),
        hidden=config.size("hidden_size"),
        width=config.size("intermediate_size"),
        activation=Activation(
            limit=config.get(float, "swiglu_limit", default=7.0),
            sharpness=config.get(float, "swiglu_alpha", default=1.702),
            up_offset=1.0,
        ),
    )
    kinds = config.get(list, "layer_types", default=_LAYER_TYPES * config.size("num_hidden_layers"))

    def layer(index: int, name: str) -> tuple[Sublayer, Sublayer]:
        if index >= len(kinds) or kinds[index] not in _LAYER_TYPES:
            raise StartupError(f"layer_types in the model's config must give layer {index} {' or '.join(_LAYER_TYPES)}")
        window = config.size("sliding_window") if kinds[index] == "sliding_attention" else None
        attention = Attention(builder, config, f"{name}.self_attn", window=window, sinks=True)
        router = SoftmaxRouter(builder, f"{name}.mlp.router", shape, renormalize=True, bias=True)
        return attention, MixtureOfExperts(builder, index, shape, router, AlternatingExperts(f"{name}.mlp.experts"))

    return Decoder(builder, config, layer)
