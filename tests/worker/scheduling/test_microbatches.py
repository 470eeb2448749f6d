"""`EngineCore` over four simulated stages, on a clock of their own."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from tests.support.simulated_executor import SimulatedExecutor, paged, settings_for
from trunkline.common.token_ids import pack_ids
from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.executor import Forward, Rank
from trunkline.worker.execution.inputs import token_count
from trunkline.worker.parallel.stage_link import SEND_BUFFERS
from trunkline.worker.scheduling import step_budget
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.step import StepResult

STAGES = 4
# A stage reads its weights once, and then computes. The engine's own work and the links take time too.
WEIGHTS_SECONDS, TOKEN_SECONDS, LINK_SECONDS, ENGINE_SECONDS = 5e-3, 12e-6, 1e-4, 3e-4


class SimulatedStages:
    """An `Executor`. A stage starts a step when it is free, and the stage before has ended that step."""

    def __init__(self, model):
        self.rank, self.now = Rank(model), 0.0
        self.runs = [[] for _ in range(STAGES)]  # The start and end of each step.
        self._results = deque()

    def call(self, call):
        self.now += ENGINE_SECONDS
        if not isinstance(call, Forward):
            self.rank.in_flight.popleft()
            end, result = self._results.popleft()
            self.now = max(self.now, end + ENGINE_SECONDS)
            return [result]
        [plan], arrival = call.plans, self.now
        for own, following in zip(self.runs, [*self.runs[1:], []], strict=True):
            has_buffer = following[-SEND_BUFFERS][0] if len(following) >= SEND_BUFFERS else 0
            start = max(arrival, own[-1][1] if own else 0, has_buffer)
            own.append((start, start + WEIGHTS_SECONDS + TOKEN_SECONDS * token_count(plan)))
            arrival = own[-1][1] + LINK_SECONDS
        samples = len(plan.decode_slots) + sum(chunk.samples for chunk in plan.chunks)
        self._results.append((arrival, StepResult([1] * samples)))
        self.rank.in_flight.append(SimpleNamespace(is_done=lambda: arrival <= self.now))
        return [None]

    def busy(self, start, end):
        return [sum(max(0, min(b, end) - max(a, start)) for a, b in own) / (end - start) for own in self.runs]


@pytest.fixture
def engine(monkeypatch):
    sizes = {"context_length": 1 << 17, "max_total_tokens": 1 << 21, "max_running_requests": 256, "page_size": 16}
    settings = settings_for(pp_size=STAGES, chunked_prefill_size=8192, disable_radix_cache=True, **sizes)
    stages = SimulatedStages(model := SimulatedExecutor([paged("kv")], settings))
    monkeypatch.setattr(step_budget, "time", SimpleNamespace(perf_counter=lambda: stages.now))
    return EngineCore(stages, size_cache(model.states, 1 << 30, settings))


def add(engine, number, length, count):
    engine.add(
        SequenceRequest(id=number, packed_ids=pack_ids([2] * length), prompt_length=length, max_new_tokens=count)
    )


@pytest.mark.parametrize(
    ("clients", "prompt", "output"),
    [(8, 100, 400), (64, 1000, 200), (400, 1000, 200), (32, 8000, 100), (128, 4000, 500)],
)
def test_every_stage_is_busy_under_load(engine, clients, prompt, output):
    """Each client sends its next request when one has ended. Lengths vary by half."""
    rng, stages, sent, ended = random.Random(0), engine.executor, 0, 0
    while stages.now < 12:
        while sent < ended + clients:
            add(engine, sent := sent + 1, *(int(size * rng.uniform(0.5, 1.5)) for size in (prompt, output)))
        for report in engine.step():
            ended += sum(bool(update.finish) for update in report.groups[0].output.updates.values())
    print(stages.busy(1, 11), ended)
    assert min(stages.busy(1, 11)) >= 0.9


@pytest.mark.parametrize(("length", "speedup"), [(8000, 2), (100_000, 3)])
def test_the_chunks_of_one_prompt_follow_each_other(engine, length, speedup):
    add(engine, 0, length, 1)
    while not engine.is_idle:
        engine.step()
    assert engine.executor.now < STAGES * (WEIGHTS_SECONDS + length * TOKEN_SECONDS) / speedup
