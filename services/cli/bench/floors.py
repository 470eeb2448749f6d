"""Roofline bounds (floors) on a step's time, from the model's config and the device's bandwidth and FLOP/s."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trunkline.cli.bench.weight_bytes import bytes_per_weight
from trunkline.cli.errors import CommandError
from trunkline.common import model_files
from trunkline.common.errors import StartupError
from trunkline.common.models import specs
from trunkline.common.models.config import read_config
from trunkline.common.models.families import read_quantization_config, read_spec

_BF16_BYTES, _FLOAT32_BYTES = 2, 4


class _CacheRead(NamedTuple):
    """One layer's attention, or its indexer, over one kind of KV cache entry."""

    entry_dim: int
    multiplications: int  # For one token and one entry.
    most_entries: float = math.inf
    tokens_per_entry: int = 1

    def entries(self, context: float) -> float:
        return min(self.most_entries, context / self.tokens_per_entry)


@dataclass
class ModelShape:
    """What a step reads and computes. Weights are counted over all layers."""

    vocab_size: int
    head_weights: int
    bytes_per_weight: tuple[float, float]  # Dense and expert. The LM head is bfloat16.
    experts: int = 0
    experts_per_token: int = 0
    dense_weights: int = 0  # Attention projections, dense MLPs and shared experts.
    expert_weights: int = 0  # One expert in each layer that has experts.
    bf16_weights: int = 0  # Routers, and whatever else a quantised model leaves unquantised.
    float32_weights: int = 0
    cache_reads: list[_CacheRead] = field(default_factory=list)
    state_bytes: int = 0  # What a step both reads and writes for a sequence.
    cache_value_bytes: int = _BF16_BYTES

    @classmethod
    def load(cls, path_or_repo: str, overrides: dict[str, Any] | None = None) -> "ModelShape":
        folder = model_files.locate(path_or_repo, None, weights=False)
        try:
            config = read_config(folder, overrides or {})
            spec, sizes = read_spec(config), bytes_per_weight(read_quantization_config(folder, config))
        except StartupError as error:
            raise CommandError(f"cannot use {folder / 'config.json'}: {error}") from error
        return cls.of(spec, sizes)

    @classmethod
    def of(cls, spec: specs.ModelSpec, bytes_per_weight: tuple[float, float] = (2.0, 2.0)) -> "ModelShape":
        hidden = spec.hidden_size
        shape = cls(spec.vocab_size, hidden * spec.vocab_size, bytes_per_weight)
        for attention, mlp in spec.layers:
            if attention:
                shape._add_attention(hidden, attention)
            if mlp:
                shape._add_mlp(hidden, mlp)
        joins = 2 * len(spec.layers)
        match spec.hyper_connection:
            case specs.HyperConnectionSpec(streams=streams):
                shape.float32_weights = streams * hidden * (joins * (2 + streams) * streams + streams)
            case specs.GatedStreamsSpec(streams=streams, rank=rank):
                shape.bf16_weights += streams * hidden * ((joins + 1) * 2 * rank + joins * streams)
                for ngrams in spec.ngram_embeddings:  # The table's rows are few, and are not on the device.
                    shape.bf16_weights += len(ngrams.head_rows) * ngrams.dim * (streams + 1) * hidden
        return shape

    def uniform_distinct_experts(self, tokens: float) -> float:
        """The experts of a layer that so many tokens reach, if each token picks at random."""
        return self.experts * (1 - (1 - self.experts_per_token / self.experts) ** tokens) if self.experts else 0

    @property
    def shared_weights(self) -> int:
        """Those of the layers that every token passes through."""
        return self.dense_weights + self.bf16_weights + self.float32_weights

    @property
    def weight_bytes(self) -> float:
        """Without the embedding."""
        return self._weight_bytes(self.experts)

    def cache_bytes(self, context: float) -> float:
        """What a token reads of the KV cache."""
        return self.cache_value_bytes * sum(read.entries(context) * read.entry_dim for read in self.cache_reads)

    def attention_multiplications(self, context: float) -> float:
        return sum(read.entries(context) * read.multiplications for read in self.cache_reads)

    def step_bytes(self, sequences: int, tokens: int, context: float) -> float:
        weights = self._weight_bytes(self.uniform_distinct_experts(tokens))
        return weights + sequences * (self.cache_bytes(context) + 2 * self.state_bytes)

    def _weight_bytes(self, experts: float) -> float:
        dense_bytes, expert_bytes = self.bytes_per_weight
        return (
            self.dense_weights * dense_bytes
            + experts * self.expert_weights * expert_bytes
            + (self.bf16_weights + self.head_weights) * _BF16_BYTES
            + self.float32_weights * _FLOAT32_BYTES
        )

    def step_flops(self, sequences: int, tokens: int, mean_context: float) -> float:
        weights = self.shared_weights + self.experts_per_token * self.expert_weights
        attention = self.attention_multiplications(mean_context)
        return 2 * (tokens * (weights + attention) + sequences * self.head_weights)

    def _add_mlp(self, hidden: int, spec: specs.MlpSpec | specs.MoeSpec) -> None:
        matrices = 2 if spec.activation == specs.RELU2 else 3
        if isinstance(spec, specs.MlpSpec):
            self.dense_weights += matrices * hidden * spec.dim
            return
        self.experts, self.experts_per_token = spec.experts, spec.top_k
        self.expert_weights += matrices * (spec.latent_dim or hidden) * spec.dim
        self.dense_weights += 2 * hidden * (spec.latent_dim or 0)
        self.bf16_weights += hidden * spec.experts
        if spec.shared:
            self._add_mlp(hidden, spec.shared)

    def _add_attention(self, hidden: int, spec: specs.AttentionSpec) -> None:
        match spec:
            case specs.GqaSpec():
                queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
                self.dense_weights += hidden * ((2 + spec.gated + spec.output_norm) * queries + 2 * keys)
                self.cache_reads.append(
                    _CacheRead(2 * keys, 2 * queries, spec.window or _selected_tokens(spec.indexer))
                )
                if indexer := spec.indexer:
                    dim, tokens_per_key = indexer.head_dim, 1 if indexer.local_groups else indexer.group
                    self.bf16_weights += hidden * (indexer.heads + 1) * dim
                    self.cache_reads.append(_CacheRead(dim, indexer.heads * dim, math.inf, tokens_per_key))
            case specs.DeltaNetSpec(key_dim=dim, value_heads=heads) if spec.decay_bound:
                self.bf16_weights += hidden * (4 * heads * dim + 2 * dim + heads) + 2 * heads * dim * dim
                self.state_bytes += heads * dim * dim * _FLOAT32_BYTES
            case specs.DeltaNetSpec():
                keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
                self.dense_weights += hidden * (2 * keys + 3 * values + (2 - spec.mamba) * spec.value_heads)
                self.state_bytes += spec.key_dim * values * _FLOAT32_BYTES
            case specs.MlaSpec(heads=heads, indexer=indexer):
                entry, query, value = spec.kv_rank + spec.rope.dim, spec.nope_dim + spec.rope.dim, spec.value_dim
                self.dense_weights += hidden * (spec.q_rank + entry + heads * value)
                self.dense_weights += heads * (spec.q_rank * query + spec.kv_rank * (spec.nope_dim + value))
                # The arithmetic is that of expanded keys and values, which is less than that of absorbed ones.
                self.cache_reads.append(_CacheRead(entry, heads * (query + value), _selected_tokens(indexer)))
                if indexer and not indexer.shared:
                    self.dense_weights += hidden * indexer.head_dim * (2 if indexer.group > 1 else 1)
                    self._add_indexer(hidden, indexer, spec.q_rank, indexer.group)
            case specs.CompressedSpec(head_dim=dim, indexer=indexer):
                queries, rank = spec.heads * dim, spec.output_rank
                self.dense_weights += hidden * (spec.q_rank + dim + spec.output_groups * rank)
                self.dense_weights += queries * (spec.q_rank + rank)
                self.cache_reads.append(_CacheRead(dim, 2 * queries, spec.window))
                if spec.ratio:
                    most = indexer.top_k if indexer else math.inf
                    self.cache_reads.append(_CacheRead(dim, 2 * queries, most, spec.ratio))
                    compressor_inputs = 4 * (dim + indexer.head_dim) if indexer else 2 * dim
                    self.bf16_weights += hidden * compressor_inputs
                    self.state_bytes += compressor_inputs * _FLOAT32_BYTES
                if indexer:
                    self._add_indexer(hidden, indexer, spec.q_rank, spec.ratio)

    def _add_indexer(self, hidden: int, spec: specs.IndexerSpec, q_rank: int, tokens_per_entry: int) -> None:
        self.dense_weights += q_rank * spec.heads * spec.head_dim
        self.bf16_weights += hidden * spec.heads
        self.cache_reads.append(_CacheRead(spec.head_dim, spec.heads * spec.head_dim, math.inf, tokens_per_entry))


def _selected_tokens(indexer: specs.IndexerSpec | None) -> float:
    return indexer.top_k * indexer.group if indexer else math.inf


@dataclass(frozen=True)
class Floors:
    model: ModelShape
    terabytes_per_second: float
    teraflops: float | None
    attention_teraflops: float | None = None  # If it differs from the GEMMs' rate, as with FP8 weights.

    def decode_step_seconds(self, batch: int, context: float) -> float:
        return self._seconds(batch, batch, context, context)

    def prefill_seconds(self, batch: int, prompt: int) -> float | None:
        """None without the device's FLOP/s, since a prefill is compute-bound."""
        if self.teraflops is None:
            return None
        return self._seconds(batch, batch * prompt, prompt, prompt / 2)

    def _seconds(self, sequences: int, tokens: int, context: float, mean_context: float) -> float:
        moving, computing = self.model.step_bytes(sequences, tokens, context) / self.terabytes_per_second, 0.0
        if self.teraflops:
            attention = 2 * tokens * self.model.attention_multiplications(mean_context)
            gemms = self.model.step_flops(sequences, tokens, mean_context) - attention
            computing = gemms / self.teraflops + attention / (self.attention_teraflops or self.teraflops)
        return max(moving, computing) / 1e12
