"""Tracks which weights a worker has. After a missed update, it catches up once it is sent every changed tensor."""

from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from trunkline.common.rpc.rollouts_pb2 import Revision


class WeightVersion(NamedTuple):
    revision: Revision = Revision()
    heard: Revision = Revision()  # The latest update that the worker received, even if only in part.
    sent: frozenset[str] = frozenset()  # Tensor names received since the last disk load or missed update.

    def digest_with(self, names: Iterable[str]) -> str:
        return _digest(self.sent.union(names))

    def after_tensors(
        self, revision: Revision, parent_id: str, names: Iterable[str], total_tensors: int
    ) -> "WeightVersion":
        own = self.revision
        sent = (self.sent if self.heard.id == parent_id else frozenset()).union(names)
        has_changes = own.base.id == revision.base.id and _digest(sent) == revision.sent_digest
        if not (own.id == parent_id or has_changes or len(sent) == total_tensors):
            mixture = Revision(serial=own.serial, id=f"part of {revision.id}", version=own.version, base=own.base)
            return WeightVersion(mixture, revision, sent)
        return WeightVersion(revision, revision, sent)


def _digest(names: frozenset[str]) -> str:
    return xxh3_128_hexdigest("\n".join(sorted(names)).encode())
