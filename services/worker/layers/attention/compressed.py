"""Attention over a window of tokens, and over rows that each stand for a group of earlier ones."""

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.mla import LatentAttention
from trunkline.worker.kernels.ops.mla_inputs import Compress, GroupedLinear
from trunkline.worker.kernels.ops.packed_rows import RowType
from trunkline.worker.layers.attention.indexer import Indexer, KeptRows, Rotation, rotated_width, row_type, step_plan
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, OutputLinear
from trunkline.worker.layers.matrices import read_rows
from trunkline.worker.layers.side_stream import side_by_side
from trunkline.worker.parallel.communicator import Partial, Placement


class CompressedAttention:
    placement = Placement.OWN

    def __init__(
        self, builder: Builder, config: Config, name: str, cos_sin: Tensor, *, ratio: int, sparse: bool
    ) -> None:
        """With a `ratio` of 0 there is only the window. If `sparse`, groups overlap and an indexer picks among them."""
        config.expect("attention_bias", False)
        config.expect("num_key_value_heads", 1)
        hidden, eps = config.size("hidden_size"), config.get(float, "rms_norm_eps")
        rank, width, window = config.size("q_lora_rank"), config.size("head_dim"), config.size("sliding_window")
        all_heads, all_groups = config.size("num_attention_heads"), config.size("o_groups")
        if all_heads % all_groups:
            raise StartupError(f"The model's {all_heads} heads do not fit {all_groups} output groups")
        groups, group_rank = builder.shares.dense(all_groups, "groups of attention heads"), config.size("o_lora_rank")
        heads, rotated = groups.times(all_heads // all_groups), rotated_width(config, width)

        self._latent_widths = [rank, width]
        latents = [(f"{name}.wq_a", Shard.whole(rank)), (f"{name}.wkv", Shard.whole(width))]
        self._latents = Linear(builder, Shard.whole(hidden), latents)
        self._query_norm = Rotation(builder, cos_sin, f"{name}.q_norm", width=rank, normed=rank, eps=eps)
        kind = row_type(builder, width, rotated)
        self._row = Rotation(
            builder, cos_sin, f"{name}.kv_norm", row_type=kind, width=width, normed=width, eps=eps, rotated=rotated
        )
        self._recent = KeptRows(builder, f"{name}.recent", width, kind, window=window)
        self._compressor = (
            _Compressor(builder, config, name, cos_sin, width, kind, ratio, overlaps=sparse) if ratio else None
        )
        self._indexer = _GroupIndexer(builder, config, f"{name}.indexer", cos_sin, ratio) if sparse else None
        self._compressors = [self._compressor] if self._compressor else []
        queries, head_weights = [(f"{name}.wq_b", heads.times(width))], []
        if self._indexer:
            self._compressors.append(self._indexer.keys)
            queries.append(self._indexer.query_rows)
            head_weights.append(self._indexer.head_weight_rows)
        self._queries, self._cos_sin = Linear(builder, Shard.whole(rank), queries), cos_sin
        if self._compressors:
            parts = [part for compressor in self._compressors for part in compressor.input_rows] + head_weights
            self._compressor_inputs = Linear(
                builder, Shard.whole(hidden), parts, quantizable=False, out_dtype=torch.float32
            )

        self._sinks = builder.weights.declare(heads.size, dummy=Dummy(), dtype=torch.float32)
        builder.weights.read_into(self._sinks, f"{name}.attn_sink", heads)
        self._attend = builder.op(
            LatentAttention,
            heads=heads.size,
            width=width,
            value_width=width,
            row_type=kind,
            scale=width**-0.5,
            window=window,
            has_history=bool(ratio),
            tokens_per_row=ratio or 1,
            top_k=self._indexer.top_k if self._indexer else None,
            has_sinks=True,
            rotated=rotated,
            eps=eps,
        )
        columns = all_heads // all_groups * width
        format, self._group_matrix = read_rows(builder, f"{name}.wo_a", groups.times(group_rank), columns)
        self._narrow = builder.op(
            GroupedLinear, format=format, groups=groups.size, rows=group_rank, columns=columns, used=range(group_rank)
        )
        self._output = OutputLinear(builder, f"{name}.wo_b", groups.times(group_rank), hidden)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        history = chosen = None
        if self._compressor:
            queries, head_weights = side_by_side(x, lambda: self._project(x, batch), lambda: self._compress(x, batch))
            history = self._compressor.rows(batch)
        else:
            queries = self._project(x, batch)
        heads, width = self._attend.heads, self._attend.width
        if self._indexer:
            chosen = self._indexer(queries[:, heads * width :], head_weights, batch)
        query, plan = queries[:, : heads * width].unflatten(1, (heads, width)), step_plan(self._attend, batch)
        attended = self._attend(query, self._recent(batch), history, chosen, self._sinks, plan, self._cos_sin)
        grouped = attended.view(len(x), self._narrow.groups, -1)
        return self._output.partial(self._narrow(grouped, self._group_matrix).flatten(1))

    def _project(self, x: Tensor, batch: Batch) -> Tensor:
        """Stores the tokens' rows. Returns the attention's queries, and beside them the indexer's."""
        latent, row = self._latents(x).split(self._latent_widths, dim=1)
        self._row.store(row, batch, self._recent(batch))
        return self._queries(self._query_norm(latent, batch))

    def _compress(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the columns that no compressor takes, which are the indexer's head weights."""
        rest = self._compressor_inputs(x)
        for compressor in self._compressors:
            compressor(rest[:, : compressor.input_width], batch)
            rest = rest[:, compressor.input_width :]
        return rest


class _Compressor:
    """Its inputs are kept in a window, so a group may span steps, and a prefix hit needs nothing special."""

    def __init__(
        self,
        builder: Builder,
        config: Config,
        owner: str,
        cos_sin: Tensor,
        width: int,
        kind: RowType,
        ratio: int,
        *,
        overlaps: bool,
    ) -> None:
        name, channels, weights = f"{owner}.compressor", (1 + overlaps) * width, builder.weights
        self.input_rows = [(f"{name}.{part}", Shard.whole(channels)) for part in ("wkv", "wgate")]
        self.input_width = 2 * channels
        self._gate_bias = weights.declare(ratio, channels, dummy=Dummy(), dtype=torch.float32)
        weights.read_into(self._gate_bias, f"{name}.ape")
        self._gain, self._cos_sin = weights.read_vector(f"{name}.norm.weight", width, dummy=1.0), cos_sin
        self._compress = builder.op(
            Compress,
            width=width,
            ratio=ratio,
            overlaps=overlaps,
            rotated=rotated_width(config, width),
            eps=config.get(float, "rms_norm_eps"),
            row_type=kind,
        )
        self._inputs = KeptRows(builder, f"{name}.inputs", 2 * channels, torch.float32, window=self._compress.reach)
        self.rows = KeptRows(builder, f"{name}.rows", width, kind, tokens_per_row=ratio)

    def __call__(self, inputs: Tensor, batch: Batch) -> None:
        weights = self._gate_bias, self._gain, self._cos_sin
        self._compress(inputs, self._inputs(batch), *weights, batch.slots, batch.positions, self.rows(batch))


class _GroupIndexer(Indexer):
    """Its keys come from a narrow compressor of its own."""

    def __init__(self, builder: Builder, config: Config, name: str, cos_sin: Tensor, ratio: int) -> None:
        super().__init__(builder, config, name, tokens_per_row=ratio)
        self.keys = _Compressor(builder, config, name, cos_sin, self.width, self.key_type, ratio, overlaps=True)
        self._rope = Rotation(builder, cos_sin, heads=self.heads, width=self.width, rotated=rotated_width(config))

    def __call__(self, query: Tensor, head_weights: Tensor, batch: Batch) -> Tensor:
        query = self._rope(query, batch).unflatten(1, (self.heads, self.width))
        return self.select(query, head_weights, self.keys.rows(batch), batch)
