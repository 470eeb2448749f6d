"""Reads this rank's shard of an adapter into host memory, in the layout of the GPU's slots."""

import functools
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.peft import MatrixPair, PeftAdapter, PeftConfig, read_adapter
from trunkline.worker.checkpoints.weights import Shard, Weights
from trunkline.worker.execution.lora.placement import Placed, Placer
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.lora import EXPERTS, LoraSlotWeights
from trunkline.worker.memory_limits import cgroup_limits

_HOST = torch.device("cpu")
_DUMMY_STD = 0.01  # Small, so that dummy adapters leave the routing as spread as it is.
_TOWERS = re.compile("visual|vision|audio|projector")  # With the modules that join them to the language model.


class HostMatrices(NamedTuple):
    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, rank, outputs]


HostAdapter = dict[LoraSlotWeights, HostMatrices]


def read_host_adapter(folder: Path, builder: Builder) -> HostAdapter:
    """Raises StartupError, with the cause, if the adapter does not fit."""
    adapter = read_adapter(folder, may_be_dummy=builder.weights.is_dummy)
    if adapter.stored is None:
        return _dummy(adapter.config, builder)
    weights, host = Weights(adapter.stored, builder.dtype, _HOST), {}
    placed = _placed(adapter, builder, weights)
    ranks = {gemm: _block_ranks(own) for gemm, own in placed.items()}
    for gemm, matrices in _allocate({gemm: sum(own.values()) for gemm, own in ranks.items()}, builder).items():
        host[gemm], sizes = matrices, list(ranks[gemm].values())
        blocks = dict(zip(ranks[gemm], zip(*(each.split(sizes, 1) for each in matrices), strict=True), strict=True))
        for each in placed[gemm]:
            (_read_by_head if each.target.by_head else _read_pair)(weights, each, *blocks[each.block])
    weights.load()
    for gemm, matrices in host.items():
        if not all(math.isfinite(bound) for each in matrices for bound in each.aminmax()):
            names = " or ".join({each.block: each.pair.module for each in placed[gemm]}.values())
            raise StartupError(f"The adapter's {names} has values that are not finite in {builder.dtype}")
    return host


def _placed(adapter: PeftAdapter, builder: Builder, weights: Weights) -> dict[LoraSlotWeights, list[Placed]]:
    placer, placed, seen = Placer(builder, adapter.config), defaultdict(list), dict[tuple[object, ...], str]()
    for pair in adapter.pairs:
        if _TOWERS.search(pair.module):
            if builder.vision:  # Otherwise no request has an image, and so no answer depends on these.
                weights.read(pair.b, tuple(map(Shard.whole, pair.b_shape)), functools.partial(_require_untrained, pair))
            continue
        for each in placer.place(pair):
            if (other := seen.setdefault((each.gemm, each.block, each.first), pair.module)) != pair.module:
                raise StartupError(f"The adapter's {other} and {pair.module} change the same weight")
            placed[each.gemm].append(each)
    return placed


def _require_untrained(pair: MatrixPair, b: Tensor) -> None:
    """Training on text leaves the vision tower's B at zero, though `target_modules` may have matched it."""
    if b.any():
        raise StartupError(
            f"The adapter changes {pair.module}, but LoRA cannot change the vision tower. With --language-model-only, "
            "it can serve text"
        )


def _block_ranks(placed: list[Placed]) -> dict[str, int]:
    ranks: dict[str, int] = {}
    for each in placed:
        ranks[each.block] = max(each.rank, ranks.get(each.block, 0))
    if sum(ranks.values()) > placed[0].gemm.op.rank:
        raise StartupError(f"The adapter has both fused and separate matrices for {placed[0].pair.module}")
    return ranks


