"""At start the ranks check and time the all-to-alls together, and choose the fastest for each size."""

import functools
import json
import logging

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.kernels.check import tolerance, worst_row_error
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, NO_EXPERT
from trunkline.worker.parallel import autotune
from trunkline.worker.parallel.all_to_all.base import AllToAll, Routing
from trunkline.worker.parallel.all_to_all.deepep import deepep_all_to_all
from trunkline.worker.parallel.all_to_all.symmetric import symmetric_all_to_all
from trunkline.worker.parallel.group import all_ranks_agree
from trunkline.worker.quantization.fp8 import E4M3

log = logging.getLogger(__name__)

_KIND = "all-to-all"


def select(baseline: AllToAll, routings: list[Routing], settings: Settings) -> dict[int, tuple[str, AllToAll]]:
    """All-to-alls and their names by their largest capacity, in rising order."""
    routings = routings or [Routing(baseline.group.size, 1)]  # A pipeline stage without experts takes part too.
    requested, sizes = json.loads(settings.kernels).get("all_to_all"), _sizes(baseline)
    found = {
        name: each
        for name, each in _available(baseline, routings, settings, requested).items()
        if each is baseline or all(_agrees(name, each, baseline, routings, size) for size in sizes)
    }
    if requested and requested not in found:
        raise StartupError(f"The {requested} all-to-all was asked for, but here there is only: {', '.join(found)}")
    if requested or len(found) == 1:
        chosen = {baseline.max_capacity: requested or next(iter(found))}
    else:
        timers = {name: functools.partial(_seconds, each, routings[0]) for name, each in found.items()}
        chosen = autotune.fastest(autotune.time_candidates(_KIND, timers, dict.fromkeys(found, sizes)))
    return {most: (name, found[name]) for most, name in chosen.items()}


def _available(
    baseline: AllToAll, routings: list[Routing], settings: Settings, requested: str | None
) -> dict[str, AllToAll]:
    if baseline.device.type != "cuda":
        return {"gloo": baseline}
    found: dict[str, AllToAll | None] = {"nccl": baseline}
    if settings.enable_deterministic_inference:  # The others may round what they send.
        requested = "nccl"
    if settings.node_ranks % baseline.group.size == 0 and requested not in ("nccl", "deepep"):
        found["symmetric"] = symmetric_all_to_all(baseline, routings, autotune.wait_seconds(settings))
    if settings.moe_a2a_backend == "deepep" and requested not in ("nccl", "symmetric"):
        found["deepep"] = deepep_all_to_all(baseline, routings, autotune.wait_seconds(settings))
    return {name: each for name, each in found.items() if each}


def _sizes(baseline: AllToAll) -> list[int]:
    return sorted({*autotune.tuned_sizes(baseline.max_capacity), baseline.graph_capacity})


def _inputs(candidate: AllToAll, routing: Routing, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    random = RandomInputs(candidate.device, seed=1 + candidate.group.rank)
    ids = random.normal(tokens, routing.experts).topk(routing.top_k).indices.to(EXPERT_ID_DTYPE)
    ids[5::11] = NO_EXPERT
    if routing.may_repeat:
        ids[::3, -1] = ids[::3, 0]
    x = random.normal(tokens, candidate.dim, dtype=candidate.dtype)
    return x, ids, random.normal(tokens, routing.top_k).softmax(-1)


def _round_trips(candidate: AllToAll, routings: list[Routing], capacity: int) -> list[Tensor]:
    """Each expert multiplies by a factor of its own. The last rank sends fewer tokens than the others."""
    group, outputs = candidate.group, []

    def scale(routing: Routing, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> None:
        is_local = ids.div(routing.experts // group.size, rounding_mode="floor") == group.rank
        out.copy_(x * (weights * is_local * (1 + ids % 7)).sum(1, keepdim=True))

    for routing in routings:
        inputs = _inputs(candidate, routing, capacity // 2 if group.rank == group.size - 1 else capacity)
        outputs.append(out := torch.full_like(inputs[0], torch.nan))
        candidate.dispatch(routing, *inputs, capacity)(functools.partial(scale, routing), out)
    return outputs


def _agrees(name: str, candidate: AllToAll, baseline: AllToAll, routings: list[Routing], capacity: int) -> bool:
    # The ranks agree first: the baseline's collective would hang if one of them had raised.
    if not (results := autotune.attempt(_KIND, name, functools.partial(_round_trips, candidate, routings, capacity))):
        return False
    is_close = all(
        not len(got) or worst_row_error(got, wanted) <= tolerance(E4M3 if routing.fp8_block else baseline.dtype)
        for routing, got, wanted in zip(routings, results, _round_trips(baseline, routings, capacity), strict=True)
    )
    if not (agrees := all_ranks_agree(is_close and not (candidate.failure is not None and candidate.failure.item()))):
        log.warning("Skipping the %s all-to-all: it differs from NCCL's at %d tokens", name, capacity)
    return agrees


def _seconds(candidate: AllToAll, routing: Routing, capacity: int) -> float:
    inputs = _inputs(candidate, routing, capacity)
    out = torch.empty_like(inputs[0])

    def round_trip() -> None:
        candidate.dispatch(routing, *inputs, capacity)(lambda *_: None, out)

    return autotune.seconds_per_call(round_trip, candidate.device, in_graph=capacity <= candidate.graph_capacity)
