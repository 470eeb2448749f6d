"""At start the ranks check and time the all-reduce kernels together, and choose the fastest for each size."""

import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from trunkline.common.errors import FinalStartupError
from trunkline.common.settings import Settings
from trunkline.worker.kernels.check import tolerance, worst_row_error
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.parallel.group import all_ranks_agree, min_over_ranks
from trunkline.worker.parallel.reducers import Reducer, flashinfer_reducers, symmetric_reducers
from trunkline.worker.parallel.symmetric import on_all_ranks

log = logging.getLogger(__name__)
T = TypeVar("T")

Timings = dict[int, dict[str, float]]  # Seconds, by tokens and candidate.

_KIND = "all-reduce"
_SIZES = (1, 8, 64, 512, 2048)
_ROUNDS, _REPEATS = 3, 8
_MAX_WAIT_SECONDS = 60.0


def candidates(baseline: Reducer, settings: Settings, requested: str | None = None) -> dict[str, Reducer]:
    """The reducers that the settings allow, that this machine has, and that give the right sums."""
    found = _available(baseline, settings, requested)
    # In deterministic mode all must give the same bits, so that it does not matter which is fastest.
    allowed = 0.0 if settings.enable_deterministic_inference else tolerance(baseline.norm.dtype)
    return {name: each for name, each in found.items() if each is baseline or _agrees(name, each, baseline, allowed)}


def _available(baseline: Reducer, settings: Settings, requested: str | None) -> dict[str, Reducer]:
    if baseline.norm.device.type != "cuda":
        return {"gloo": baseline}
    found = {"nccl": baseline}
    fusion = not settings.enforce_disable_flashinfer_allreduce_fusion
    on_one_node = settings.node_ranks % baseline.group.size == 0
    if on_one_node and not settings.disable_custom_all_reduce and (fusion or settings.enable_symm_mem):
        fusion &= not settings.enable_deterministic_inference  # A fused norm sums its squares in another order.
        found |= symmetric_reducers(baseline, wait_seconds(settings), fused=fusion)
        # FlashInfer's needs the same peer access as ours.
        if fusion and len(found) > 1 and requested not in found:
            found |= flashinfer_reducers(baseline, may_compile=requested == "flashinfer")
    return found


def wait_seconds(settings: Settings) -> float:
    """How long a kernel waits for a peer."""
    return min(settings.watchdog_timeout, _MAX_WAIT_SECONDS)


def time_reducers(reducers: dict[str, Reducer]) -> Timings:
    sizes = tuned_sizes(len(next(iter(reducers.values())).buffer))
    timers = {name: functools.partial(_seconds, reducer) for name, reducer in reducers.items()}
    fitting = {name: [size for size in sizes if size <= len(reducer.buffer)] for name, reducer in reducers.items()}
    return time_candidates(_KIND, timers, fitting)


def time_candidates(kind: str, timers: Mapping[str, Callable[[int], float]], sizes: dict[str, list[int]]) -> Timings:
    """The first is the baseline. Any other that raises on some rank is left out on all, at every size."""
    baseline = next(iter(timers))
    timings: Timings = {tokens: {} for tokens in sizes[baseline]}
    for name, timer in timers.items():
        measured = {}
        for tokens in sizes[name]:
            measure = functools.partial(timer, tokens)
            seconds = measure() if name == baseline else attempt(kind, name, measure)
            if seconds is None:
                break
            measured[tokens] = -min_over_ranks(-seconds)  # That of the slowest rank.
        else:
            for tokens, seconds in measured.items():
                timings[tokens][name] = seconds
    return timings


def choose(reducers: dict[str, Reducer], requested: str | None) -> dict[int, str]:
    """Reducers by their largest token count, in rising order. A requested one gets every size that it supports."""
    if requested and requested not in reducers:
        raise FinalStartupError(
            f"The {requested} all-reduce was asked for, but here there is only: {', '.join(reducers)}"
        )
    baseline = next(iter(reducers))
    most = len(reducers[baseline].buffer)
    if requested or len(reducers) == 1:
        name = requested or baseline
        return {len(reducers[name].buffer): name} | ({most: baseline} if len(reducers[name].buffer) < most else {})
    return fastest(time_reducers(reducers))


def fastest(timings: Timings) -> dict[int, str]:
    """The fastest candidates, by the largest size that each is for."""
    best = {tokens: min(seconds, key=seconds.__getitem__) for tokens, seconds in timings.items()}
    names = [*best.values()]
    return {tokens: name for (tokens, name), after in zip(best.items(), [*names[1:], ""], strict=True) if name != after}


def attempt(kind: str, name: str, work: Callable[[], T]) -> T | None:
    return on_all_ranks(f"the {name} {kind}", work, logging.WARNING)


def tuned_sizes(most: int) -> list[int]:
    return [*(size for size in _SIZES if size < most), most]


def _inputs(reducer: Reducer, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    norm = reducer.norm
    own = RandomInputs(norm.device, seed=1 + reducer.group.rank)
    reducer.buffer[:tokens] = own.normal(tokens, norm.dim, dtype=norm.dtype)
    shared = RandomInputs(norm.device, seed=0)
    residual = shared.normal(tokens, norm.dim, dtype=norm.dtype)
    return residual, shared.normal(norm.dim, dtype=norm.dtype), shared.poisoned(tokens, norm.dim, dtype=norm.dtype)


def _agrees(name: str, reducer: Reducer, baseline: Reducer, allowed: float) -> bool:
    def run(candidate: Reducer, tokens: int) -> Tensor:
        residual, weight, out = _inputs(candidate, tokens)
        candidate(0.5, residual, weight, out)
        return torch.cat([residual, out])

    for tokens in tuned_sizes(len(reducer.buffer)):
        # The ranks agree first: the baseline's collective would hang if one of them had raised.
        if (result := attempt(_KIND, name, functools.partial(run, reducer, tokens))) is None:
            return False
        error = worst_row_error(result, run(baseline, tokens))
        lost_peer = reducer.failure is not None and bool(reducer.failure)
        if not all_ranks_agree(error <= allowed and not lost_peer):
            log.warning("Skipping the %s all-reduce: it differs from NCCL's at %d tokens", name, tokens)
            return False
    return True


def _seconds(reducer: Reducer, tokens: int) -> float:
    return seconds_per_call(functools.partial(reducer, 1.0, *_inputs(reducer, tokens)), reducer.norm.device)


def seconds_per_call(collective: Callable[[], None], device: torch.device, *, in_graph: bool = True) -> float:
    """This rank's best time. On a GPU the calls replay from a graph, if they do in a step."""

    def repeat() -> None:
        for _ in range(_REPEATS):
            collective()

    collective()
    if device.type != "cuda":
        started = time.perf_counter()
        repeat()
        return (time.perf_counter() - started) / _REPEATS
    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            repeat()
    best = math.inf
    for _ in range(_ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        collective()  # Synchronises the ranks, so that no timing includes waiting for a late one.
        start.record()
        (graph.replay if in_graph else repeat)()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / 1000)
    return best / _REPEATS
