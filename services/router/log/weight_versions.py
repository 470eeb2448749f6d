"""Tracks which weight version generated each of a sample's tokens."""

import itertools
from typing import Any

from trunkline.common.rpc.rollouts_pb2 import WeightsTag
from trunkline.common.settings import Settings

UNNAMED = Settings().weight_version
NAME_LENGTH = 12  # Of a name that is made from a hash or an id.

_SEVERAL = "several"  # Matches no weights' id.


def weights_name(version_id: str, update_id: str, label: str) -> str:
    """Weights that nobody has named go by the id of their last live update, or else by that of their version."""
    return label if label not in ("", UNNAMED) else update_id[:NAME_LENGTH] or version_id


class WeightSpans:
    def __init__(self) -> None:
        self.version_id = UNNAMED  # Of the model's version that has the sample now.
        self._versions: dict[int, str] = {}  # Keyed by the first output position at which each applies.
        self._ids: set[tuple[str, str]] = set()  # Of the version, and of its live update.

    def note(self, tag: WeightsTag, tokens: int) -> None:
        self._versions[tokens] = weights_name(self.version_id, tag.id, tag.version)
        self._ids.add((self.version_id, tag.id))

    @property
    def only_id(self) -> str:
        version_id, update_id = next(iter(self._ids), (self.version_id, ""))
        return _SEVERAL if len(self._ids) > 1 or version_id != self.version_id else update_id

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
