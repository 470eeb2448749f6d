"""GraniteMoE: Llama with experts, and a multiplier each for embeddings, attention scores, sublayers and logits."""

from trunkline.worker.checkpoints.config import Config
from trunkline.worker.layers.attention.gqa import Attention
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.moe.layer import ExpertShape, MixtureOfExperts, SoftmaxRouter
from trunkline.worker.layers.moe.weights import StackedExperts, usual_experts
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.stack import Sublayer


def granite_moe(builder: Builder, config: Config) -> Decoder:
    shape = ExpertShape(
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        hidden=config.size("hidden_size"),
        width=config.size("intermediate_size"),
    )

    def multiplier(key: str) -> float:
        return config.get(float, key, default=1.0)

    def layer(index: int, name: str) -> tuple[Sublayer, Sublayer]:
        attention = Attention(builder, config, f"{name}.self_attn", scale=multiplier("attention_multiplier"))
        moe = f"{name}.block_sparse_moe"
        if builder.weights.has(f"{moe}.router.weight"):  # Saved under transformers' in-memory names.
            router_name, experts = f"{moe}.router", usual_experts(builder, f"{moe}.experts")
        else:
            router_name = f"{moe}.router.layer"
            experts = StackedExperts(f"{moe}.input_linear.weight", f"{moe}.output_linear.weight")
        router = SoftmaxRouter(builder, router_name, shape, renormalize=True)
        return attention, MixtureOfExperts(builder, index, shape, router, experts)

    return Decoder(
        builder,
        config,
        layer,
        embedding_scale=multiplier("embedding_multiplier"),
        sublayer_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )
