"""Chooses among a worker's schedulers: those of its replicas, or of its attention groups."""

from collections import Counter

from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.common.prefix_cost import miss_costs
from trunkline.common.settings import Settings
from trunkline.common.token_ids import ID_BYTES
from trunkline.worker.scheduling.messages import PrefixChanges, SequenceRequest


class DpBalancer:
    def __init__(self, settings: Settings) -> None:
        self.count = settings.dp_size * settings.attn_dp_size
        self._page_size = settings.page_size
        self._weighs_prefixes = settings.load_balance_method in ("auto", "cache_aware")
        self._keeps_prefixes = self.count > 1 and (self._weighs_prefixes or settings.shares_cache)
        self._weighs_load = settings.load_balance_method != "round_robin"
        self._open = [0] * self.count
        # For each scheduler, the number of tiers that hold each page.
        self._prefixes: list[Counter[bytes]] = [Counter() for _ in range(self.count)]
        self._turn = 0

    def place(self, request: SequenceRequest, dp_rank: int | None) -> int:
        chosen = 0 if self.count == 1 else self._lowest_cost(request) if dp_rank is None else dp_rank
        self._open[chosen] += 1
        return chosen

    def note_end(self, scheduler: int) -> None:
        self._open[scheduler] -= 1

    def note_prefixes(self, scheduler: int, changes: PrefixChanges) -> None:
        if self._keeps_prefixes:
            (held := self._prefixes[scheduler]).update(changes.added + changes.host_added)
            for key in changes.removed + changes.host_removed:
                if (tiers := held.pop(key, 1) - 1) > 0:
                    held[key] = tiers

    def _lowest_cost(self, request: SequenceRequest) -> int:
        """Ties go round robin."""
        if request.is_pin_only:
            return (hits := self._hits(request, len(request.packed_ids) - ID_BYTES)).index(max(hits))
        costs = miss_costs(self._hits(request) if self._weighs_prefixes else [0] * self.count)
        in_turn = [(self._turn + offset) % self.count for offset in range(self.count)]
        chosen = min(in_turn, key=lambda each: self._weighs_load * self._open[each] + costs[each])
        self._turn = chosen + 1
        return chosen

    def _hits(self, request: SequenceRequest, id_bytes: int | None = None) -> list[int]:
        if not any(self._prefixes):
            return [0] * self.count
        root, packed_ids = root_hash(request.cache_salt), request.packed_ids[:id_bytes]
        hashes = page_hashes(root, packed_ids, self._page_size, request.images)
        pages = {key: count for count, key in enumerate(hashes, 1)}
        return [
            self._page_size * max(map(pages.__getitem__, held.keys() & pages.keys()), default=0)
            for held in self._prefixes
        ]
