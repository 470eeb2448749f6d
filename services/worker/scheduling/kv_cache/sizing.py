"""Sizes the KV cache: groups a model's declared state into pools, and divides the memory budget among them."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.speculation import require_room_for_optional_drafts
from trunkline.worker.scheduling.kv_cache.pool_managers import PageSizes, pages_for
from trunkline.worker.state import PagedState, Pool, RecurrentState

LayerState = PagedState | RecurrentState

MIN_TOKENS = 256
MAX_TOKENS = 1 << 26
# When memory is short, state that grows with sequences and state that grows with tokens share it in this ratio.
_TYPICAL_SEQUENCE_TOKENS = 2048
# With prefix caching, a window or a snapshot is kept for the end of the prompt and for the end of the output.
CACHED_STATES = 2
# A prefix is hit only with its window or its snapshot. Those get at least this share of the prefixes' bytes.
CACHED_STATES_FRACTION = 1 / 8


@dataclass(frozen=True)
class CacheLayout:
    pools: list[Pool]
    page_sizes: PageSizes
    token_capacity: int
    # A sequence this long fits in every pool when it is alone, so the scheduler can always make progress.
    max_sequence_length: int
    max_running: int
    chunk_tokens: int

    @property
    def device_bytes(self) -> int:
        return sum(pool.pages * pool.page_bytes for pool in self.pools)


def size_cache(
    states: list[LayerState], budget: int, settings: Settings, asked_length: int | None = None
) -> CacheLayout:
    """The largest layout within `budget` bytes. `settings` have their defaults filled in.

    `asked_length` is a --context-length that the user gave. If it can fit, it takes memory from windows and states.
    """
    rows = (entry.row_tokens for entry in states if isinstance(entry, PagedState))
    page_sizes = PageSizes(settings.page_size, unit := math.lcm(settings.page_size, *rows))
    if settings.max_total_tokens is not None and settings.max_total_tokens < unit:
        raise StartupError(f"--max-total-tokens {settings.max_total_tokens} is less than a page of {unit}.")
    groups = _group_by_lifetime(states)

    least = pages_for(min(MIN_TOKENS, settings.context_length or MIN_TOKENS), unit) * unit
    reserved = pages_for(asked_length or 0, unit) * unit
    if _layout(groups, page_sizes, least, reserved, settings).device_bytes > budget:
        reserved = 0

    def bytes_at(scale: int) -> int:
        return _layout(groups, page_sizes, scale, reserved, settings).device_bytes

    scales = range(least, MAX_TOKENS, unit)
    fitting = bisect_right(scales, budget, key=bytes_at)
    if not fitting:
        raise StartupError(
            f"Too little memory for the cache: {max(budget, 0) / 2**20:,.1f} MiB is left after the weights, and the "
            f"smallest cache takes {bytes_at(least) / 2**20:,.1f} MiB. Raise --mem-fraction-static, or free memory."
        )
    layout = _layout(groups, page_sizes, scales[fitting - 1], reserved, settings)
    unlimited = _layout(groups, page_sizes, MAX_TOKENS, 0, settings)
    require_room_for_optional_drafts(settings, layout.max_sequence_length, unlimited.max_sequence_length)
    return layout


def _group_by_lifetime(states: list[LayerState]) -> dict[str, list[LayerState]]:
    groups: dict[str, list[LayerState]] = {"full": []}
    for entry in states:
        if isinstance(entry, RecurrentState):
            name = "recurrent"
        else:
            name = "full" if entry.window is None else f"window_{entry.window}"
        groups.setdefault(name, []).append(entry)
    return {name: entries for name, entries in groups.items() if entries}


def _layout(
    groups: dict[str, list[LayerState]], page_sizes: PageSizes, scale: int, reserved: int, settings: Settings
) -> CacheLayout:
    """The pools for `scale` tokens and their share of sequences, each within its flag's cap.

    There are at least `reserved` tokens, which add no sequences.
    """
    assert settings.context_length and settings.max_running_requests and settings.chunked_prefill_size
    tokens = page_sizes.align(min(max(scale, reserved), settings.max_total_tokens or MAX_TOKENS))
    sequences = min(pages_for(scale, _TYPICAL_SEQUENCE_TOKENS), settings.max_running_requests)
    pools: list[Pool] = []
    max_running = settings.max_running_requests

    def cached_states(copy_bytes: int) -> int:
        if settings.disable_radix_cache:
            return 0
        prefix_bytes = sum(pool.pages * pool.page_bytes for pool in pools if pool.name == "full")
        return max(sequences * CACHED_STATES, int(CACHED_STATES_FRACTION * prefix_bytes / copy_bytes))

    for name, entries in groups.items():
        rows = (entry.row_tokens for entry in entries if isinstance(entry, PagedState))
        pool = Pool(name, tuple(entries), 0, math.lcm(page_sizes.tokens_per_hash, *rows))
        pages = tokens // pool.page_tokens
        if isinstance(entries[0], RecurrentState):
            pages = min(sequences + cached_states(pool.page_bytes), settings.max_mamba_cache_size or MAX_TOKENS)
            max_running = min(max_running, pages)
        elif entries[0].window is not None:
            # Old pages are freed at aligned positions, one step late. Each step in flight may also hold a chunk.
            held = pages_for(entries[0].window + page_sizes.alignment, pool.page_tokens) + 1
            chunks = (settings.pp_size + 1) * pages_for(settings.chunked_prefill_size, pool.page_tokens)
            kept = pages_for(entries[0].window, pool.page_tokens)
            pages = min(sequences * held + chunks + cached_states(kept * pool.page_bytes) * kept, pages)
        pools.append(replace(pool, pages=pages + 1))
    longest = min(settings.context_length, tokens)
    return CacheLayout(pools, page_sizes, tokens, longest, max_running, settings.chunked_prefill_size)
