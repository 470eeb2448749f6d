"""Carries out the moves that each attention group's host and disk tiers plan, and tells them of the ranks' progress."""

import logging
import time

from trunkline.worker.engine.executor import Executor, MovePages, OpenTiers, PollMoves
from trunkline.worker.execution.tiers.host_memory import has_room, host_tier_bytes
from trunkline.worker.page_moves import DiskEntries, PageMoves
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.tiers.disk_tier import DiskTier
from trunkline.worker.scheduling.tiers.host_tier import HostTier, slab_pages
from trunkline.worker.scheduling.tiers.row_tier import RowTier

logger = logging.getLogger(__name__)

_NOTHING = PageMoves()
_ROWS_FRACTION = 1 / 4  # Of the budget, for large captures if the server has any.
_GROWTH_POLL_SECONDS = 0.02  # A poll waits for every rank, and growth is not urgent.


class TierController:
    def __init__(self, executor: Executor, schedulers: list[Scheduler], layout: CacheLayout, budget: int) -> None:
        self._executor, model = executor, executor.rank.model
        settings, large = model.settings, [spec for spec in model.metadata.captures.values() if spec.large]
        for_rows = int(budget * _ROWS_FRACTION) if large else 0
        budget -= for_rows
        # This process holds the rows for all ranks, so it gets the share of every rank on its machine.
        for_rows = for_rows * settings.node_ranks // len(schedulers)
        executor.call(OpenTiers(layout.pools, pages := slab_pages(layout.pools, budget)))
        # This process holds every group's host-side entries, such as routed experts. They move like a rank's shard.
        self._row_movers = [model.open_tiers(layout.pools, pages, s.host_pages) for s in schedulers if s.host_pages]
        self._hosts = [HostTier(scheduler, layout, budget) for scheduler in schedulers]
        self._disks: list[DiskTier] = []
        self._rows: list[RowTier] = []
        self._next_growth_poll = 0.0
        identity = executor.rank.page_mover.disk_identity
        self.disk_entries = DiskEntries(identity, schedulers[0].cache.published_pool) if identity else None
        for scheduler, host in zip(schedulers, self._hosts, strict=True):
            scheduler.add_tier(host)
            if large:
                self._rows.append(RowTier(scheduler, large, for_rows, has_room))
                scheduler.add_tier(self._rows[-1])
            if settings.hicache_storage_backend:
                self._disks.append(DiskTier(scheduler, host, executor.rank.page_mover.has_file))
                scheduler.add_tier(self._disks[-1])

    @classmethod
    def open(cls, executor: Executor, schedulers: list[Scheduler], layout: CacheLayout) -> "TierController | None":
        model = executor.rank.model
        if not (budget := host_tier_bytes(model.settings, layout.device_bytes)):
            return None
        logger.info("Evicted KV cache is kept in up to %.2f GiB of host memory for each rank", budget / 2**30)
        return cls(executor, schedulers, layout, budget)

    @property
    def is_busy(self) -> bool:
        return self._is_moving or any(host.is_growing for host in self._hosts)

    def advance(self) -> bool:
        """Called between steps. Returns whether a report is due: rows were sent, or the tiers have become idle."""
        was_busy = self.is_busy
        if was_busy and (self._is_moving or time.monotonic() >= self._next_growth_poll):
            self._poll()
        has_sent_rows = sum(rows.send_rows() for rows in self._rows) > 0
        jobs = [disk.take_jobs() for disk in self._disks]
        moves = [host.take_moves() for host in self._hosts]
        for each, own in zip(moves, jobs, strict=False):
            each.file_jobs = own
        self._start(moves)
        return has_sent_rows or (was_busy and not self.is_busy)

    def store_evicted(self) -> None:
        """Called once a step is planned, and before it is launched."""
        self._start([host.take_evictions() for host in self._hosts])

    @property
    def _is_moving(self) -> bool:
        tiers: list[HostTier | RowTier | DiskTier] = [*self._hosts, *self._rows, *self._disks]
        return any(tier.is_moving for tier in tiers)

    def _start(self, moves: list[PageMoves]) -> None:
        if any(each != _NOTHING for each in moves):
            self._executor.call(*map(MovePages, moves))
            for mover, own in zip(self._row_movers, moves, strict=False):
                mover.start(own)
            if any(each.slabs for each in moves) and self._executor.rank.model.settings.device == "cpu":
                self._poll()  # On a CPU, new slabs are ready at once.

    def _poll(self) -> None:
        self._next_growth_poll = time.monotonic() + _GROWTH_POLL_SECONDS
        ranks = self._executor.call(PollMoves())
        size = len(ranks) // len(self._hosts)
        for group, host in enumerate(self._hosts):
            own = ranks[group * size :][:size] + [mover.progress() for mover in self._row_movers[group : group + 1]]
            host.on_progress(own)
            if self._disks:
                self._disks[group].on_progress(own)
