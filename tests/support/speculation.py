"""Engines whose drafts are right as often as a test wants. Random weights would hardly ever guess a token."""

import numpy as np
import torch

from tests.support.engines import Engine
from trunkline.worker.step import SamplingParams

SAMPLINGS = [
    SamplingParams(),
    SamplingParams(temperature=0.8, top_k=30, seed=1, frequency_penalty=0.7, repetition_penalty=1.3),
]
FLAGS = {"page_size": 4, "chunked_prefill_size": 75, "max_total_tokens": 1024, "max_running_requests": 8}
# Decodes cross a page, a group of 4 and one of 128, and the position where drafts stop for a snapshot.
LENGTHS, COUNT = (121, 2, 23), 14


def prompts_of(seat):
    """Each attention group has its own, and so is still in its prompts when another could draft."""
    random = np.random.default_rng(seat.attention_group)
    return [random.integers(3, 259, length + 40 * seat.attention_group).tolist() for length in LENGTHS]


class Cheat:
    """Lets the real drafter run, and then swaps in the true tokens, but for those where `is_wrong(position)`."""

    def __init__(self, engine, truths):
        drafter = engine._executor._runner._drafter
        self._admit, self._propose, self._truths, self._by_slot = drafter.admit, drafter.propose, truths, {}
        drafter.admit, drafter.propose = self.admit, self.propose
        self.is_wrong = None

    def admit(self, admissions):
        self._admit(admissions)
        for each in admissions:
            self._by_slot[each.slot] = next(ids for ids in self._truths if ids[: len(each.token_ids)] == each.token_ids)

    def propose(self, inputs):
        drafts = torch.zeros_like(self._propose(inputs))
        for number, column in np.ndindex(*drafts.shape):
            slot, position = (int(each[number + 1, column]) for each in inputs)
            if position:
                drafts[number, column] = (self._by_slot[slot][position] + self.is_wrong(position)) % 259
        return drafts


def plain_and_drafted(seat, folder, algorithm, flags):
    """The answers without speculation, and those with it by how many drafts were right."""
    prompts, indexed = prompts_of(seat), [0, 0] if flags.get("enable_return_indexer_topk") else []

    def answers(engine, **options):
        return engine.generate(prompts, COUNT, samplings=SAMPLINGS, indexer_starts=indexed, **options)

    plain = answers(Engine(folder, seat, **FLAGS | flags))
    engine = Engine(folder, seat, speculative_algorithm=algorithm, **FLAGS | flags)
    drafted = {"own": answers(engine)}
    cheat = Cheat(engine, [answer.tokens for answer in plain])
    for name, is_wrong in {"none": lambda _: 1, "all": lambda _: 0, "some": lambda at: at % 7 in (0, 3)}.items():
        cheat.is_wrong = is_wrong
        engine.draft_counts = [3, 1, 3, 2, 3] if name == "some" else [3]
        drafted[name] = answers(engine, preempt_every=4 if name == "some" else None)
    return plain, drafted
