"""The ways that checkpoints store a layer's experts. In memory they are two stacks."""

import functools
from typing import NamedTuple

from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.shard_loaders import copy_stored
from trunkline.worker.checkpoints.weights import Shard, Weights
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import MLP_MODULES
from trunkline.worker.quantization.base import Matrix, StoredMatrix, Target, WeightFormat, find_tensor
from trunkline.worker.quantization.fp4 import MXFP4
from trunkline.worker.quantization.unquantized import PLAIN


class ExpertStacks(NamedTuple):
    format: WeightFormat
    experts: Shard
    dim: Shard
    hidden: Shard
    gate_up: Matrix
    down: Matrix
    gated: bool = True

    def targets(self) -> tuple[Target, ...]:
        """Where the gate (if there is one), up and down matrices go."""
        if not self.gated:
            return functools.partial(getattr, self.gate_up), functools.partial(getattr, self.down)
        return (
            lambda field: getattr(self.gate_up, field)[:, 0::2],
            lambda field: getattr(self.gate_up, field)[:, 1::2],
            functools.partial(getattr, self.down),
        )


class SeparateExperts:
    """A module for each matrix of each expert."""

    has_bias = False

    def __init__(self, prefix: str, parts: tuple[str, ...] = MLP_MODULES) -> None:
        self.prefix, self.parts = prefix, parts
        self.sample_modules = [f"{prefix}.0.{part}" for part in parts]

    def read(self, weights: Weights, stacks: ExpertStacks) -> None:
        shapes = [(stacks.dim, stacks.hidden)] * (1 + stacks.gated) + [(stacks.hidden, stacks.dim)]
        local, targets = range(stacks.experts.total)[stacks.experts.span], stacks.targets()
        for expert in range(stacks.experts.total):
            for name, (rows, inputs), target in zip(self.parts, shapes, targets, strict=True):
                module, shard = f"{self.prefix}.{expert}.{name}", rows if expert in local else rows._replace(size=0)
                stacks.format.read(StoredMatrix(weights, module, shard, inputs, target, expert - local.start))


class StackedExperts:
    """Two tensors: [experts, gate rows then up rows, hidden] and [experts, hidden, dim]."""

    has_bias = False

    def __init__(self, gate_up: str, down: str) -> None:
        self.gate_up, self.down = gate_up, down
        self.sample_modules = [gate_up, down]

    def read(self, weights: Weights, stacks: ExpertStacks) -> None:
        (total, start, size), targets = stacks.dim, stacks.targets()
        rows = (1 + stacks.gated) * total
        parts = [(self.gate_up, Shard(rows, first + start, size), stacks.hidden) for first in range(0, rows, total)]
        parts.append((self.down, stacks.hidden, stacks.dim))
        for local, expert in enumerate(range(stacks.experts.total)[stacks.experts.span]):
            position = (Shard(stacks.experts.total, expert, 1),)
            for part, target in zip(parts, targets, strict=True):
                stacks.format.read(StoredMatrix(weights, *part, target, local, position))


class AlternatingExperts:
    """gpt-oss: stacked, with biases, and with gate and up alternating. In MXFP4 blocks, or else transposed."""

    has_bias = True

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.sample_modules = [f"{prefix}.gate_up_proj"]

    def read(self, weights: Weights, stacks: ExpertStacks) -> None:
        experts, kind = stacks.experts, stacks.format.kind
        if kind not in (PLAIN, MXFP4):
            raise StartupError(f"This model's experts can be MXFP4 or unquantised, but not {kind.upper()}")
        for name, matrix, rows, inputs in (
            (f"{self.prefix}.gate_up_proj", stacks.gate_up, stacks.dim.times(2), stacks.hidden),
            (f"{self.prefix}.down_proj", stacks.down, stacks.hidden, stacks.dim),
        ):
            assert matrix.bias is not None
            # One expert at a time, because the loader fetches every byte between the first and the last of a shard.
            for local in range(experts.size):
                expert = Shard(experts.total, experts.start + local, 1)
                if kind == MXFP4:
                    assert matrix.scales is not None
                    blocks = inputs.over(stacks.format.block)
                    weights.read_into(matrix.values[local], f"{name}_blocks", expert, rows, blocks, Shard.whole(16))
                    weights.read_into(matrix.scales[local], f"{name}_scales", expert, rows, blocks)
                else:
                    weights.read_into(matrix.values[local].T, name, expert, inputs, rows)
            # Ranks that split an expert have their results summed, so only the first keeps the bias of down_proj.
            keep = functools.partial(_copy_times, matrix.bias, inputs.start == 0)
            weights.read(f"{name}_bias", (experts, rows), keep)


def _copy_times(target: Tensor, factor: int, stored: Tensor) -> None:
    copy_stored(target, stored * factor)


ExpertStorage = SeparateExperts | StackedExperts | AlternatingExperts


def expert_format(builder: Builder, storage: ExpertStorage) -> WeightFormat:
    """One kernel runs all of a layer's experts, so they have one format."""
    first, *others = (builder.quantization.format_of(builder.weights, module) for module in storage.sample_modules)
    if any(format != first for format in others):
        raise StartupError(f"{', '.join(storage.sample_modules)} do not have one weight format, which is not supported")
    return first


def usual_experts(weights: Weights, prefix: str, *, stacked: bool = False, gated: bool = True) -> ExpertStorage:
    """Either of transformers' forms. `stacked` tells which one the family's publisher uses."""
    first = f"{prefix}.gate_up_proj" if gated else f"{prefix}.up_proj"
    if find_tensor(weights, first, "", "_packed") or (stacked and weights.is_dummy):
        return StackedExperts(first, f"{prefix}.down_proj")
    return SeparateExperts(prefix, MLP_MODULES[not gated :])
