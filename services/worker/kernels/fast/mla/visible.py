"""Which cache entries a token of MLA sees: first those of the sliding window (`swa`), then those of the main cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trunkline.worker.kernels.fast.mla.paged import entry_ptrs, grouped_length, grouped_tokens
from trunkline.worker.kernels.ops.mla import FIRST_BUFFERED

_FIRST_BUFFERED = tl.constexpr(FIRST_BUFFERED)


class Visible(NamedTuple):
    token: Any
    slot: Any
    length: Any  # Of the sequence, up to this token.
    swa_len: Any
    kv_len: Any


@triton.jit
def count_entries(
    token, slots, positions, chosen, counts, swa, kv,
    WINDOW: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    slot, length = tl.load(slots + token), tl.load(positions + token) + 1
    swa_len = tl.minimum(length, WINDOW) if swa is not None else length * 0
    kv_len = length // RATIO if kv is not None else length * 0
    if GROUP > 1:
        kv_len = grouped_length(length, TOP_K, GROUP)
    elif chosen is not None:
        kv_len = tl.minimum(kv_len, TOP_K)
    if counts is not None:
        kv_len = tl.load(counts + token)
    return Visible(token, slot, length, swa_len, kv_len)


@triton.jit
def split_range(visible, min_blocks, BLOCK: tl.constexpr):
    """The start and end of this program's entries. The grid's second axis counts the splits."""
    total = visible.swa_len + visible.kv_len
    size = tl.maximum((total + tl.num_programs(1) * BLOCK - 1) // (tl.num_programs(1) * BLOCK), min_blocks) * BLOCK
    start = tl.program_id(1) * size
    return start, tl.minimum(start + size, total)


@triton.jit
def entry_addresses(
    places, visible, chosen, swa, swa_table, swa_stride, swa_page, SWA_ROW: tl.constexpr,
    kv, kv_table, kv_stride, kv_page, KV_ROW: tl.constexpr, buffer, TOP_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """As integers, for the entries at these places among those that the token sees."""
    in_swa = places < visible.swa_len
    if swa is not None:
        table, rows = swa_table + visible.slot * swa_stride, visible.length - visible.swa_len + places
        addresses = entry_ptrs(swa, table, rows, in_swa, swa_page, SWA_ROW).to(tl.int64)
    if kv is not None:
        table, rows = kv_table + visible.slot * kv_stride, places - visible.swa_len
        if GROUP > 1:
            rows = grouped_tokens(chosen + visible.token * TOP_K, rows, visible.kv_len, visible.length, GROUP)
        elif chosen is not None:
            rows = tl.load(chosen + visible.token * TOP_K + rows, ~in_swa, 0)
        if buffer is None:
            kv_addresses = entry_ptrs(kv, table, rows, ~in_swa, kv_page, KV_ROW).to(tl.int64)
        else:
            on_host = entry_ptrs(kv, table, rows, ~in_swa & (rows >= 0), kv_page, KV_ROW).to(tl.int64)
            in_buffer = (buffer + (-rows + _FIRST_BUFFERED).to(tl.int64) * KV_ROW).to(tl.int64)
            kv_addresses = tl.where(rows >= 0, on_host, in_buffer)
        addresses = kv_addresses if swa is None else tl.where(in_swa, addresses, kv_addresses)
    return addresses
