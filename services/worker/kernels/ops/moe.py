"""Choosing experts, and running them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs

EXPERT_ID_DTYPE = torch.int16
NO_EXPERT = -1


@dataclass(frozen=True, kw_only=True)
class Route(Op):
    name = "route"

    experts: int
    top_k: int
    renormalize: bool

    def __call__(self, logits: Tensor, is_padding: Tensor, ids: Tensor) -> Tensor:
        """Writes each token's best experts to `ids`, best first, and returns their softmax weights."""
        ranked = logits.sort(dim=-1, descending=True, stable=True).indices[:, : self.top_k]
        weights = logits.softmax(-1).gather(1, ranked)
        ids.copy_(ranked.masked_fill(is_padding[:, None], NO_EXPERT))
        return weights / weights.sum(-1, keepdim=True) if self.renormalize else weights

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        ids = torch.zeros(tokens, self.top_k, dtype=EXPERT_ID_DTYPE, device=self.device)
        return self(random.normal(tokens, self.experts), random.integers(9, tokens) == 0, ids), ids


@dataclass(frozen=True, kw_only=True)
class Experts(Op):
    """SwiGLU experts. `gate_up` is [experts, 2 * width, hidden], with gate and up rows alternating."""

    name = "experts"
    graph_safe = False

    experts: int
    top_k: int
    hidden: int
    width: int

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, out: Tensor) -> None:
        """Writes the weighted sum of each token's experts to `out`. NO_EXPERT adds nothing."""
        sorted_ids, pairs = ids.flatten().sort(stable=True)
        used, counts = sorted_ids.unique_consecutive(return_counts=True)
        tokens = pairs // self.top_k
        rows = x[tokens]
        for expert, group in zip(used.tolist(), rows.split(counts.tolist()), strict=True):
            if expert == NO_EXPERT:
                group.zero_()
                continue
            both = group @ gate_up[expert].T
            torch.mm(functional.silu(both[:, 0::2]) * both[:, 1::2], down[expert].T, out=group)
        by_token = rows[pairs.argsort()].view(-1, self.top_k, self.hidden)
        out.copy_((by_token * weights[:, :, None]).sum(1))

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        # Skewed routing: a few experts take most tokens, and some take none.
        preference = random.normal(tokens, self.experts) + random.normal(self.experts, std=1.5)
        ids = preference.topk(self.top_k).indices.to(EXPERT_ID_DTYPE)
        ids[1::7, -1] = NO_EXPERT
        ids[3::11] = NO_EXPERT
        out = random.poisoned(tokens, self.hidden, dtype=self.dtype)
        self(
            random.normal(tokens, self.hidden, dtype=self.dtype),
            ids,
            random.normal(tokens, self.top_k).softmax(-1),
            random.normal(self.experts, 2 * self.width, self.hidden, dtype=self.dtype, std=self.hidden**-0.5),
            random.normal(self.experts, self.hidden, self.width, dtype=self.dtype, std=self.width**-0.5),
            out,
        )
        return (out,)
