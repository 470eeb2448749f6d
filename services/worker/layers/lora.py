"""LoRA on linear layers and experts: the GPU's slots for adapters, and which slot each token of a pass uses.

The modules of a fused GEMM share one pair of matrices. Their ranks lie one after another, and B is block-diagonal.
"""

import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from trunkline.worker.checkpoints.weights import Dummy, Shard, Weights
from trunkline.worker.kernels.ops.lora.update import LoraOp, LoraPlan, LoraWeights
from trunkline.worker.layers.batch import Batch

T = TypeVar("T")

ALL_MODULES, AUTO_MODULES, EXPERTS = "all", "auto", "experts"
_FUSED_NAMES = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# PEFT, transformers and publishers put different names before a decoder's layers.
_IN_LAYER = re.compile(r"(?:(?:base_model|model|language_model|backbone)\.)*layers\.(\d{1,6})\.(.+)")


class ModulePath(NamedTuple):
    layer: int
    name: str  # Within the layer.


def module_path(module: str) -> ModulePath | None:
    return ModulePath(int(found[1]), found[2]) if (found := _IN_LAYER.fullmatch(module)) else None


def unfused_names(name: str) -> list[str]:
    """The modules that a fused one consists of. Empty for any other."""
    parent, dot, last = name.rpartition(".")
    return [parent + dot + part for part in _FUSED_NAMES.get(last, ())]


@dataclass(frozen=True)
class LoraLimits:
    slots: int
    rank: int  # Of one module.
    modules: tuple[str, ...]
    not_on_experts: str = ""  # The flag that rules out adapters on experts, if any.


class LoraScope(enum.IntEnum):
    """What a step's adapters change. Each scope has CUDA graphs of its own, so that no step launches idle kernels."""

    NONE = 0
    DENSE = 1
    EXPERTS = 2  # Also routers, shared experts' gates, the GEMMs that see the experts' tokens, and MLA's kv_b_proj.


@dataclass(eq=False)
class LoraSlotWeights:
    """Every slot's matrices for one GEMM."""

    op: LoraOp
    weights: LoraWeights
    inputs: Shard  # Of the module.
    scope: LoraScope


class Columns(NamedTuple):
    """Where a shard of a module's outputs lies among those of the GEMM."""

    shard: Shard
    place: slice


class LinearTarget(NamedTuple):
    gemm: LoraSlotWeights
    columns: list[Columns]
    by_head: bool = False  # The GEMM's experts are heads, and the columns' `place` is among each head's outputs.
    is_swapped: bool = False  # The GEMM goes from the module's outputs to its inputs.


class ExpertTarget(NamedTuple):
    gate_up: LoraSlotWeights  # Its gate and up columns alternate.
    down: LoraSlotWeights
    experts: Shard
    is_transposed: bool  # transformers holds them as [inputs, outputs], with gate and up alternating.


@dataclass
class LoraState:
    """What adapters may change in this rank's layers, and the state of the pass that is being queued."""

    linears: dict[ModulePath, list[LinearTarget]] = field(default_factory=dict)  # GEMMs may divide a module's rows.
    stored_paths: dict[ModulePath, ModulePath] = field(default_factory=dict)  # By each name that a module has.
    experts: dict[int, ExpertTarget] = field(default_factory=dict)  # By layer.
    gemms: list[LoraSlotWeights] = field(default_factory=list)
    matched: set[str] = field(default_factory=set)  # The names in --lora-target-modules that the layers have.
    scope: LoraScope = LoraScope.NONE
    plans: dict[LoraScope, LoraPlan] = field(default_factory=dict)  # For each scope's tokens. The keys are slots.
    _head_plan: LoraPlan | None = None

    def in_each_scope(self, items: Iterable[T]) -> Iterator[T]:
        """Yields each item while `scope` is each one that a step may have, the widest first."""
        scopes = sorted({LoraScope.NONE, *(gemm.scope for gemm in self.gemms)}, reverse=True)
        for item, scope in itertools.product(items, scopes):
            self.scope = scope
            yield item

    def is_targeted(self, limits: LoraLimits, *names: str) -> bool:
        """Whether --lora-target-modules has a part of one of these names, such as `q_proj` or `mlp.gate_up_proj`."""
        own = [f".{name}." for name in (ALL_MODULES, AUTO_MODULES, *names)]
        wanted = {
            each
            for each in limits.modules
            if any(f".{part}." in name for part in (each, *unfused_names(each)) for name in own)
        }
        self.matched |= wanted
        return bool(wanted)

    def declare(
        self, parent: Weights, make_op: Callable[..., LoraOp], shard: Shard, scope: LoraScope, **shapes: Any
    ) -> LoraSlotWeights:
        """`shard` is of the module's inputs. The slots count as weights in memory, but no update touches them."""
        op = make_op(LoraOp, **{"inputs": shard.size} | shapes)
        if not self.gemms:
            parent.companions.append(memory := Weights(None, parent.dtype, parent.device))
            self._declare = functools.partial(memory.declare, dummy=Dummy())
        a, b = (self._declare(op.slots, op.experts, op.rank, width) for width in (op.inputs, op.outputs))
        weights = LoraWeights(a, b, self._declare(op.slots, dtype=torch.int32))
        self.gemms.append(gemm := LoraSlotWeights(op, weights, shard, scope))
        return gemm

    def begin_pass(self, by_sequence: Tensor, for_experts: Callable[[Tensor], Tensor], batch: Batch) -> None:
        """Sorts the tokens by adapter for all layers. It is done first, since layers may run on a side stream."""
        self.plans, self._head_plan = {}, None
        if not self.scope:
            return
        own = self.plans[LoraScope.DENSE] = LoraPlan(by_sequence.index_select(0, batch.slots))
        if self.scope is LoraScope.EXPERTS:
            slots = for_experts(own.keys)
            self.plans[LoraScope.EXPERTS] = own if slots is own.keys else LoraPlan(slots)
        for (scope, _), op in self._linear_kernels.items():
            if scope in self.plans:
                op.groups(self.plans[scope])

    def plan_by_head(self, op: LoraOp) -> LoraPlan:
        """For a row for each token and head. Every layer that asks has the same number of heads."""
        if not self._head_plan:
            slots = self.plans[LoraScope.DENSE].keys[:, None]
            each = torch.arange(op.experts, dtype=slots.dtype, device=slots.device)
            self._head_plan = LoraPlan((slots * op.experts + each).flatten())  # They stay negative for the base model.
        op.groups(self._head_plan)
        return self._head_plan

    def add_update(self, gemm: LoraSlotWeights, x: Tensor, out: Tensor) -> None:
        if plan := self.plans.get(gemm.scope):
            gemm.op(x, plan, gemm.weights, out)

    @functools.cached_property
    def _linear_kernels(self) -> dict[tuple[LoraScope, type], LoraOp]:
        gemms = (each.gemm for own in self.linears.values() for each in own if not each.by_head)
        return {(gemm.scope, type(gemm.op)): gemm.op for gemm in gemms}
