"""The start-up check of --enable-deterministic-inference: a test of batch invariance through the whole model."""

import dataclasses
import importlib
import itertools
import random
import zlib
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist

from trunkline import __version__
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.kernels.check import trial_sizes
from trunkline.worker.kernels.invariance import REFUSED, SPLIT_POSITIONS
from trunkline.worker.layers.builder import Limits
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.parallel.group import min_over_ranks, same_on_all_ranks
from trunkline.worker.state import PagedState, Pool
from trunkline.worker.step import (
    Chunk,
    DecodeInput,
    Drafts,
    LogprobSettings,
    NewSequence,
    PageCopy,
    PageWrite,
    SamplingParams,
    StepPlan,
    StepResult,
    TokenMasks,
)

# The canary's prompt and output, and the largest step. On a GPU its decodes cross from one split of keys into the next,
# and it has more keys than the indexers keep.
_GPU_SIZES, _CPU_SIZES = (3 * SPLIT_POSITIONS - 16, 32, 2**31), (24, 6, 14)


def numerics(settings: Settings, layout: ParallelLayout, device: torch.device) -> str:
    """What decides a model's bits, besides its weights and its KV cache's dtype."""
    # torch divides some sums among its threads.
    hardware = f"{torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()} threads"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, Triton {importlib.import_module('triton').__version__}"
    return ", ".join(
        [
            f"TP {layout.tp}, EP {layout.ep}, {layout.attn_dp} attention groups{', all-to-all' * layout.all_to_all}",
            f"{settings.dtype}, quantization {settings.quantization}, {hardware}",
            f"trunkline {__version__}, torch {torch.__version__}",
        ]
    )


class SteppedModel(Protocol):
    """`LoadedModel` implements it, and documents the methods."""

    rank_info: RankInfo

    def forward(self, plans: list[StepPlan]) -> None: ...
    def drafts(self) -> Drafts: ...
    def sample(self, masks: TokenMasks | None = None) -> PendingStep: ...


