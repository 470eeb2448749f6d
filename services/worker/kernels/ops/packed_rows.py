"""Cached rows in FP8, whose rotated channels stay in bfloat16."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.quantization.fp8 import E4M3, E4M3_MAX

GROUP = 64  # Channels for each scale.
LEAST_PEAK = 1e-20


class PackedRowFormat(NamedTuple):
    """A row's bytes: its last `wide` channels, its first `narrow`, and 127 + the exponent of each of their scales."""

    narrow: int
    wide: int

    @property
    def sizes(self) -> list[int]:
        """The bytes of those three, and of the padding that aligns the next row."""
        used = [2 * self.wide, self.narrow, -(-self.narrow // GROUP)]
        return [*used, -sum(used) % 16]

    def pack(self, values: Tensor) -> Tensor:
        narrow, wide = values.float().split([self.narrow, self.wide], dim=-1)
        groups = functional.pad(narrow, (0, -self.narrow % GROUP)).unflatten(-1, (-1, GROUP))
        least_scales = groups.abs().amax(-1).clamp(min=LEAST_PEAK) * (1 / E4M3_MAX)
        exponents = (least_scales.view(torch.int32) + 0x7FFFFF) >> 23  # Rounds up to a power of two.
        codes = (groups / _scales(exponents)[..., None]).flatten(-2)[..., : self.narrow].to(E4M3)
        parts = wide.bfloat16().contiguous().view(torch.uint8), codes.view(torch.uint8), exponents.byte()
        return functional.pad(torch.cat(parts, dim=-1), (0, self.sizes[-1]))

    def unpack(self, rows: Tensor) -> Tensor:
        _, codes, exponents, _ = rows.split(self.sizes, dim=-1)
        narrow = codes.view(E4M3).float() * _scales(exponents).repeat_interleave(GROUP, -1)[..., : self.narrow]
        return torch.cat([narrow, rows.view(torch.bfloat16)[..., : self.wide].float()], dim=-1)


RowType = torch.dtype | PackedRowFormat


def _scales(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)
