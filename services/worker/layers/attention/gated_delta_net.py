"""The gated delta net: linear attention whose heads each keep a matrix that every token decays, corrects and reads."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.gated_delta_net import (
    DeltaDecode,
    DeltaDrafts,
    DeltaPrefill,
    DeltaStates,
    DeltaTrail,
    DeltaWeights,
)
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, OutputLinear
from trunkline.worker.parallel.communicator import Partial, Placement

_MEMORY_DTYPES = ("float32", "bfloat16", "float16")


class GatedDeltaNet:
    placement = Placement.OWN

    def __init__(self, builder: Builder, config: Config, name: str, peers: list[str], *, grouped: bool) -> None:
        """`peers` names all the model's delta nets, in order.

        `grouped`: the checkpoint has two input projections, ordered by key head, instead of four flat ones.
        """
        hidden, taps = config.size("hidden_size"), config.size("linear_conv_kernel_dim")
        key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
        key_dim, value_dim = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
        if heads % key_heads:
            raise StartupError(f"The model's {heads} linear value heads do not fit {key_heads} key heads")
        groups, members = builder.shares.dense(key_heads, "linear key heads"), heads // key_heads
        q = k = key_dim
        v = z = members * value_dim
        if grouped:
            qkvz = _parts(f"{name}.in_proj_qkvz", _by_group(groups, q, k, v, z))
            ba = _parts(f"{name}.in_proj_ba", _by_group(groups, members, members))
        else:
            qkvz = [*_parts(f"{name}.in_proj_qkv", _flat(groups, q, k, v)), (f"{name}.in_proj_z", groups.times(z))]
            ba = [(f"{name}.in_proj_{gate}", groups.times(members)) for gate in "ba"]
        self._project_ba = Linear(builder, Shard.whole(hidden), ba, quantizable=False)
        self._project_qkvz = Linear(builder, Shard.whole(hidden), qkvz)
        self._output = OutputLinear(builder, f"{name}.out_proj", groups.times(v), hidden)
        self._weights = _read_weights(builder, name, _flat(groups, q, k, v), taps, groups.times(members), value_dim)

        shapes: dict[str, Any] = {"key_heads": groups.size, "heads": groups.size * members, "taps": taps}
        shapes |= {"key_dim": key_dim, "value_dim": value_dim, "memory_dtype": _memory_dtype(builder, config)}
        shapes |= {"eps": config.get(float, "rms_norm_eps")}
        self._decode = decode = builder.op(DeltaDecode, most_tokens=builder.limits.sequences, **shapes)
        self._prefill = builder.op(DeltaPrefill, **shapes)
        self._name, self._peers = name, peers
        state_shapes = decode.history_shape, decode.memory_shape, decode.journal_shape
        dtypes = builder.dtype, decode.memory_dtype, torch.float32
        for entry, shape, dtype in zip(_entries(name), state_shapes, dtypes, strict=True):
            builder.keep_block(entry, *shape, dtype=dtype, shard_axis=0, is_optional=entry.endswith(".journal"))
        if sequences := builder.limits.drafting_sequences:
            self._drafts = builder.op(DeltaDrafts, most_tokens=sequences, rounds=1 + builder.limits.drafts, **shapes)
            inputs, updates = ((len(peers), *shape) for shape in self._drafts.trail_shapes(sequences))
            self._trails = DeltaTrail(
                builder.shared("trail inputs", lambda: torch.zeros(inputs, dtype=builder.dtype, device=builder.device)),
                builder.shared("trail updates", lambda: torch.zeros(updates, device=builder.device)),
            )
        self._qkvz = builder.buffer("qkvz", groups.size * (q + k + v + z))
        self._ba, self._read = builder.buffer("ba", 2 * decode.heads), builder.buffer("read", groups.size * v)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        self._project_ba(x, self._ba[: len(x)])  # First, so that the large weight is fetched meanwhile.
        self._project_qkvz(x, self._qkvz[: len(x)])
        batch.per_sequence(self._advance)
        return self._output.partial(self._read[: len(x)])

    def _advance(self, batch: Batch) -> None:
        entries, decodes = [batch.state[entry] for entry in _entries(self._name)], batch.decodes
        page_table = entries[0].page_table
        inputs = self._qkvz, self._ba, self._weights, DeltaStates(*(entry.pages for entry in entries))
        if sequences := decodes // (1 + batch.drafts):
            blocks = batch.once(DeltaDecode, lambda: self._decode.plan(page_table, batch.slots[:sequences]))
            if batch.drafts:
                index = self._peers.index(self._name)
                self._drafts(*inputs, blocks, self._read, DeltaTrail(*(each[index] for each in self._trails)))
                if not index:
                    batch.commits.append(functools.partial(self._commit_all, batch, blocks))
            else:
                self._decode(*inputs, blocks, self._read)
        if batch.spans:
            plan = batch.once(DeltaPrefill, lambda: self._prefill.plan(page_table, batch.spans, decodes))
            self._prefill(*inputs, plan, self._read)

    def _commit_all(self, batch: Batch, blocks: Tensor, counts: Tensor) -> None:
        kinds = zip(*map(_entries, self._peers), strict=True)
        layers = DeltaStates(*(_stacked_view([batch.state[entry].pages for entry in kind]) for kind in kinds))
        self._drafts.commit(layers, blocks, self._trails, counts)


def _entries(name: str) -> tuple[str, str, str]:
    return f"{name}.history", f"{name}.S", f"{name}.journal"


def _stacked_view(layers: list[Tensor]) -> Tensor:
    """The cache lays a sequence's blocks side by side, so those of like layers are evenly spaced."""
    first = layers[0]
    spacing = (layers[-1].storage_offset() - first.storage_offset()) // max(len(layers) - 1, 1)
    stacked = first.as_strided((len(layers), *first.shape), (spacing, *first.stride()))
    assert [layer.data_ptr() for layer in stacked] == [layer.data_ptr() for layer in layers]
    return stacked