class DeterminismCheck:
    """Runs a canary sequence alone, in batches, in chunks and with drafts, and compares the bits of its logprobs.

    It has slot 0 and the first pages of each pool. The other sequences have no pages, so they touch only the padding
    page. Every attention group runs the same steps, and so must get the same bits too.
    """

    def __init__(
        self, model: SteppedModel, limits: Limits, pools: list[Pool], vocab_size: int, device: torch.device
    ) -> None:
        self._model, self._limits, self._vocab_size, self._random = model, limits, vocab_size, random.Random(0)
        self._layout = model.rank_info.layout
        prompt, output, largest = _GPU_SIZES if device.type == "cuda" else _CPU_SIZES
        paged = {index: pool for index, pool in enumerate(pools) if isinstance(pool.entries[0], PagedState)}
        self._recurrent = [index for index in range(len(pools)) if index not in paged]
        most = min([limits.context_length, *((pool.pages - 1) * pool.page_tokens for pool in paged.values())])
        length = min(prompt + output, most)
        self._decodes = min(output, length // 2) - 1
        self._prompt = self._random_tokens(length - self._decodes - 1)
        self._drafted_length = min(length + 3 * limits.drafts, most)
        counts = {index: -(-self._drafted_length // pool.page_tokens) for index, pool in paged.items()}
        self._pages = [PageWrite(index, 0, 0, [*range(1, 1 + counts.get(index, 1))]) for index in range(len(pools))]
        self._step_sizes = trial_sizes(min(limits.step_tokens, largest))
        self._batch_sizes = trial_sizes(min(limits.sequences, largest))
        self._drafting_sizes = trial_sizes(min(limits.drafting_sequences, largest))

    def verify(self) -> None:
        tokens, alone = self._generate(self._prompt, self._decodes, batched=False)
        self._compare(self._generate(self._prompt, self._decodes, batched=True)[1], alone, "in batches and chunks")
        self._compare(self._generate(self._prompt + tokens[:-1], 0, batched=False)[1], alone, "by prefill")
        if self._limits.drafts:
            tokens, drafted = self._generate_with_drafts()
            scored = self._generate(self._prompt + tokens, 0, batched=False)[1]
            self._compare(drafted, scored[:-1], "with drafts")
        if not same_on_all_ranks(str(zlib.crc32(alone.tobytes()))):
            raise StartupError(f"{REFUSED} on this device: a trial sequence got other logprobs on each rank")

    def _compare(self, got: np.ndarray, wanted: np.ndarray, way: str) -> None:
        differing = np.flatnonzero(got != wanted)
        if (first := min_over_ranks(differing.min(initial=len(wanted)))) < len(wanted):
            raise StartupError(
                f"{REFUSED} on this device: a trial sequence got other logprobs {way} than otherwise, from position "
                f"{first + 1:.0f} of {len(wanted)} on"
            )

    def _generate(self, prompt: list[int], decodes: int, *, batched: bool) -> tuple[list[int], np.ndarray]:
        """The new tokens, and the bits of every logprob."""
        results = self._prefill(prompt, batched)
        tokens = results[-1].tokens[-1:]
        for batch in itertools.islice(itertools.cycle(self._batch_sizes if batched else [1]), decodes):
            results.append(self._run(self._decode_plan(batch, prompt + tokens, 0)))
            tokens.append(results[-1].tokens[-1])
        return tokens, _bits(results)

    def _generate_with_drafts(self) -> tuple[list[int], np.ndarray]:
        """Grammar masks make the canary accept every draft. Without any, it repeats a token, which gives n-grams."""
        results = self._prefill(self._prompt, batched=False, constrained=True)
        tokens, counts = results[-1].tokens[-1:], itertools.cycle(reversed(self._limits.draft_counts))
        for batch in itertools.cycle(self._drafting_sizes):
            count = min(next(counts), self._drafted_length - len(self._prompt) - len(tokens) - 2)
            if count < 1:
                break
            results.append(result := self._run(self._decode_plan(batch, self._prompt + tokens, count), forced=True))
            kept, logprobs = 1 + result.drafts[-1].accepted, result.sample_logprobs[0]
            logprobs.chosen = logprobs.chosen[:kept]  # The rest are for padding.
            tokens += result.tokens[-kept:]
        return tokens, _bits(results)

    def _decode_plan(self, batch: int, known: list[int], drafts: int) -> StepPlan:
        """Admits the other sequences, and plans a decode of all, with the canary last."""
        if others := self._others(batch - 1, 1):
            self._run(StepPlan(admissions=[self._admission(chunk.slot) for chunk in others], chunks=others))
        plan = StepPlan(decode_slots=[*range(1, batch), 0], drafts=[drafts] * batch if drafts else [])
        if self._layout.pp > 1:
            own = DecodeInput(known[-1], len(known) - 1, self._random_tokens(drafts), self._drafted_length)
            plan.decode_inputs = [*[DecodeInput(0, 1, [], 0)] * (batch - 1), own]
        return plan

    def _prefill(self, prompt: list[int], batched: bool, constrained: bool = False) -> list[StepResult]:
        sizes = itertools.cycle(self._step_sizes if batched else [self._limits.step_tokens])
        longest = len(prompt) // len(self._step_sizes) + 1 if batched else len(prompt)
        zeroed = [PageCopy(pool, None, 1) for pool in self._recurrent]
        plan = StepPlan(admissions=[self._admission(0, constrained)], page_writes=self._pages, page_copies=zeroed)
        results, start = [], 0
        while start < len(prompt):
            size = next(sizes)
            end = min(start + min(size, longest), len(prompt))
            room = size - (end - start) if batched else 0
            if count := min(room, self._limits.sequences - 1):
                plan.chunks = self._others(count, min(room // count, self._limits.context_length - 1))
                plan.admissions += [self._admission(chunk.slot) for chunk in plan.chunks]
            plan.chunks.append(Chunk(0, start, prompt[start:end], end == len(prompt), 0, prompt[start + 1 : end + 1]))
            results.append(self._run(plan, forced=constrained))
            plan, start = StepPlan(), end
        return results

    def _run(self, plan: StepPlan, *, forced: bool = False) -> StepResult:
        """In a pipeline, every rank gets the result of its counterpart in the last stage."""
        self._model.forward([plan] * self._layout.attn_dp)
        masks = None
        if forced:
            masks, *later = map(self._only, [*self._model.drafts().get(0, []), 0])
            masks.after_drafts = later
        result = self._model.sample(masks).result()
        if self._layout.pp > 1:
            results = [result] * self._layout.ranks
            dist.all_gather_object(results, dataclasses.replace(result, captured={}))
            result = results[self._model.rank_info.rank - self._layout.tp]
        if 0 in result.sample_logprobs and result.tokens[-1] < 0:
            raise StartupError(f"{REFUSED}: a trial sequence got logits that are not finite")
        return result

    def _only(self, token: int) -> TokenMasks:
        words = np.zeros(-(-self._vocab_size // 32), np.uint32)
        words[token // 32] = 1 << token % 32
        return TokenMasks([0], words.tobytes())

    def _others(self, count: int, length: int) -> list[Chunk]:
        return [Chunk(slot, 0, self._random_tokens(length), True) for slot in range(1, 1 + count)]

    def _admission(self, slot: int, constrained: bool = False) -> NewSequence:
        sampling = SamplingParams(temperature=1.0, top_p=0.95, constrained=constrained)
        return NewSequence(slot, sampling, None if slot else LogprobSettings(), [0], 1)

    def _random_tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._vocab_size), k=count)


def _bits(results: list[StepResult]) -> np.ndarray:
    parts = [part[0].chosen for each in results for part in (each.prompt_logprobs, each.sample_logprobs) if part]
    return np.concatenate(parts).view(np.int32)
