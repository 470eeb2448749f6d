"""Steps are limited in time: an `EngineCore` over a simulated device, with a simulated clock."""

import itertools
import math
import random
import time
from collections import defaultdict
from dataclasses import dataclass

import pytest

from tests.support.simulated_executor import MODELS, SimulatedExecutor, settings_for
from trunkline.common.token_ids import pack_ids
from trunkline.worker.engine import executor as calls
from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.startup import allocate_cache
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.step import StepResult


@dataclass
class Device:
    """Seconds for each part of a step. Unlike the cost model, it pads tokens and runs attention in whole waves."""

    fixed: float
    token: float
    pair: float
    context: float
    wave: int
    chunk: int
    overlaps: bool

    def seconds(self, plans, contexts):
        tokens = max(len(plan.decode_slots) + sum(len(each.token_ids) for each in plan.chunks) for plan in plans)
        pairs = max(sum(self._pairs(each.start, len(each.token_ids)) for each in plan.chunks) for plan in plans)
        fixed = self.fixed * min(1, 0.2 + tokens / 64)  # A few tokens reach only some of the experts.
        return fixed + self.token * tokens + self.pair * pairs + self.context * max(contexts)

    def _pairs(self, start, tokens):
        return math.ceil(tokens / self.wave) * self.wave * start + tokens * tokens / 2


H200 = Device(0.009, 7e-6, 1.45e-9, 2.3e-8, wave=528, chunk=8192, overlaps=True)  # Near Qwen3-30B-A3B-FP8's.
CPU = Device(0.008, 4e-4, 1e-7, 1e-6, wave=1, chunk=512, overlaps=False)
SLOW_CPU = Device(0.3, 8e-3, 1e-6, 1e-5, wave=1, chunk=512, overlaps=False)


@dataclass
class Launched:
    simulation: object
    plans: list
    ends_at: float

    def is_done(self):
        return self.simulation.now >= self.ends_at


class Simulation:
    """The executor of all attention groups, and the clock."""

    def __init__(self, monkeypatch, device, **flags):
        self.device, self.now, self.free_at, self.slowness, self.delay = device, 0.0, 0.0, 1.0, 0.0
        for clock in ("monotonic", "perf_counter"):
            monkeypatch.setattr(time, clock, lambda: self.now)
        sizes = {"context_length": 40_000, "max_total_tokens": 400_000, "max_running_requests": 256, "page_size": 16}
        flags["device"] = "cuda" if device.overlaps else "cpu"
        settings = settings_for(disable_hierarchical_cache=True, **sizes, chunked_prefill_size=device.chunk, **flags)
        self.rank = calls.Rank(SimulatedExecutor(MODELS["full"][:1], settings))
        self.core = EngineCore(self, allocate_cache(self.rank.model))
        self.random, self.lengths = random.Random(0), {}
        self.arrivals, self.token_times, self.chunks = [], defaultdict(list), []

    def call(self, call):
        if isinstance(call, calls.Retire):
            step = self.rank.in_flight.popleft()
            self.now = max(self.now, step.ends_at)
            return [StepResult([1] * (len(p.decode_slots) + sum(c.samples for c in p.chunks))) for p in step.plans]
        for group, plan in enumerate(call.plans):
            self.lengths |= {(group, each.slot): each.start + len(each.token_ids) for each in plan.chunks}
            self.chunks += [len(each.token_ids) for each in plan.chunks]
        contexts = [sum(self.lengths[group, slot] for slot in p.decode_slots) for group, p in enumerate(call.plans)]
        seconds = self.device.seconds(call.plans, contexts) * self.slowness * self.random.uniform(0.98, 1.02)
        self.free_at, self.delay = max(self.now, self.free_at) + seconds + self.delay, 0
        self.rank.in_flight.append(Launched(self, call.plans, self.free_at))
        self.now = self.now + 0.0005 if self.device.overlaps else self.free_at

    def add(self, length, new_tokens=1, **options):
        number, self.now = len(self.arrivals), self.now + 1e-6
        self.arrivals.append(self.now)
        prompt = pack_ids([number] * length)
        self.core.add(
            SequenceRequest(id=number, packed_ids=prompt, prompt_length=length, max_new_tokens=new_tokens, **options)
        )
        return number

    def step(self):
        for report in self.core.step():
            for number in itertools.chain.from_iterable(group.output.ids for group in report.groups):
                self.token_times[number].append(self.now)

    def first_token(self, number, tokens=1):
        while len(self.token_times[number]) < tokens:
            self.step()
        return self.token_times[number][0] - self.arrivals[number]

    def start_decoding(self, count, length):
        self.decoding = [self.add(length, 5000) for _ in range(count)]
        self.first_token(self.decoding[-1], tokens=4)

    def stall(self, *prompts):
        """The longest gap of a decoding sequence, and the time until every one of the prompts has a token."""
        start = self.now
        seconds = max(self.first_token(number) for number in prompts)
        times = self.token_times[self.decoding[0]]
        return max(later - earlier for earlier, later in itertools.pairwise(times) if later > start), seconds


