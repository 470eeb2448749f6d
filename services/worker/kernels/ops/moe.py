"""MoE ops: softmax top-k routing, the map from experts to their slots, and the experts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.common.models.specs import GELU, RELU2, SILU
from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.quantization.base import Matrix

EXPERT_ID_DTYPE = torch.int16
NO_EXPERT = -1
# Routing modes of a token: choose its experts, give it none, or keep the ids already in its row (routing replay).
RUN_TOP_K, PADDING, REPLAY = range(3)


@dataclass(frozen=True, kw_only=True)
class TopKOp(Op):
    name = "route"

    experts: int
    top_k: int
    renormalize: bool

    def __call__(self, logits: Tensor, modes: Tensor, ids: Tensor) -> Tensor:
        """Writes each token's best experts to `ids`, best first, and returns their softmax weights."""
        ranked = logits.sort(dim=-1, descending=True, stable=True).indices[:, : self.top_k]
        ranked = torch.where(modes[:, None] == REPLAY, ids, ranked)
        ids.copy_(ranked.masked_fill(modes[:, None] == PADDING, NO_EXPERT))
        return logits.gather(1, ranked).softmax(-1) if self.renormalize else logits.softmax(-1).gather(1, ranked)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        ids = random.normal(tokens, self.experts).topk(self.top_k).indices.to(EXPERT_ID_DTYPE)
        modes = (random.integers(9, tokens) - 6).clamp(min=RUN_TOP_K).to(torch.int8)
        return self(random.normal(tokens, self.experts), modes, ids), ids


@dataclass(frozen=True, kw_only=True)
class MapExperts(Op):
    """For expert rebalancing. An expert's row of the table has the number of its copies, then their slots."""

    name = "map_experts"

    experts: int
    top_k: int
    max_copies: int

    def table(self, placement: np.ndarray) -> np.ndarray:
        """`placement` has the expert in each slot, or a negative number."""
        table = np.zeros((self.experts, 1 + self.max_copies), np.int16)
        for slot in np.flatnonzero(placement >= 0):
            row = table[placement[slot]]
            row[0] += 1
            row[row[0]] = slot
        return table

    def __call__(self, ids: Tensor, table: Tensor, offset: int, counts: Tensor) -> Tensor:
        """Adds each expert's tokens to `counts`, and returns their slots. Tokens take its copies in turn."""
        experts, is_routed = ids.long().clamp(min=0), ids >= 0
        counts.index_add_(0, experts.flatten(), is_routed.flatten().long())
        turns = torch.arange(offset, offset + len(ids), device=ids.device)[:, None]
        return torch.where(is_routed, table[experts, 1 + turns % table[experts, 0]], NO_EXPERT)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        ids = (random.integers(self.experts + 1, tokens, self.top_k) - 1).to(EXPERT_ID_DTYPE)
        table = random.integers(2 * self.experts, self.experts, 1 + self.max_copies).to(EXPERT_ID_DTYPE)
        table[:, 0] = 1 + random.integers(self.max_copies, self.experts)
        counts = random.integers(1000, self.experts).long()
        return self(ids, table, 3, counts), counts


class Activation(NamedTuple):
    """SwiGLU and the variants of it that clamp, or another `function`."""

    limit: float = math.inf
    alpha: float = 1.0
    up_offset: float = 0.0
    function: str = SILU

    @property
    def parts(self) -> int:
        """The projections that feed it: gate and up, or only up."""
        return 1 if self.function == RELU2 else 2

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.function == RELU2:
            return up.relu().square()
        if self.function == GELU:
            return torch.nn.functional.gelu(gate, approximate="tanh") * up
        if self == Activation():
            return torch.nn.functional.silu(gate) * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)


@dataclass(frozen=True, kw_only=True)
class Activate(Op):
    """A dense MLP's activation, other than SwiGLU."""

    name = "activate"

    dim: int
    activation: Activation

    def __call__(self, gate_up: Tensor) -> Tensor:
        return self.activation(gate_up[:, : self.dim], gate_up[:, -self.dim :])

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        return (self(random.normal(tokens, self.activation.parts * self.dim, dtype=self.dtype, std=2)),)


class ExpertUpdates(NamedTuple):
    """What LoRA adds to the experts' two GEMMs. Pairs are numbered token * top_k + k."""

    keys: Tensor  # [pairs]. Negative for a pair that gets nothing.
    gate_up: Tensor  # [pairs, outputs]. The rows of such pairs are unwritten.
    # Takes the activations, the row of each pair in them, and down's results by pair, to which it adds.
    add_down: Callable[[Tensor, Tensor, Tensor], None]


@dataclass(frozen=True, kw_only=True)
class Experts(WeightedOp):
    """Each local expert has `gate_up`, [2 * intermediate, hidden] with interleaved rows, and `down`.

    If the activation has no gate, `gate_up` has only the rows of up.
    """

    name = "experts"
    graph_safe = False

    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: Activation = Activation()  # noqa: RUF009  (immutable)

    def needs_swiglu(self) -> str | None:
        """The `unsupported_reason` of a kernel that has no other activation."""
        return None if self.activation.function == SILU else f"it has no {self.activation.function}"

    def repack(self, gate_up: Matrix, down: Matrix) -> tuple[Matrix, Matrix]:
        """Converts the loaded weights to this kernel's layout."""
        return gate_up, down

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        """Writes the weighted sum of each token's local experts, whose ids start at `first`, to `out`."""
        sorted_ids, pairs = (ids.flatten() - first).sort(stable=True)
        used, counts = sorted_ids.unique_consecutive(return_counts=True)
        rows, parts = x[pairs // self.top_k], self.activation.parts
        for expert, group in zip(used.tolist(), rows.split(counts.tolist()), strict=True):
            if 0 <= expert < self.local_experts:
                both = self._gemm(group, gate_up, expert, alternating=parts == 2)
                group.copy_(self._gemm(self.activation(both[:, ::parts], both[:, parts - 1 :: parts]), down, expert))
            else:
                group.zero_()
        by_token = rows[pairs.argsort()].view(-1, self.top_k, self.hidden)
        out.copy_((by_token * weights[:, :, None]).sum(1))

    def _gemm(self, x: Tensor, stack: Matrix, expert: int, *, alternating: bool = False) -> Tensor:
        matrix = stack.map(lambda tensor: tensor[expert])
        weight = self.format.dequantize(matrix, self.dtype, alternating=alternating)
        return torch.nn.functional.linear(x, weight, matrix.bias)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        # Skewed routing: a few experts take most tokens, and some take none.
        preference = random.normal(tokens, self.experts) + random.normal(self.experts, std=1.5)
        first = (self.experts - self.local_experts) // 2
        preference[:1, first : first + 1] += 100
        ids = preference.topk(self.top_k).indices.to(EXPERT_ID_DTYPE)
        ids[1::7, -1] = NO_EXPERT
        ids[3::11] = NO_EXPERT
        gate_up, down = (
            self.format.random_matrix(random, self.local_experts, *shape, dtype=self.dtype, has_bias=self.has_bias)
            for shape in ((self.activation.parts * self.intermediate, self.hidden), (self.hidden, self.intermediate))
        )
        x = random.normal(tokens, self.hidden, dtype=self.dtype, std=1 if self.activation.limit == math.inf else 3)
        out = random.poisoned(tokens, self.hidden, dtype=self.dtype)
        weights = random.normal(tokens, self.top_k).softmax(-1)
        self._trial_call(random, x, ids, weights, first, *self.repack(gate_up, down), out)
        return (out,)

    def _trial_call(self, random: RandomInputs, *inputs: Any) -> None:
        self(*inputs)
