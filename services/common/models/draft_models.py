"""The configs of separate draft models, EAGLE3 and DFlash, as their authors and as `speculators` publish them."""

import msgspec
from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.gqa_families import llama
from trunkline.common.models.specs import GqaSpec, ModelSpec, layer_indices, layer_types
from trunkline.common.settings.speculation import DFLASH, EAGLE3

_FULL, _SLIDING = "full_attention", "sliding_attention"
_EAGLE_LAYERS = "eagle_aux_hidden_state_layer_ids"


class DraftSpec(msgspec.Struct, frozen=True, kw_only=True):
    model: ModelSpec  # Its own layers.
    target_layers: tuple[int, ...]  # It reads the target's residual after each of these numbers of layers.
    draft_vocab_size: int  # The rows of its own LM head, if it has one.


class Eagle3Spec(DraftSpec, frozen=True, kw_only=True):
    norm_before_residual: bool
    norm_before_fc: bool  # One norm over the target's residuals together.
    fc_norm: bool  # A norm for each of them.
    norm_output: bool  # The next draft reads the state after the final norm.


class DFlashSpec(DraftSpec, frozen=True, kw_only=True):
    block_size: int  # The last known token, and the drafts.
    mask_token_id: int
    is_window_causal: bool  # In a layer with a sliding window, a block's tokens do not see the later ones.


def read_draft_spec(algorithm: str, published: Config, target: ModelSpec) -> DraftSpec:
    config = Config(published.values | published.get(dict, "transformer_layer_config", default={}))
    implied = DFLASH if "dflash_config" in config or "block_size" in config else EAGLE3
    if (kind := published.get(str, "speculators_model_type", default=implied).upper()) != algorithm:
        raise StartupError(f"its config is not that of {algorithm}" + (kind != EAGLE3) * f", but of {kind}")
    if "kv_lora_rank" in config:
        raise StartupError("draft models with MLA are not supported")
    if target.hyper_connection:
        raise StartupError("a separate draft model cannot read a model with several residual streams")
    model = _layers(config, target)
    spec = (_eagle3 if kind == EAGLE3 else _dflash)(config, model, len(target.layers))
    if not spec.target_layers or not all(1 <= count <= len(target.layers) for count in spec.target_layers):
        counts = ", ".join(map(str, spec.target_layers)) or "no"
        raise StartupError(f"it reads the residual after {counts} layers, and the model has {len(target.layers)}")
    return spec


def _layers(config: Config, target: ModelSpec) -> ModelSpec:
    spec = llama(config.with_defaults(model_type="llama"))
    widths = spec.hidden_size, config.size("target_hidden_size", default=spec.hidden_size)
    sizes = (
        *((width, target.hidden_size, "hidden_size") for width in widths),
        (spec.vocab_size, target.vocab_size, "vocab_size"),
    )
    for own, theirs, key in sizes:
        if own != theirs:
            raise StartupError(f"its {key} is {own}, and the model's is {theirs}")
    layers = []
    kinds = layer_types(config, [_FULL for _ in layer_indices(config)], _FULL, _SLIDING)
    for kind, (attention, mlp) in zip(kinds, spec.layers, strict=True):
        assert isinstance(attention, GqaSpec)
        window = config.size("sliding_window") if kind == _SLIDING else None
        layers.append((replace(attention, window=window, qk_norm=spec.model_type == "qwen3"), mlp))
    return replace(spec, layers=tuple(layers))


def _layer_ids(config: Config, key: str, offset: int) -> tuple[int, ...]:
    if not all(type(index) is int for index in config.get(list, key)):
        raise StartupError(f"{key} in its config should be a list of layers")
    return tuple(index + offset for index in config.get(list, key))


def _draft_vocab_size(config: Config, model: ModelSpec) -> int:
    return config.size("draft_vocab_size", default=model.vocab_size, most=model.vocab_size)


def _eagle3(config: Config, model: ModelSpec, count: int) -> Eagle3Spec:
    """Under `eagle_config`, layer ids mean the layers' outputs. At the top they mean their inputs."""
    nested = Config(config.get(dict, "eagle_config", default={}))
    config = Config(nested.values | config.values) if _EAGLE_LAYERS not in nested else config.replace(nested.values)
    config.expect("use_aux_hidden_state", True)
    layers = _layer_ids(config, _EAGLE_LAYERS, _EAGLE_LAYERS in nested) if _EAGLE_LAYERS in config else None
    norms = "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"
    return Eagle3Spec(
        model=model,
        target_layers=(2, count // 2, count - 3) if layers is None else layers,
        draft_vocab_size=_draft_vocab_size(config, model),
        **{key: config.get(bool, key, default=False) for key in norms},
    )


def _dflash(config: Config, model: ModelSpec, count: int) -> DFlashSpec:
    """`target_layer_ids` mean the layers' outputs, and `aux_hidden_state_layer_ids` their inputs."""
    config = Config(config.values | Config(config.get(dict, "dflash_config", default={})).values)
    config.expect("sample_from_anchor", False)
    key = "aux_hidden_state_layer_ids" if "aux_hidden_state_layer_ids" in config else "target_layer_ids"
    return DFlashSpec(
        model=model,
        target_layers=_layer_ids(config, key, key == "target_layer_ids"),
        draft_vocab_size=_draft_vocab_size(config, model),
        block_size=config.size("block_size", least=2),
        mask_token_id=config.size("mask_token_id", least=0, most=model.vocab_size - 1),
        is_window_causal=not config.get(bool, "sliding_window_non_causal", default=False),
    )