@pytest.mark.parametrize(
    "device, short, long, flags",
    [(H200, 1024, 32_000, {}), (H200, 1024, 32_000, {"disable_overlap_schedule": True}), (CPU, 32, 4000, {})],
)
def test_a_long_prompt_hardly_stalls_decodes_and_is_hardly_slowed(monkeypatch, device, short, long, flags):
    results = []
    for max_step_ms in (0, None):
        simulation = Simulation(monkeypatch, device, max_step_ms=max_step_ms, **flags)
        simulation.start_decoding(16, short)
        results.append([simulation.stall(simulation.add(long)) for _ in range(3)])

    for (unlimited_gap, least_seconds), (gap, seconds) in zip(*results, strict=True):
        assert gap <= 0.1 < 0.3 < unlimited_gap
        assert seconds < least_seconds * (1.15 if device is H200 else 1.25)


@pytest.mark.parametrize("count, length, new_tokens", [(1, 32_000, 1), (8, 32_000, 256), (128, 1024, 256)])
def test_a_batch_takes_whole_chunks(monkeypatch, count, length, new_tokens):
    chunks = []
    for max_step_ms in (0, None):
        simulation = Simulation(monkeypatch, H200, max_step_ms=max_step_ms)
        simulation.first_token([simulation.add(length, new_tokens) for _ in range(count)][-1])
        chunks.append(simulation.chunks)

    assert chunks[0] == chunks[1]


def test_serving_is_no_slower(monkeypatch):
    seconds = []
    for max_step_ms in (0, None):
        simulation = Simulation(monkeypatch, H200, max_step_ms=max_step_ms)
        while (done := sum(len(times) == 64 for times in simulation.token_times.values())) < 128:
            while len(simulation.arrivals) < min(128, done + 32):
                simulation.add(2048, 64)
            simulation.step()
        seconds.append(simulation.now)

    assert seconds[1] < 1.005 * seconds[0]


@pytest.mark.parametrize("decodes", [0, 4])
def test_a_short_prompt_overtakes_running_and_waiting_long_ones(monkeypatch, decodes):
    simulation = Simulation(monkeypatch, CPU)
    if decodes:
        simulation.start_decoding(decodes, 32)
    first, second = simulation.add(6000), simulation.add(6000)
    for _ in range(4):
        simulation.step()

    short = simulation.add(50, 20)

    assert simulation.first_token(short, tokens=20) <= 0.11
    assert max(later - earlier for earlier, later in itertools.pairwise(simulation.token_times[short])) <= 0.1
    assert simulation.first_token(first) < simulation.first_token(second)


def test_endless_short_prompts_do_not_starve_a_long_one(monkeypatch):
    simulation = Simulation(monkeypatch, H200)
    simulation.start_decoding(4, 1024)
    alone = simulation.first_token(simulation.add(32_000))
    long = simulation.add(32_000)
    while not simulation.token_times[long] and simulation.now < 20:
        simulation.add(1500), simulation.add(1500), simulation.add(1500)
        simulation.step()

    assert simulation.first_token(long) < 2.5 * alone


def test_a_short_prompt_of_lower_priority_waits(monkeypatch):
    simulation = Simulation(monkeypatch, CPU)
    long = simulation.add(4096, priority=1)
    simulation.step()
    short = simulation.add(50)
    simulation.first_token(short)

    assert simulation.token_times[long]


def test_the_limit_covers_other_attention_groups(monkeypatch):
    simulation = Simulation(monkeypatch, H200, tp_size=4, attn_dp_size=4)
    simulation.start_decoding(16, 1024)
    deep = simulation.add(32_000, group=1)
    for _ in range(16):
        simulation.step()
    shallow = [simulation.add(1000, group=2) for _ in range(64)]

    assert simulation.stall(deep, *shallow)[0] <= 0.105  # The deep prompt's last chunk half fills a wave.


def test_it_recovers_from_a_delayed_step_and_follows_a_change_of_speed(monkeypatch):
    simulation = Simulation(monkeypatch, CPU)
    simulation.delay = 3  # Such as compiling a kernel.
    simulation.start_decoding(16, 32)
    simulation.stall(simulation.add(2000))
    gap, usual = simulation.stall(simulation.add(3000))
    assert gap <= 0.1

    simulation.delay = 1
    assert simulation.stall(simulation.add(3000))[1] < 1 + 1.1 * usual

    simulation.slowness = 1.3
    simulation.stall(simulation.add(3000))
    assert simulation.stall(simulation.add(3000))[0] <= 0.1


@pytest.mark.parametrize("max_step_ms, most_gap, most_slowdown", [(None, 1.9, 1.45), (700, 0.75, 3), (1, 0.6, 6)])
def test_a_machine_too_slow_for_the_default_still_prefills(monkeypatch, max_step_ms, most_gap, most_slowdown):
    simulation = Simulation(monkeypatch, SLOW_CPU, max_step_ms=max_step_ms)
    alone = simulation.first_token(simulation.add(3000))
    simulation.start_decoding(4, 32)

    gap, seconds = simulation.stall(simulation.add(3000))

    assert gap < most_gap and seconds < most_slowdown * alone
