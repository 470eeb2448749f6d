"""The frontend's handle on pages that a scheduler has pinned for a KV transfer, as its source or its destination."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from trunkline.common.rpc.transfer_pb2 import Span
from trunkline.worker.execution.kv_transfer.messages import CopyResult, NixlBuffer, Pack, PageSlice, Unpack
from trunkline.worker.layout import ParallelLayout
from trunkline.worker.scheduling.messages import PinnedPages
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.kv_transfer.plan import KVLayout, TransferError, shares_of
from trunkline.worker.serving.rank_process import RankProcess


class Pin:
    def __init__(
        self, pages: PinnedPages, group: int, stages: list[list[RankProcess]], kv_layout: KVLayout, replicas: int = 1
    ) -> None:
        """`stages` have all the ranks of its replica. Each token shard's ranks have one of the cache's `replicas`."""
        self.pages = pages
        self.is_revoked = False
        self.copies: asyncio.Future[list[CopyResult]] = asyncio.gather()  # The latest.
        self._group, self._stages, self._kv_layout = group, stages, kv_layout
        self._replicas = replicas

    def empty_pages(self) -> list[range]:
        """For each pool, the indices of the pages to fill."""
        return [
            range(max(first, self.pages.start // page_tokens) if page_tokens else 0, first + len(pages))
            for (first, pages), page_tokens in zip(self.pages.tables, self._kv_layout.page_tokens, strict=True)
        ]

    async def pack(self, rank: int, spans: Sequence[Span], staging: int | None) -> bytes | NixlBuffer:
        [result] = await self._copy({rank: Pack(self._group, self._parts(spans, rank), staging)})
        assert result.buffer is not None
        return result.buffer

    async def unpack(self, ranks: Sequence[int], spans: Sequence[Span], buffer: bytes | NixlBuffer | None) -> None:
        jobs = {rank: Unpack(self._group, self._parts(spans, rank), buffer) for rank in ranks}
        size, replicas = self._kv_layout.ranks, 1 if self._kv_layout.entries[spans[0].entry].on_host else self._replicas
        await self._copy({replica * size + rank: job for replica in range(replicas) for rank, job in jobs.items()})

    def _parts(self, spans: Sequence[Span], rank: int) -> list[PageSlice]:
        parts = []
        for span in spans:
            first, pages = self.pages.tables[self._kv_layout.pools[span.entry]]
            shares = shares_of(self._kv_layout.entries[span.entry], rank, self._kv_layout.ranks)
            if not first <= span.first_page < span.first_page + span.pages <= first + len(pages):
                raise TransferError(f"not all of those pages of {span.entry} are pinned")
            if not shares.start <= span.first_share < span.first_share + span.shares <= shares.stop:
                raise TransferError(f"rank {rank} does not hold those shares of {span.entry}")
            numbers = pages[span.first_page - first :][: span.pages]
            parts.append(PageSlice(span.entry, numbers, span.first_share - shares.start, span.shares))
        return parts

    async def _copy(self, jobs: Mapping[int, Pack | Unpack]) -> list[CopyResult]:
        """`jobs` are by rank within the attention group. Entries on the host are all in rank 0 of the replica."""
        if self.is_revoked:
            raise TransferError("the cache's memory was released")
        copies, first = [], self._group * self._replicas * self._kv_layout.ranks
        for rank, job in jobs.items():
            name, stages = job.parts[0].entry, self._kv_layout.stages
            if any(stages[part.entry] != stages[name] for part in job.parts):
                raise TransferError("a piece's spans must be of one pipeline stage")
            ranks, on_host = self._stages[stages[name]], self._kv_layout.entries[name].on_host
            copies.append(ranks[0 if on_host else first + rank].copy_kv(job))
        self.copies = asyncio.gather(*copies)
        results = await asyncio.shield(self.copies)
        if error := next((result.error for result in results if result.error), ""):
            raise TransferError(error)
        return results


class PinTable:
    def __init__(self, client: EngineClient) -> None:
        layout = ParallelLayout.of(client.settings)
        self.kv_layout = KVLayout(client.info.layout.pools, layout.attn_tp, client.info.metadata.numerics)
        tp, self._token_shards = layout.tp, layout.attn_cp
        self._replicas = [[own[i : i + tp] for i in range(0, len(own), tp)] for own in client.supervisor.replicas]
        self._open: set[Pin] = set()
        self.is_revoking = False  # From `revoke` until the worker resumes. A peer can ask for pages during a pause.

    def open(self, replica: int, group: int, pages: PinnedPages) -> Pin:
        self._open.add(pin := Pin(pages, group, self._replicas[replica], self.kv_layout, self._token_shards))
        pin.is_revoked = self.is_revoking
        return pin

    def close(self, pin: Pin | None, unpin: Callable[[], None]) -> None:
        """Calls `unpin` once no rank is copying the pages."""
        if pin and not pin.copies.done():
            pin.copies.add_done_callback(lambda _: self.close(pin, unpin))
            return
        self._open -= {pin}
        unpin()

    async def revoke(self) -> None:
        """Once it returns, no rank touches the pages that are pinned now."""
        self.is_revoking = True
        for pin in self._open:
            pin.is_revoked = True
        await asyncio.shield(asyncio.gather(*(pin.copies for pin in self._open)))
