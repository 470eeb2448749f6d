"""Fetches selected KV cache entries from host memory in Triton. The GPU reads it directly, so a graph can hold this.

There are three launches, since each needs all of the one before: take tickets, look them up, and copy.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.mla.paged import entry_ptrs, paging
from trunkline.worker.kernels.fast.runtime.launch import num_sms
from trunkline.worker.kernels.ops import entry_buffer
from trunkline.worker.kernels.ops.mla import FIRST_BUFFERED, PagedEntries

_LATEST, _SELECTED, _MISSED = map(tl.constexpr, (entry_buffer.LATEST, entry_buffer.SELECTED, entry_buffer.MISSED))
_BEFORE_CLAIMS, _BEFORE_COPIES = map(tl.constexpr, (entry_buffer.BEFORE_CLAIMS, entry_buffer.BEFORE_COPIES))
_FIRST_BUFFERED = tl.constexpr(FIRST_BUFFERED)
_MOST_CHOICES, _COPIED_ROWS = 512, 4


@triton.jit
def _choices(
    chosen, slots, positions, table, stride, page, TOP_K: tl.constexpr, ROW_TOKENS: tl.constexpr, DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program's indices in `chosen` and their mask, the entries, whether those are final, and their places."""
    token, ranks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    entries = tl.load(chosen + token * TOP_K + ranks, ranks < TOP_K, -1)
    is_final = (entries >= 0) & (entries < (tl.load(positions + token) + 1 - DRAFTS) // ROW_TOKENS)
    places = entry_ptrs(0, table + tl.load(slots + token) * stride, entries, is_final, page, 1)
    return token * TOP_K + ranks, ranks < TOP_K, entries, is_final, places


@triton.jit(do_not_specialize=["size", "tickets", *paging("")])
def _claim(
    chosen, slots, positions, table, stride, page, tickets, counters, size,
    TOP_K: tl.constexpr, ROW_TOKENS: tl.constexpr, DRAFTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    _, _, _, is_final, places = _choices(
        chosen, slots, positions, table, stride, page, TOP_K, ROW_TOKENS, DRAFTS, BLOCK
    )
    before = tl.load(counters + _BEFORE_CLAIMS)
    is_missing = is_final & (tl.load(tickets + places, is_final, 0) <= before - size)
    # Several tokens may miss one entry. The first makes it look present, with a number below every new ticket.
    earlier = tl.atomic_max(tickets + places, tl.zeros_like(places) + before, is_missing, sem="relaxed")
    is_first = is_missing & (earlier <= before - size)
    count = tl.sum(is_first.to(tl.int32))
    if count > 0:
        start = tl.atomic_add(counters + _LATEST, count.to(tl.int64), sem="relaxed")
        tl.atomic_max(tickets + places, start + tl.cumsum(is_first.to(tl.int32), 0), is_first, sem="relaxed")


@triton.jit(do_not_specialize=["size", "tickets", *paging("")])
def _look_up(
    chosen, slots, positions, table, stride, page, tickets, counters, size, sources, out,
    TOP_K: tl.constexpr, ROW_TOKENS: tl.constexpr, DRAFTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    indices, inside, entries, is_final, places = _choices(
        chosen, slots, positions, table, stride, page, TOP_K, ROW_TOKENS, DRAFTS, BLOCK
    )
    before, own = tl.load(counters + _BEFORE_CLAIMS), tl.load(tickets + places, is_final, 0)
    is_buffered, rows = is_final & (own > tl.load(counters + _LATEST) - size), (own % size).to(tl.int32)
    tl.store(sources + rows, places.to(tl.int32), is_buffered & (own > before))
    tl.store(out + indices, tl.where(is_buffered, _FIRST_BUFFERED - rows, entries), inside)
    selected, hits = tl.sum((entries >= 0).to(tl.int32)), tl.sum((is_buffered & (own <= before)).to(tl.int32))
    tl.atomic_add(counters + _SELECTED, selected.to(tl.int64), sem="relaxed")
    tl.atomic_add(counters + _MISSED, (selected - hits).to(tl.int64), sem="relaxed")
    tl.store(counters + _BEFORE_COPIES, before, tl.program_id(0) + tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["size"])
def _copy(pages, rows, sources, counters, size, ENTRY: tl.constexpr, BLOCK: tl.constexpr):
    latest = tl.load(counters + _LATEST)
    count = tl.minimum(latest - tl.load(counters + _BEFORE_COPIES), size).to(tl.int32)
    elements = tl.arange(0, triton.next_power_of_2(ENTRY))[None, :]
    for first in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        ages = first + tl.arange(0, BLOCK)
        targets = (latest - ages) % size
        places = tl.load(sources + targets, ages < count, 0).to(tl.int64)
        inside = (ages < count)[:, None] & (elements < ENTRY)
        values = tl.load(pages + places[:, None] * ENTRY + elements, inside)
        tl.store(rows + targets[:, None] * ENTRY + elements, values, inside)
    tl.store(counters + _BEFORE_CLAIMS, latest, tl.program_id(0) == 0)


class TritonFetchEntries(entry_buffer.FetchEntries):
    graph_safe = True

    def __call__(self, chosen: Tensor, slots: Tensor, positions: Tensor, kv: PagedEntries) -> Tensor:
        assert kv.buffer
        (rows, sources, tickets, counters), table, out = kv.buffer, kv.page_table, chosen.new_empty(chosen.shape)
        block = min(triton.next_power_of_2(self.top_k), _MOST_CHOICES)
        grid, sizes = (len(chosen), triton.cdiv(self.top_k, block)), (self.top_k, self.row_tokens, self.drafts, block)
        inputs = chosen, slots, positions, table, table.stride(0), kv.pages.shape[1], tickets, counters, len(rows)
        _claim[grid](*inputs, *sizes)
        _look_up[grid](*inputs, sources, out, *sizes)
        _copy[(4 * num_sms(self.device),)](kv.pages, rows, sources, counters, len(rows), rows.shape[1], _COPIED_ROWS)
        return out
