"""The front's handle on pages that a scheduler holds for a transfer."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence

from trunkline.common.rpc.transfer_pb2 import Span
from trunkline.worker.engine.messages import EndHold, Work
from trunkline.worker.execution.kv_transfer.messages import CopyResult, NixlBuffer, Pack, Part, Unpack
from trunkline.worker.scheduling.messages import PinnedPages, SequenceRequest, Update
from trunkline.worker.serving.kv_transfer.plan import StateCatalog, TransferError, shares_of
from trunkline.worker.serving.rank_process import RankProcess
from trunkline.worker.serving.supervisor import Supervisor


class Pin:
    def __init__(self, request: SequenceRequest, ranks: list[RankProcess], catalog: StateCatalog) -> None:
        """`ranks` are all of its replica's."""
        self.request = request
        self.cached_tokens = 0
        self.is_handed_on = False  # To the requests that it was filled for, which end it.
        self._is_revoked = False
        self.granted: asyncio.Future[PinnedPages | str] = (
            asyncio.get_running_loop().create_future()
        )  # Or why it was not.
        self._ranks = ranks
        self._catalog = catalog
        self._moves: asyncio.Future[list[CopyResult]] | None = None

    async def wait(self) -> PinnedPages:
        if isinstance(held := await asyncio.shield(self.granted), str):
            raise TransferError(held)
        return held

    def unfilled_pages(self, held: PinnedPages) -> list[range]:
        """For each pool."""
        return [
            range(max(first, held.start // page_tokens) if page_tokens else 0, first + len(pages))
            for (first, pages), page_tokens in zip(held.tables, self._catalog.page_tokens, strict=True)
        ]

    async def pack(self, rank: int, spans: Sequence[Span], slot: int | None) -> bytes | NixlBuffer:
        [done] = await self._order({rank: Pack(self.request.group, self._parts(spans, rank), slot)})
        assert done.buffer is not None
        return done.buffer

    async def unpack(self, ranks: Sequence[int], spans: Sequence[Span], buffer: bytes | NixlBuffer | None) -> None:
        await self._order({rank: Unpack(self.request.group, self._parts(spans, rank), buffer) for rank in ranks})

    async def revoke(self) -> None:
        self._is_revoked = True
        if self._moves:
            await asyncio.wait([self._moves])

    def end(self) -> None:
        """The pages stay held for as long as a rank may touch them."""
        notice = EndHold(self.request.id, self.request.group)
        if self._moves and not self._moves.done():
            self._moves.add_done_callback(lambda _: self._ranks[0].send(notice))
        else:
            self._ranks[0].send(notice)

    def _parts(self, spans: Sequence[Span], rank: int) -> list[Part]:
        held, parts = self.granted.result(), []
        assert isinstance(held, PinnedPages)
        for span in spans:
            first, pages = held.tables[self._catalog.pools[span.entry]]
            shares = shares_of(self._catalog.entries[span.entry], rank, self._catalog.ranks)
            if not first <= span.first_page < span.first_page + span.pages <= first + len(pages):
                raise TransferError(f"not all of those pages of {span.entry} are held")
            if not shares.start <= span.first_share < span.first_share + span.shares <= shares.stop:
                raise TransferError(f"rank {rank} does not hold those shares of {span.entry}")
            start = span.first_page - first
            parts.append(
                Part(span.entry, pages[start : start + span.pages], span.first_share - shares.start, span.shares)
            )
        return parts

    async def _order(self, orders: Mapping[int, Pack | Unpack]) -> list[CopyResult]:
        """By rank within the attention group."""
        if self._is_revoked:
            raise TransferError("the cache's memory was released")
        moves = []
        for rank, order in orders.items():
            on_host = self._catalog.entries[order.parts[0].entry].on_host
            moves.append(self._ranks[0 if on_host else order.group * self._catalog.ranks + rank].mover.move(order))
        self._moves = asyncio.gather(*moves)
        answers = await asyncio.shield(self._moves)
        if problem := next((done.problem for done in answers if done.problem), ""):
            raise TransferError(problem)
        return answers


class PinTable:
    def __init__(self, node: Supervisor) -> None:
        settings = node.settings
        self.catalog = StateCatalog(node.engines[0].pools, settings.tp_size // settings.attn_dp_size)
        self.open: dict[int, Pin] = {}  # Until their schedulers have let go.
        self._node = node

    @contextlib.contextmanager
    def hold(self, request: SequenceRequest, replica: int) -> Iterator[Pin]:
        hold = self.open[request.id] = Pin(request, self._node.replicas[replica], self.catalog)
        self._node.leaders[replica].send(Work([request]))
        try:
            yield hold
        finally:
            if not hold.is_handed_on:
                hold.end()

    async def revoke(self) -> None:
        """Once it returns, no rank touches the pages that are held now."""
        await asyncio.gather(*(hold.revoke() for hold in self.open.values() if hold.granted.done()))

    def take(self, updates: dict[int, Update]) -> None:
        """Removes the updates that are about holds."""
        for hold in [self.open[each] for each in self.open.keys() & updates.keys()]:
            update = updates.pop(hold.request.id)
            if update.cached_tokens is not None:
                hold.cached_tokens = update.cached_tokens
            if update.finish:
                del self.open[hold.request.id]
                if not hold.granted.done():
                    hold.granted.set_result(update.finish.message)
            elif update.held:
                hold.granted.set_result(update.held)
