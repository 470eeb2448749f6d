"""A router's real pools, over members that are no more than a lease."""

import itertools
from collections import Counter
from unittest.mock import Mock

from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import Settings
from trunkline.router.fleet.members import Member
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.standing import standings
from trunkline.router.fleet.traffic import HeldShares


class SimulatedRouter(Fleet):
    def __init__(self, **flags):
        super().__init__(Settings(**flags))
        self._serials = itertools.count(1)

    def add(self, role, path="", name="", tokenizer="t", **fields):
        number = next(self._serials)
        identity = {"id": f"{role}-{number}", "role": role, "started_at": number, "model_path": path}
        lease = Lease(**identity, served_model_name=name, tokenizer_fingerprint=tokenizer, **fields)
        member = self.registry.members[lease.id] = Member(lease, Mock(), self.refresh)
        member.is_reachable = True
        self.refresh()
        return member

    def add_services(self, **options):
        return [self.add(role, **options) for role in ("tokenizer", "detokenizer")]

    def add_worker(self, weights, path=None, mode="", vocabulary="v", label="default", context=100, **options):
        model = {"vocab_size": 10, "max_sequence_length": context, "weight_version": label}
        worker = {"model": model, "disaggregation_mode": mode, "max_queued": 1, "engines": [{"max_running": 2}]}
        worker["loras"] = options.pop("loras", None)
        fingerprints = {"model_fingerprint": weights, "vocabulary_fingerprint": vocabulary}
        return self.add("worker", path or f"/{weights}", worker=worker, **fingerprints, **options)

    def drain(self, member):
        member.lease.draining = True
        self.refresh()

    def remove(self, member):
        del self.registry.members[member.id]
        self.refresh()

    def version(self, worker):
        return self.placements[worker].version

    def hold(self, name, shares):
        """`shares` has a worker of each version as its key."""
        self.hold_shares(name, HeldShares(next(self._serials), {self.version(k).id: v for k, v in shares.items()}))

    def choices(self, name, count=1000):
        """How often each version's weights are chosen."""
        return Counter(self.resolve(name).choose_version().lease.model_fingerprint for _ in range(count))

    def standing(self, member):
        return standings(self)[member]
