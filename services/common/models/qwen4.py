"""The config of Qwen3.8-Flash-Next."""

import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models import specs
from trunkline.common.models.config import Config
from trunkline.common.models.gqa_families import qwen3_next


def qwen4_exp(config: Config) -> specs.ModelSpec:
    """Qwen3.5-MoE, with an indexer in each attention layer, gated residual streams and n-gram embeddings."""
    config.expect("indexer_kv_heads", 1)
    config.expect("mtp_use_dedicated_embeddings", False)
    sigmoid_gate = config.values.get("output_gate_type") == "sigmoid"
    spec = qwen3_next(_as_qwen3_5(config.replace({"output_gate_type": None}) if sigmoid_gate else config))
    heads, dim, budget = map(config.size, ("indexer_n_heads", "indexer_head_dim", "indexer_budget"))
    indexer = specs.in_groups(specs.IndexerSpec(heads, dim, budget), config.size("indexer_compress_ratio"))

    def changed(attention: specs.AttentionSpec, mlp: specs.MlpSpec | specs.MoeSpec) -> specs.LayerSpec:
        if isinstance(attention, specs.GqaSpec):
            return replace(attention, indexer=indexer), mlp
        return replace(attention, sigmoid_gate=sigmoid_gate), mlp

    return replace(
        spec,
        layers=tuple(itertools.starmap(changed, spec.layers)),
        mtp_layers=tuple(itertools.starmap(changed, spec.mtp_layers)),
        mtp_reuses_selection=config.get(bool, "index_share_for_mtp_iteration", default=True),
        hyper_connection=specs.GatedStreamsSpec(config.size("hc_count", least=2), config.size("hc_lowrank")),
        ngram_embeddings=tuple(_ngram_embeddings(config)),
    )


def _as_qwen3_5(config: Config) -> Config:
    """transformers saves the sparse layers under another name than they are published with."""
    kinds = config.get(list, "layer_types", default=[])
    kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
    return config.replace({"layer_types": kinds or None})


def _ngram_embeddings(config: Config) -> Iterator[specs.NgramSpec]:
    count, numbers = len(specs.layer_indices(config)), config.get(list, "ple_layer_ids", default=[])
    if any(type(number) is not int or not 1 <= number <= count for number in numbers):
        raise StartupError(f"ple_layer_ids in the model's config should count from 1 to {count}, but has {numbers}")
    if not numbers:
        return
    longest = config.size("ngram_size", least=2, most=16)
    heads = (longest - 1) * config.size("heads_per_ngram", most=64)
    dim, rest = divmod(width := config.size("ple_embed_dim", "hidden_size"), heads)
    if rest:
        raise StartupError(f"The model's n-gram embedding of {width} channels does not fit {heads} heads")
    # The hashes depend on the language model's own EOS, whatever a wrapper's config stops at.
    own = Config(config.get(dict, "text_config", default={}))
    if not (eos := own.token_ids("eos_token_id") or config.token_ids("eos_token_id")):
        raise StartupError("The model's config has no eos_token_id, at which n-grams end")
    primes = _primes(config.size("ngram_vocab_size_base", most=2**32))
    multiple = config.size("make_ngram_vocab_size_divisible_by")
    for number in sorted(set(numbers)):
        head_rows = tuple(itertools.islice(primes, heads))
        rows = -(-sum(head_rows) // multiple) * multiple
        yield specs.NgramSpec(number - 1, longest, head_rows, rows, dim, config.size("ple_conv_kernel_size"), eos[0])


def _primes(start: int) -> Iterator[int]:
    return (n for n in itertools.count(max(start, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
