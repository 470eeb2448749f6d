"""How many ranks a worker has, how they divide the model, and on which nodes they run."""

import dataclasses
from dataclasses import dataclass
from typing import TypeVar

from trunkline.common.errors import StartupError
from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    tp_size: int = option(
        1,
        "Tensor parallelism: the GPUs that share one replica of the model.",
        aliases=("--tp", "--tensor-parallel-size"),
        minimum=1,
    )
    ep_size: int = option(
        1,
        "Expert parallelism: groups of ranks that each hold a shard of the experts. It must divide `--tp-size`.",
        aliases=("--ep", "--expert-parallel-size"),
        minimum=1,
    )
    attn_dp_size: int = option(
        1,
        "DP attention: groups of ranks, each with its own requests and KV cache. It must divide `--tp-size`.",
        aliases=("--attention-data-parallel-size",),
        minimum=1,
    )
    dp_size: int = option(
        1,
        "Data parallelism: replicas of the whole model behind one port.",
        aliases=("--dp", "--data-parallel-size"),
        minimum=1,
    )
    enable_dp_attention: bool = option(False, "Make `--dp-size` mean `--attn-dp-size`.")
    enable_dp_lm_head: bool = option(False, "Always on: the LM head is sharded inside each attention group.")
    moe_a2a_backend: str = option(
        "none",
        "How tokens reach their experts. `none` gathers them on every rank. `all_to_all` sends each only to the ranks "
        "with its experts, and `deepep` also tries the DeepEP library for that. Both set `--ep-size` to `--tp-size`.",
        choices=("none", "all_to_all", "deepep"),
    )
    nnodes: int = option(1, "The number of machines. Each runs whole stages, or an equal part of one.", minimum=1)
    node_rank: int = option(0, "This machine's number. Node 0 takes the requests.", minimum=0)
    dist_init_addr: str | None = option(
        None, "The `host:port` on node 0 for the nodes' rendezvous.", aliases=("--nccl-init-addr",)
    )
    dist_timeout: float = option(
        1800.0, "While starting, nodes and ranks wait this many seconds for each other.", minimum=1, maximum=10**6
    )
    gpu_id_step: int = option(
        1, "The distance between the GPUs of consecutive ranks. 0, for tests only, puts all on one GPU.", minimum=0
    )
    pp_size: int = option(
        1,
        "Pipeline parallelism: stages that each hold some of the layers, on `--tp-size` GPUs of their own.",
        aliases=("--pipeline-parallel-size",),
        minimum=1,
    )
    attn_cp_size: int = option(
        1,
        "Context parallelism: sets of ranks in an attention group, each of which runs a shard of a step's tokens.",
        aliases=("--attention-context-parallel-size",),
        minimum=1,
    )
    dcp_size: int = option(
        1,
        "Decode context parallelism: ranks that divide the KV cache of MLA or sparse attention by position.",
        aliases=("--decode-context-parallel-size",),
        minimum=1,
    )
    moe_dp_size: int = option(
        1, "Only 1: experts are not replicated.", aliases=("--moe-data-parallel-size",), minimum=1
    )
    deepep_mode: str = option(
        "auto", "No effect: DeepEP 2 has the same kernels for all sizes.", choices=("auto", "normal", "low_latency")
    )
    enable_eplb: bool = option(False, "Move experts between ranks while serving, to even out their load.")
    ep_num_redundant_experts: int = option(
        0,
        "With `--enable-eplb`: slots in each layer for copies of busy experts. A multiple of `--ep-size`.",
        minimum=0,
        maximum=4096,
    )
    eplb_rebalance_num_iterations: int = option(1000, "With `--enable-eplb`: steps between rebalances.", minimum=1)

    @property
    def replica_ranks(self) -> int:
        return self.pp_size * self.tp_size

    @property
    def node_ranks(self) -> int:
        """Those of one replica that each node runs."""
        return self.replica_ranks // self.nnodes


SettingsT = TypeVar("SettingsT", bound=ParallelSettings)


