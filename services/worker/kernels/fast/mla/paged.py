"""Reads and writes `PagedEntries` inside kernels. FP8_DIM counts a packed entry's FP8 channels, and is 0 otherwise."""

from typing import Any

import triton
import triton.language as tl

from trunkline.worker.kernels.ops.mla import PagedEntries
from trunkline.worker.kernels.ops.packed_entries import GROUP, MIN_AMAX, EntryType, PackedEntryFormat
from trunkline.worker.quantization.fp8 import E4M3_MAX

_GROUP, _MIN_AMAX, _E4M3_MAX = tl.constexpr(GROUP), tl.constexpr(MIN_AMAX), tl.constexpr(E4M3_MAX)


def cache_arguments(cache: PagedEntries | None) -> tuple[Any, Any, int, int, int]:
    """The pages, the page table, its stride, the entries of a page, and the elements of an entry."""
    if cache is None:
        return None, None, 0, 0, 0
    return cache.pages, cache.page_table, cache.page_table.stride(0), cache.pages.shape[1], cache.pages.shape[2]


def paging(prefix: str) -> list[str]:
    """Arguments not to specialise on, so that the kernel which was checked at the start also serves the real cache."""
    return [prefix + name for name in ("table", "stride", "page")]


def fp8_channels(kind: EntryType | None) -> int:
    return kind.fp8_dim if isinstance(kind, PackedEntryFormat) else 0


@triton.jit
def entry_ptrs(pages, slot_table, entries, wanted, page_size, ENTRY: tl.constexpr):
    """Pointers to these entries of a slot. The indices that are not `wanted` may have any value."""
    entries, page_size = entries.to(tl.uint32), tl.cast(page_size, tl.uint32)  # Unsigned is faster.
    page = tl.load(slot_table + entries // page_size, wanted, 0).to(tl.int64)
    return pages + (page * page_size + entries % page_size) * ENTRY


@triton.jit
def grouped_length(length, most_groups, GROUP: tl.constexpr):
    """How many tokens a query reads: those of its chosen groups, and those of its unfinished one."""
    return tl.minimum(length // GROUP, most_groups) * GROUP + length % GROUP


@triton.jit
def grouped_tokens(chosen, places, count, length, GROUP: tl.constexpr):
    """The positions of the tokens at these places among the `count` that a query reads."""
    is_chosen = places < count // GROUP * GROUP
    return tl.load(chosen + places // GROUP, is_chosen, length // GROUP) * GROUP + places % GROUP


@triton.jit
def load_nope(starts, COUNT: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr, FP8_DIM: tl.constexpr):
    """[entries, SIZE] with the first COUNT channels, which in a packed entry must be the FP8 ones."""
    channels = tl.arange(0, SIZE)[None, :]
    if FP8_DIM:
        GROUPS: tl.constexpr = (SIZE + _GROUP - 1) // _GROUP
        codes, groups = starts[:, None] + 2 * (DIM - FP8_DIM), tl.arange(0, GROUPS)[None, :]
        values = tl.load(codes + channels, channels < COUNT, 0).to(tl.float8e4nv, bitcast=True)
        exponents = tl.load(codes + FP8_DIM + groups, groups * _GROUP < COUNT, 0)
        scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)[:, :, None]
        scales = scales.broadcast_to(values.shape[0], GROUPS, SIZE // GROUPS).reshape(values.shape)
        nope = values.to(tl.float16).to(tl.float32) * scales
    else:
        nope = tl.load(starts[:, None] + channels, channels < COUNT, 0.0)
    return nope


@triton.jit
def load_pe(starts, COUNT: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr, FP8_DIM: tl.constexpr):
    """[entries, SIZE] with the last COUNT channels, which in a packed entry must be the bfloat16 ones."""
    channels = tl.arange(0, SIZE)[None, :]
    first = starts.to(tl.pointer_type(tl.bfloat16)) if FP8_DIM else starts + (DIM - COUNT)
    return tl.load(first[:, None] + channels, channels < COUNT, 0.0)


@triton.jit
def store_entry(start, values, DIM: tl.constexpr, FP8_DIM: tl.constexpr):
    SIZE: tl.constexpr = values.shape[0]
    channels = tl.arange(0, SIZE)
    if FP8_DIM:
        GROUPS: tl.constexpr = (SIZE + _GROUP - 1) // _GROUP
        is_bf16, codes = (channels >= FP8_DIM) & (channels < DIM), start + 2 * (DIM - FP8_DIM)
        tl.store(start.to(tl.pointer_type(tl.bfloat16)) + (channels - FP8_DIM), values, is_bf16)
        groups = tl.where(channels < FP8_DIM, values, 0.0).reshape(GROUPS, SIZE // GROUPS)
        numbers = tl.arange(0, GROUPS)
        min_scales = tl.maximum(tl.max(tl.abs(groups), 1), _MIN_AMAX) * (1 / _E4M3_MAX)
        exponents = (min_scales.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scaled = (groups * ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]).reshape(SIZE)
        tl.store(codes + channels, scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True), channels < FP8_DIM)
        tl.store(codes + FP8_DIM + numbers, exponents, numbers * _GROUP < FP8_DIM)
    else:
        tl.store(start + channels, values, channels < DIM)
