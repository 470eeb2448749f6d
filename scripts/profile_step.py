"""Times a model's steps without HTTP, and names the GPU kernels that take the time.

Usage: profile_step.py --model MODEL [--batch-size N...] [--input-len N] [any flag of `trunkline serve`]
"""

import argparse
import collections
import itertools
import os
import random
import statistics
import time
from array import array

from trunkline.common import logs
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.execution.profiler import trace_kernels
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.step import STEPS_IN_FLIGHT, SamplingParams

TIMED_STEPS, PROFILED_STEPS, LISTED_KERNELS = 24, 6, 30


class Stepper:
    """The engine's loop, with as many steps in flight."""

    def __init__(self, settings):
        self._executor = executor = LoadedModel(settings)
        layout = size_cache(executor.states, executor.cache_budget(), executor.settings)
        executor.allocate(layout.pools)
        self.settings, self._scheduler = executor.settings, Scheduler(layout, executor.settings)
        self._ids, self._running = itertools.count(), []

    def start(self, count, length):
        """Replaces the running sequences with that many new ones."""
        for number in self._running:
            self._scheduler.abort(number)
        self._running = [next(self._ids) for _ in range(count)]
        for number in self._running:
            prompt = array("i", random.choices(range(self._executor.metadata.vocab_size), k=length))
            self._scheduler.submit(
                SequenceRequest(
                    id=number,
                    packed_ids=prompt.tobytes(),
                    prompt_length=length,
                    max_new_tokens=self.settings.context_length - length,
                    sampling=SamplingParams(temperature=1.0, seed=number),
                    ignore_eos=True,
                )
            )

    def run(self, steps):
        """Returns each step's plan, its result, and the time at which it ended."""
        in_flight, done = collections.deque(), []
        while len(done) < steps:
            may_plan = len(in_flight) < min(STEPS_IN_FLIGHT, steps - len(done))
            if may_plan and (plan := self._scheduler.plan(self.settings.drafts)):
                self._executor.forward([plan])
                in_flight.append((plan, self._executor.sample()))
                continue
            plan, pending = in_flight.popleft()
            self._scheduler.retire(result := pending.result())
            self._scheduler.take_output()
            done.append((plan, result, time.perf_counter()))
        return done


def list_kernels(stepper, steps):
    if stepper.settings.device != "cuda":
        return
    for name, spans in itertools.islice(trace_kernels(lambda: stepper.run(steps)).items(), LISTED_KERNELS):
        print(f"{sum(spans) / steps:10,.1f} µs = {len(spans) / steps:5.1f} x {statistics.fmean(spans):7.1f}  {name}")


def report_decode(stepper, batch, length):
    stepper.start(batch, length)
    while stepper.run(1)[0][0].chunks:
        pass
    _, results, ends = zip(*stepper.run(TIMED_STEPS), strict=True)
    seconds = (ends[-1] - ends[3]) / (TIMED_STEPS - 4)  # The first steps fill the queue.
    counts = [result.expert_tokens for result in results if result.expert_tokens is not None]
    experts = statistics.fmean([(each > 0).sum() / len(each) for each in counts] or [0])
    print(f"Decode, batch {batch}, {length:,} tokens: {seconds * 1e6:,.0f} µs a step, {experts:.1f} distinct experts")
    list_kernels(stepper, PROFILED_STEPS)


def report_prefill(stepper, length):
    count = -(-stepper.settings.chunked_prefill_size // length)
    stepper.start(count, length)
    started = time.perf_counter()
    ((plan, _, end),) = stepper.run(1)
    print(f"Prefill, {sum(len(chunk.token_ids) for chunk in plan.chunks):,} tokens: {(end - started) * 1e6:,.0f} µs")
    stepper.start(count, length)
    list_kernels(stepper, 1)


def parse(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--input-len", type=int, default=1024)
    given = parser.parse_args(words)
    return given, resolve(given, os.environ)


if __name__ == "__main__":
    given, settings = parse()
    logs.configure("worker", settings.log_level)
    stepper = Stepper(settings)
    for batch in given.batch_size:
        report_decode(stepper, batch, given.input_len)
    report_prefill(stepper, given.input_len)
