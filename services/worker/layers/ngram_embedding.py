"""Qwen3.8-Flash-Next's per-layer embedding (PLE): hashed n-grams pick rows of a table, for the residual streams.

The latest token ids and the convolution's inputs are kept in a window, so drafts and prefix hits need nothing special.
"""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.models.specs import NgramSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.gated_streams import GatedStreams, InjectNorm
from trunkline.worker.kernels.ops.ngram_embedding import NgramInject, NgramLookup, NgramTable
from trunkline.worker.layers.attention.gated_delta_net import read_convolution
from trunkline.worker.layers.attention.indexer import PagedCache
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear

_DUMMY_MULTIPLIER = 2**33 + 1


class NgramEmbedding:
    def __init__(self, builder: Builder, spec: NgramSpec, name: str) -> None:
        assert builder.spec.hyper_connection
        weights, hidden, streams = builder.weights, builder.hidden, builder.spec.hyper_connection.streams
        table, width = f"{name}.ple_embedding.ngram_embedding", hidden.times(streams)
        numbered = itertools.takewhile(weights.has, (f"{table}.shard_{index}.weight" for index in itertools.count()))
        self._table = weights.host_table((spec.rows, spec.dim), [*numbered] or [f"{table}.weight"])
        self._hashing = self._read_hashing(builder, spec, f"{name}.ple_embedding")
        self._look_up = builder.op(
            NgramLookup,
            longest=spec.longest,
            heads_per_length=len(spec.head_rows) // (spec.longest - 1),
            dim=spec.dim,
            eos=spec.eos,
            table_dtype=self._table.dtype,
        )
        outputs = [(f"{name}.key_proj", width), (f"{name}.value_proj", hidden)]
        self._project = Linear(builder, Shard.whole(len(spec.head_rows) * spec.dim), outputs, quantizable=False)

        shapes: dict[str, Any] = {"dim": hidden.size, "streams": streams, "eps": builder.spec.norm_eps}
        self._norm = builder.op(InjectNorm, **shapes)
        self._inject = builder.op(NgramInject, taps=spec.conv_kernel, dilation=spec.longest, **shapes)
        norms = [f"{name}.norm_{role}" for role in ("key", "conv", "query")]
        self._norms = builder.norm_weights(norms, width.size).unflatten(1, (streams, -1))
        self._convolution = read_convolution(builder, [(f"{name}.conv1d", width)], spec.conv_kernel)
        window = max((spec.conv_kernel - 1) * spec.longest + 1, spec.longest)
        self._history = PagedCache(builder, f"{name}.token_ids", 1, torch.int32, window=window)
        self._inputs = PagedCache(builder, f"{name}.inputs", width.size, builder.dtype, window=window)

    def __call__(self, x: Tensor, streams: GatedStreams, batch: Batch) -> None:
        """Adds a sublayer's output to the streams, and then the embedding."""
        table, places = NgramTable(self._table.rows, *self._hashing), (batch.slots, batch.positions)
        projected = self._project(self._look_up(batch.token_ids, self._history(batch), table, *places))
        queries = self._norm(x, streams, self._norms[2])
        self._inject(
            projected, queries, self._norms[:2], self._convolution, self._inputs(batch), *places, streams.values
        )

    def _read_hashing(self, builder: Builder, spec: NgramSpec, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """The rest of an `NgramTable`."""
        weights, stored_scale = builder.weights, f"{name}.ngram_embedding.weight_scale"
        if self._table.dtype.itemsize == 1 or weights.has(stored_scale):
            scale = weights.parameter(stored_scale, 1, dummy=1.0)
        else:
            scale = builder.shared("one", lambda: torch.ones(1))
        multipliers = weights.declare(spec.longest, dummy=Dummy(_DUMMY_MULTIPLIER), dtype=torch.int64)
        weights.read_into(multipliers, f"{name}.layer_multipliers")
        ranges = [[*spec.head_rows], [0, *itertools.accumulate(spec.head_rows[:-1])]]
        for stored, implied in zip(("vocab_sizes", "offsets"), ranges, strict=True):
            check = functools.partial(_require_equal, tensor := f"{name}.ngram_heads_{stored}", implied)
            weights.read(tensor, (Shard.whole(len(implied)),), check)
        return scale, multipliers, builder.shared(spec, lambda: torch.tensor(ranges))


def _require_equal(name: str, implied: list[int], stored: Tensor) -> None:
    if stored.is_floating_point() or stored.tolist() != implied:
        raise StartupError(f"{name} differs from what the config implies")
