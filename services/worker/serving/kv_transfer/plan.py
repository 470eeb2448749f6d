"""Describes a worker's KV cache independently of its parallel layout, and splits a transfer into pieces.

As in transfer.proto, an entry is one layer's cache tensor, and a share is its smallest sharded unit, such as a KV head.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from xxhash import xxh3_128_hexdigest

from trunkline.common.rpc.transfer_pb2 import EntryLayout, Span, StateLayout
from trunkline.common.settings import Settings
from trunkline.worker.execution.kv_transfer.messages import NIXL_BUFFER_BYTES, padded
from trunkline.worker.state import PagedState, Pool, RecurrentState

MESSAGE_BYTES = 2 << 20  # Small enough that copying one does not delay the frontend's tokens.
PIECES_IN_FLIGHT = 2


class TransferError(Exception):
    """A transfer has failed. The receiver then computes the prompt itself."""


@dataclass
class TransferPiece:
    """One message of a transfer: spans that one of the sender's ranks holds, and that all of `targets` need."""

    source: int | None  # None: the sender lacks them, so they are filled with zeros.
    targets: tuple[int, ...]
    spans: list[Span] = field(default_factory=list)
    bytes: int = 0


class KVLayout:
    def __init__(self, pools: list[Pool], ranks: int, numerics: str = "") -> None:
        self.numerics = numerics  # As in `ModelMetadata`.
        self.ranks = ranks  # Of an attention group, in one pipeline stage and one token shard.
        self.stages = {entry.name: entry.stage for pool in pools for entry in pool.entries}
        self.entries = {entry.name: _layout(entry, pool, ranks) for pool in pools for entry in pool.entries}
        self.pools = {entry.name: index for index, pool in enumerate(pools) for entry in pool.entries}
        self.page_tokens = [self.entries[pool.entries[0].name].page_tokens for pool in pools]  # 0 if recurrent.
        self.alignment = math.lcm(*(pool.page_tokens for pool in pools))
        self._drafts = {entry.name for pool in pools for entry in pool.entries if entry.is_draft}

    def peer_cache_key(self, model_fingerprint: str, settings: Settings) -> str:
        """Equal for workers that compute the same KV cache from the same weights, whatever their parallel layouts."""
        entries = [entry.SerializeToString() for name, entry in self.entries.items() if name not in self._drafts]
        numerics = settings.dtype, settings.quantization, settings.load_format == "dummy", settings.page_size
        return (
            xxh3_128_hexdigest(repr((model_fingerprint, settings.served_model_name, numerics, entries)).encode())
            if settings.shares_cache
            else ""
        )

    def check_sender(self, sender: StateLayout) -> None:
        if self.numerics not in ("", sender.numerics):
            how = sender.numerics or "no --enable-deterministic-inference"
            raise TransferError(f"its KV cache would have other bits: it has {how}, and this worker {self.numerics}")
        theirs = {entry.name: entry for entry in sender.entries}
        for name in (name for name in self.entries if name not in self._drafts):
            if name not in theirs:
                raise TransferError(f"it keeps no {name}")
            if (other := theirs[name]) != (own := self.entries[name]):
                keys = [key.name for key in own.DESCRIPTOR.fields if getattr(own, key.name) != getattr(other, key.name)]
                raise TransferError(f"its {name} differs in {' and '.join(keys)}")

    def pieces(self, sender: StateLayout, pages: list[range]) -> list[TransferPiece]:
        """The pieces that transfer these pages of each pool."""
        theirs = {entry.name: entry for entry in sender.entries}
        limit = NIXL_BUFFER_BYTES if sender.sends_nixl else MESSAGE_BYTES
        their_stages = dict(zip(theirs, sender.stages, strict=False))
        pieces: defaultdict[Hashable, list[TransferPiece]] = defaultdict(list)
        for turn, (name, entry) in enumerate(self.entries.items()):
            for shares, sources, targets in _overlaps(entry, sender.ranks, self.ranks):
                source = sources[turn % len(sources)] if theirs.get(name) == entry else None  # Replicas take turns.
                stages = their_stages.get(name, 0), self.stages[name]
                alike, left = pieces[source, targets, stages, entry.on_host], pages[self.pools[name]]
                page_bytes = share_bytes(entry) * len(shares)
                while left:
                    if not alike or alike[-1].bytes + page_bytes > limit:
                        alike.append(TransferPiece(source, targets))
                    count = min(len(left), max(1, (limit - alike[-1].bytes) // page_bytes))
                    span = Span(entry=name, first_page=left[0], pages=count, first_share=shares[0], shares=len(shares))
                    alike[-1].spans.append(span)
                    alike[-1].bytes += padded(count * page_bytes)
                    left = left[count:]
        return [piece for alike in pieces.values() for piece in alike]


def shares_of(entry: EntryLayout, rank: int, ranks: int) -> range:
    """If there are more ranks than shares, shares are replicated."""
    first = rank * entry.shares // ranks
    return range(first, first + max(entry.shares // ranks, 1))


def share_bytes(entry: EntryLayout) -> int:
    return math.prod(entry.shape) * entry.value_bytes


def _overlaps(entry: EntryLayout, senders: int, receivers: int) -> Iterator[tuple[range, list[int], tuple[int, ...]]]:
    """Each range of shares that lies within one shard on both sides, with the ranks that hold it on each."""
    sent, received = (
        [shares_of(entry, rank, ranks) for rank in range(ranks)]
        for ranks in ((1, 1) if entry.on_host else (senders, receivers))
    )
    for first, stop in itertools.pairwise(sorted({entry.shares, *(held.start for held in sent + received)})):
        sources, targets = ([rank for rank, held in enumerate(side) if first in held] for side in (sent, received))
        yield range(first, stop), sources, tuple(targets)


def _layout(entry: PagedState | RecurrentState, pool: Pool, ranks: int) -> EntryLayout:
    layout, shape = EntryLayout(name=entry.name, dtype=entry.dtype, value_bytes=entry.value_bytes), [*entry.shape]
    if isinstance(entry, PagedState):
        layout.page_tokens, layout.window, layout.on_host = pool.page_tokens, entry.window or 0, entry.on_host
        shape.insert(0, pool.page_tokens // entry.compress_ratio)
    layout.shares = 1
    if entry.shard_axis is not None:
        layout.share_axis = axis = len(shape) - len(entry.shape) + entry.shard_axis
        layout.shares, shape[axis] = entry.shard_total or shape[axis] * ranks, 1
    layout.shape.extend(shape)
    return layout
