"""DeepSeek's routing: each expert is scored independently, and a correction bias or a hash table picks them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, NO_EXPERT, PADDING, REPLAY, RUN_TOP_K

SIGMOID, SQRT_SOFTPLUS = "sigmoid", "sqrtsoftplus"
_TRIAL_VOCABULARY = 100
_NEAR_TIE = 4e-6


@dataclass(frozen=True, kw_only=True)
class GroupedTopKOp(Op):
    name = "scored_route"

    experts: int
    top_k: int
    scoring: str
    renormalize: bool
    scale: float
    groups: int = 1  # Of consecutive experts. A group ranks by the sum of its best two.
    kept_groups: int = 1
    hashed: bool = False

    @property
    def rounds_to(self) -> torch.dtype:
        return torch.float32

    def __call__(self, logits: Tensor, table: Tensor, token_ids: Tensor | None, modes: Tensor, ids: Tensor) -> Tensor:
        """Writes each token's experts to `ids`, and returns their weights, which do not depend on `table`.

        If `hashed`, `table` lists the experts of each token id. Otherwise it is the correction bias, and the best
        expert comes first.
        """
        scores = self._scores(logits)
        chosen = table[token_ids].long() if self.hashed else self._best(scores + table)
        chosen = torch.where(modes[:, None] == REPLAY, ids, chosen)
        ids.copy_(chosen.masked_fill(modes[:, None] == PADDING, NO_EXPERT))
        weights = scores.gather(1, chosen)
        return self.scale * (weights / (weights.sum(1, keepdim=True) + 1e-20) if self.renormalize else weights)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.scoring == SIGMOID else functional.softplus(logits).sqrt()

    def _best(self, biased: Tensor) -> Tensor:
        if self.kept_groups < self.groups:
            grouped = biased.unflatten(1, (self.groups, -1))
            order = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            biased = grouped.masked_fill(order.argsort(dim=1)[..., None] >= self.kept_groups, -torch.inf).flatten(1)
        return biased.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        def some_experts(rows: int) -> Tensor:
            return random.normal(rows, self.experts).topk(self.top_k).indices.to(EXPERT_ID_DTYPE)

        ids, modes = some_experts(tokens), (random.integers(9, tokens) - 6).clamp(min=RUN_TOP_K).to(torch.int8)
        table = some_experts(_TRIAL_VOCABULARY) if self.hashed else random.normal(self.experts, std=0.2)
        token_ids = random.integers(_TRIAL_VOCABULARY, tokens) if self.hashed else None
        logits = random.normal(tokens, self.experts, std=2)
        if not self.hashed:
            # A score's last bits may differ between kernels, so tokens with a near tie replay their routes instead.
            biased, nudge = self._scores(logits) + table, _NEAR_TIE * torch.arange(self.experts, device=self.device)
            modes.masked_fill_((self._best(biased + nudge) != self._best(biased - nudge)).any(1), REPLAY)
        return self(logits, table, token_ids, modes, ids), ids
