"""The configs of GLM-4.5 to 4.7 and GLM-5 to 5.3. Both have DeepSeek-V3's experts and MTP head."""

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.deepseek import read_indexer, read_mla, with_v3_experts
from trunkline.common.models.gqa_families import read_gqa
from trunkline.common.models.specs import ModelSpec, layer_indices, layer_types

_FULL, _SHARED = "full", "shared"


def glm4_moe(config: Config) -> ModelSpec:
    attention = read_gqa(config.with_defaults(partial_rotary_factor=0.5))
    qk_norm = config.get(bool, "use_qk_norm", default=False)
    return with_v3_experts(config, replace(attention, output_bias=False, qk_norm=qk_norm))


def glm_moe_dsa(config: Config) -> ModelSpec:
    """DeepSeek-V3.2's sparse attention. From GLM-5.2 on, most layers share the selection of an earlier one."""
    config.expect("indexer_rope_interleave", True)
    indexer = replace(read_indexer(config), interleaved=True)
    attention = {kind: read_mla(config, replace(indexer, shared=kind == _SHARED)) for kind in (_FULL, _SHARED)}
    spec, kinds = with_v3_experts(config, attention[_FULL]), _indexer_types(config)
    return replace(
        spec,
        layers=tuple((attention[kind], mlp) for kind, (_, mlp) in zip(kinds, spec.layers, strict=True)),
        mtp_reuses_selection=config.get(bool, "index_share_for_mtp_iteration", default=False),
    )


def _indexer_types(config: Config) -> list[str]:
    """A config lists them, spells them as letters, or gives their period."""
    if isinstance(pattern := config.values.get("index_topk_pattern"), str):
        implied = [{"F": _FULL, "S": _SHARED}.get(letter, letter) for letter in pattern]
    else:
        period = config.size("index_topk_freq", default=1)
        leading = config.size("index_skip_topk_offset", default=2, least=0)
        periodic = [_SHARED if max(index + 1 - leading, 0) % period else _FULL for index in layer_indices(config)]
        implied = config.get(list, "index_topk_pattern", default=periodic)
    key = "index_topk_pattern" if pattern is not None and "indexer_types" not in config else "indexer_types"
    kinds = layer_types(config.replace({"index_topk_pattern": None}), implied, _FULL, _SHARED, key=key)
    if kinds[0] == _SHARED:
        raise StartupError(f"{key} in the model's config leaves the first layer without an indexer")
    return kinds
