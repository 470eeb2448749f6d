"""The `KVConnector` of a decode worker. The transfer itself is the frontend's job (serving/kv_transfer/receiver.py)."""

from collections.abc import Callable

from trunkline.worker.engine.messages import CancelKVLoad, Event, PrepareKVLoad, StartKVLoad
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.kv_connector import KVConnector, KVLoad
from trunkline.worker.scheduling.messages import PinnedPages
from trunkline.worker.scheduling.sequence import Sequence


class DisaggregationConnector(KVConnector):
    tier = "peer"

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit

    def match(self, sequence: Sequence, cache: KVCacheManager) -> int:
        """The whole prompt, if the router has named a prefill worker and enough tokens miss the local cache."""
        if not (prefill := sequence.request.prefill) or sequence.preemptions:
            return 0
        hit, end = cache.longest_hit(sequence), cache.page_sizes.align(sequence.logits_limit)
        return end if hit < end and sequence.logits_limit + 1 - hit > prefill.threshold else 0

    def prepare(self, load: KVLoad) -> bool:
        captures = {name: start for name, start in load.first.large_captures.items() if start < load.end}
        self._emit(PrepareKVLoad(load.id, load.first.request, load.end, captures))
        return False

    def start(self, load: KVLoad, pages: PinnedPages) -> None:
        self._emit(StartKVLoad(load.id, pages))

    def cancel(self, load: KVLoad) -> None:
        self._emit(CancelKVLoad(load.id))
