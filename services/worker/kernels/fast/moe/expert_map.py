"""Counts each expert's tokens and maps the experts to their slots, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.moe import MapExperts

_BLOCK = 256


@triton.jit(do_not_specialize=["offset", "pair_count"])
def _map_experts(
    ids, table, offset, counts, slots, pair_count,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_sync(PDL)
    experts = tl.load(ids + pairs, pairs < pair_count, -1).to(tl.int32)
    rows, is_routed = table + experts * WIDTH, experts >= 0
    copy = (pairs // TOP_K + offset) % tl.load(rows, is_routed, 1)
    tl.store(slots + pairs, tl.load(rows + 1 + copy, is_routed, -1), pairs < pair_count)
    tl.atomic_add(counts + experts, 1, is_routed, sem="relaxed")


class TritonMapExperts(MapExperts):
    def __call__(self, ids: Tensor, table: Tensor, offset: int, counts: Tensor) -> Tensor:
        slots, pairs = torch.empty_like(ids), ids.numel()
        _map_experts[(triton.cdiv(pairs, _BLOCK),)](
            ids, table, offset, counts, slots, pairs, self.top_k, table.shape[1], _BLOCK, **pdl_args(self.device)
        )
        return slots