def _flat(groups: Shard, *widths: int) -> list[Shard]:
    """A rank's rows of a matrix that holds one part for all key heads, then the next. `widths` are per key head."""
    starts, total = itertools.accumulate(widths, initial=0), groups.total * sum(widths)
    return [
        Shard(total, groups.total * start + groups.start * width, groups.size * width)
        for start, width in zip(starts, widths, strict=False)
    ]


def _by_group(groups: Shard, *widths: int) -> list[Shard]:
    """The same rows in the same order, of a matrix that holds all parts for one key head, then for the next."""
    starts, period = itertools.accumulate(widths, initial=0), sum(widths)
    return [
        Shard(groups.total * period, group * period + start, width)
        for start, width in zip(starts, widths, strict=False)
        for group in range(groups.total)[groups.span]
    ]


def _parts(module: str, cuts: list[Shard]) -> list[tuple[str, Shard]]:
    return [(module, cut) for cut in cuts]


def _read_weights(
    builder: Builder, name: str, qkv: list[Shard], taps: int, heads: Shard, value_dim: int
) -> DeltaWeights:
    weights, sizes = builder.weights, [cut.size for cut in qkv]
    convolution = weights.declare(taps, sum(sizes), dummy=Dummy(std=taps**-0.5))
    for part, cut in zip(convolution.T.split(sizes), qkv, strict=True):
        weights.read_into(part, f"{name}.conv1d.weight", cut, Shard.whole(1), Shard.whole(taps))
    rates = weights.declare(2, heads.size, dummy=Dummy(-1.0, 1.0), dtype=torch.float32)
    weights.read_into(rates[0], f"{name}.A_log", heads)
    weights.read_into(rates[1], f"{name}.dt_bias", heads)
    gain = weights.declare(value_dim, dummy=Dummy(1.0), dtype=torch.float32)
    return DeltaWeights(convolution, rates, weights.read_into(gain, f"{name}.norm.weight"))


def _memory_dtype(builder: Builder, config: Config) -> torch.dtype:
    name = builder.limits.mamba_ssm_dtype or config.get(str, "mamba_ssm_dtype", default="float32")
    if name not in _MEMORY_DTYPES:
        raise StartupError(
            f"The model's config has mamba_ssm_dtype={name!r}; {', '.join(_MEMORY_DTYPES)} are supported"
        )
    return getattr(torch, name)