def _allocate(ranks: dict[LoraSlotWeights, int], builder: Builder) -> HostAdapter:
    """For a GPU the memory is pinned, so that filling a slot does not stall the launch of steps."""
    shapes = {gemm: [(gemm.op.experts, r, n) for n in (gemm.op.inputs, gemm.op.outputs)] for gemm, r in ranks.items()}
    needed = sum(math.prod(shape) for pair in shapes.values() for shape in pair) * builder.dtype.itemsize
    free = min([psutil.virtual_memory().available, *(limit.available for limit in cgroup_limits())])
    # Every rank may be on this machine, and torch rounds pinned memory up to a power of two.
    if (needed := 2 * needed * builder.communicator.rank_info.layout.ranks) > free:
        raise StartupError(
            f"The adapter may need {needed / 1e9:.2f} GB of host memory, and {free / 1e9:.2f} GB is free"
        )
    zeros = functools.partial(torch.zeros, dtype=builder.dtype, pin_memory=builder.device.type == "cuda")
    return {gemm: HostMatrices(*map(zeros, pair)) for gemm, pair in shapes.items()}


def _read_pair(weights: Weights, placed: Placed, a: Tensor, b: Tensor) -> None:
    """In PEFT's stacks, an expert has consecutive rows of lora_A, but every `stored.total`-th column of lora_B."""
    stored, rank, pair = placed.stored, placed.rank, placed.pair
    own = slice(placed.first, placed.first + stored.size), slice(rank)

    def from_a(target: Tensor, shard: Shard, scale: float) -> None:
        def copy(part: Tensor) -> None:
            target.copy_(part.unflatten(0, (-1, rank)).float() * scale)

        weights.read(pair.a, (stored.times(rank), shard), copy)

    def from_b(target: Tensor, shard: Shard, scale: float) -> None:
        def copy(part: Tensor) -> None:
            target.copy_(part.unflatten(1, (rank, -1))[:, :, stored.span].permute(2, 1, 0).float() * scale)

        weights.read(pair.b, (shard, Shard.whole(stored.total * rank)), copy)

    if stored.size:
        read_inputs, read_outputs = (from_b, from_a) if placed.target.is_swapped else (from_a, from_b)
        read_inputs(a[own], placed.gemm.inputs, 1.0)
        for shard, place in placed.target.columns:
            read_outputs(b[own][:, :, place], shard, placed.scale)


def _read_by_head(weights: Weights, placed: Placed, a: Tensor, b: Tensor) -> None:
    """Every head gets all of lora_A, and some of its own rows of lora_B."""
    [(rows, place)], pair = placed.target.columns, placed.pair
    shared, own = (b, a) if placed.target.is_swapped else (a, b)

    def copy(part: Tensor) -> None:
        own.copy_(part.unflatten(0, (len(own), -1))[:, place].mT.float() * placed.scale)

    weights.read(pair.a, tuple(map(Shard.whole, pair.a_shape)), shared.copy_)
    weights.read(pair.b, (rows, Shard.whole(placed.rank)), copy)


def _dummy(config: PeftConfig, builder: Builder) -> HostAdapter:
    """Random matrices for the modules that the config lists, for benchmarks."""
    ranks, modules = defaultdict[LoraSlotWeights, int](int), config.target_modules
    for path, targets in builder.lora.linears.items():
        if isinstance(modules, str) or path.name.split(".")[-1] in modules:
            for linear in targets:
                ranks[linear.gemm] += config.rank(path.name)
    for target in builder.lora.experts.values():
        for name, gemm in ((f"mlp.{EXPERTS}.gate_up_proj", target.gate_up), (f"mlp.{EXPERTS}.down_proj", target.down)):
            if any(name.endswith(each) for each in config.target_parameters):
                ranks[gemm] = config.rank(name)
    lacks_experts = config.target_parameters and builder.expert_bytes and not builder.lora.experts
    if lacks_experts or not ranks or any(rank > gemm.op.rank for gemm, rank in ranks.items()):
        raise StartupError("The adapter's config does not fit --lora-target-modules and --max-lora-rank")
    host, generator = _allocate(ranks, builder), torch.Generator().manual_seed(0)
    for matrices in host.values():
        for each in matrices:  # One expert's are drawn for all, since drawing is slow.
            each.copy_(torch.randn(each.shape[1:], generator=generator) * _DUMMY_STD)
    return host
