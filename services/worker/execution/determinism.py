"""The checks of --enable-deterministic-inference: which models it covers, and a batch invariance test at start."""

import itertools
import random
from collections.abc import Callable

import numpy as np
import torch

from trunkline.common.errors import StartupError
from trunkline.common.models.families import FAMILIES
from trunkline.worker.kernels.check import trial_sizes
from trunkline.worker.layers.builder import Limits
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.registry import Quantization
from trunkline.worker.state import Pool
from trunkline.worker.step import Chunk, LogprobSettings, NewSequence, PageWrite, SamplingParams, StepPlan, StepResult

_REFUSED = "--enable-deterministic-inference cannot be promised"
_SAMPLING = SamplingParams(temperature=1.0, top_p=0.95)
# The canary's prompt and output, and the largest step. On a GPU its decodes cross from one block of keys into the next.
_GPU_SIZES, _CPU_SIZES = (300, 32, 2**31), (24, 6, 14)


def require_covered(model_type: str, quantization: Quantization) -> None:
    if model_type not in (covered := [name for name, family in FAMILIES.items() if family.deterministic]):
        raise StartupError(f"{_REFUSED} for models of type {model_type!r}; it can for {', '.join(covered)}")
    if others := [format.kind for format in quantization.formats if format.kind != FP8]:
        raise StartupError(f"{_REFUSED} for {others[0].upper()} weights; it can for unquantised ones and FP8")


class DeterminismCheck:
    """Runs a canary sequence alone, in batches and in chunks, and compares the bits of its logprobs.

    It has slot 0 and the first pages. The other sequences have no pages, so they touch only the padding page.
    """

    def __init__(
        self, run: Callable[[StepPlan], StepResult], limits: Limits, pool: Pool, vocab_size: int, device: torch.device
    ) -> None:
        self._run, self._limits, self._vocab_size, self._random = run, limits, vocab_size, random.Random(0)
        prompt, output, largest = _GPU_SIZES if device.type == "cuda" else _CPU_SIZES
        length = min(prompt + output, limits.context_length, (pool.pages - 1) * pool.page_tokens)
        self._decodes = min(output, length // 2) - 1
        self._prompt = self._random_tokens(length - self._decodes - 1)
        self._pages = list(range(1, 1 + -(-length // pool.page_tokens)))
        self._step_sizes = trial_sizes(min(limits.step_tokens, largest))
        self._batch_sizes = trial_sizes(min(limits.sequences, largest))

    def verify(self) -> None:
        tokens, alone = self._generate(self._prompt, self._decodes, batched=False)
        ways = {
            "in batches and chunks": self._generate(self._prompt, self._decodes, batched=True)[1],
            "by prefill": self._generate(self._prompt + tokens[:-1], 0, batched=False)[1],
        }
        for way, logprobs in ways.items():
            if len(differing := np.flatnonzero(logprobs != alone)):
                raise StartupError(
                    f"{_REFUSED} on this device: a trial sequence got other logprobs {way} than when it was decoded "
                    f"alone, at {len(differing)} of {len(alone)} positions from {differing[0] + 1} on"
                )

    def _generate(self, prompt: list[int], decodes: int, *, batched: bool) -> tuple[list[int], np.ndarray]:
        """The new tokens, and the bits of every logprob."""
        results = self._prefill(prompt, batched)
        for batch in itertools.islice(itertools.cycle(self._batch_sizes if batched else [1]), decodes):
            if others := self._others(batch - 1, 1):
                self._run(StepPlan(admissions=[self._admission(chunk.slot) for chunk in others], chunks=others))
            results.append(self._run(StepPlan(decode_slots=[*range(1, batch), 0])))
        tokens = [result.tokens[-1] for result in results if 0 in result.sample_logprobs]
        if min(tokens) < 0:
            raise StartupError(f"{_REFUSED}: a trial sequence got logits that are not finite")
        parts = [part[0].chosen for each in results for part in (each.prompt_logprobs, each.sample_logprobs) if part]
        return tokens, np.concatenate(parts).view(np.int32)

    def _prefill(self, prompt: list[int], batched: bool) -> list[StepResult]:
        sizes = itertools.cycle(self._step_sizes if batched else [self._limits.step_tokens])
        longest = len(prompt) // len(self._step_sizes) + 1 if batched else len(prompt)
        plan = StepPlan(admissions=[self._admission(0)], page_writes=[PageWrite(0, 0, 0, self._pages)])
        results, start = [], 0
        while start < len(prompt):
            size = next(sizes)
            end = min(start + min(size, longest), len(prompt))
            room = size - (end - start) if batched else 0
            if count := min(room, self._limits.sequences - 1):
                plan.chunks = self._others(count, min(room // count, self._limits.context_length - 1))
                plan.admissions += [self._admission(chunk.slot) for chunk in plan.chunks]
            plan.chunks.append(Chunk(0, start, prompt[start:end], end == len(prompt), 0, prompt[start + 1 : end + 1]))
            results.append(self._run(plan))
            plan, start = StepPlan(), end
        return results

    def _others(self, count: int, length: int) -> list[Chunk]:
        return [Chunk(slot, 0, self._random_tokens(length), True) for slot in range(1, 1 + count)]

    def _admission(self, slot: int) -> NewSequence:
        return NewSequence(slot, _SAMPLING, None if slot else LogprobSettings(), [0], 1)

    def _random_tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._vocab_size), k=count)
