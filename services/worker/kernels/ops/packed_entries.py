"""MLA's KV cache entries in FP8. The RoPE channels stay in bfloat16."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.quantization.fp8 import E4M3, E4M3_MAX

GROUP = 64  # Channels for each scale.
MIN_AMAX = 1e-20


class PackedEntryFormat(NamedTuple):
    """An entry's bytes: its last `bf16_dim` channels, its first `fp8_dim`, and their scales as UE8M0 exponents."""

    fp8_dim: int
    bf16_dim: int

    @property
    def sizes(self) -> list[int]:
        """The bytes of those three parts, and of the padding that aligns the next entry."""
        used = [2 * self.bf16_dim, self.fp8_dim, -(-self.fp8_dim // GROUP)]
        return [*used, -sum(used) % 16]

    def pack(self, values: Tensor) -> Tensor:
        nope, pe = values.float().split([self.fp8_dim, self.bf16_dim], dim=-1)
        groups = functional.pad(nope, (0, -self.fp8_dim % GROUP)).unflatten(-1, (-1, GROUP))
        min_scales = groups.abs().amax(-1).clamp(min=MIN_AMAX) * (1 / E4M3_MAX)
        exponents = (min_scales.view(torch.int32) + 0x7FFFFF) >> 23  # Rounds up to a power of two.
        codes = (groups / _scales(exponents)[..., None]).flatten(-2)[..., : self.fp8_dim].to(E4M3)
        parts = pe.bfloat16().contiguous().view(torch.uint8), codes.view(torch.uint8), exponents.byte()
        return functional.pad(torch.cat(parts, dim=-1), (0, self.sizes[-1]))

    def unpack(self, entries: Tensor) -> Tensor:
        _, codes, exponents, _ = entries.split(self.sizes, dim=-1)
        nope = codes.view(E4M3).float() * _scales(exponents).repeat_interleave(GROUP, -1)[..., : self.fp8_dim]
        return torch.cat([nope, entries.view(torch.bfloat16)[..., : self.bf16_dim].float()], dim=-1)


EntryType = torch.dtype | PackedEntryFormat


def _scales(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)
