"""INT4 with a scale for each group of inputs, as compressed-tensors, AWQ and GPTQ store it.

In memory all three are alike. The codes are two to a byte, with the even input in the low half, and a weight is
(code - 8 - zero) * scale. Where there are zero points, each follows its scale in `scales`, in the same dtype.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.worker.checkpoints.shard_loaders import WrongType, copy_stored
from trunkline.worker.checkpoints.weights import Dummy, Shard, Weights
from trunkline.worker.quantization.base import Matrix, MatrixField, StoredMatrix, WeightFormat, find_tensor, nibbles

INT4, INT4_ZEROS = "int4", "int4_zeros"
_OFFSET, _PER_WORD, _MAX_BLOCK = 8, 8, 128
_CODE_RMS = 4.64  # Of uniformly random codes.


@dataclasses.dataclass(frozen=True)
class Int4(WeightFormat):
    """compressed-tensors' spelling."""

    kind, is_four_bit = INT4, True
    flags: ClassVar[tuple[str, ...]] = ("moe_wna16",)

    block: int = _MAX_BLOCK  # A power of two that divides `group`. Each stored scale is repeated for its blocks.
    group: int = _MAX_BLOCK  # Inputs for each stored scale, or 0 for a whole row.
    has_zeros: bool = False

    @classmethod
    def in_groups(cls, stated: Config, **fields: Any) -> Self:
        group = max(stated.size("group_size", default=-1, least=-1), 0)
        if group % _PER_WORD:
            raise StartupError(f"The checkpoint is INT4 in groups of {group}; only multiples of 8 are supported")
        return cls(math.gcd(_MAX_BLOCK, group), group, **fields)

    def is_stored(self, weights: Weights, module: str) -> bool:
        packed, zeros = (find_tensor(weights, module, suffix) for suffix in (".weight_packed", ".weight_zero_point"))
        return packed is not None and packed.dtype == "I32" and (zeros is not None) == self.has_zeros

    @property
    def layout(self) -> tuple[str, int]:
        return INT4_ZEROS if self.has_zeros else INT4, self.block

    @property
    def input_multiple(self) -> int:
        return math.gcd(self.group, 32)

    def sharded(self, edges: Iterable[int], inputs: Iterable[Shard]) -> Self:
        ends = (end for shard in inputs for end in (shard.start, shard.size))
        return dataclasses.replace(self, block=math.gcd(self.block, *ends))

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        *rows, inputs = shape
        scales = (*rows, inputs // self.block, 2) if self.has_zeros else (*rows, inputs // self.block)
        return {
            "values": MatrixField((*rows, inputs // 2), torch.uint8, Dummy(std=1.0)),
            # Random codes have a mean of -0.5. With scales of one sign, all tokens would drift to the same experts.
            "scales": MatrixField(scales, dtype, Dummy(std=std / _CODE_RMS)),
        }

    def read(self, stored: StoredMatrix) -> None:
        rows, groups = stored.rows, self._groups(stored)
        stored.read("values", stored.name(".weight_packed"), rows, stored.inputs.over(_PER_WORD), copy=_copy_words)
        self._read_groups(stored, 0, stored.name(".weight_scale"), (rows, groups), lambda scales: scales)
        if self.has_zeros:
            shards = rows.covering(_PER_WORD), groups
            self._read_groups(
                stored, 1, stored.name(".weight_zero_point"), shards, lambda words: _own(_codes(words.mT), rows).mT
            )
        stored.weights.ignore("_shape")

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        assert matrix.scales is not None
        codes = nibbles(matrix.values).unflatten(1, (-1, self.block)).float().sub_(_OFFSET)
        groups = matrix.scales.view(*codes.shape[:2], -1)
        if self.has_zeros:
            codes -= groups[..., 1:]
        return codes.mul_(groups[..., :1]).flatten(1).to(dtype)

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        if name == "values":
            return random.bytes(*field.shape)
        groups = random.normal(*field.shape).clamp(-1.5, 1.5).exp2() * std / (1.5 * _CODE_RMS)
        if self.has_zeros:
            groups[..., 1] = random.integers(16, *field.shape[:-1]) - _OFFSET
        return groups.to(dtype)

    def _groups(self, stored: StoredMatrix) -> Shard:
        return stored.inputs.covering(self.group or stored.inputs.total)

    def _read_groups(
        self,
        stored: StoredMatrix,
        entry: int,
        name: str,
        shards: tuple[Shard, Shard],
        decode: Callable[[Tensor], Tensor],
    ) -> None:
        """Reads the scales (entry 0) or the zero points (1). `decode` gives them as [..., rows, stored groups]."""

        def copy(out: Tensor, parts: Tensor) -> None:
            parts, (total, start, size) = decode(parts), stored.inputs
            if self.block != self.group:
                starts = torch.arange(start, start + size, self.block, device=parts.device)
                parts = parts[..., starts // (self.group or total) - self._groups(stored).start]
            copy_stored(out[..., entry] if self.has_zeros else out, parts.float() - _OFFSET if entry else parts)

        stored.read("scales", name, *shards, copy=copy)


@dataclasses.dataclass(frozen=True)
class _Transposed(Int4):
    """AWQ and GPTQ store the inputs first, and pack the zero points along the outputs."""

    def is_stored(self, weights: Weights, module: str) -> bool:
        return weights.has(f"{module}.qweight")

    def read(self, stored: StoredMatrix) -> None:
        rows, groups = stored.rows, self._groups(stored)
        self._read_codes(stored)
        self._read_groups(stored, 0, f"{stored.module}.scales", (groups, rows), lambda scales: scales.mT)
        if self.has_zeros:
            shards = groups, rows.covering(_PER_WORD)
            self._read_groups(
                stored, 1, f"{stored.module}.qzeros", shards, lambda words: _own(self._zeros(words), rows).mT
            )
        else:
            stored.weights.ignore(".qzeros")

    def _read_codes(self, stored: StoredMatrix) -> None:
        raise NotImplementedError

    def _zeros(self, words: Tensor) -> Tensor:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Awq(_Transposed):
    flags = ("awq", "awq_marlin", *Int4.flags)

    @classmethod
    def detect(cls, stated: Config) -> dict[str, Self]:
        if stated.values.get("quant_method") != "awq":
            return {}
        stated.expect("bits", 4)
        stated.expect("zero_point", True)
        if (version := stated.get(str, "version", "format", default="gemm").lower()) != "gemm":
            raise StartupError(f"The checkpoint is AWQ in the {version} layout, which is not supported; gemm is")
        return {"*": cls.in_groups(stated, has_zeros=True)}

    def _read_codes(self, stored: StoredMatrix) -> None:
        shards, copy = (stored.inputs, stored.rows.covering(_PER_WORD)), functools.partial(_copy_awq, stored.rows)
        stored.read("values", f"{stored.module}.qweight", *shards, copy=copy)

    def _zeros(self, words: Tensor) -> Tensor:
        return _awq_codes(words)


@dataclasses.dataclass(frozen=True)
class Gptq(_Transposed):
    flags = ("gptq", "gptq_marlin", *Int4.flags)

    zero_offset: int = 1  # The first version of the format stores each zero point less one.

    @classmethod
    def detect(cls, stated: Config) -> dict[str, Self]:
        if stated.values.get("quant_method") != "gptq":
            return {}
        dynamic = Config(stated.get(dict, "dynamic", default={}))
        rules = {
            f"re:{pattern.removeprefix('+:')}": cls._stated(Config(stated.values | dynamic.get(dict, pattern)))
            for pattern in dynamic.values
            if not pattern.startswith("-:")
        }
        return rules | {"*": cls._stated(stated)}

    @classmethod
    def _stated(cls, stated: Config) -> Self:
        stated.expect("bits", 4)
        if (version := stated.get(str, "checkpoint_format", "format", default="gptq")) not in ("gptq", "gptq_v2"):
            raise StartupError(f"The checkpoint is GPTQ in the {version} layout; only gptq and gptq_v2 are supported")
        format = cls.in_groups(
            stated, has_zeros=not stated.get(bool, "sym", default=True), zero_offset=int(version == "gptq")
        )
        if format.group and stated.values.get("desc_act") and not stated.values.get("static_groups"):
            raise StartupError(
                "The checkpoint is GPTQ with groups in activation order (desc_act), which is not supported"
            )
        return format

    def _read_codes(self, stored: StoredMatrix) -> None:
        shards = stored.inputs.over(_PER_WORD), stored.rows
        stored.read("values", f"{stored.module}.qweight", *shards, copy=lambda out, words: _copy_words(out, words.mT))
        stored.weights.ignore(".g_idx")  # Without activation order it only counts the groups.
        stored.weights.ignore(f".{stored.module.rpartition('.')[2]}.bias")  # AutoGPTQ gave every module one, of zeros.

    def _zeros(self, words: Tensor) -> Tensor:
        return (_codes(words) + self.zero_offset) & 15


def _copy_words(out: Tensor, words: Tensor) -> None:
    copy_stored(out.view(torch.int32), words)


def _codes(words: Tensor) -> Tensor:
    """The eight codes of each word along the last axis, lowest first."""
    if words.dtype != torch.int32:
        raise WrongType(words.dtype)
    return nibbles(words.contiguous().unsqueeze(-1).view(torch.uint8)).flatten(-2)


def _awq_codes(words: Tensor) -> Tensor:
    """A word has the four even outputs, and then the four odd ones."""
    return _codes(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def _own(codes: Tensor, rows: Shard) -> Tensor:
    """A rank's outputs, of those in the words that it has read."""
    return codes.narrow(-1, rows.start % _PER_WORD, rows.size)


def _copy_awq(rows: Shard, out: Tensor, words: Tensor) -> None:
    codes = _own(_awq_codes(words), rows)
    copy_stored(out, (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).mT)
