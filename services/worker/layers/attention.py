"""Grouped-query attention with rotary positions."""

from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.weights import Cut, Dummy
from trunkline.worker.kernels.ops.attention import DecodeAttention, PrefillAttention, RopeStore
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, OutputLinear
from trunkline.worker.layers.rope import cos_sin_table
from trunkline.worker.parallel.communicator import Partial, Placement


class Attention:
    placement = Placement.OWN

    def __init__(
        self, builder: Builder, config: Config, name: str, *, head_norms: bool = False, scale: float | None = None
    ) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", default=heads)
        dim = config.size("head_dim", default=hidden // heads)
        if heads % kv_heads or dim % 2:
            raise StartupError(f"The model's {heads} heads of {dim} channels do not fit {kv_heads} key-value heads")
        bias = config.get(bool, "attention_bias", default=False)
        queries = builder.shares.dense(heads, "attention heads").times(dim)
        keys = builder.shares.kv_heads(kv_heads).times(dim)
        heads, kv_heads = queries.size // dim, keys.size // dim
        parts = [(f"{name}.q_proj", queries), (f"{name}.k_proj", keys), (f"{name}.v_proj", keys)]
        self._qkv = Linear(builder, Cut.whole(hidden), parts, bias=bias)
        self._output = OutputLinear(builder, f"{name}.o_proj", queries, hidden, bias=bias)
        self._norms = None
        if head_norms:
            self._norms = builder.weights.declare(2, dim, dummy=Dummy(1.0))
            builder.weights.read_into(self._norms[0], f"{name}.q_norm.weight")
            builder.weights.read_into(self._norms[1], f"{name}.k_norm.weight")
        builder.weights.ignore("rotary_emb.inv_freq")  # Old checkpoints store it.

        limits, scale = builder.limits, scale or dim**-0.5
        self._cache = builder.keep_rows(f"{name}.kv", kv_heads, 2, dim, shard_axis=0)
        self._cos_sin = builder.shared(("rope", dim), lambda: cos_sin_table(config, dim, limits.context_length))
        self._query, self._attended = builder.buffer("query", heads, dim), builder.buffer("attended", heads, dim)
        shapes = {"heads": heads, "kv_heads": kv_heads, "head_dim": dim, "page_tokens": limits.page_tokens}
        eps = config.get(float, "rms_norm_eps") if head_norms else None
        self._rope_store = builder.op(RopeStore, norm_eps=eps, **shapes)
        self._decode = builder.op(DecodeAttention, scale=scale, most_tokens=limits.sequences, **shapes)
        self._prefill = builder.op(PrefillAttention, scale=scale, **shapes)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        cache, query = batch.state[self._cache], self._query[: len(x)]
        rows = batch.rows(cache)
        self._rope_store(self._qkv(x), self._norms, self._cos_sin, batch.positions, rows, cache.pages, query)
        batch.per_sequence(self._attend)
        return self._output.partial(self._attended[: len(x)].flatten(1))

    def _attend(self, batch: Batch) -> None:
        cache, decodes = batch.state[self._cache], slice(batch.decodes)
        if batch.decodes:
            plan = batch.once(
                (self._decode, cache.pool),
                lambda: self._decode.plan(cache.page_table, batch.slots[decodes], batch.positions[decodes]),
            )
            self._decode(self._query[decodes], cache.pages, plan, self._attended[decodes])
        if batch.spans:
            plan = batch.once((self._prefill, cache.pool), lambda: self._prefill.plan(cache.page_table, batch.spans))
            spans = slice(batch.decodes, batch.decodes + sum(span.count for span in batch.spans))
            self._prefill(self._query[spans], cache.pages, plan, self._attended[spans])
