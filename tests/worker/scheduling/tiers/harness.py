"""The real tiers over simulated ranks, whose steps, copies and file jobs run in any order that they are allowed to."""

from collections import defaultdict, deque
from concurrent.futures import Future

import numpy as np
from msgspec.structs import replace

from tests.worker.scheduling.harness import Harness
from trunkline.common.captures import CAPTURES, INDEXER_TOPK
from trunkline.worker.engine.executor import LocalExecutor
from trunkline.worker.engine.tiers import TierController
from trunkline.worker.page_moves import MoveProgress
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.state import RecurrentState


class Stream:
    """Work that runs in order, as late as it can unless it is told to run."""

    def __init__(self):
        self.queue, self.ended = deque(), 0

    @property
    def started(self):
        return self.ended + len(self.queue)

    def add(self, work, *after):
        """`after` are pairs of a stream and how much of it must have ended."""
        self.queue.append((work, after))

    def run(self, until):
        while self.ended < until:
            work, after = self.queue.popleft()
            for stream, count in after:
                stream.run(count)
            work()
            self.ended += 1


class SimulatedMover:
    disk_identity = ""

    def __init__(self, harness, pools, rows):
        """With `rows`, it moves those arrays, and at once."""
        self.harness, self.rows = harness, rows
        self.is_recurrent = [isinstance(pool.entries[0], RecurrentState) for pool in pools]
        self.stores, self.loads, self.jobs = Stream(), Stream(), Stream()
        self.host, self.replies, self.after_store = {}, {}, 0
        self.delays_stores = not rows and harness.rng.random() < 0.5  # Until something waits for them.
        self.slabs = self.asked = [0] * len(pools)

    def start(self, moves):
        steps = self.harness.steps
        self.asked = moves.slabs or self.asked
        for store in moves.stores:
            after = steps.started * self.is_recurrent[store.pages.pool]
            self.stores.add(lambda pages=store.pages: self._store(pages), (steps, after))
            assert store.number == self.stores.started
        self.after_store = max(self.after_store, moves.after_store)
        for load in moves.loads:
            after = steps.started * any(self.is_recurrent[pages.pool] for pages in load.pages)
            self.loads.add(lambda pages=load.pages: self._load(pages), (steps, after), (self.stores, load.after_store))
        for job in moves.file_jobs:
            self.jobs.add(lambda job=job: self._run(job), (self.stores, self.stores.started))
        for stream in (self.stores, self.loads)[self.delays_stores :]:
            if self.rows or self.harness.rng.random() < 0.2:
                stream.run(stream.started)

    def progress(self):
        rng = self.harness.rng
        for stream in (self.stores, self.loads, self.jobs)[self.delays_stores and not self.harness.scheduler.idle :]:
            if rng.random() < 0.3:
                stream.run(rng.randint(stream.ended, stream.started))
        self.slabs = self.asked if rng.random() < 0.5 else self.slabs
        replies, self.replies = self.replies, {}
        return MoveProgress(self.slabs, self.slabs != self.asked, self.stores.ended, self.loads.ended, replies)

    def has_file(self, weights_id, pool, key):
        return (bool(self.rows), weights_id, pool, key) in self.harness.files

    def _store(self, pages):
        for device, host in zip(pages.device, pages.host, strict=True):
            if self.rows:
                arrays = self.rows.items() if pages.pool == 0 else ()
                self.host[pages.pool, host] = {name: rows[device].copy() for name, rows in arrays}
            else:
                self.host[pages.pool, host] = self.harness.cells(pages.pool, device)

    def _load(self, all_pages):
        memory = self.harness.executor.memory
        for pages in all_pages:
            for device, host in zip(pages.device, pages.host, strict=True):
                self.harness.loaded_pages += not self.rows
                for name, value in self.host[pages.pool, host].items():
                    if self.rows:
                        self.rows[name][device] = value
                    else:
                        memory[pages.pool, device, name] = value

    def _run(self, job):
        files, failed = self.harness.files, self.replies.setdefault(job.number, [])
        if job.kind == "clear":
            for name in [name for name in files if name[:2] == (bool(self.rows), job.weights_id)]:
                del files[name]
        for index, page in enumerate(job.pages):
            name = bool(self.rows), job.weights_id, page.pool, page.key
            if self.harness.rng.random() < self.harness.fault_rate:
                files.pop(name, None)
                self.host[page.pool, page.host] = {} if job.kind == "read" else self.host.get((page.pool, page.host))
            elif job.kind == "write":
                files[name] = dict(self.host[page.pool, page.host])
            if name not in files:
                failed.append(index)
            elif job.kind == "read":
                self.host[page.pool, page.host] = dict(files[name])


