"""The gated delta net: linear attention with a conv state and, per head, an SSM state with a journal of updates."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trunkline.common.models.specs import DeltaNetSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.gated_delta_net import (
    DeltaDecode,
    DeltaDrafts,
    DeltaPrefill,
    DeltaStates,
    DeltaWeights,
    DraftUpdates,
)
from trunkline.worker.layers.batch import Batch, PagedTensor
from trunkline.worker.layers.builder import Builder, RecurrentDrafts
from trunkline.worker.layers.linear import Linear, Outputs, RowParallelLinear
from trunkline.worker.parallel.communicator import Partial, Placement
from trunkline.worker.state import RecurrentState


class DeltaRule:
    """The states and the kernels. A subclass projects into `_qkvz` and `_ba`, and out of `_attended`."""

    placement = Placement.OWN

    def __init__(
        self, builder: Builder, spec: DeltaNetSpec, name: str, peers: list[str], groups: Shard, weights: DeltaWeights
    ) -> None:
        """`peers` is from `delta_nets`, and `groups` are this rank's key heads."""
        self._weights, members = weights, spec.value_heads // spec.key_heads
        shapes: dict[str, Any] = {"key_heads": groups.size, "heads": groups.size * members, "taps": spec.conv_kernel}
        shapes |= {"key_dim": spec.key_dim, "value_dim": spec.value_dim, "eps": builder.spec.norm_eps}
        shapes |= {"sigmoid_gate": spec.sigmoid_gate, "decay_bound": spec.decay_bound, "mamba": spec.mamba}
        shapes |= {"ssm_dtype": getattr(torch, builder.limits.mamba_ssm_dtype or spec.ssm_dtype)}
        self._decode = decode = builder.op(DeltaDecode, max_tokens=builder.limits.sequences, **shapes)
        self._prefill = builder.op(DeltaPrefill, **shapes)
        self._name, self._peers = name, peers
        state_shapes = decode.conv_shape, decode.ssm_shape, decode.journal_shape
        dtypes = builder.dtype, decode.ssm_dtype, torch.float32
        for entry, shape, dtype in zip(_entries(name), state_shapes, dtypes, strict=True):
            builder.declare_state(RecurrentState, dtype, name=entry, shape=shape, shard_axis=0)
        if sequences := builder.limits.drafting_sequences:
            self._drafts = builder.op(DeltaDrafts, max_tokens=sequences, steps=1 + builder.limits.drafts, **shapes)
            inputs, updates = ((len(peers), *shape) for shape in self._drafts.draft_shapes(sequences))
            self._pending = DraftUpdates(
                builder.shared("draft inputs", lambda: torch.zeros(inputs, dtype=builder.dtype, device=builder.device)),
                builder.shared("draft updates", lambda: torch.zeros(updates, device=builder.device)),
            )
            builder.recurrent_drafts = RecurrentDrafts(self._pending, self._commit_slots)
        self._qkvz, self._ba = map(builder.buffer, ("qkvz", "ba"), decode.input_dims)
        self._attended = builder.buffer("read", decode.heads * spec.value_dim)

    def _attend(self, batch: Batch) -> None:
        entries, decodes = [batch.state[entry] for entry in _entries(self._name)], batch.decodes
        page_table = entries[0].page_table
        inputs = self._qkvz, self._ba, self._weights, DeltaStates(*(entry.pages for entry in entries))
        if sequences := decodes // (1 + batch.drafts):
            page_ids = batch.once(DeltaDecode, lambda: self._decode.plan(page_table, batch.slots[:sequences]))
            if batch.drafts:
                index = self._peers.index(self._name)
                self._drafts(*inputs, page_ids, self._attended, DraftUpdates(*(each[index] for each in self._pending)))
                if not index:
                    batch.commits.append(functools.partial(self._commit_all, batch.state, page_ids))
            else:
                self._decode(*inputs, page_ids, self._attended)
        if batch.spans:
            plan = batch.once(DeltaPrefill, lambda: self._prefill.plan(page_table, batch.spans, decodes))
            self._prefill(*inputs, plan, self._attended)

    def _commit_slots(self, state: Mapping[str, PagedTensor], slots: Tensor, counts: Tensor) -> None:
        self._commit_all(state, self._decode.plan(state[_entries(self._name)[0]].page_table, slots), counts)

    def _commit_all(self, state: Mapping[str, PagedTensor], page_ids: Tensor, counts: Tensor) -> None:
        kinds = zip(*map(_entries, self._peers), strict=True)
        layers = DeltaStates(*(_stacked_view([state[entry].pages for entry in kind]) for kind in kinds))
        self._drafts.commit(layers, page_ids, self._pending, counts)


