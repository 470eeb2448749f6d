"""The fleet's Prometheus metrics, made from its members' leases."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from trunkline.common.rpc.member_pb2 import Histogram, Lease, ModelPoolState, TransferState
from trunkline.common.rpc.worker_pb2 import EngineState
from trunkline.router.fleet.members import Member
from trunkline.router.log.speculation import Acceptance
from trunkline.router.metrics import CACHED_BY_TIER, COUNTERS, HISTOGRAMS, TIER_COUNTERS, token_usage, used_tokens

_ROUTER_LABELS = ("model_name", "router_id")
_WORKER_LABELS = ("model_name", "worker_id")
_ENGINE_LABELS = (*_WORKER_LABELS, "engine_type", "tp_rank", "pp_rank", "moe_ep_rank", "dp_rank")

Labels = tuple[str, ...]


_ENGINE_SERIES: dict[str, tuple[str, Callable[[EngineState], float]]] = {
    "num_running_reqs": ("Sequences that are running.", lambda engine: engine.running),
    "num_queue_reqs": ("Sequences that are waiting.", lambda engine: engine.waiting),
    "num_used_tokens": ("Tokens that running sequences hold.", used_tokens),
    "max_total_num_tokens": ("Tokens that the cache can hold.", lambda engine: engine.token_capacity),
    "token_usage": ("The share of the fullest pool that is in use.", token_usage),
    "gen_throughput": ("Output tokens per second.", lambda engine: engine.running and engine.generation_throughput),
    "spec_accept_length": ("Tokens from each verification so far.", lambda engine: Acceptance.of(engine).length),
    "spec_accept_rate": ("The share of drafts accepted so far.", lambda engine: Acceptance.of(engine).rate),
    "num_retracted_requests_total": ("Preemptions.", lambda engine: engine.preemptions),
}
# The side of a transfer that has each series, its meaning, and the fields of `TransferState` that it adds up.
_TRANSFER_SERIES = {
    "trunkline:transfers_total": ("decode", "Prompts whose KV cache came from another worker.", ["completed"]),
    "trunkline:failed_transfers_total": ("decode", "Prompts that fell back to local prefill.", ["failed"]),
    "trunkline:transferred_tokens_total": ("decode", "Tokens whose KV cache was received.", ["tokens"]),
    "trunkline:transferred_bytes_total": ("decode", "Bytes of KV cache received.", ["bytes"]),
    "sglang:num_decode_prealloc_queue_reqs": ("decode", "Prompts that wait for KV cache space.", ["awaiting_room"]),
    "sglang:num_decode_transfer_queue_reqs": ("decode", "Prompts that wait for a transfer.", ["computing", "moving"]),
    "sglang:num_prefill_inflight_queue_reqs": ("prefill", "Prefilled prompts that are being sent.", ["moving"]),
}
_TRANSFER_HISTOGRAMS = {
    "sglang:kv_transfer_latency_ms": ("From a transfer's first chunk to its last.", "milliseconds"),
    "sglang:kv_transfer_speed_gb_s": ("A transfer's bytes divided by its latency.", "gigabytes_per_second"),
}


def fleet_metrics(routers: list[Lease], states: list[tuple[str, str]]) -> Iterator[Metric]:
    """The series that belong to no one model. `states` has each member's role and state."""
    replies = {
        (lease.id, each.method, each.route, str(each.status)): each.count
        for lease in routers
        for each in lease.router.replies
    }
    labels = ("router_id", "method", "endpoint", "status_code")
    yield _series("sglang:http_responses_total", "Replies. A stream counts by what ended it.", labels, replies)
    yield _series("trunkline:member_states", "Members by their state in /fleet.", ("role", "state"), Counter(states))


def metrics(
    model_name: str, counts: dict[str, int], routers: dict[str, ModelPoolState], workers: list[Member]
) -> Iterator[Metric]:
    """`counts` has the number of serving members of each role."""
    members = {(model_name, role): count for role, count in counts.items()}
    yield _series("trunkline:members", "Members that take work.", ("model_name", "role"), members)
    yield from _request_metrics(model_name, routers)
    engines = {
        (model_name, worker.id, worker.disaggregation_mode or "unified", "0", "0", "0", str(rank)): engine
        for worker in workers
        for rank, engine in enumerate(worker.lease.worker.engines)
    }
    for name, (meaning, read) in _ENGINE_SERIES.items():
        yield _series(f"sglang:{name}", meaning, _ENGINE_LABELS, {key: read(each) for key, each in engines.items()})
    if sparse := {key: engine for key, engine in engines.items() if engine.decode_selected_entries}:
        for kind, meaning in ("selected", "that decodes selected"), ("missed", "that decodes read from the host"):
            values = {key: getattr(engine, f"decode_{kind}_entries") for key, engine in sparse.items()}
            yield _series(f"trunkline:hisparse_{kind}_total", f"KV cache entries {meaning}.", _ENGINE_LABELS, values)
    if leases := [worker.lease for worker in workers if worker.lease.worker.expert_balance]:
        yield from _expert_metrics(model_name, leases)
    if leases := [worker.lease for worker in workers if worker.lease.HasField("transfers")]:
        yield from _transfer_metrics(model_name, leases)


