"""A model's KV cache and recurrent state, as its layers declare them. The cache code knows only these declarations."""

import math
from collections import Counter

import msgspec

_TICKET_BYTES, _SOURCE_BYTES = 8, 4  # An `EntryBuffer` has these for each row of the cache, and for each of its own.


class StateEntry(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    name: str
    shape: tuple[int, ...]  # Of one row, or of one sequence's state, on this rank.
    dtype: str  # The name in torch and numpy.
    value_bytes: int
    shard_axis: int | None = None  # The axis of `shape` that is sharded over ranks. None: it is replicated.
    shard_total: int | None = None  # That axis's full length, if shards may be replicated, as KV heads are.
    is_draft: bool = False  # The draft model's state. It affects the acceptance rate, never the output.
    stage: int = 0  # The pipeline stage that holds it.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.value_bytes


class PagedState(StateEntry, frozen=True, kw_only=True):
    """Paged KV cache: a row for each position, or for each `compress_ratio` positions."""

    compress_ratio: int = 1
    window: int | None = None  # A token reads only this many latest positions, its own included.
    on_host: bool = False  # The forward pass emits these rows (`StepResult.captured`) and never reads them.
    row_shards: int = 1  # A rank holds one in this many rows: row j is on the rank whose number is j modulo this.
    # If set, the rows are in host memory that the device reads, and its buffer has room for this fraction of them.
    buffered: float = 0.0

    @property
    def device_bytes(self) -> int:
        """Of one row."""
        return math.ceil((self.bytes + _SOURCE_BYTES) * self.buffered) + _TICKET_BYTES if self.buffered else self.bytes

    @property
    def row_tokens(self) -> int:
        """The positions for each row that a rank holds."""
        return self.compress_ratio * self.row_shards


class RecurrentState(StateEntry, frozen=True, kw_only=True):
    """SSM or conv state: one page per sequence, overwritten by every token."""


class Pool(msgspec.Struct, frozen=True):
    """A KV cache group: layers' states that are allocated and freed together, and so share page numbers.

    Page 0 is never handed out, so padding can write there. A recurrent pool's page is one sequence's state, at index 0
    of its page table.
    """

    name: str
    entries: tuple[PagedState | RecurrentState, ...]
    pages: int  # Page 0 included.
    page_tokens: int

    @property
    def page_bytes(self) -> int:
        """On the device. In a pipeline, all stages have as many pages, and this is the most that one takes."""
        by_stage = Counter[int]()
        for entry in self.entries:
            if not isinstance(entry, PagedState):
                by_stage[entry.stage] += entry.bytes
            elif not entry.on_host:
                by_stage[entry.stage] += entry.device_bytes * (self.page_tokens // entry.row_tokens)
        return max(by_stage.values(), default=0)

    def of_stage(self, stage: int) -> "Pool":
        return msgspec.structs.replace(self, entries=tuple(entry for entry in self.entries if entry.stage == stage))