class GatedDeltaNet(DeltaRule):
    def __init__(self, builder: Builder, spec: DeltaNetSpec, name: str, peers: list[str], *, grouped: bool) -> None:
        """`grouped`: the checkpoint has two input projections, ordered by key head, instead of four flat ones."""
        key_heads, heads, key_dim, value_dim = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim
        groups, members = builder.sharding.tp_shard(key_heads, "linear key heads"), heads // key_heads
        q = k = key_dim
        v = z = members * value_dim
        qkv = flat_parts(groups, q, k, v)
        if grouped:
            qkvz = _by_group(f"{name}.in_proj_qkvz", groups, q, k, v, z)
            ba = _by_group(f"{name}.in_proj_ba", groups, members, members)
        else:
            qkvz = [*((f"{name}.in_proj_qkv", shard) for shard in qkv), (f"{name}.in_proj_z", groups.times(z))]
            ba = [(f"{name}.in_proj_{gate}", groups.times(members)) for gate in "ba"]
        self._project_ba = Linear(builder, builder.hidden, ba, quantizable=False)
        self._project_qkvz = Linear(builder, builder.hidden, qkvz)
        self._output = RowParallelLinear(builder, f"{name}.out_proj", groups.times(v))
        weights = _read_weights(builder, name, qkv, spec.conv_kernel, groups.times(members), value_dim)
        super().__init__(builder, spec, name, peers, groups, weights)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        self._project_ba(x, self._ba[: len(x)])  # First, so that the large weight is prefetched meanwhile.
        self._project_qkvz(x, self._qkvz[: len(x)])
        batch.run_eagerly(self._attend)
        return self._output.partial(self._attended[: len(x)])


def delta_nets(builder: Builder, prefix: str, module: str) -> list[str]:
    """The names of those that this rank builds, in order."""
    indices = (index for index in builder.layers if isinstance(builder.spec.layers[index][0], DeltaNetSpec))
    return [f"{prefix}layers.{index}.{module}" for index in indices]


def _entries(name: str) -> tuple[str, str, str]:
    return f"{name}.history", f"{name}.S", f"{name}.journal"  # KV transfers use these names; "history" is conv state.


def _stacked_view(layers: list[Tensor]) -> Tensor:
    """The cache lays a sequence's states side by side, so those of layers of one kind are evenly spaced."""
    first = layers[0]
    spacing = (layers[-1].storage_offset() - first.storage_offset()) // max(len(layers) - 1, 1)
    stacked = first.as_strided((len(layers), *first.shape), (spacing, *first.stride()))
    assert [layer.data_ptr() for layer in stacked] == [layer.data_ptr() for layer in layers]
    return stacked


def flat_parts(groups: Shard, *dims: int) -> list[Shard]:
    """A rank's rows of a matrix that holds one part for all key heads, then the next. `dims` are per key head."""
    starts, total = itertools.accumulate(dims, initial=0), groups.total * sum(dims)
    return [
        Shard(total, groups.total * start + groups.start * dim, groups.size * dim)
        for start, dim in zip(starts, dims, strict=False)
    ]


def _by_group(module: str, groups: Shard, *dims: int) -> Outputs:
    """The same rows in the same order, of a matrix that holds all parts for one key head, then for the next."""
    starts, period = itertools.accumulate(dims, initial=0), sum(dims)
    return [
        (module, Shard(groups.total * period, group * period + start, dim))
        for start, dim in zip(starts, dims, strict=False)
        for group in range(groups.total)[groups.span]
    ]


def read_convolution(builder: Builder, parts: Outputs, taps: int) -> Tensor:
    """[taps, channels], from depthwise convolutions."""
    sizes = [shard.size for _, shard in parts]
    convolution = builder.weights.declare(taps, sum(sizes), dummy=Dummy(std=taps**-0.5))
    for target, (module, shard) in zip(convolution.T.split(sizes), parts, strict=True):
        builder.weights.read_into(target, f"{module}.weight", shard, Shard.whole(1), Shard.whole(taps))
    return convolution


def _read_weights(
    builder: Builder, name: str, qkv: list[Shard], taps: int, heads: Shard, value_dim: int
) -> DeltaWeights:
    weights, convolution = builder.weights, read_convolution(builder, [(f"{name}.conv1d", each) for each in qkv], taps)
    rates = weights.declare(2, heads.size, dummy=Dummy(-1.0, 1.0), dtype=torch.float32)
    weights.read_into(rates[0], f"{name}.A_log", heads)
    weights.read_into(rates[1], f"{name}.dt_bias", heads)
    return DeltaWeights(convolution, rates, weights.parameter(f"{name}.norm.weight", value_dim, dummy=1.0))
