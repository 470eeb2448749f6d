"""At start the ranks check and time the reducers together, and agree on a winner for each size."""

import logging
import math
import time

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.kernels.check import tolerance, worst_row_error
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.parallel.group import holds_for_all, least_of_all
from trunkline.worker.parallel.reducers import Reducer, flashinfer_reducers, symmetric_reducers

log = logging.getLogger(__name__)

Timings = dict[int, dict[str, float]]  # Seconds, by tokens and reducer.

_SIZES = (1, 8, 64, 512, 2048)
_ROUNDS, _REPEATS = 3, 8
_LONGEST_WAIT_SECONDS = 60.0


def candidates(library: Reducer, settings: Settings, requested: str | None = None) -> dict[str, Reducer]:
    """Those that the settings allow, that this machine has, and that give the right sums."""
    if library.norm.device.type != "cuda":
        return {"gloo": library}
    found = {"nccl": library}
    fusion = not settings.enforce_disable_flashinfer_allreduce_fusion
    on_one_node = (settings.tp_size // settings.nnodes) % library.group.size == 0
    if on_one_node and not settings.disable_custom_all_reduce and (fusion or settings.enable_symm_mem):
        found |= symmetric_reducers(library, min(settings.watchdog_timeout, _LONGEST_WAIT_SECONDS), fused=fusion)
        # FlashInfer's needs the same peer access as ours, and takes minutes to compile.
        if fusion and len(found) > 1 and requested not in found:
            found |= flashinfer_reducers(library)
    return {name: reducer for name, reducer in found.items() if reducer is library or _agrees(name, reducer, library)}


def time_reducers(reducers: dict[str, Reducer]) -> Timings:
    most = max(len(reducer.buffer) for reducer in reducers.values())
    return {
        tokens: {name: _seconds(reducer, tokens) for name, reducer in reducers.items() if tokens <= len(reducer.buffer)}
        for tokens in _sizes(most)
    }


def winners(reducers: dict[str, Reducer], requested: str | None) -> dict[int, str]:
    """By the most tokens that each is for, in rising order. A requested one takes every size that it can."""
    if requested and requested not in reducers:
        raise StartupError(f"The {requested} all-reduce was asked for, but here there is only: {', '.join(reducers)}")
    library = next(iter(reducers))
    most = len(reducers[library].buffer)
    if requested or len(reducers) == 1:
        name = requested or library
        return {len(reducers[name].buffer): name} | ({most: library} if len(reducers[name].buffer) < most else {})
    best = {tokens: min(seconds, key=seconds.__getitem__) for tokens, seconds in time_reducers(reducers).items()}
    names = [*best.values()]
    return {tokens: name for (tokens, name), after in zip(best.items(), [*names[1:], ""], strict=True) if name != after}


def _sizes(most: int) -> list[int]:
    return [*(size for size in _SIZES if size < most), most]


def _inputs(reducer: Reducer, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    norm = reducer.norm
    own = RandomInputs(norm.device, seed=1 + reducer.group.rank)
    reducer.buffer[:tokens] = own.normal(tokens, norm.width, dtype=norm.dtype)
    shared = RandomInputs(norm.device, seed=0)
    residual = shared.normal(tokens, norm.width, dtype=norm.dtype)
    return residual, shared.normal(norm.width, dtype=norm.dtype), shared.poisoned(tokens, norm.width, dtype=norm.dtype)


def _agrees(name: str, reducer: Reducer, library: Reducer) -> bool:
    def run(candidate: Reducer, tokens: int) -> Tensor:
        residual, weight, out = _inputs(candidate, tokens)
        candidate(0.5, residual, weight, out)
        return torch.cat([residual, out])

    for tokens in _sizes(len(reducer.buffer)):
        error = worst_row_error(run(reducer, tokens), run(library, tokens))
        lost_peer = reducer.failure is not None and bool(reducer.failure)
        if not holds_for_all(error <= tolerance(reducer.norm.dtype) and not lost_peer):
            log.warning("Passing over the %s all-reduce: it differs from NCCL's at %d tokens", name, tokens)
            return False
    return True


def _seconds(reducer: Reducer, tokens: int) -> float:
    """The best round of the slowest rank. On a GPU the calls replay from a graph, as they do in a step."""
    arguments = _inputs(reducer, tokens)

    def repeat() -> None:
        for _ in range(_REPEATS):
            reducer(1.0, *arguments)

    reducer(1.0, *arguments)
    if reducer.norm.device.type != "cuda":
        started = time.perf_counter()
        repeat()
        return -least_of_all(started - time.perf_counter()) / _REPEATS
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        repeat()
    best = math.inf
    for _ in range(_ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        reducer(1.0, *arguments)  # Lines the ranks up, so that nobody's time includes another's late start.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        best = min(best, start.elapsed_time(end) / 1000)
    return -least_of_all(-best) / _REPEATS
