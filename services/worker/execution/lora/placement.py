"""Matches an adapter's matrices to the model's GEMMs, and refuses those that do not fit."""

import re
from typing import NamedTuple

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.peft import MatrixPair, PeftConfig
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.lora import (
    ALL_MODULES,
    EXPERTS,
    Columns,
    ExpertTarget,
    LinearTarget,
    LoraSlotWeights,
    ModulePath,
    module_path,
    unfused_names,
)

# PEFT wraps the module once for each stack that it changes, so the name does not say which stack this is.
_FUSED_EXPERTS = re.compile(r"(?:.+\.)?experts((?:\.base_layer)*)")
_ONE_EXPERT = re.compile(r"(?:.+\.)?experts\.(0|[1-9]\d{0,5})\.(\w+)")
_ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}


class Placed(NamedTuple):
    """A pair of stored matrices, and this rank's part of them."""

    pair: MatrixPair
    target: LinearTarget
    block: str  # The pairs of one block share a range of the GEMM's ranks, each for its own expert.
    rank: int
    scale: float
    stored: Shard = Shard.whole(1)  # Of the experts whose matrices the pair holds.
    first: int = 0  # The first of those, among this rank's experts.

    @property
    def gemm(self) -> LoraSlotWeights:
        return self.target.gemm


class Placer:
    def __init__(self, builder: Builder, config: PeftConfig) -> None:
        assert builder.limits.lora
        self._builder, self._config, self._limits = builder, config, builder.limits.lora

    def place(self, pair: MatrixPair) -> list[Placed]:
        """Empty if the module is another pipeline stage's."""
        path, builder = module_path(pair.module), self._builder
        if not path or path.layer >= len(builder.spec.layers):
            raise StartupError(f"The adapter changes {pair.module}, which is in none of the model's decoder layers")
        if path.layer not in builder.layers:
            return []
        fused, single = _FUSED_EXPERTS.fullmatch(path.name), _ONE_EXPERT.fullmatch(path.name)
        if (fused or single) and self._limits.not_on_experts:
            raise StartupError(f"The adapter changes experts, which does not work with {self._limits.not_on_experts}")
        if target := builder.lora.experts.get(path.layer):
            if fused:
                return [self._fused_experts(pair, target, is_inner=bool(fused[1]))]
            if single and (parts := _expert_parts(target).get(_ROLES.get(single[2], ""))):
                return [self._one_expert(pair, target.experts, int(single[1]), _ROLES[single[2]], parts)]
        elif (fused or single) and builder.expert_bytes and not {ALL_MODULES, EXPERTS} & {*self._limits.modules}:
            raise StartupError(
                f"The adapter changes {pair.module}, but the worker has no slots for experts. Start it with "
                f"--lora-target-modules {ALL_MODULES}, or add `{EXPERTS}` to that flag"
            )
        path = builder.lora.stored_paths.get(path, path)
        if linears := builder.lora.linears.get(path) or self._fused_gate_up(path):
            return [self._matrix(pair, path.name, linear) for linear in linears]
        raise StartupError(
            f"The adapter changes {pair.module}, which LoRA cannot change in this model with --lora-target-modules "
            + " ".join(self._limits.modules)
        )

    def _fused_gate_up(self, path: ModulePath) -> list[LinearTarget]:
        """transformers may fuse two modules that the checkpoint stores apart."""
        lora, parts = self._builder.lora, [path._replace(name=name) for name in unfused_names(path.name)]
        targets = [each for part in parts for each in lora.linears.get(lora.stored_paths.get(part, part), ())]
        if not len(parts) == len(targets) == 2:
            return []
        return [LinearTarget(targets[0].gemm, _concatenated(*(each.columns[0] for each in targets)))]

    def _matrix(self, pair: MatrixPair, block: str, target: LinearTarget) -> Placed:
        names = pair.module, f"{pair.module}.weight"  # The second, if it was one of `target_parameters`.
        rank = self._rank(pair, names, self._limits.rank)
        wanted = (rank, target.gemm.inputs.total), (target.columns[0].shard.total, rank)
        if (pair.a_shape, pair.b_shape) != wanted:
            raise _misfit(pair, f"rank {rank} in this model needs {wanted[0]} and {wanted[1]}")
        return Placed(pair, target, block, rank, self._config.scale(*names))

    def _one_expert(self, pair: MatrixPair, experts: Shard, expert: int, role: str, target: LinearTarget) -> Placed:
        if expert >= experts.total:
            raise StartupError(f"The adapter changes {pair.module}, but the model has {experts.total} experts")
        is_local = 0 <= (first := expert - experts.start) < experts.size
        return self._matrix(pair, role, target)._replace(stored=Shard(1, 0, int(is_local)), first=first)

    def _fused_experts(self, pair: MatrixPair, target: ExpertTarget, *, is_inner: bool) -> Placed:
        """The shapes tell the stack. Where they cannot, PEFT's version and the nesting do."""
        stacks, count = _expert_stacks(target), target.experts.total
        is_old = self._config.swaps_expert_axes and not target.is_transposed
        for is_swapped in (is_old, not is_old):
            for name, stack in stacks.items() if is_inner else reversed(stacks.items()):
                sizes = stack.gemm.inputs.total, stack.columns[0].shard.total
                if (pair.a_shape[1], pair.b_shape[0]) != (sizes[::-1] if is_swapped else sizes):
                    continue
                names = (f"{pair.module.replace('.base_layer', '')}.{name}",)
                rank = self._rank(pair, names, stack.gemm.op.rank)
                if (pair.a_shape[0], pair.b_shape[1]) != (count * rank, count * rank):
                    raise _misfit(pair, f"{count} experts of rank {rank} need {count * rank} rows and columns")
                scale = self._config.scale(*names)
                return Placed(pair, stack._replace(is_swapped=is_swapped), name, rank, scale, target.experts)
        shapes = (f"{name} [{each.columns[0].shard.total}, {each.gemm.inputs.total}]" for name, each in stacks.items())
        raise _misfit(pair, f"this model's experts have {' and '.join(shapes)}")

    def _rank(self, pair: MatrixPair, names: tuple[str, ...], most: int) -> int:
        if (rank := self._config.rank(*names)) > most:
            raise StartupError(f"{pair.module} has rank {rank}, and --max-lora-rank {self._limits.rank} allows {most}")
        return rank


