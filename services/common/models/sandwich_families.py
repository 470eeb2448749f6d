"""The configs of Muse Spark and Gemma 4, which have a norm both before and after each sublayer."""

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models import specs
from trunkline.common.models.config import Config
from trunkline.common.models.gqa_families import read_gqa
from trunkline.common.models.rope import NO_ROPE

_FULL, _SLIDING = "full_attention", "sliding_attention"


def muse_spark(config: Config) -> specs.ModelSpec:
    count, multiplier = len(specs.layer_indices(config)), config.positive("output_multiplier")
    usual = [_SLIDING if (count - 1 - index) % 4 else _FULL for index in range(count)]
    # transformers reads only whether a layer's theta is 0.
    thetas = config.get(list, "layer_rope_theta", default=[kind == _SLIDING for kind in usual])
    if len(thetas) < count:
        raise StartupError(f"layer_rope_theta in the model's config should have a value for all {count} layers")
    gqa = read_gqa(config.with_defaults(rope_theta=5e5))
    scale = gqa.scale * config.positive("qk_scale_factor")
    gqa = replace(gqa, scale=scale, qk_norm=True, qk_norm_weights=False, output_norm=True)
    moe = specs.MoeSpec(
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        dim=config.size("moe_intermediate_size"),
        scoring="sigmoid",
        routed_scale=config.positive("routed_scaling_factor", default=1.0),
        logit_scale=multiplier,
        latent_dim=config.size("moe_hidden_size"),
        output_eps=config.positive("post_norm_eps"),
    )
    kinds = specs.layer_types(config, usual, _SLIDING, _FULL)
    blocks = specs.layer_types(config, ["sparse"] * count, "dense", "sparse", key="mlp_layer_types")
    layers: list[specs.LayerSpec] = [
        (
            replace(gqa, window=_window(config, kind), rope=gqa.rope if theta else NO_ROPE),
            moe if block == "sparse" else specs.MlpSpec(config.size("intermediate_size")),
        )
        for kind, theta, block in zip(kinds, thetas, blocks, strict=False)
    ]
    return replace(
        specs.decoder_spec(config, layers),
        norm_offset=1.0,
        logit_scale=multiplier,
        logit_cap=config.positive("final_logit_softcapping"),
        post_norm_eps=moe.output_eps,
        residual_gate_temperature=config.positive("residual_gate_temperature"),
    )


def gemma4(config: Config) -> specs.ModelSpec:
    config = config.with_defaults(hidden_size_per_layer_input=256, tie_word_embeddings=True)
    config.expect("hidden_size_per_layer_input", 0)  # These two are E2B's and E4B's.
    config.expect("num_kv_shared_layers", 0)
    config.expect("hidden_activation", specs.GELU)
    config.expect("use_bidirectional_attention", "vision")
    if config.rope.get(str, "rope_type", default="default") != "default":  # It would lengthen the context, unscaled.
        raise StartupError("rope_type in the model's config should be given for each type of layer, in rope_parameters")
    mlp = specs.MlpSpec(config.size("intermediate_size"), activation=specs.GELU)
    block: specs.MlpSpec | specs.MoeSpec = mlp
    if config.get(bool, "enable_moe_block", default=False):
        experts, top_k, dim = map(config.size, ("num_experts", "top_k_experts", "moe_intermediate_size"))
        block = specs.MoeSpec(experts, top_k, dim, shared=mlp, activation=specs.GELU)
    usual = [_SLIDING if (index + 1) % 6 else _FULL for index in specs.layer_indices(config)]
    kinds = [*specs.layer_types(config, usual, _SLIDING, _FULL)[:-1], _FULL]  # transformers forces the last one.
    spec = specs.decoder_spec(config, [(_gemma_attention(config, *each), block) for each in enumerate(kinds)])
    cap = config.positive("final_logit_softcapping") if "final_logit_softcapping" in config else None
    return replace(spec, embedding_scale=spec.hidden_size**0.5, logit_cap=cap, post_norm_eps=spec.norm_eps)


def gemma4_unified(config: Config) -> specs.ModelSpec:
    """The 12B model. Its language model is a dense Gemma 4, whose config need not deny the small models' features."""
    return gemma4(config.replace({"hidden_size_per_layer_input": 0, "enable_moe_block": False}))


def _gemma_attention(config: Config, index: int, kind: str) -> specs.GqaSpec:
    keys_as_values = kind == _FULL and config.get(bool, "attention_k_eq_v", default=False)
    own = {}
    if "per_layer_config" in config:  # As transformers saves it, with the indices padded by zeros.
        by_layer = {key.lstrip("0") or "0": keys for key, keys in config.get(dict, "per_layer_config").items()}
        own = Config(by_layer).get(dict, str(index), default={})
    elif kind == _FULL:
        own = {"head_dim": config.size("global_head_dim", default=512)}
        if keys_as_values and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.size("num_global_key_value_heads")
    rope, turning = Config(config.rope.get(dict, kind)), 1.0
    if rope.values.get("rope_type") == "proportional":  # The frequencies are a whole head's, and the slow ones are 0.
        turning = min(rope.positive("partial_rotary_factor", default=1.0), 1.0)
        factor = rope.positive("factor", default=1.0)
        rope = rope.replace({"rope_type": "linear", "factor": factor, "partial_rotary_factor": None})
    gqa = read_gqa(config.replace(own | {"rope_parameters": rope.values}))
    return replace(
        gqa,
        rope=replace(gqa.rope, still_pairs=gqa.rope.dim // 2 - int(turning * gqa.rope.dim // 2)),
        scale=1.0,
        window=_window(config, kind),
        qk_norm=True,
        value_norm=True,
        keys_as_values=keys_as_values,
    )


def _window(config: Config, kind: str) -> int | None:
    return config.size("sliding_window") if kind == _SLIDING else None