def resolve_parallel(settings: SettingsT) -> SettingsT:
    """Checks and normalizes the sizes: `dp_size` then counts replicas, and `attn_dp_size` DP attention groups."""
    if settings.moe_dp_size > 1:
        raise StartupError("--moe-dp-size: data parallelism of experts is not supported")
    tp, replicas, groups, groups_flag = settings.tp_size, settings.dp_size, settings.attn_dp_size, "--attn-dp-size"
    if settings.enable_dp_attention and replicas > 1 and groups in (1, replicas):
        replicas, groups, groups_flag = 1, replicas, "with --enable-dp-attention, --dp-size"
    if replicas > 1 and groups > 1:
        raise StartupError(f"--dp-size {replicas} cannot be combined with --attn-dp-size {groups}")
    ep = settings.ep_size if settings.moe_a2a_backend == "none" else tp
    for flag, size in ((groups_flag, groups), ("--ep-size", ep)):
        if tp % size:
            divisors = ", ".join(map(str, _divisors(tp)))
            raise StartupError(f"{flag} {size} does not divide --tp-size {tp}. Sizes that do: {divisors}")
    _check_context(settings, groups)
    _check_rebalancing(settings, ep)
    _check_nodes(settings)
    if settings.node_rank >= settings.nnodes:
        raise StartupError(f"--node-rank {settings.node_rank} must be less than --nnodes {settings.nnodes}")
    if settings.nnodes > 1:
        rendezvous_address(settings)
        if replicas > 1:
            raise StartupError("--dp-size cannot be combined with --nnodes. Run a worker for each replica, in a fleet")
    return dataclasses.replace(
        settings, dp_size=replicas, attn_dp_size=groups, ep_size=ep, enable_dp_attention=groups > 1
    )


def _check_context(settings: ParallelSettings, groups: int) -> None:
    ranks, cp = settings.tp_size // groups, settings.attn_cp_size
    what = f"--tp-size {ranks}" if groups == 1 else f"an attention group's {ranks} ranks"
    if ranks % cp:
        sizes = ", ".join(map(str, _divisors(ranks)))
        raise StartupError(f"--attn-cp-size {cp} does not divide {what}. Sizes that do: {sizes}")
    if settings.dcp_size not in (allowed := sorted({*_divisors(ranks // cp), ranks})):
        raise StartupError(
            f"--dcp-size {settings.dcp_size} does not fit {what}{f' in {cp} token shards' if cp > 1 else ''}. "
            f"Sizes that do: {', '.join(map(str, allowed))}"
        )


def _check_rebalancing(settings: ParallelSettings, ep: int) -> None:
    if settings.enable_eplb and ep == 1:
        raise StartupError("--enable-eplb moves experts between expert groups, so it needs an --ep-size of 2 or more")
    if (redundant := settings.ep_num_redundant_experts) and not settings.enable_eplb:
        raise StartupError("--ep-num-redundant-experts needs --enable-eplb")
    if redundant % ep:
        raise StartupError(f"--ep-num-redundant-experts {redundant} must be a multiple of --ep-size {ep}")


def _check_nodes(settings: ParallelSettings) -> None:
    pp, tp = settings.pp_size, settings.tp_size
    if (nodes := settings.nnodes) not in (sizes := node_counts(pp, tp)):
        what = f"--tp-size {tp}" if pp == 1 else f"--pp-size {pp} stages of --tp-size {tp} evenly"
        raise StartupError(f"--nnodes {nodes} does not divide {what}. Sizes that do: {', '.join(map(str, sizes))}")


def node_counts(pp: int, tp: int) -> list[int]:
    """How many nodes a replica can span. Each runs whole stages, or an equal part of one."""
    return sorted({*_divisors(pp), *(pp * divisor for divisor in _divisors(tp))})


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, 1024) + 1) if number % divisor == 0]


def rendezvous_address(settings: ParallelSettings) -> tuple[str, int]:
    if not settings.dist_init_addr:
        raise StartupError(f"--nnodes {settings.nnodes} needs --dist-init-addr, a host:port on node 0")
    host, _, port = settings.dist_init_addr.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise StartupError(f"--dist-init-addr must be host:port, not {settings.dist_init_addr!r}")
    return host.removeprefix("[").removesuffix("]"), int(port)
