"""Tracks which weights a worker has. After a missed update, it catches up once it is sent every changed tensor."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from trunkline.common.rpc.rollouts_pb2 import Revision


class _Names(NamedTuple):
    """The digest does not depend on the order, so an update in many calls hashes each name once."""

    names: frozenset[str] = frozenset()
    bits: int = 0

    @property
    def digest(self) -> str:
        return f"{self.bits:032x}"

    def union(self, names: Iterable[str]) -> "_Names":
        new = set(names) - self.names
        bits = functools.reduce(operator.xor, map(xxh3_128_intdigest, map(str.encode, new)), self.bits)
        return _Names(self.names | new, bits) if new else self


class RevisionState(NamedTuple):
    revision: Revision = Revision()
    last_received: Revision = Revision()  # The latest update that the worker received, even if only in part.
    sent: _Names = _Names()  # Tensor names received since the last disk load or missed update.

    def digest_with(self, names: Iterable[str]) -> str:
        return self.sent.union(names).digest

    def after_tensors(
        self, revision: Revision, parent_id: str, names: Iterable[str], total_tensors: int
    ) -> "RevisionState":
        own = self.revision
        sent = (self.sent if self.last_received.id == parent_id else _Names()).union(names)
        has_changes = own.base.id == revision.base.id and sent.digest == revision.sent_digest
        if not (own.id == parent_id or has_changes or len(sent.names) == total_tensors):
            mixture = Revision(serial=own.serial, id=f"part of {revision.id}", version=own.version, base=own.base)
            return RevisionState(mixture, revision, sent)
        return RevisionState(revision, revision, sent)
