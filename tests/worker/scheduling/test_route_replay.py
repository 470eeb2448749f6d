"""Rounding may route a token differently each time, yet a sequence's cache always follows from the rows it reported."""

import random

import pytest

from tests.support.simulated_executor import MODELS
from tests.worker.scheduling.harness import Harness
from trunkline.common.captures import ROUTED_EXPERTS
from trunkline.worker.step import RowRange, SamplingParams


class CheckingHarness(Harness):
    def retire(self):
        step = self.scheduler._in_flight[0]
        super().retire()
        self._collect()
        for sequence in step.decodes + [sequence for sequence, _, _ in step.chunks]:
            log = self.logs[sequence.id]
            earlier = log.request.replayed.get(ROUTED_EXPERTS)
            start = earlier.start if earlier else log.request.captures[ROUTED_EXPERTS]
            reported = ((earlier.values if earlier else b"") + log.rows)[: 4 * max(0, sequence.num_computed - start)]
            assert self.executor.routes_behind_cache(sequence.slot, start, start + len(reported) // 4) == reported


@pytest.mark.parametrize("model", MODELS)
def test_preempted_and_moved_sequences_take_their_reported_routes_again(model):
    replays = 0
    for seed in range(8):
        rng = random.Random(seed)
        harness = CheckingHarness(model, max_total_tokens=120, chunked_prefill_size=rng.choice([7, 64]))
        harness.executor.rounding = rng
        for _ in range(12):
            prompt, start = list(range(rng.randint(10, 40))), rng.choice([0, 9])
            options = {"captures": {ROUTED_EXPERTS: start}, "sampling": SamplingParams(seed=rng.randrange(3))}
            if rng.random() < 0.3:
                count = len(prompt) - 1 - start
                options["replayed"] = (
                    {ROUTED_EXPERTS: RowRange(start, count, rng.randbytes(4 * count))} if count else {}
                )
                options["captures"][ROUTED_EXPERTS] += count
            harness.submit(prompt, 50, priority=rng.randrange(2), **options)
            for _ in range(rng.choice([0, 20])):
                harness.advance()
        harness.drain()
        replays += sum(bool(chunk.replayed) for plan in harness.plans for chunk in plan.chunks)
    assert replays > 20
