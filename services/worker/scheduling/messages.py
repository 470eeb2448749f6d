"""What goes into a scheduler and what comes out. The messages of worker.proto explain the fields."""

from typing import Literal, NamedTuple

import msgspec
import numpy as np

from trunkline.common.images import PromptImage
from trunkline.worker.step import DraftOutcome, LogprobArrays, LogprobSettings, RowRange, SamplingParams, WeightsTag


class PrefillWorker(msgspec.Struct, array_like=True):
    """As `PrefillPartner` in worker.proto."""

    worker_id: str
    address: str
    threshold: int
    request_id: str  # For logs.
    traceparent: str = ""


class Peer(msgspec.Struct, array_like=True):
    """As `PeerPrefix` in worker.proto."""

    worker_id: str
    address: str
    tokens: int
    request_id: str  # For logs.
    traceparent: str = ""


class SequenceRequest(msgspec.Struct, kw_only=True):
    """A sequence to run. It has been checked, and fits in the cache."""

    id: int
    packed_ids: bytes  # The prompt, then the output of earlier attempts.
    prompt_length: int
    images: tuple[PromptImage, ...] = ()
    image_source: str = ""
    max_new_tokens: int
    sampling: SamplingParams = SamplingParams()
    ignore_eos: bool = False
    logprobs: LogprobSettings | None = None
    logprobs_start: int | None = None
    captures: dict[str, int] = {}  # The first position whose row is wanted, by name.
    replayed: dict[str, RowRange] = {}  # What an earlier attempt reported, up to that position.
    replayed_weights_id: str = ""
    cache_salt: str = ""
    lora_id: str = ""  # If set, `cache_salt` is a `lora_salt` of it.
    priority: int = 0
    request_key: int = 0
    request_size: int = 0
    grammar: str = ""
    group: int = 0  # The attention group of its replica that runs it.
    prefill: PrefillWorker | None = None  # On a decode worker: who may compute its prompt.
    pins_kv: bool = False  # On a prefill worker: it keeps its pages once they are computed, until it is aborted.
    peer: Peer | None = None  # Who has cached more of its prompt.
    is_pin_only: bool = False  # It never runs. It pins the cached prefix before its last token, or ends at once.


class ImageKey(NamedTuple):
    """Names an image in the encoder cache. The salt keeps tenants from learning of each other's images by timing."""

    cache_salt: str
    digest: bytes
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class PixelRequest(msgspec.Struct, array_like=True):
    key: ImageKey
    sequence_id: int  # One that needs them. It ends if its source cannot give them.
    source: str


class LogprobRange(msgspec.Struct, array_like=True):
    """`LogprobArrays` from position `start` on, as float32 and int32."""

    start: int
    chosen: bytes
    top_ids: bytes
    top: bytes
    probed: bytes
    support: list[bytes] = []  # Token ids, for each position.

    @classmethod
    def of(cls, start: int, arrays: LogprobArrays) -> "LogprobRange":
        chosen, top, probed = (np.asarray(x, np.float32).tobytes() for x in (arrays.chosen, arrays.top, arrays.probed))
        support = [*map(_set_bits, arrays.support)] if len(arrays.support) else []
        return cls(start, chosen, np.asarray(arrays.top_ids, np.int32).tobytes(), top, probed, support)


def _set_bits(mask: np.ndarray) -> bytes:
    """Unpacks only the bytes that have a bit set, which are few under top-p."""
    places = np.flatnonzero(mask != 0)
    rows, bits = np.nonzero(np.unpackbits(mask[places, None], axis=1, bitorder="little"))
    return (8 * places[rows] + bits).astype("<i4").tobytes()


class Finish(msgspec.Struct, array_like=True):
    kind: Literal["stop", "length", "abort"]
    matched_token: int | None = None
    message: str = ""
    status_code: int = 0
    preemptions: int = 0


class PinnedPages(msgspec.Struct, array_like=True):
    start: int  # The KV cache before this position is already there.
    tables: list[tuple[int, list[int]]]  # For each pool: the index of the first page, and the pages.
    weights_id: str | None  # None if the weights changed while they were computed.


class Update(msgspec.Struct, array_like=True):
    cached_tokens: int | None = None
    logprobs: list[LogprobRange] = []
    captures: dict[str, RowRange] = {}
    finish: Finish | None = None
    queue_seconds: float = 0.0
    dp_rank: int | None = None  # The frontend fills it in.
    drafts: DraftOutcome | None = None
    weights: WeightsTag | None = None  # The frontend fills it in.
    pinned: PinnedPages | None = None
    loaded_tokens: dict[str, int] = {}  # Of `cached_tokens`, those that were not on the device, by tier.


class PrefixChanges(msgspec.Struct, array_like=True):
    """The hashes of the prefixes that are now cached, and of those that no longer are."""

    added: list[bytes]
    removed: list[bytes]
    host_added: list[bytes] = []  # These two are the host tier's, and the others the device's.
    host_removed: list[bytes] = []


class StepOutput(msgspec.Struct, array_like=True):
    """`tokens[i]` is the next token of the sequence `ids[i]`."""

    ids: list[int] = []
    tokens: list[int] = []
    updates: dict[int, Update] = {}
    prefixes: PrefixChanges | None = None  # Only if a router or a DP balancer chooses among schedulers.

    def update(self, sequence_id: int) -> Update:
        if sequence_id not in self.updates:
            self.updates[sequence_id] = Update()
        return self.updates[sequence_id]


class PoolCounts(msgspec.Struct, array_like=True):
    name: str
    page_tokens: int
    total: int
    free: int
    cached: int
    in_use: int


class SchedulerStats(msgspec.Struct, array_like=True):
    pools: list[PoolCounts]
    running: int
    waiting: int
    preemptions: int
    host_pools: list[PoolCounts] = []
