"""The `KVConnector` that pulls a prefix from another worker's cache, if that is quicker than computing it."""

import math
import time
from collections.abc import Callable

from trunkline.common.settings import Settings
from trunkline.worker.engine.disaggregation import DisaggregationConnector
from trunkline.worker.engine.messages import Event
from trunkline.worker.layout import ParallelLayout
from trunkline.worker.scheduling.cost_model import CostModel, StepSize
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.kv_connector import KVLoad
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.state import PagedState

# Assumed until a pull or a step has been measured.
_GRPC_BYTES_PER_SECOND, _NIXL_BYTES_PER_SECOND = 5e8, 5e9
_CPU_TOKEN_SECONDS, _GPU_TOKEN_SECONDS = 1e-3, 2e-5
_SPEED_LIFETIME_SECONDS = 60  # One slow pull must not rule out all later ones.
_CALL_SECONDS = 0.005


class PeerConnector(DisaggregationConnector):
    def __init__(
        self, emit: Callable[[Event], None], layout: CacheLayout, settings: Settings, costs: CostModel
    ) -> None:
        super().__init__(emit)
        self._layout, self._settings, self._costs = layout, settings, costs
        self._speed, self._measured_at = 0.0, -math.inf

    def match(self, sequence: Sequence, cache: KVCacheManager) -> int:
        if not (peer := sequence.request.peer) or sequence.preemptions:
            return 0
        hit, end = cache.longest_hit(sequence), cache.page_sizes.align(min(peer.tokens, sequence.reuse_limit))
        is_quicker = self._pull_seconds(hit, end) < self._compute_seconds(hit, end)
        return end if hit < end and (is_quicker or self._settings.peer_cache == "always") else 0

    def prepare(self, load: KVLoad) -> bool:
        """The peer is called only once the pages are reserved, so that it never keeps its own pinned for long."""
        super().prepare(load)
        return True

    def note_speed(self, bytes_per_second: float) -> None:
        if bytes_per_second:
            self._speed, self._measured_at = bytes_per_second, time.monotonic()

    def _compute_seconds(self, start: int, end: int) -> float:
        size = StepSize(steps=(end - start) / self._layout.chunk_tokens).with_chunk(start, end - start)
        token_seconds = _CPU_TOKEN_SECONDS if self._settings.device == "cpu" else _GPU_TOKEN_SECONDS
        return self._costs.seconds(size) or token_seconds * (end - start)

    def _pull_seconds(self, start: int, end: int) -> float:
        ranks, size = ParallelLayout.of(self._settings).attn_tp, 0
        for entry in (entry for pool in self._layout.pools for entry in pool.entries):
            rows = min(end - start, entry.window or end) // entry.compress_ratio if isinstance(entry, PagedState) else 1
            size += rows * entry.bytes * (1 if entry.shard_axis is None else ranks)
        speed = _NIXL_BYTES_PER_SECOND if self._settings.uses_nixl else _GRPC_BYTES_PER_SECOND
        if time.monotonic() - self._measured_at < _SPEED_LIFETIME_SECONDS:
            speed = self._speed
        return _CALL_SECONDS + size / speed
