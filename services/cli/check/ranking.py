"""Turns the layouts that fit into flags, and orders them by their estimated speed."""

from typing import NamedTuple

from trunkline.cli.bench.floors import ModelShape
from trunkline.cli.check.estimates import Estimator, Load, Speed
from trunkline.cli.check.gpus import Gpu
from trunkline.common.models.report import ModelReport, RankSize
from trunkline.common.settings.parallel import node_counts


class Deployment(NamedTuple):
    flags: str  # Of one worker.
    workers: int  # More than one need a fleet.
    rank: RankSize
    cache_tokens: int  # Over all GPUs.
    speed: Speed | None


def deployment(model: ModelReport, rank: RankSize, replicas: int, gpu: Gpu | None, load: Load) -> Deployment:
    per_node, ranks = gpu.per_node if gpu else model.devices.count, rank.tp * rank.pp
    # One worker's replicas are on one node, and have no DP attention.
    most = 1 if rank.attn_dp > 1 else max(per_node // ranks, 1)
    dp = max(count for count in range(1, most + 1) if replicas % count == 0)
    enough = (count for count in node_counts(rank.pp, rank.tp) if ranks // count <= per_node)
    nodes = 1 if model.devices.capability is None else next(enough)
    sizes = {"pp-size": rank.pp, "ep": rank.ep, "attn-dp-size": rank.attn_dp, "attn-cp-size": rank.attn_cp}
    sizes |= {"dcp-size": rank.dcp, "dp": dp, "nnodes": nodes}
    flags = " ".join([f"--tp {rank.tp}", *(f"--{name} {size}" for name, size in sizes.items() if size > 1)])
    speed = Estimator(model.spec, ModelShape.of(model.spec), rank, gpu).speed(load, replicas) if gpu else None
    return Deployment(flags, replicas // dp, rank, rank.cache_tokens * rank.attn_dp * replicas, speed)


def ranked(model: ModelReport, gpu: Gpu | None, load: Load) -> list[Deployment]:
    """The fastest first. Of layouts that differ only in --ep and --pp-size, the best is kept."""
    everything = [deployment(model, rank, model.layout_gpus // rank.tp // rank.pp, gpu, load) for rank in model.layouts]
    everything.sort(key=lambda each: (-each.speed.output_tokens_per_second if each.speed else 0, -each.cache_tokens))
    best: dict[tuple[int, int], Deployment] = {}
    for each in everything:
        best.setdefault((each.rank.tp, each.rank.attn_dp), each)
    return list(best.values())
