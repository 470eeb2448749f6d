"""Dense MLA for a prompt's tokens, with the up-projections applied to the KV cache and not to the queries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.kernels.ops.mla import TRIAL_SLOTS, MlaOp, PagedEntries, random_cache
from trunkline.worker.kernels.ops.packed_entries import EntryType
from trunkline.worker.quantization.base import Matrix

_TRIAL_STARTS, _TRIAL_CHUNK = (700, 0, 127, 3, 256), 512


@dataclass(frozen=True, kw_only=True)
class LatentPrefill(WeightedOp):
    """It always runs between CUDA graphs. The reference is the absorbed form in float32."""

    name = "latent_prefill"
    largest_trial = 1024

    heads: int
    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    entry_type: EntryType
    scale: float

    @property
    def rounds_to(self) -> torch.dtype:
        return self.dtype

    @property
    def min_span(self) -> int | None:
        """Shorter spans are left to `MlaOp`. None leaves all to it, since the reference is no faster."""
        return None

    def plan(self, spans: dict[int, Span], chunk: int | None = None) -> Any:
        """`spans` are keyed by their first row. A kernel up-projects at most `chunk` positions at a time."""
        return spans

    def __call__(self, query: Tensor, kv: PagedEntries, kv_up: Matrix, plan: Any, out: Tensor) -> None:
        """From [tokens, heads, nope + RoPE] to [tokens, heads, values]. Only the spans' rows are written."""
        weight = self.format.dequantize(kv_up, torch.float32).view(self.heads, -1, self.rank)
        to_key, to_value = weight.split([self.nope_dim, self.value_dim], dim=1)
        shapes: dict[str, Any] = {name: getattr(self, name) for name in ("device", "heads", "entry_type", "scale")}
        attend = MlaOp(dtype=torch.float32, dim=self.rank + self.rope_dim, value_dim=self.rank, **shapes)
        for row, (slot, start, count) in plan.items():
            q_nope, q_pe = query[row : row + count].float().split([self.nope_dim, self.rope_dim], dim=2)
            absorbed = torch.cat([torch.einsum("thn,hnr->thr", q_nope, to_key), q_pe], dim=2)
            positions = torch.arange(start, start + count, device=self.device)
            latents = attend(absorbed, None, kv, None, None, attend.plan(torch.full_like(positions, slot), positions))
            out[row : row + count] = torch.einsum("thr,hvr->thv", latents, to_value)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        """The first span has half of the tokens. Chunks end inside prefixes and inside spans."""
        counts = [tokens - tokens // 8 * (TRIAL_SLOTS - 1), *[tokens // 8] * (TRIAL_SLOTS - 1)]
        spans = {
            1 + sum(counts[:slot]): Span(slot, start, count)
            for slot, (start, count) in enumerate(zip(_TRIAL_STARTS, counts, strict=True))
            if count
        }
        kv = random_cache(random, max(_TRIAL_STARTS) + tokens, self.rank + self.rope_dim, self.entry_type)
        rows, dim = self.heads * (self.nope_dim + self.value_dim), self.nope_dim + self.rope_dim
        kv_up = self.format.random_matrix(random, rows, self.rank, dtype=self.dtype, has_bias=False)
        query = random.normal(tokens + 2, self.heads, dim, dtype=self.dtype, std=dim**-0.5 / self.scale)
        out = random.poisoned(tokens + 2, self.heads, self.value_dim, dtype=self.dtype)
        out[0] = out[-1] = 0.1  # The rows of other tokens.
        self(query, kv, kv_up, self.plan(spans, _TRIAL_CHUNK), out)
        return (out,)
