"""Through overlap, stops and preemption, a sequence is told each position's indexer row once, and no other's."""

import asyncio
import random
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.simulated_executor import fingerprints
from tests.worker.scheduling.harness import Harness
from trunkline.common import captures
from trunkline.common.captures import CAPTURES, INDEXER_TOPK
from trunkline.worker import scheduling
from trunkline.worker.scheduling.messages import Finish, Update
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.serving import lane as lane_module
from trunkline.worker.step import RowRange, SamplingParams

STEP_ROWS = 6


class IndexingHarness(Harness):
    """A row is the fingerprint of its prefix."""

    def __init__(self, model, **flags):
        super().__init__(model, **flags)
        self.scheduler = Scheduler(self.layout, self.settings, [replace(CAPTURES[INDEXER_TOPK], shape=(1, 2))])
        self.rows = defaultdict(list)

    def retire(self):
        plan, slots = self.in_flight[0].plan, self.executor.slots
        result = self.in_flight.popleft().result()
        prints = [slots[slot].prints[slots[slot].length] for slot in plan.decode_slots]
        for chunk in plan.chunks:
            prints += slots[chunk.slot].prints[chunk.start + 1 :][: len(chunk.token_ids)]
        asked = plan.captured_tokens[INDEXER_TOPK]
        assert len(asked) <= STEP_ROWS + len(plan.decode_slots) + len(plan.chunks)
        result.captured[INDEXER_TOPK] = np.array(prints, np.int64)[asked].view(np.int32).reshape(-1, 1, 2)
        self.scheduler.retire(result)
        for number, update in self.scheduler._output_processor.output.updates.items():
            if run := update.captures.get(INDEXER_TOPK):
                self.rows[number] += enumerate(np.frombuffer(run.values, np.int64).tolist(), run.start)


@pytest.mark.parametrize("model", ["full", "compressed"])
def test_each_row_is_reported_once(model, monkeypatch):
    monkeypatch.setattr(captures, "_STEP_BYTES", STEP_ROWS * 8)
    rng, harness = random.Random(0), IndexingHarness(model, max_total_tokens=120)
    for _ in range(40):
        harness.submit(
            list(range(rng.randint(10, 40))),
            rng.choice([0, 1, 50]),
            captures=rng.choice([{}, {INDEXER_TOPK: 0}, {INDEXER_TOPK: 9}]),
            sampling=SamplingParams(seed=rng.randrange(3), stop_token_ids=(7,)),
            priority=rng.randrange(2),
        )
        for _ in range(rng.choice([0, 20])):
            harness.advance()
    harness.drain()
    assert sum(log.finish.preemptions for log in harness.logs) > 3
    for number, log in enumerate(harness.logs):
        start = log.request.captures.get(INDEXER_TOPK)
        expected = [] if start is None else list(enumerate(fingerprints(log.tokens)[1:-1]))[start:]
        assert harness.rows[number] == expected


def test_the_scheduler_names_neither_experts_nor_indexers():
    sources = list(Path(scheduling.__file__).parent.rglob("*.py"))
    assert len(sources) > 10
    assert not [
        path.name for path in sources if re.search(r"expert|indexer|routes|routed", path.read_text(), re.IGNORECASE)
    ]


def test_unread_rows_neither_delay_nor_end_other_sequences(monkeypatch):
    monkeypatch.setattr(lane_module, "MAX_BACKLOG_BYTES", 1000)
    monkeypatch.setattr(lane_module, "MAX_LARGE_BACKLOG_BYTES", 10_000)
    lane = lane_module.WorkerLane({INDEXER_TOPK: replace(CAPTURES[INDEXER_TOPK], shape=(1, 1000))})
    lane.open = {1: 11, 2: 12}
    aborts = [
        lane.post([1, 2], [row, row], [(2, Update(captures={INDEXER_TOPK: RowRange(row, 1, bytes(4000))}))])
        for row in range(5)
    ]
    assert aborts == [[], [], [], [12], []]
    lane.open.clear()
    lane.post([], [], [(1, Update(finish=Finish("length"))), (2, Update(finish=Finish("abort")))])
    lane.end_input()

    messages = list(iter(lambda: asyncio.run(lane.next_message()), None))
    tokens = [pair for each in messages for pair in zip(each.handles, each.token_ids, strict=True)]
    assert tokens == [(1, step) for step in range(5)] + [(2, step) for step in range(3)]
    updates = [(u.handle, u.indexer_topk.count, u.finish.status_code) for each in messages for u in each.updates]
    assert updates == [(1, 0, 0), *[(2, 1, 0)] * 3, (2, 0, 503)] and not lane.ending
