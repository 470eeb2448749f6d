"""Batch-invariant MLA and sparse GQA. Their usual kernels treat each token separately, but the batch size picks their
tile and their number of splits. Here both are fixed, so a token's splits depend only on how many entries it reads.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from trunkline.worker.kernels.fast.attention.sparse import TritonSparseAttention
from trunkline.worker.kernels.fast.mla.attention import TritonMla, _Tile
from trunkline.worker.kernels.ops.attention import CacheScales
from trunkline.worker.kernels.ops.mla import PagedEntries

_PROGRAMS = 128  # For one token with a long context.
_MIN_SPLIT_ENTRIES = 512  # Each split writes an output, which must cost little beside reading its entries.
_MOST_SPLITS = 64
_OUTPUT_BYTES = 256 << 20  # Of the splits of one launch.
_MANY_TOKENS = 1 << 20


def _launches(tokens: int, token_bytes: int) -> Iterator[slice]:
    """In multiples of 16 tokens, since Triton compiles again for a pointer that is aligned differently."""
    size = max(_OUTPUT_BYTES // token_bytes // 16, 1) * 16
    return (slice(first, first + size) for first in range(0, tokens, size))


class InvariantMla(TritonMla):
    def unsupported_reason(self) -> str | None:
        return "it takes no --dcp-size" if self.is_partial else super().unsupported_reason()

    def tile(self, tokens: int) -> _Tile:
        return super().tile(_MANY_TOKENS)

    def splits(self, programs: int, tile: _Tile) -> tuple[int, int]:
        most = min(triton.cdiv(_PROGRAMS, triton.cdiv(self.heads, self.tile(1).heads)), _MOST_SPLITS)
        if self.top_k or not self.has_full_cache:
            most = min(most, triton.cdiv((self.window or 0) + (self.top_k or 0) * self.group, _MIN_SPLIT_ENTRIES))
        elif self.compress_ratio > 1:
            most = min(most, 8)
        return most, _MIN_SPLIT_ENTRIES // tile.rows

    def __call__(  # type: ignore[override]
        self,
        query: Tensor,
        swa: PagedEntries | None,
        kv: PagedEntries | None,
        chosen: Tensor | None,
        sinks: Tensor | None,
        plan: Any,
        cos_sin: Tensor | None = None,
    ) -> Tensor:
        outputs, splits = [], self.splits(1, self.tile(1))[0]
        for rows in _launches(len(query), splits * self.heads * self.value_dim * query.itemsize):
            own = None if chosen is None else chosen[rows]
            outputs.append(super().__call__(query[rows], swa, kv, own, sinks, [each[rows] for each in plan], cos_sin))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class InvariantSparseAttention(TritonSparseAttention):
    def splits(self, programs: int, block: int) -> int:
        return min(triton.cdiv(self.top_k * self.group, _MIN_SPLIT_ENTRIES), _MOST_SPLITS)

    def __call__(
        self,
        query: Tensor,
        cache: Tensor,
        page_table: Tensor,
        scales: CacheScales,
        chosen: Tensor,
        slots: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        for rows in _launches(len(query), self.splits(1, 1) * self.heads * self.head_dim * out.itemsize):
            super().__call__(
                query[rows], cache, page_table, scales, chosen[rows], slots[rows], positions[rows], out[rows]
            )
