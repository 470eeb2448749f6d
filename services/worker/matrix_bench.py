"""One model of `trunkline bench matrix`. It reads cells from standard input, and answers each with a line of JSON."""

import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from trunkline.common import logs
from trunkline.common.processes import die_with_parent
from trunkline.common.settings import Settings
from trunkline.worker.execution import memory
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.execution.profiler import trace_kernels
from trunkline.worker.execution.resolve import pick_device, traits_of
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.layout import RankInfo
from trunkline.worker.scheduling.kv_cache.pool_managers import pages_for
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.state import Pool, RecurrentState
from trunkline.worker.step import Chunk, NewSequence, PageWrite, SamplingParams, StepPlan

T = TypeVar("T")

_DECODE_STEPS, _ROUNDS, _ENOUGH_SECONDS = 12, 3, 0.1
_HEAD_START_CYCLES = 30_000_000  # About 15 ms.
_HEAD_START_KERNEL = "spin_kernel"


def timed(work: Callable[[], T], device: torch.device) -> tuple[float, T]:
    """The device's time. The GPU sleeps while the host queues the work, so that launch overhead is left out."""
    if device.type != "cuda":
        started, result = time.perf_counter(), work()
        return time.perf_counter() - started, result
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    result = work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3, result


def describe_device(kind: str, bandwidth: float | None, tflops: float | None) -> dict[str, Any]:
    """Measures the rates that are not given: that of a copy in TB/s, and that of a GEMM in TFLOP/s."""
    device = pick_device(Settings(device=kind), RankInfo())
    is_gpu = device.type == "cuda"

    def fastest(work: Callable[[], object]) -> float:
        return min(timed(work, device)[0] for _ in range(4))

    if not bandwidth:
        source, target = torch.ones(2, 1 << (28 if is_gpu else 25), device=device)
        bandwidth = 2 * source.nbytes / fastest(lambda: target.copy_(source)) / 1e12
    if not tflops:
        size, dtype, repeats = (8192, torch.bfloat16, 40) if is_gpu else (1024, torch.float32, 1)
        square = torch.randn(size, size, dtype=dtype, device=device)
        tflops = repeats * 2 * size**3 / fastest(lambda: [(square @ square).shape for _ in range(repeats)]) / 1e12
    return {
        "device_name": torch.cuda.get_device_name(device) if is_gpu else "CPU",
        "free_bytes": memory.device_memory(device, 1).free,
        "has_fp8": (traits_of(device).capability or (0, 0)) >= (8, 9),
        "bandwidth": bandwidth,
        "tflops": tflops,
    }


