"""One sequence: its tokens, its status, and how much of it has been computed."""

import enum
import time
from array import array
from collections import Counter
from dataclasses import dataclass, field

from trunkline.common.captures import CAPTURES
from trunkline.worker.grammar.matcher import Matcher
from trunkline.worker.scheduling.messages import Finish, PinnedPages, SequenceRequest
from trunkline.worker.step import Chunk, RowRange


@dataclass(slots=True)
class PageTable:
    """A sequence's block table in one pool. Indices count pages from position 0."""

    pages: list[int] = field(default_factory=list)
    first: int = 0  # The index of pages[0].
    written: int = 0  # The device's table has the pages before this index.
    num_cached: int = 0  # The pages before this index have been offered to the prefix cache.
    latest_snapshot: bytes = b""  # The key of a snapshot that the next one replaces.

    @property
    def stop(self) -> int:
        return self.first + len(self.pages)


class SequenceStatus(enum.Enum):
    WAITING = enum.auto()  # In the queue, new or preempted.
    WAITING_FOR_GRAMMAR = enum.auto()  # It joins the queue when its next mask is ready.
    WAITING_FOR_KV = enum.auto()  # A `KVConnector` is loading its prefix.
    WAITING_FOR_LORA = enum.auto()  # It joins the queue again when its adapter has a slot.
    WAITING_FOR_IMAGES = enum.auto()  # It rejoins the queue once the vision tower has encoded its next images.
    RUNNING = enum.auto()
    PREEMPTING = enum.auto()  # Its step in flight sampled without a mask. That token is dropped, and it waits again.
    PINNED = enum.auto()  # Its prompt is computed, and it keeps its slot and pages for a decode worker to read.
    FINISHED = enum.auto()


class Sequence:
    def __init__(self, request: SequenceRequest, matcher: Matcher | None = None) -> None:
        self.request = request
        self.matcher = matcher
        self.id = request.id
        self.priority = request.priority
        self.tokens = array("i", request.packed_ids)
        self.stop_ids = frozenset(() if request.ignore_eos else request.sampling.stop_token_ids)
        self.max_length = len(self.tokens) if self._stopped() else request.prompt_length + request.max_new_tokens
        self.hashes: list[bytes] = []
        self.skips_prefix_cache = False  # Its KV cache or replayed rows come from other weights.
        self.preemptions = 0
        self.status = SequenceStatus.WAITING
        self.awaits_mask = False  # A background thread computes it. If running, the sequence skips steps until then.
        self.has_tried_kv_load = False  # Since it last joined the queue.
        self.num_tier_loads = 0  # From the host or the disk, since it was last admitted.
        self.max_cached_tokens = len(self.tokens)  # Less if a prefill worker computed its prefix just for it.
        self.loads: list[tuple[str, int, int]] = []  # A tier, and the start and end of what was loaded from it.
        self.storage_tokens = 0  # Of those loaded from the host tier, how many it first got from the disk.
        self.arrived_at = self.admitted_at = self.prefilled_at = time.monotonic()

        # What has been reported, so that nothing is reported again after a preemption.
        self.reported_cached_tokens = False
        # The next position whose logprob is due.
        self.next_logprob = request.prompt_length if request.logprobs_start is None else request.logprobs_start + 1
        self.captures = dict(request.captures)  # The next position whose row is due, by name.
        self.row_tails: dict[str, tuple[int, bytearray]] = {}  # For the host tier: the rows of its last, partial page.
        # The reported rows of replayed captures, with the position of the first.
        self.replayed = {name: (span.start, bytearray(span.values)) for name, span in request.replayed.items()}

        # These are reset each time that the sequence takes a slot.
        self.slot = -1
        self.tables: list[PageTable] = []
        self.resume_points: list[int] = []  # Sorted prefix lengths that a later request is likely to hit.
        self.num_scheduled = 0  # The positions before this one are computed, or are in a step in flight.
        self.num_drafts_in_flight = 0  # `num_scheduled` includes them until they are rejected.
        self.num_computed = 0  # The positions before this one are computed.
        self.decode_until = 0  # Decodes run the positions before this one. 0 until its last chunk is planned.
        self.last_step = 0
        self.next_drafts: list[int] = []  # In a pipeline: what the last stage has proposed to follow its tokens.

    @property
    def finished(self) -> bool:
        return self.status is SequenceStatus.FINISHED

    @property
    def logits_limit(self) -> int:
        """The first position whose logits are needed."""
        return (self.next_logprob if self.next_logprob < self.request.prompt_length else len(self.tokens)) - 1

    @property
    def large_captures(self) -> dict[str, int]:
        return {name: start for name, start in self.captures.items() if CAPTURES[name].large}

    @property
    def reuse_limit(self) -> int:
        """The first position that must run, since its logits or a large capture's row are still needed."""
        return min([self.logits_limit, *self.large_captures.values()])

    def skip_prefix_cache(self) -> None:
        self.skips_prefix_cache, self.hashes = True, []

    def loaded_tokens(self, cached_tokens: int) -> dict[str, int]:
        """How many of its first tokens came from each tier other than the device."""
        counts, limit = Counter[str](), cached_tokens
        for tier, start, end in reversed(self.loads):
            counts[tier] += max(0, min(end, limit) - start)
            limit = min(limit, start)
        counts["storage"] = min(self.storage_tokens, counts["host"])
        counts["host"] -= counts["storage"]
        return dict(+counts)

    def pinned_pages(self, weights_id: str) -> PinnedPages:
        tables = [(table.first, list(table.pages)) for table in self.tables]
        return PinnedPages(self.num_scheduled, tables, None if self.skips_prefix_cache else weights_id)

    def take_chunk(self, end: int) -> Chunk:
        """Schedules the known tokens before `end`."""
        start, self.num_scheduled = self.num_scheduled, end
        chunk = Chunk(self.slot, start, self.tokens[start:end].tolist(), end == len(self.tokens) < self.max_length)
        if chunk.samples:
            self.decode_until, self.prefilled_at = self.max_length - 1, time.monotonic()
        elif end < len(self.tokens):
            chunk.next_token = self.tokens[end]
        logprobs_start, logprobs_end = max(self.next_logprob, start + 1), min(self.request.prompt_length, end + 1)
        if logprobs_start < logprobs_end:
            chunk.logprob_offset = logprobs_start - 1 - start
            chunk.logprob_ids = self.tokens[logprobs_start:logprobs_end].tolist()
        chunk.replayed = self.rows_to_replay(start, end)
        return chunk

    def rows_to_replay(self, start: int, end: int) -> dict[str, RowRange]:
        ranges = {}
        for name, (origin, values) in self.replayed.items():
            first, stop = max(start, origin), min(end, self.captures[name])
            if first < stop:
                size = len(values) // (self.captures[name] - origin)
                ranges[name] = RowRange(
                    first, stop - first, bytes(values[(first - origin) * size : (stop - origin) * size])
                )
        return ranges

    def natural_finish(self) -> Finish:
        return Finish("stop", self.tokens[-1]) if self._stopped() else Finish("length")

    def _stopped(self) -> bool:
        return len(self.tokens) > self.request.prompt_length and self.tokens[-1] in self.stop_ids
