"""LoRA: a low-rank update to a GEMM's result, from the adapter that each token names."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE


class LoraWeights(NamedTuple):
    """The update is `x @ a.T @ b`. A dense layer counts as one expert."""

    a: Tensor  # [slots, experts, rank, inputs]
    b: Tensor  # [slots, experts, rank, outputs], with the adapter's scale multiplied in.
    ranks: Tensor  # int32 [slots]. The rows of `a` and `b` from a slot's rank on are never read.


@dataclass
class LoraPlan:
    """Which matrices each pair of a token and an expert needs. All layers that see the same pairs share one plan."""

    keys: Tensor  # int32 [pairs]: slot * experts + expert, or negative if the pair gets no update.
    groups: dict[type, Any] = field(default_factory=dict)  # The pairs by key, in the form that each kernel takes.


@dataclass(frozen=True, kw_only=True)
class LoraOp(Op):
    name = "lora"
    graph_safe = False
    largest_trial = 9000

    slots: int
    rank: int
    inputs: int
    outputs: int
    out_dtype: torch.dtype
    experts: int = 1  # This rank's.
    top_k: int = 1
    overwrites: bool = False  # It writes the update, and does not add it.
    gathers: bool = False  # `rows` says which row of `x` each pair reads. Otherwise it is that of its token.

    def expert_keys(self, slots: Tensor, ids: Tensor, first: int) -> Tensor:
        """`LoraPlan.keys`, from each token's slot and experts. This rank's experts start at `first`."""
        local, slots = ids.int() - first, slots[:, None]
        is_updated = (slots >= 0) & (local >= 0) & (local < self.experts)
        return torch.where(is_updated, slots * self.experts + local, -1).flatten()

    def groups(self, plan: LoraPlan) -> Any:
        if type(self) not in plan.groups:
            plan.groups[type(self)] = self.sort_pairs(plan.keys)
        return plan.groups[type(self)]

    def sort_pairs(self, keys: Tensor) -> Any:
        ordered, pairs = keys.sort(stable=True)
        used, counts = ordered.unique_consecutive(return_counts=True)
        return [(key, own) for key, own in zip(used.tolist(), pairs.split(counts.tolist()), strict=True) if key >= 0]

    def __call__(self, x: Tensor, plan: LoraPlan, lora: LoraWeights, out: Tensor, rows: Tensor | None = None) -> None:
        """`out` has a row for each pair. Those of pairs with a negative key are left as they are."""
        ranks = lora.ranks.tolist()
        for key, pairs in self.groups(plan):
            slot, expert = divmod(key, self.experts)
            if ranks[slot] or self.overwrites:
                a, b = (each[slot, expert, : ranks[slot]] for each in (lora.a, lora.b))
                update = (x[pairs // self.top_k if rows is None else rows[pairs]] @ a.T).float() @ b.float()
                out[pairs] = (update if self.overwrites else update + out[pairs]).to(out.dtype)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        pairs, shape = tokens * self.top_k, (self.slots, self.experts, self.rank)
        slots = random.integers(self.slots + 1, tokens) - 1
        slots[0] = 0
        ids = (random.integers(self.experts + 2, tokens, self.top_k) - 1).to(EXPERT_ID_DTYPE)
        ids[0, 0] = 1
        keys = self.expert_keys(slots, ids, 1) if self.experts * self.top_k > 1 else slots
        ranks = random.integers(self.rank + 1, self.slots)
        ranks[0], ranks[2:3] = self.rank, 0
        a = random.normal(*shape, self.inputs, dtype=self.dtype, std=self.inputs**-0.5)
        b = random.normal(*shape, self.outputs, dtype=self.dtype, std=self.rank**-0.5)
        is_unused = (torch.arange(self.rank, device=self.device) >= ranks[:, None])[:, None, :, None]
        lora = LoraWeights(a.masked_fill_(is_unused, torch.nan), b.masked_fill_(is_unused, torch.nan), ranks)
        x = random.normal(pairs if self.gathers else tokens, self.inputs, dtype=self.dtype)
        out = random.normal(pairs, self.outputs, dtype=self.out_dtype)
        self(x, LoraPlan(keys), lora, out, random.permutation(pairs) if self.gathers else None)
        return out, keys