class CellTimer:
    """Plans steps itself, so that a decode at a long context needs no prefill of that length."""

    def __init__(self, settings: Settings) -> None:
        self.model = model = LoadedModel(settings)
        self._device, self._random = pick_device(settings, RankInfo()), random.Random(0)
        assert settings.kv_cache_memory_bytes and settings.max_running_requests
        layout = size_cache(model.states, settings.kv_cache_memory_bytes, model.settings)
        states = settings.max_running_requests + 1
        self._pools = [replace(pool, pages=states) if _is_recurrent(pool) else pool for pool in layout.pools]
        self._chunk_tokens = layout.chunk_tokens
        self.sampling = SamplingParams(temperature=1.0)
        model.allocate(self._pools)
        self._fill_cache(layout.page_sizes.align(min(layout.chunk_tokens, layout.max_sequence_length - 1)))

    def decode(self, batch: int, tokens: int, profile: bool) -> dict[str, object]:
        plan = self._admit(batch, tokens + (2 + _ROUNDS) * _DECODE_STEPS)
        plan.chunks = [Chunk(slot, tokens - 1, self._token_ids(1), True) for slot in range(batch)]
        self._launch([plan])[0].result()
        plans = [StepPlan(decode_slots=[*range(batch)])] * _DECODE_STEPS
        seconds, steps = self._time(plans)
        counts = [each for step in steps if (each := step.result().expert_tokens) is not None]
        experts = statistics.fmean((each > 0).sum() / len(each) for each in counts) if counts else None
        kernels = self._kernel_seconds(plans, _DECODE_STEPS) if profile else {}
        return {"seconds": seconds / _DECODE_STEPS, "distinct_experts": experts, "kernel_seconds": kernels}

    def prefill(self, tokens: int, profile: bool) -> dict[str, object]:
        plan = self._admit(1, tokens)
        plan.chunks = [Chunk(0, 0, [0], False)]
        self._launch([plan])
        seconds, _ = self._time(plans := self._prompt(tokens))
        return {"seconds": seconds, "kernel_seconds": self._kernel_seconds(plans, 1) if profile else {}}

    def _kernel_seconds(self, plans: list[StepPlan], steps: int) -> dict[str, float]:
        times = trace_kernels(lambda: timed(lambda: self._launch(plans), self._device))
        return {name: sum(each) / steps / 1e6 for name, each in times.items() if _HEAD_START_KERNEL not in name}

    def _time(self, plans: list[StepPlan]) -> tuple[float, list[PendingStep]]:
        """The fastest of a few rounds, after one that loads the kernels."""
        self._launch(plans)[-1].result()
        times: list[float] = []
        while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
            seconds, steps = timed(lambda: self._launch(plans), self._device)
            times.append(seconds)
        _require_finite(steps[-1], "the timed steps")
        return min(times), steps

    def _launch(self, plans: list[StepPlan]) -> list[PendingStep]:
        steps = []
        for plan in plans:
            self.model.forward([plan])
            steps.append(self.model.sample())
        return steps

    def _token_ids(self, count: int) -> list[int]:
        return self._random.choices(range(self.model.metadata.vocab_size), k=count)

    def _prompt(self, tokens: int) -> list[StepPlan]:
        ids, size = self._token_ids(tokens), self._chunk_tokens
        chunks = (Chunk(0, at, ids[at : at + size], at + size >= tokens) for at in range(0, tokens, size))
        return [StepPlan(chunks=[chunk]) for chunk in chunks]

    def _admit(self, batch: int, tokens: int, *, shuffled: bool = True) -> StepPlan:
        """If the sequences need more pages than a pool has, they reuse them, each time in another order."""
        plan = StepPlan(admissions=[NewSequence(n, replace(self.sampling, seed=n), None, [0], 1) for n in range(batch)])
        for index, pool in enumerate(self._pools):
            count, usable, pages = _pages(pool, tokens), range(1, pool.pages), list[int]()
            while len(pages) < batch * count:
                pages += self._random.sample(usable, min(len(usable), batch * count)) if shuffled else usable
            plan.page_writes += [PageWrite(index, n, 0, pages[n * count : (n + 1) * count]) for n in range(batch)]
        return plan

    def _fill_cache(self, tokens: int) -> None:
        """Repeats one prompt's pages through the pools. Zeros would make every score of an indexer a tie."""
        for pool, stacks in zip(self._pools, self.model.cache.stacks, strict=True):
            for stack in stacks:
                stack[:, 1 : 1 + _pages(pool, tokens)].zero_()
        plan = self._admit(1, tokens, shuffled=False)
        plan.chunks = self._prompt(tokens)[0].chunks
        _require_finite(self._launch([plan])[0], "the prompt that fills the KV cache")
        for pool, stacks in zip(self._pools, self.model.cache.stacks, strict=True):
            filled = _pages(pool, tokens)
            while (count := min(filled, pool.pages - 1 - filled)) > 0:
                for stack in stacks:
                    stack[:, 1 + filled : 1 + filled + count] = stack[:, 1 : 1 + count]
                filled += count


def _require_finite(step: PendingStep, source: str) -> None:
    if min(step.result().tokens) < 0:
        raise ArithmeticError(f"the logits of {source} were not finite")


def _is_recurrent(pool: Pool) -> bool:
    return isinstance(pool.entries[0], RecurrentState)


def _pages(pool: Pool, tokens: int) -> int:
    return 1 if _is_recurrent(pool) else pages_for(tokens, pool.page_tokens)


def _failure(error: Exception) -> dict[str, object]:
    text = " ".join(str(error).split())[:300]
    # After a kernel's fault the CUDA context is lost, so the other cells get a new process.
    return {"error": f"{type(error).__name__}: {text}", "is_fatal": True, "lacks_memory": "memory" in text.lower()}


def _serve(settings: Settings, answer: Callable[[object], object]) -> None:
    timer = CellTimer(settings)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The other models of the matrix share the GPU.
    answer({"kernels": timer.model.kernel_choices})
    for cell in map(json.loads, sys.stdin):
        timer.sampling = replace(timer.sampling, **cell["sampling"])
        try:
            answer(
                timer.decode(cell["batch"], cell["tokens"], cell["profile"])
                if cell["phase"] == "decode"
                else timer.prefill(cell["tokens"], cell["profile"])
            )
        except (ArithmeticError, torch.OutOfMemoryError) as error:
            answer(_failure(error) | {"is_fatal": False})


if __name__ == "__main__":
    die_with_parent(int(sys.argv[2]))
    logs.configure("bench", "warning")
    with open(os.dup(1), "w") as pipe:
        os.dup2(2, 1)  # What a library prints must not mix with the answers.
        try:
            flags = json.loads(sys.argv[1])
            given = Settings(**flags, load_format="dummy", disable_radix_cache=True, language_model_only=True)
            _serve(given, lambda line: print(json.dumps(line), file=pipe, flush=True))
        except Exception as error:
            print(json.dumps(_failure(error)), file=pipe, flush=True)
    os._exit(0)  # Freeing a model's millions of objects would take a second.