class AtOnce:
    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


class TieredHarness(Harness):
    def __init__(self, model, rng, host_ratio=2, files=None, fault_rate=0, indexes=False, **flags):
        """`files` is the disk, if there is one. If it `indexes`, a position's row is its prefix's fingerprint."""
        flags |= {"hicache_storage_backend": None if files is None else "file", "disable_radix_cache": False}
        super().__init__(model, **flags)
        self.rng, self.files, self.fault_rate = rng, files, fault_rate
        self.steps, self.results, self.movers, self.loaded_pages = Stream(), deque(), [], 0
        self.indexer_rows, self.indexes = defaultdict(list), indexes
        if indexes:
            spec = self.executor.metadata.captures[INDEXER_TOPK] = replace(CAPTURES[INDEXER_TOPK], shape=(1, 2))
            self.scheduler = Scheduler(self.layout, self.settings, [spec])
        self.executor.open_tiers = self._open_tiers
        budget = int(host_ratio * self.layout.device_bytes)
        self.tiers = TierController(LocalExecutor(self.executor), [self.scheduler], self.layout, budget)
        for disk in self.tiers._disks:
            disk._search_thread = AtOnce()

    def _open_tiers(self, pools, slab_pages, rows=None):
        self.movers.append(SimulatedMover(self, pools, rows))
        return self.movers[-1]

    def cells(self, pool, page):
        return {key[2]: value for key, value in self.executor.memory.items() if key[0] == pool and key[1] == page}

    def advance(self, overlap=True, drafts=True):
        self.tiers.advance()
        plan = len(self.in_flight) < 1 + overlap and self.scheduler.plan(drafts * self.settings.drafts)
        self.tiers.store_evicted()
        if plan:
            self.executor.forward([plan])
            self.in_flight.append(step := self.executor.sample(None))
            mover = self.movers[0]
            self.steps.add(lambda: self._run(step), (mover.stores, mover.after_store))
            if self.rng.random() < 0.3:
                self.steps.run(self.steps.started)
        elif self.in_flight:
            self.retire()
        self._collect()

    def _run(self, step):
        plan, slots = step.plan, self.executor.slots
        self.results.append(result := step.result())
        if self.indexes:
            prints = [slots[slot].prints[slots[slot].length] for slot in plan.decode_slots]
            for chunk in plan.chunks:
                prints += slots[chunk.slot].prints[chunk.start + 1 :][: len(chunk.token_ids)]
            rows = np.array(prints, np.int64)[plan.captured_tokens[INDEXER_TOPK]]
            result.captured[INDEXER_TOPK] = rows.view(np.int32).reshape(-1, 1, 2)

    def _collect(self):
        for number, update in self.scheduler._output_processor.output.updates.items():
            if rows := update.captures.get(INDEXER_TOPK):
                self.indexer_rows[number] += enumerate(np.frombuffer(rows.values, np.int64).tolist(), rows.start)
        super()._collect()

    def retire(self):
        self.steps.run(self.steps.started - len(self.in_flight) + 1)
        self.in_flight.popleft()
        self.scheduler.retire(self.results.popleft())

    def drain(self):
        super().drain()
        while self.tiers.is_busy:
            self.advance()
        for pool in self.scheduler.stats().host_pools:
            assert pool.in_use == 0 and pool.free + pool.cached == pool.total
        assert not any(pool.in_use for pool in self.pools.values())

    def update_weights(self, weights_id):
        """Whatever any tier has from before is wrong afterwards."""
        while self.in_flight:
            self.retire()
        self.scheduler.retract()
        self.scheduler.reset_prefix_cache(weights_id)
        files = [cells for name, cells in (self.files or {}).items() if not name[0]]
        for cells in filter(None, [self.executor.memory, *self.movers[0].host.values(), *files]):
            cells.update({key: "stale" for key, value in cells.items() if not isinstance(value, bytes)})
        self._collect()
