"""Captures: outputs of the forward pass that a request can ask for, with a row for each token."""

import math
from typing import Any, Literal

import msgspec

from trunkline.common.rpc.detokenizer_pb2 import SampleUpdate
from trunkline.common.rpc.worker_pb2 import Sequence, SequenceUpdate

ROUTED_EXPERTS, INDEXER_TOPK = "routed_experts", "indexer_topk"
# These have gRPC fields of their own. Any other travels in the `captures` fields, with its name.
OWN_FIELDS = (ROUTED_EXPERTS, INDEXER_TOPK)
_STEP_BYTES = 32 << 20  # Chunks are cut to about this much, so that copying it does not delay the next step.


class CaptureSpec(msgspec.Struct, frozen=True):
    name: str
    source: str  # What a model must have, for errors.
    dtype: Literal["uint8", "uint16", "int32", "float32"]  # A reply widens the first two to int32.
    flag: str = ""  # The server flag that turns it on. Empty: it is always on.
    # Only the rows that are asked for leave the device, and the host tier caches those. Output of it is budgeted.
    # Otherwise every token's row is kept beside its KV cache.
    large: bool = True
    replayed: bool = False  # A token that is computed again is given the row that was reported for it.
    shape: tuple[int, ...] = ()  # [layers, values per layer]. The worker fills it in for its model.

    @property
    def value_bytes(self) -> int:
        return {"uint8": 1, "uint16": 2}.get(self.dtype, 4)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.value_bytes

    @property
    def rows_per_step(self) -> int:
        """If it is large, a step is asked for at most this many, and one more for each sequence or draft."""
        return _STEP_BYTES // self.row_bytes


CAPTURES = {
    spec.name: spec
    for spec in (
        CaptureSpec(ROUTED_EXPERTS, "experts", "uint16", "--enable-return-routed-experts", large=False, replayed=True),
        CaptureSpec(INDEXER_TOPK, "indexers", "int32", "--enable-return-indexer-topk"),
    )
}


def requested_starts(sequence: Sequence) -> dict[str, int]:
    own = {name: getattr(sequence, f"{name}_start") for name in OWN_FIELDS if sequence.HasField(f"{name}_start")}
    return own | {rows.name: rows.start for rows in sequence.captures}


def add_rows(update: SequenceUpdate | SampleUpdate, name: str, rows: Any) -> None:
    (getattr(update, name) if name in OWN_FIELDS else update.captures.add(name=name)).MergeFrom(rows)


def rows_in(update: SequenceUpdate | SampleUpdate, name: str) -> list[Any]:
    if name in OWN_FIELDS:
        return [getattr(update, name)] if update.HasField(name) else []
    return [rows for rows in update.captures if rows.name == name]
