"""Prometheus metrics of KV transfers between prefill and decode workers."""

import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from trunkline.common.rpc.member_pb2 import Histogram
from trunkline.router.fleet.members import Member

_LABELS = ("model_name", "worker_id")
# The mode of the workers that have each series, its meaning, and the fields of `TransferState` that it adds up.
_SERIES = {
    "trunkline:transfers_total": ("decode", "Prompts whose KV cache came from a prefill worker.", ["completed"]),
    "trunkline:failed_transfers_total": (
        "decode",
        "Prompts that fell back to local prefill.",
        ["failed"],
    ),
    "trunkline:transferred_tokens_total": ("decode", "Tokens whose KV cache was received.", ["tokens"]),
    "trunkline:transferred_bytes_total": ("decode", "Bytes of KV cache received.", ["bytes"]),
    "sglang:num_decode_prealloc_queue_reqs": ("decode", "Prompts that wait for KV cache space.", ["awaiting_room"]),
    "sglang:num_decode_transfer_queue_reqs": ("decode", "Prompts that wait for a transfer.", ["computing", "moving"]),
    "sglang:num_prefill_inflight_queue_reqs": ("prefill", "Prefilled prompts that are being sent.", ["moving"]),
}
_HISTOGRAMS = {
    "sglang:kv_transfer_latency_ms": ("From a transfer's first chunk to its last.", "milliseconds"),
    "sglang:kv_transfer_speed_gb_s": ("A transfer's bytes divided by its latency.", "gigabytes_per_second"),
}


def buckets(histogram: Histogram) -> list[tuple[str, int]]:
    return list(zip([*map(str, histogram.bounds), "+Inf"], itertools.accumulate(histogram.counts), strict=True))


def transfer_metrics(model_name: str, workers: list[Member]) -> Iterator[Metric]:
    leases = [worker.lease for worker in workers if worker.lease.HasField("transfers")]
    if not leases:
        return
    for name, (mode, meaning, fields) in _SERIES.items():
        family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning, labels=_LABELS)
        for lease in (lease for lease in leases if lease.worker.disaggregation_mode == mode):
            family.add_metric((model_name, lease.id), sum(getattr(lease.transfers, field) for field in fields))
        yield family
    for name, (meaning, field) in _HISTOGRAMS.items():
        histograms = HistogramMetricFamily(name, meaning, labels=_LABELS)
        for lease in (lease for lease in leases if lease.worker.disaggregation_mode == "decode"):
            histogram = getattr(lease.transfers, field)
            histograms.add_metric((model_name, lease.id), buckets(histogram), histogram.sum)
        yield histograms
