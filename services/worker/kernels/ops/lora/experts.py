"""The experts, with LoRA's updates added to both of their GEMMs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.moe import Experts, ExpertUpdates
from trunkline.worker.quantization.base import Matrix


@dataclass(frozen=True, kw_only=True)
class LoraExperts(Experts):
    """`Experts` for steps with adapters on them. It reads the weights as the kernel for `Experts` has repacked them."""

    name = "lora_experts"
    largest_trial = 9000

    def updated(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        first: int,
        gate_up: Matrix,
        down: Matrix,
        out: Tensor,
        updates: ExpertUpdates,
    ) -> None:
        parts, local = self.activation.parts, ids.flatten() - first
        inner, partials = x.new_zeros(len(local), self.intermediate), x.new_zeros(len(local), self.hidden)
        for expert in local.unique().tolist():
            if 0 <= expert < self.local_experts:
                pairs = (local == expert).nonzero()[:, 0]
                both = self._gemm(x[pairs // self.top_k], gate_up, expert, alternating=parts == 2).float()
                both += torch.where(updates.keys[pairs, None] >= 0, updates.gate_up[pairs], 0)
                inner[pairs] = self.activation(both[:, ::parts], both[:, parts - 1 :: parts]).to(x.dtype)
                partials[pairs] = self._gemm(inner[pairs], down, expert)
        updates.add_down(inner, torch.arange(len(local), dtype=torch.int32, device=x.device), partials)
        out.copy_((partials.view(-1, self.top_k, self.hidden) * weights[:, :, None]).sum(1))

    def _trial_call(self, random: RandomInputs, *inputs: Any) -> None:
        _, ids, _, first, *_ = inputs
        is_local = ((ids >= first) & (ids < first + self.local_experts)).flatten()
        keys = torch.where(is_local, random.integers(3, len(is_local)) - 1, -1)
        gate_up = random.normal(len(keys), self.activation.parts * self.intermediate, dtype=self.dtype, std=0.5)
        shared = min(self.intermediate, self.hidden)

        def add_down(inner: Tensor, rows: Tensor, partials: Tensor) -> None:
            pairs = (keys >= 0).nonzero()[:, 0]
            partials[pairs, :shared] += inner[rows[pairs], :shared] / 2

        updates = ExpertUpdates(keys, gate_up.masked_fill_(keys[:, None] < 0, torch.nan), add_down)
        self.updated(*inputs, updates=updates)  # type: ignore[misc]
