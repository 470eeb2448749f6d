"""Everything in a config that decides what a model computes. Layers are built from these, and read no config keys."""

import math
from collections.abc import Iterable

import msgspec

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.rope import RopeSpec, max_context

# The activations of MLPs and experts. The GELU is the tanh approximation, and the squared ReLU has no gate.
SILU, GELU, RELU2 = "silu", "gelu_pytorch_tanh", "relu2"


class IndexerSpec(msgspec.Struct, frozen=True):
    heads: int
    head_dim: int
    top_k: int
    interleaved: bool = False  # In MLA: RoPE rotates adjacent channels, not a channel of each half.
    shared: bool = False  # In MLA: the layer has no indexer of its own, and takes the previous layer's selection.
    group: int = 1  # It selects groups of this many tokens, and `top_k` counts those.
    # In GQA. If set, every token has a key, and each KV head selects its own groups, this many latest among them.
    local_groups: int = 0


class GqaSpec(msgspec.Struct, frozen=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    scale: float
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool = False  # An RMSNorm on each query head and key head.
    gated: bool = False  # q_proj has an output gate after each head's query.
    window: int | None = None
    sinks: bool = False
    cross_head_norm: bool = False  # One RMSNorm over all query heads together, and one over all key heads.
    indexer: IndexerSpec | None = None
    qk_norm_weights: bool = True
    value_norm: bool = False  # An RMSNorm without weights on each value head.
    keys_as_values: bool = False  # There is no v_proj: values come from k_proj too.
    output_norm: bool = False  # Each head's output gets an RMSNorm without weights, and then a gate from gate_proj.

    def __post_init__(self) -> None:
        if self.indexer and self.indexer.head_dim < self.rope.dim:
            raise StartupError(f"The model's indexer heads cannot hold its {self.rope.dim} rotated channels")


class MlaSpec(msgspec.Struct, frozen=True):
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int  # The channels of a query or key head that RoPE leaves alone.
    value_dim: int
    rope: RopeSpec
    scale: float
    indexer: IndexerSpec | None
    norm_eps: float = 1e-6  # Of the latents. In most families, as in transformers, rms_norm_eps does not apply.


class CompressedSpec(msgspec.Struct, frozen=True):
    heads: int
    head_dim: int
    q_rank: int
    output_groups: int
    output_rank: int
    window: int
    rope: RopeSpec
    ratio: int  # Tokens for each compressed KV cache entry. With 0 there is only the window.
    indexer: IndexerSpec | None  # With one, neighbouring entries also overlap.


class DeltaNetSpec(msgspec.Struct, frozen=True):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    ssm_dtype: str
    sigmoid_gate: bool = False  # Otherwise the output gate is a SiLU.
    decay_bound: float | None = None  # For a decay by key channel (KDA): the lowest log decay of one token.
    mamba: bool = False  # Mamba-2, whose groups are the key heads, and whose state size is `key_dim`.


class MlpSpec(msgspec.Struct, frozen=True):
    dim: int
    bias: bool = False
    swiglu_limit: float = math.inf
    swiglu_alpha: float = 1.0
    up_offset: float = 0.0
    activation: str = SILU


class MoeSpec(msgspec.Struct, frozen=True):
    experts: int
    top_k: int
    dim: int
    renormalize: bool = True
    scoring: str = "softmax"
    routed_scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    hashed: bool = False  # A table gives the experts of each token id.
    swiglu_limit: float = math.inf
    swiglu_alpha: float = 1.0
    up_offset: float = 0.0
    shared: MlpSpec | None = None
    shared_gate: bool = False
    activation: str = SILU
    logit_scale: float = 1.0  # Of the router.
    latent_dim: int | None = None  # The routed experts' inputs and outputs have this width, between two projections.
    output_eps: float | None = None  # If set, each expert's output gets an RMSNorm before its routing weight.

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise StartupError(f"The model's config picks {self.top_k} of only {self.experts} experts")
        groups, kept, (size, rest) = self.groups, self.kept_groups, divmod(self.experts, self.groups)
        if rest or kept > groups or kept * size < self.top_k or (kept < groups and size < 2):
            raise StartupError(
                f"The model's config cannot pick {self.top_k} of {self.experts} experts in {kept} of {groups} groups"
            )


class HyperConnectionSpec(msgspec.Struct, frozen=True):
    streams: int
    sinkhorn_rounds: int
    eps: float


class GatedStreamsSpec(msgspec.Struct, frozen=True):
    streams: int
    rank: int  # Of the projection that gives the gates.


class NgramSpec(msgspec.Struct, frozen=True):
    layer: int  # The embedding is added to this layer's input.
    longest: int  # N-grams have 2 to this many tokens.
    head_rows: tuple[int, ...]  # Each head hashes into its own range of the table.
    rows: int  # Of the whole table, with padding.
    dim: int
    conv_kernel: int
    eos: int


AttentionSpec = GqaSpec | MlaSpec | CompressedSpec | DeltaNetSpec
LayerSpec = tuple[AttentionSpec | None, MlpSpec | MoeSpec | None]  # In Nemotron, a layer has only one of the two.


class ModelSpec(msgspec.Struct, frozen=True):
    model_type: str
    vocab_size: int
    hidden_size: int
    max_context: int
    tied_embeddings: bool
    norm_eps: float
    layers: tuple[LayerSpec, ...]
    mtp_layers: tuple[LayerSpec, ...] = ()  # Those that a checkpoint may have. Only the first is used.
    mtp_reuses_selection: bool = False  # Later drafts attend to what the head's indexer selected for the first.
    hyper_connection: HyperConnectionSpec | GatedStreamsSpec | None = None
    ngram_embeddings: tuple[NgramSpec, ...] = ()
    norm_offset: float = 0.0  # Norms multiply by this plus their weight.
    embedding_scale: float = 1.0
    sublayer_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # Scaled logits are soft-capped at this by a tanh.
    post_norm_eps: float | None = None  # Of the norms of sublayers' outputs, in the families that have them.
    residual_gate_temperature: float | None = None

    @property
    def stage_values(self) -> int:
        """About how many values of a token pass between pipeline stages: a layer's input, and the residual."""
        return self.hidden_size * (1 + (self.hyper_connection.streams if self.hyper_connection else 1))


def in_groups(indexer: IndexerSpec, group: int) -> IndexerSpec:
    """From an indexer whose `top_k` counts tokens."""
    if indexer.top_k % group:
        raise StartupError(f"The model's indexer cannot select {indexer.top_k} tokens in groups of {group}")
    return msgspec.structs.replace(indexer, top_k=indexer.top_k // group, group=group)


def sublayer_count(layers: Iterable[LayerSpec]) -> int:
    return sum(part is not None for layer in layers for part in layer)


def layer_indices(config: Config) -> range:
    return range(config.size("num_hidden_layers", most=10_000))


def layer_types(config: Config, default: list[str], *known: str, key: str = "layer_types") -> list[str]:
    count, types = len(layer_indices(config)), config.get(list, key, default=default)
    if len(types) < count or any(kind not in known for kind in types[:count]):
        raise StartupError(f"{key} in the model's config should be {' or '.join(known)} for all {count} layers")
    return types[:count]


def decoder_spec(config: Config, layers: list[LayerSpec]) -> ModelSpec:
    """Reads the keys that all families share."""
    config.expect("hidden_act", "silu")
    return ModelSpec(
        model_type=config.get(str, "model_type"),
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_context=max_context(config),
        tied_embeddings=config.get(bool, "tie_word_embeddings", default=False),
        norm_eps=config.positive("rms_norm_eps"),
        layers=tuple(layers),
    )
