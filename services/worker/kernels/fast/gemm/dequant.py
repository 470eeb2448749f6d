"""Dequantising weights inside kernels, and quantising activations to FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync, unsupported_by_tensor_cores
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.quantization.base import Matrix, WeightFormat
from trunkline.worker.quantization.fp4 import MXFP4, NVFP4
from trunkline.worker.quantization.fp8 import E4M3, E4M3_MAX, FP8, MXFP8
from trunkline.worker.quantization.int4 import INT4
from trunkline.worker.quantization.unquantized import PLAIN

WEIGHT_ONLY = (NVFP4, MXFP4, INT4, MXFP8)  # Dequantised in registers, and multiplied in 16 bits.
ALL_KINDS = (PLAIN, FP8, *WEIGHT_ONLY)
_E4M3_MAX = tl.constexpr(E4M3_MAX)
_GROUPS_PER_PROGRAM = 16
_REGROUPED_BYTES = 64 << 20  # Per slice. Repacking needs several times this, and an update has little memory.


def unsupported_weights(op: WeightedOp, *inputs: int) -> str | None:
    format = op.format
    is_fp8 = format.kind in (FP8, MXFP8)
    if is_fp8 and op.device.type == "cuda" and torch.cuda.get_device_capability(op.device) < (8, 9):
        return "FP8 needs an Ada or Hopper GPU, or later"
    if (is_fp8 or format.kind == INT4) and (format.block < 32 or any(size % format.block for size in inputs)):
        return f"it needs whole {format.kind.upper()} blocks of 32 or more, not {inputs} in blocks of {format.block}"
    if format.is_four_bit and any(size % 32 for size in inputs):
        return f"it needs dimensions that are multiples of 32, not {inputs}"
    return op.unsupported_format() or unsupported_by_tensor_cores(op, *inputs)


def regroup_codes(format: WeightFormat, matrix: Matrix) -> Matrix:
    """Reorders four-bit codes in place, as 16-bit words: of each 32 inputs, nibble n of word j gets input 8n + j.

    Each nibble of a tile of words then matches runs of consecutive inputs. A run's NVFP4 scales become one word too.
    """
    if not format.is_four_bit:
        return matrix
    assert matrix.scales is not None
    for values in matrix.values.chunk(1 + matrix.values.nbytes // _REGROUPED_BYTES):
        first, second = values.unflatten(-1, (-1, 2, 2, 4)).unbind(-2)
        even, odd = first & 15 | second << 4, first >> 4 | second & 240
        values.copy_(torch.stack([even, odd], dim=-1).flatten(-2).transpose(-1, -2).flatten(-3))
    scales = matrix.scales.view(torch.uint16) if format.kind == NVFP4 else matrix.scales
    return matrix._replace(values=matrix.values.view(torch.uint16), scales=scales)


# For two words at once. A code's three magnitude bits, placed across the lower border of bfloat16's exponent, read as
# its value times 2^-126. One integer multiplication puts them and the sign there. An e4m3 byte shifted by four bits
# likewise reads as its value times 2^-120.
_CODES = """
    shr.u32 upper, $4, 8;
    and.b32 v0, $4, 0x000F000F;    mul.lo.u32 v0, v0, 0x1040; and.b32 v0, v0, 0x81C081C0;
    and.b32 v1, $4, 0x00F000F0;    mul.lo.u32 v1, v1, 0x0104; and.b32 v1, v1, 0x81C081C0;
    and.b32 v2, upper, 0x000F000F; mul.lo.u32 v2, v2, 0x1040; and.b32 v2, v2, 0x81C081C0;
    and.b32 v3, upper, 0x00F000F0; mul.lo.u32 v3, v3, 0x0104; and.b32 v3, v3, 0x81C081C0;"""
_TIMES_2_TO_126 = """
    mov.b32 power, 0x7E807E80;
    fma.rn.bf16x2 v0, v0, power, zero; fma.rn.bf16x2 v1, v1, power, zero;
    fma.rn.bf16x2 v2, v2, power, zero; fma.rn.bf16x2 v3, v3, power, zero;"""
_TIMES_SCALES = """
    fma.rn.bf16x2 $0, v0, low, zero;  fma.rn.bf16x2 $1, v1, low, zero;
    fma.rn.bf16x2 $2, v2, high, zero; fma.rn.bf16x2 $3, v3, high, zero;
}"""
_REGISTERS = "{ .reg .b32 upper, v0, v1, v2, v3, low, high, power, zero; mov.b32 zero, 0x80008000;"
_E4M3_SCALES = """
    mov.b32 power, 0x7B807B80;
    shl.b32 low, $5, 4;  and.b32 low, low, 0x07F007F0;   fma.rn.bf16x2 low, low, power, zero;
    shr.u32 high, $5, 4; and.b32 high, high, 0x07F007F0; fma.rn.bf16x2 high, high, power, zero;"""
_VALUES = _CODES + _TIMES_2_TO_126 + _TIMES_SCALES
_DEQUANTIZE_NVFP4 = tl.constexpr(_REGISTERS + _E4M3_SCALES + _VALUES)
_DEQUANTIZE_MXFP4 = tl.constexpr(_REGISTERS + "shl.b32 low, $5, 7; mov.b32 high, low;" + _VALUES)
_SCALE_FP4 = tl.constexpr(_REGISTERS + "mov.b32 low, $5; mov.b32 high, $6;" + _CODES + _TIMES_SCALES)
# `scale_codes` gives floats this many times too small, so that one multiplication both converts and scales them.
GAIN = tl.constexpr(2.0**32)
_SCALE_E4M3 = tl.constexpr("""{ .reg .b32 both, factors;
    prmt.b32 both, $2, 0, 0x9180; shl.b32 both, both, 4; and.b32 both, both, 0x87F087F0;
    mov.b32 factors, {$3, $3}; mul.rn.bf16x2 both, both, factors; mov.b32 {$0, $1}, both;
}""")
# Each scale times 2^94.
_NVFP4_FACTORS = tl.constexpr("""{ .reg .b32 both, power;
    prmt.b32 both, $2, 0, 0x4140; shl.b32 both, both, 4; and.b32 both, both, 0x07F007F0;
    mov.b32 power, 0x7B807B80; mul.rn.bf16x2 both, both, power;
    mov.b32 power, 0x6E806E80; mul.rn.bf16x2 both, both, power;
    mov.b32 {$0, $1}, both;
}""")
_MXFP4_FACTORS = tl.constexpr("""{ .reg .b32 both;
    min.u32 both, $2, 160; mad.lo.u32 both, both, 0x00800080, 0x2F002F00; mov.b32 {$0, $1}, both;
}""")


def _int4_assembly(pair: str, one: int, base: int) -> str:
    """A code in the low bits of `base` (128 in bfloat16, 1024 in float16) reads as their sum. Only scaling rounds."""
    constants = {"one": one, "minus_one": one | 0x8000, "minus_offset": base + 8 | 0x8000, "base": base, "zero": 0x8000}
    lines = [f".reg .b32 {name}; mov.b32 {name}, {bits * 0x10001:#x};" for name, bits in constants.items()]
    lines.append(f".reg .b32 v, shift; fma.rn.{pair} shift, $6, minus_one, minus_offset;")
    for n in range(4):
        lines.append(f"shr.u32 v, $4, {4 * n}; lop3.b32 v, v, 0x000F000F, base, 0xEA;")
        lines.append(f"fma.rn.{pair} v, v, one, shift; fma.rn.{pair} ${n}, v, $5, zero;")
    return "{" + "\n".join(lines) + "}"


_INT4_TO_BFLOAT16 = tl.constexpr(_int4_assembly("bf16x2", 0x3F80, 0x4300))
_INT4_TO_FLOAT16 = tl.constexpr(_int4_assembly("f16x2", 0x3C00, 0x6400))


@triton.jit
def _fp4_scales(scales, KIND: tl.constexpr):
    """In float32: the scales of a run's first and last 16 inputs."""
    if KIND == "nvfp4":
        low = ((scales & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
        high = ((scales >> 8 & 127) << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        low = powers_of_two(scales)
        high = low
    return low, high


@triton.jit
def _scaled_in_float32(words, low, high, dtype: tl.constexpr):
    nibbles = ()
    for n in tl.static_range(4):
        bits = ((words >> 4 * n & 7) << 9 | (words >> 4 * n & 8) << 12).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384 * (low if n < 2 else high)
        nibbles = nibbles + (values.to(dtype),)  # noqa: RUF005
    return nibbles


@triton.jit
def _dequantize_fp4(words, scales, dtype: tl.constexpr, KIND: tl.constexpr):
    scales = scales.to(tl.uint16)
    if dtype == tl.bfloat16:
        nibbles = tl.inline_asm_elementwise(
            _DEQUANTIZE_NVFP4 if KIND == "nvfp4" else _DEQUANTIZE_MXFP4, "=r,=r,=r,=r,r,r", [words, scales],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2,
        )  # fmt: skip
    else:
        low, high = _fp4_scales(scales, KIND)
        nibbles = _scaled_in_float32(words, low, high, dtype)
    return nibbles


@triton.jit
def _dequantize_int4(words, scales, zeros, dtype: tl.constexpr):
    if dtype == tl.float32:
        nibbles = ()
        for n in tl.static_range(4):
            nibbles = nibbles + (((words >> 4 * n & 15).to(dtype) - 8 - zeros) * scales,)  # noqa: RUF005
    elif dtype == tl.bfloat16:
        nibbles = tl.inline_asm_elementwise(
            _INT4_TO_BFLOAT16, "=r,=r,=r,=r,r,r,r", [words, scales, zeros],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2,
        )  # fmt: skip
    else:
        nibbles = tl.inline_asm_elementwise(
            _INT4_TO_FLOAT16, "=r,=r,=r,=r,r,r,r", [words, scales, zeros],
            (tl.float16, tl.float16, tl.float16, tl.float16), True, 2,
        )  # fmt: skip
    return nibbles


@triton.jit
def low_bits(words, dtype: tl.constexpr):
    BITS: tl.constexpr = dtype.primitive_bitwidth
    return words.to(tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else tl.uint32).to(dtype, bitcast=True)


@triton.jit
def load_scales(scales, places, inside, KIND: tl.constexpr):
    """Scales along a row, and their zero points. A format without any gets its scales again."""
    if KIND == "int4_zeros":
        BITS: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
        pairs = tl.load(scales.to(tl.pointer_type(tl.uint32 if BITS == 16 else tl.uint64)) + places, inside, 0)
        factors, zeros = low_bits(pairs, scales.dtype.element_ty), low_bits(pairs >> BITS, scales.dtype.element_ty)
    else:
        factors = tl.load(scales + places, inside, 0)
        zeros = factors
    return factors, zeros


@triton.jit
def dequantize_codes(words, scales, zeros, dtype: tl.constexpr, KIND: tl.constexpr):
    """The values of the four nibbles. Each word has what `load_scales` gave for it."""
    if KIND == "int4_zeros":
        nibbles = _dequantize_int4(words, scales, zeros, dtype)
    elif KIND == "int4":
        nibbles = _dequantize_int4(words, scales, tl.zeros_like(scales), dtype)
    else:
        nibbles = _dequantize_fp4(words, scales, dtype, KIND)
    return nibbles


@triton.jit
def run_factors(scales, zeros, dtype: tl.constexpr, KIND: tl.constexpr):
    """The part of `dequantize_codes` that a run's words share. `scale_codes` takes the two results."""
    if KIND == "int4_zeros":
        first, second = scales, zeros
    elif KIND == "int4":
        first, second = scales, scales - scales
    elif KIND == "mxfp8":
        first = powers_of_two(tl.minimum(scales, 166) + 88).to(dtype)
        second = first
    elif dtype == tl.bfloat16:
        first, second = tl.inline_asm_elementwise(
            _NVFP4_FACTORS if KIND == "nvfp4" else _MXFP4_FACTORS, "=h,=h,r", [scales.to(tl.uint32)],
            (tl.bfloat16, tl.bfloat16), True, 1,
        )  # fmt: skip
    else:
        first, second = _fp4_scales(tl.minimum(scales, 160) if KIND == "mxfp4" else scales, KIND)
        first, second = (first * (2.0**126 / GAIN)).to(dtype), (second * (2.0**126 / GAIN)).to(dtype)
    return first, second


@triton.jit
def scale_codes(words, first, second, KIND: tl.constexpr):
    if KIND == "int4" or KIND == "int4_zeros":
        nibbles = _dequantize_int4(words, first, second, first.dtype)
    elif first.dtype == tl.bfloat16:
        nibbles = tl.inline_asm_elementwise(
            _SCALE_FP4, "=r,=r,=r,=r,r,r,r", [words, first, second],
            (tl.bfloat16, tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2,
        )  # fmt: skip
    else:
        nibbles = _scaled_in_float32(words, first * 2.0**-126, second * 2.0**-126, first.dtype)
    return nibbles


@triton.jit
def scale_bytes(pairs, factors):
    """As `scale_codes`, for words of two MXFP8 weights."""
    if factors.dtype == tl.bfloat16:
        low, high = tl.inline_asm_elementwise(
            _SCALE_E4M3, "=h,=h,r,h", [pairs.to(tl.uint32), factors], (tl.bfloat16, tl.bfloat16), True, 1
        )
    else:
        low = low_bits(pairs, tl.float8e4nv).to(tl.float16).to(tl.float32) * (factors * 2.0**-120)
        high = low_bits(pairs >> 8, tl.float8e4nv).to(tl.float16).to(tl.float32) * (factors * 2.0**-120)
    return low, high


@triton.jit
def powers_of_two(exponents):
    """From E8M0 to float32."""
    return (exponents.to(tl.uint32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def awaited(acc, dtype: tl.constexpr):
    """Ends a step of a loop whose dots take dequantised weights of that dtype from registers.

    Triton 3.6 would leave the last wgmma running while the next step overwrites those registers, which now and then
    gives wrong sums (triton-lang/triton#9433). Using the result makes it wait. This compiles to no instruction.
    """
    if dtype != tl.float32:  # Only Triton's interpreter runs in float32.
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def block_row(matrix, rows, N: tl.constexpr, BLOCK: tl.constexpr, ALTERNATING: tl.constexpr):
    """The row of FP8 scales that covers these rows of a matrix in a stack."""
    return matrix * ((N + BLOCK - 1) // BLOCK) + (rows // (2 * BLOCK) * 2 + rows % 2 if ALTERNATING else rows // BLOCK)


@triton.jit
def quantize_rows(x):
    """In FP8, with a scale for each row."""
    wide = x.to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True), 1e-30) / _E4M3_MAX
    return (wide * (1 / scale)).to(tl.float8e4nv), scale


@triton.jit
def quantize_groups(x, values, scales, group_count, part, BLOCK: tl.constexpr, GROUPS: tl.constexpr):
    groups = part * GROUPS + tl.arange(0, GROUPS)[:, None]
    places = groups.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    codes, scale = quantize_rows(tl.load(x + places, groups < group_count, 0.0))
    tl.store(values + places, codes, groups < group_count)
    tl.store(scales + groups, scale, groups < group_count)


@triton.jit(do_not_specialize=["group_count"])
def _quantize_groups(x, values, scales, group_count, BLOCK: tl.constexpr, GROUPS: tl.constexpr, PDL: tl.constexpr):
    pdl_sync(PDL)
    quantize_groups(x, values, scales, group_count, tl.program_id(0), BLOCK, GROUPS)


def gemm_inputs(format: WeightFormat, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The GEMM's activations. With FP8 weights they are quantised to FP8, with a scale for each group of a row."""
    return quantize_fp8(x, format.block) if format.kind == FP8 else (x, None)


def empty_fp8(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x, dtype=E4M3), x.new_empty(x.numel() // block, dtype=torch.float32)


def quantize_fp8(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    values, scales = empty_fp8(x, block)
    _quantize_groups[(triton.cdiv(len(scales), _GROUPS_PER_PROGRAM),)](
        x, values, scales, len(scales), block, _GROUPS_PER_PROGRAM, **pdl_args(x.device)
    )
    return values, scales