def lora_metrics(model_name: str, loras: list[dict[str, Any]], routers: dict[str, ModelPoolState]) -> Iterator[Metric]:
    holders = {(model_name, lora["name"]): lora["workers"] for lora in loras}
    yield _series("trunkline:lora_workers", "Serving workers that hold an adapter.", ("model_name", "lora"), holders)
    for field, meaning in ("samples", "An adapter's samples that have ended."), ("output_tokens", "Their output."):
        values = {
            (model_name, router_id, name): count
            for router_id, state in routers.items()
            for name, count in getattr(state.loras, field).items()
        }
        yield _series(f"trunkline:lora_{field}_total", meaning, (*_ROUTER_LABELS, "lora"), values)


def _request_metrics(model_name: str, routers: dict[str, ModelPoolState]) -> Iterator[Metric]:
    states, totals = {(model_name, router_id): state for router_id, state in routers.items()}, {}
    for name, meaning in COUNTERS.items():
        values = {key: state.counters.get(name, 0) for key, state in states.items()}
        totals[name] = sum(values.values())
        yield _series(name, meaning, _ROUTER_LABELS, values)
    by_tier = {
        (*key, tier): state.counters.get(name, 0)
        for key, state in states.items()
        for tier, name in TIER_COUNTERS.items()
    }
    yield _series(CACHED_BY_TIER, "Cached prompt tokens, by where they were.", (*_ROUTER_LABELS, "tier"), by_tier)
    for name, meaning in HISTOGRAMS.items():
        known = {key: state.histograms[name] for key, state in states.items() if name in state.histograms}
        yield _histograms(name, meaning, _ROUTER_LABELS, known)
    rate = totals["sglang:cached_tokens_total"] / (totals["sglang:prompt_tokens_total"] or 1)
    yield _series(
        "sglang:cache_hit_rate", "Cached over all prompt tokens so far.", ("model_name",), {(model_name,): rate}
    )


def _expert_metrics(model_name: str, leases: list[Lease]) -> Iterator[Metric]:
    balances = {
        (model_name, each.id, str(layer)): balance
        for each in leases
        for layer, balance in sorted(each.worker.expert_balance.items())
    }
    meaning = "The mean load of an expert group over the busiest one's."
    yield _series("trunkline:expert_balance", meaning, (*_WORKER_LABELS, "layer"), balances)
    moved = {(model_name, each.id): each.worker.moved_experts for each in leases}
    yield _series("trunkline:moved_experts_total", "Experts that rebalancing has copied.", _WORKER_LABELS, moved)


def _transfer_metrics(model_name: str, leases: list[Lease]) -> Iterator[Metric]:
    def states(mode: str) -> list[tuple[Labels, TransferState]]:
        # A worker with no mode pulls from its peers as a decode worker does.
        sides = (each for each in leases if (each.worker.disaggregation_mode or "decode") == mode)
        return [((model_name, each.id), each.transfers) for each in sides]

    for name, (mode, meaning, fields) in _TRANSFER_SERIES.items():
        values = {key: sum(getattr(state, field) for field in fields) for key, state in states(mode)}
        yield _series(name, meaning, _WORKER_LABELS, values)
    for name, (meaning, field) in _TRANSFER_HISTOGRAMS.items():
        yield _histograms(name, meaning, _WORKER_LABELS, {key: getattr(each, field) for key, each in states("decode")})


def _series(name: str, meaning: str, labels: Labels, values: Mapping[Any, float]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _histograms(name: str, meaning: str, labels: Labels, values: Mapping[Any, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=labels)
    for key, histogram in values.items():
        buckets = zip([*map(str, histogram.bounds), "+Inf"], itertools.accumulate(histogram.counts), strict=True)
        family.add_metric(key, list(buckets), histogram.sum)
    return family
