"""Drives an executor with hand-made plans, without the scheduler."""

import numpy as np

from trunkline.common.captures import ROUTED_EXPERTS
from trunkline.common.settings import Settings
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.state import Pool
from trunkline.worker.step import Chunk, LogprobSettings, NewSequence, PageWrite, SamplingParams, StepPlan

PAGES_PER_SLOT = 16


def start(folder, seat=None, **settings):
    executor = LoadedModel(
        Settings(**{"model_path": str(folder), "device": "cpu", "dtype": "float32", **settings}), rank_info=seat
    )
    pages = 1 + PAGES_PER_SLOT * executor.settings.max_running_requests
    executor.allocate([Pool("kv", tuple(executor.states), pages, executor.settings.page_size)])
    return executor


def run(executor, plan, groups=1):
    executor.forward([plan] * groups)
    return executor.sample().result()


def admit(slot, prompt, sampling=None, logprobs=None, output=()):
    pages = list(range((slot + 1) * PAGES_PER_SLOT, slot * PAGES_PER_SLOT, -1))
    admission = NewSequence(slot, sampling or SamplingParams(), logprobs, [*prompt, *output], len(prompt))
    return {"admissions": [admission], "page_writes": [PageWrite(0, slot, 0, pages)]}


def generate(executor, prompt, count, sampling=None, *, slot=1, output=(), groups=1):
    """The new tokens, the logprob of every token but the first, and the routes. The prompt runs in two chunks."""
    known, cut = [*prompt, *output], len(prompt) // 2
    plans = [
        StepPlan(
            **admit(slot, prompt, sampling, LogprobSettings(), output),
            chunks=[Chunk(slot, 0, known[:cut], False, 0, known[1 : cut + 1])],
        ),
        StepPlan(chunks=[Chunk(slot, cut, known[cut:], True, 0, known[cut + 1 :])]),
        *[StepPlan(decode_slots=[slot])] * (count - 1),
    ]
    results = [run(executor, plan, groups) for plan in plans]
    scores = [
        part[slot].chosen for result in results for part in (result.prompt_logprobs, result.sample_logprobs) if part
    ]
    routes = [result.captured[ROUTED_EXPERTS] for result in results if result.captured]
    tokens = [token for result in results for token in result.tokens]
    return tokens, np.concatenate(scores), np.concatenate(routes) if routes else None