def _expert_parts(target: ExpertTarget) -> dict[str, LinearTarget]:
    """By role, for experts that are stored one by one."""
    dim, gate_up = target.down.inputs, target.gate_up
    roles = ["gate", "up"] if gate_up.op.outputs > dim.size else ["up"]
    parts = {role: LinearTarget(gate_up, [Columns(dim, slice(i, None, len(roles)))]) for i, role in enumerate(roles)}
    return parts | {"down": LinearTarget(target.down, [Columns(gate_up.inputs, slice(None))])}


def _expert_stacks(target: ExpertTarget) -> dict[str, LinearTarget]:
    """By transformers' names for the stacks."""
    parts, dim = _expert_parts(target), target.down.inputs
    if "gate" not in parts:
        return {"up_proj": parts["up"], "down_proj": parts["down"]}
    columns = _concatenated(*parts["gate"].columns, *parts["up"].columns)
    if target.is_transposed:
        columns = [Columns(dim.times(2), slice(None))]
    return {"gate_up_proj": LinearTarget(target.gate_up, columns), "down_proj": parts["down"]}


def _concatenated(*parts: Columns) -> list[Columns]:
    """For a module whose outputs are those of the parts, which are equally wide, one after another."""
    return [
        Columns(Shard(len(parts) * shard.total, index * shard.total + shard.start, shard.size), place)
        for index, (shard, place) in enumerate(parts)
    ]


def _misfit(pair: MatrixPair, needed: str) -> StartupError:
    return StartupError(f"The lora_A and lora_B of {pair.module} are {pair.a_shape} and {pair.b_shape}, but {needed}")
