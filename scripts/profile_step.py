"""Times a model's steps on a GPU, with dummy weights and no HTTP, and names the kernels that take the time.

Usage: profile_step.py MODEL LAYERS
"""

import collections
import json
import random
import sys
import time

from torch.profiler import ProfilerActivity, profile

from trunkline.common.settings import Settings
from trunkline.worker.execution.executor import Executor
from trunkline.worker.state import PagedState, Pool, RecurrentState
from trunkline.worker.step import Admission, Chunk, PageCopy, PageWrite, SamplingSettings, StepPlan

SEQUENCES, CONTEXT, PAGES_EACH, PAGE_TOKENS = 128, 1100, 80, 16
TIMED_STEPS, PROFILED_STEPS = 20, 3


def start(model, layers):
    settings = Settings(
        model_path=model,
        load_format="dummy",
        context_length=8192,
        kv_cache_dtype="bf16",
        json_model_override_args=json.dumps({"num_hidden_layers": layers}),
        disable_prefill_cuda_graph=True,
        cuda_graph_max_bs_decode=SEQUENCES,
    )
    executor = Executor(settings)
    paged, recurrent = (
        tuple(state for state in executor.states if isinstance(state, kind)) for kind in (PagedState, RecurrentState)
    )
    pools = [Pool("paged", paged, 1 + SEQUENCES * PAGES_EACH, PAGE_TOKENS)]
    executor.allocate(pools + [Pool("recurrent", recurrent, 1 + SEQUENCES, PAGE_TOKENS)] * bool(recurrent))
    return executor, bool(recurrent)


def prefill(slots, length, vocabulary, is_recurrent):
    plan = StepPlan()
    for slot in slots:
        prompt, first_page = random.choices(range(vocabulary), k=length), 1 + slot * PAGES_EACH
        plan.admissions.append(Admission(slot, SamplingSettings(temperature=1.0, seed=slot), None, prompt, length))
        plan.page_writes.append(PageWrite(0, slot, 0, list(range(first_page, first_page + PAGES_EACH))))
        if is_recurrent:
            plan.page_writes.append(PageWrite(1, slot, 0, [1 + slot]))
            plan.page_copies.append(PageCopy(1, None, 1 + slot))
        plan.chunks.append(Chunk(slot, 0, prompt, samples=True))
    return plan


def run(executor, plan, steps):
    for _ in range(steps):
        executor.forward([plan])
        pending = executor.sample()
    return pending.result()


def kernel_microseconds(events):
    """Kernels overlap, so each is charged the time from the end of the one before it to its own."""
    spans = sorted((e.time_range.end, e.time_range.start, e.name[:32]) for e in events if e.device_type.name == "CUDA")
    totals, last = collections.Counter(), spans[0][1]
    for end, began, name in spans:
        if began - last > 20:
            totals["(idle)"], last = totals["(idle)"] + began - last, began
        totals[name], last = totals[name] + end - last, end
    return totals


def report(executor, label, plan):
    run(executor, plan, 1)
    started = time.perf_counter()
    result = run(executor, plan, TIMED_STEPS)
    seconds = (time.perf_counter() - started) / TIMED_STEPS
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run(executor, plan, PROFILED_STEPS)
    print(f"{label}: {seconds * 1e6:,.0f} µs a step, {result.distinct_experts:.1f} distinct experts")
    for name, total in kernel_microseconds(trace.events()).most_common(15):
        print(f"  {total / PROFILED_STEPS:10,.1f} µs  {name}")


if __name__ == "__main__":
    executor, is_recurrent = start(sys.argv[1], int(sys.argv[2]))
    vocabulary = executor.facts.vocab_size
    for first in range(0, SEQUENCES, 4):
        run(executor, prefill(range(first, first + 4), CONTEXT, vocabulary, is_recurrent), 1)
    for batch in (1, 8, 32, SEQUENCES):
        report(executor, f"Decode, batch {batch}", StepPlan(decode_slots=list(range(batch))))
    report(executor, "Prefill, 8 x 1,024 tokens", prefill(range(8), 1024, vocabulary, is_recurrent))
