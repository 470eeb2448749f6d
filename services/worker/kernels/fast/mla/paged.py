"""`PagedRows` inside kernels. NARROW counts a packed row's FP8 channels, and is 0 for a plain row."""

from typing import Any

import triton
import triton.language as tl

from trunkline.worker.kernels.ops.mla import PagedRows
from trunkline.worker.kernels.ops.packed_rows import GROUP, LEAST_PEAK, PackedRowFormat, RowType
from trunkline.worker.quantization.fp8 import E4M3_MAX

_GROUP, _LEAST_PEAK, _E4M3_MAX = tl.constexpr(GROUP), tl.constexpr(LEAST_PEAK), tl.constexpr(E4M3_MAX)


def row_arguments(cache: PagedRows | None) -> tuple[Any, Any, int, int, int]:
    """The pages, the page table, its stride, the rows of a page, and the elements of a row."""
    if cache is None:
        return None, None, 0, 0, 0
    return cache.pages, cache.page_table, cache.page_table.stride(0), cache.pages.shape[1], cache.pages.shape[2]


def paging(prefix: str) -> list[str]:
    """Arguments not to specialise on, so that the kernel which was checked at the start also serves the real cache."""
    return [prefix + name for name in ("table", "stride", "page")]


def narrow_channels(kind: RowType | None) -> int:
    return kind.narrow if isinstance(kind, PackedRowFormat) else 0


@triton.jit
def row_starts(pages, slot_table, rows, wanted, page_rows, ROW: tl.constexpr):
    """Pointers to these rows of a slot. Those that are not wanted may be any number."""
    rows, page_rows = rows.to(tl.uint32), tl.cast(page_rows, tl.uint32)  # Dividing without a sign is cheaper.
    page = tl.load(slot_table + rows // page_rows, wanted, 0).to(tl.int64)
    return pages + (page * page_rows + rows % page_rows) * ROW


@triton.jit
def load_front(starts, COUNT: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, NARROW: tl.constexpr):
    """[rows, SIZE] with the first COUNT channels, which in a packed row must be the narrow ones."""
    channels = tl.arange(0, SIZE)[None, :]
    if NARROW:
        GROUPS: tl.constexpr = (SIZE + _GROUP - 1) // _GROUP
        codes, groups = starts[:, None] + 2 * (WIDTH - NARROW), tl.arange(0, GROUPS)[None, :]
        values = tl.load(codes + channels, channels < COUNT, 0).to(tl.float8e4nv, bitcast=True)
        exponents = tl.load(codes + NARROW + groups, groups * _GROUP < COUNT, 0)
        scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)[:, :, None]
        scales = scales.broadcast_to(values.shape[0], GROUPS, SIZE // GROUPS).reshape(values.shape)
        front = values.to(tl.float16).to(tl.float32) * scales
    else:
        front = tl.load(starts[:, None] + channels, channels < COUNT, 0.0)
    return front


@triton.jit
def load_tail(starts, COUNT: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, NARROW: tl.constexpr):
    """[rows, SIZE] with the last COUNT channels, which in a packed row must be the wide ones."""
    channels = tl.arange(0, SIZE)[None, :]
    first = starts.to(tl.pointer_type(tl.bfloat16)) if NARROW else starts + (WIDTH - COUNT)
    return tl.load(first[:, None] + channels, channels < COUNT, 0.0)


@triton.jit
def store_row(start, values, WIDTH: tl.constexpr, NARROW: tl.constexpr):
    SIZE: tl.constexpr = values.shape[0]
    channels = tl.arange(0, SIZE)
    if NARROW:
        GROUPS: tl.constexpr = (SIZE + _GROUP - 1) // _GROUP
        is_wide, codes = (channels >= NARROW) & (channels < WIDTH), start + 2 * (WIDTH - NARROW)
        tl.store(start.to(tl.pointer_type(tl.bfloat16)) + (channels - NARROW), values, is_wide)
        groups, numbers = tl.where(channels < NARROW, values, 0.0).reshape(GROUPS, SIZE // GROUPS), tl.arange(0, GROUPS)
        least_scales = tl.maximum(tl.max(tl.abs(groups), 1), _LEAST_PEAK) * (1 / _E4M3_MAX)
        exponents = (least_scales.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scaled = (groups * ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]).reshape(SIZE)
        tl.store(codes + channels, scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True), channels < NARROW)
        tl.store(codes + NARROW + numbers, exponents, numbers * _GROUP < NARROW)
    else:
        tl.store(start + channels, values, channels < WIDTH)
