"""The latest failovers, errors and changes of members that one router has seen."""

import time
from collections import OrderedDict
from typing import Any, Literal

EventKind = Literal["failover", "error", "refusal", "member"]
_Entries = OrderedDict[tuple[EventKind, str], dict[str, Any]]

_KEPT = 50
_KEPT_REFUSALS = 10


class RecentEvents:
    """Repeats of an event are counted in one entry, so that a burst does not push out the rest."""

    def __init__(self) -> None:
        self._entries: _Entries = OrderedDict()
        self._refusals: _Entries = OrderedDict()  # Kept apart, since any client can cause many.

    def add(self, kind: EventKind, message: str, request_id: str = "") -> None:
        entries, limit = (self._refusals, _KEPT_REFUSALS) if kind == "refusal" else (self._entries, _KEPT)
        count = entries.pop((kind, message), {"count": 0})["count"] + 1
        entries[kind, message] = {
            "kind": kind,
            "message": message,
            "count": count,
            "time": time.time(),
            "id": request_id,
        }
        if len(entries) > limit:
            entries.popitem(last=False)

    def latest_first(self) -> list[dict[str, Any]]:
        return sorted([*self._entries.values(), *self._refusals.values()], key=lambda entry: -entry["time"])
