"""Tracks which weight version generated each of a sample's tokens."""

import itertools
from typing import Any

from trunkline.common.rpc.rollouts_pb2 import WeightsTag

_SEVERAL = "several"  # Matches no weights' id.


class WeightSpans:
    def __init__(self) -> None:
        self._versions: dict[int, str] = {}  # Keyed by the first output position at which each applies.
        self._ids: set[str] = set()

    def note(self, tag: WeightsTag, tokens: int) -> None:
        self._versions[tokens] = tag.version
        self._ids.add(tag.id)

    @property
    def only_id(self) -> str:
        return _SEVERAL if len(self._ids) > 1 else next(iter(self._ids), "")

    def latest(self, tokens: int, default: str) -> str:
        """The version that generated the last of the first `tokens` tokens."""
        for start in reversed(self._versions):
            if start < max(tokens, 1):
                return self._versions[start]
        return default

    def fields(self, tokens: int) -> dict[str, Any]:
        """The reply's `weight_versions`, if several versions generated the first `tokens` tokens."""
        if len(self._versions) < 2:
            return {}
        groups = itertools.groupby((start for start in self._versions if start < tokens), self._versions.get)
        edges = [*(next(starts) for _, starts in groups), tokens]
        spans = [
            {"version": self._versions[start], "start": start, "end": end} for start, end in itertools.pairwise(edges)
        ]
        return {"weight_versions": spans} if len(spans) > 1 else {}
