"""The gated delta net: linear attention whose heads each keep a matrix that every token decays, corrects and reads."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.weights import Cut, Dummy
from trunkline.worker.kernels.ops.delta_net import DeltaDecode, DeltaPrefill, DeltaWeights
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, OutputLinear
from trunkline.worker.parallel.communicator import Partial, Placement

_MEMORY_DTYPES = ("float32", "bfloat16", "float16")


class GatedDeltaNet:
    placement = Placement.OWN

    def __init__(self, builder: Builder, config: Config, name: str, *, grouped: bool) -> None:
        """`grouped`: the checkpoint has two input projections, ordered by key head, instead of four flat ones."""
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
        self._project_ba = Linear(builder, Cut.whole(hidden), ba, quantizable=False)
        self._project_qkvz = Linear(builder, Cut.whole(hidden), qkvz)
        self._output = OutputLinear(builder, f"{name}.out_proj", groups.times(v), hidden)
        self._weights = _read_weights(builder, name, _flat(groups, q, k, v), taps, groups.times(members), value_dim)

        shapes: dict[str, Any] = {"key_heads": groups.size, "heads": groups.size * members, "taps": taps}
        shapes |= {"key_dim": key_dim, "value_dim": value_dim, "memory_dtype": _memory_dtype(builder, config)}
        shapes |= {"eps": config.get(float, "rms_norm_eps")}
        self._decode = decode = builder.op(DeltaDecode, most_tokens=builder.limits.sequences, **shapes)
        self._prefill = builder.op(DeltaPrefill, **shapes)
        self._history = builder.keep_block(f"{name}.history", *decode.history_shape, dtype=builder.dtype, shard_axis=0)
        self._memory = builder.keep_block(f"{name}.S", *decode.memory_shape, dtype=decode.memory_dtype, shard_axis=0)
        self._qkvz = builder.buffer("qkvz", groups.size * (q + k + v + z))
        self._ba, self._read = builder.buffer("ba", 2 * decode.heads), builder.buffer("read", groups.size * v)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        self._project_ba(x, self._ba[: len(x)])  # First, so that the large weight is fetched meanwhile.
        self._project_qkvz(x, self._qkvz[: len(x)])
        batch.per_sequence(self._advance)
        return self._output.partial(self._read[: len(x)])

    def _advance(self, batch: Batch) -> None:
        memory, decodes = batch.state[self._memory], batch.decodes
        inputs = self._qkvz, self._ba, self._weights, batch.state[self._history].pages, memory.pages
        if certain := decodes // (1 + batch.drafts):
            plan = batch.once(DeltaDecode, lambda: self._decode.plan(memory.page_table, batch.slots[:certain]))
            self._decode(*inputs, plan, self._read)
            if batch.drafts:
                self._try_drafts(batch, plan)
        if batch.spans:
            plan = batch.once(DeltaPrefill, lambda: self._prefill.plan(memory.page_table, batch.spans, decodes))
            self._prefill(*inputs, plan, self._read)

    def _try_drafts(self, batch: Batch, blocks: Tensor) -> None:
        """On a copy of the states. The accepted drafts run again on the real ones, so nothing has to be undone."""
        count, rows = len(blocks), slice(len(blocks), batch.decodes)
        copies = [batch.state[name].pages[blocks] for name in (self._history, self._memory)]
        own = batch.once("own blocks", lambda: torch.arange(count, dtype=blocks.dtype, device=blocks.device))
        rounds = [*zip(self._qkvz[rows].clone().split(count), self._ba[rows].clone().split(count), strict=True)]
        for (qkvz, ba), out in zip(rounds, self._read[rows].split(count), strict=True):
            self._decode(qkvz, ba, self._weights, copies[0], copies[1], own, out)
        batch.commits.append(functools.partial(self._commit, batch, rounds))

    def _commit(self, batch: Batch, rounds: list[tuple[Tensor, Tensor]], slots: Tensor) -> None:
        history, memory = batch.state[self._history], batch.state[self._memory]
        plans = batch.once("accepted blocks", lambda: [self._decode.plan(memory.page_table, each) for each in slots])
        for (qkvz, ba), plan in zip(rounds, plans, strict=True):
            self._decode(qkvz, ba, self._weights, history.pages, memory.pages, plan, self._read)


def _flat(groups: Cut, *widths: int) -> list[Cut]:
    """A rank's rows of a matrix that holds one part for all key heads, then the next. `widths` are per key head."""
    starts, total = itertools.accumulate(widths, initial=0), groups.total * sum(widths)
    return [
        Cut(total, groups.total * start + groups.start * width, groups.size * width)
        for start, width in zip(starts, widths, strict=False)
    ]


def _by_group(groups: Cut, *widths: int) -> list[Cut]:
    """The same rows in the same order, of a matrix that holds all parts for one key head, then for the next."""
    starts, period = itertools.accumulate(widths, initial=0), sum(widths)
    return [
        Cut(groups.total * period, group * period + start, width)
        for start, width in zip(starts, widths, strict=False)
        for group in range(groups.total)[groups.span]
    ]


def _parts(module: str, cuts: list[Cut]) -> list[tuple[str, Cut]]:
    return [(module, cut) for cut in cuts]


def _read_weights(builder: Builder, name: str, qkv: list[Cut], taps: int, heads: Cut, value_dim: int) -> DeltaWeights:
    weights, sizes = builder.weights, [cut.size for cut in qkv]
    convolution = weights.declare(taps, sum(sizes), dummy=Dummy(std=taps**-0.5))
    for part, cut in zip(convolution.T.split(sizes), qkv, strict=True):
        weights.read_into(part, f"{name}.conv1d.weight", cut, Cut.whole(1), Cut.whole(taps))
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
