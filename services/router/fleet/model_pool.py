"""The members that serve one model name, by version, and the choice of a version for each request."""

import itertools
import math
import random
import reprlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from xxhash import xxh3_64_intdigest

from trunkline.common.rpc.member_pb2 import Lease, ModelPoolState
from trunkline.common.rpc.rollouts_pb2 import Hold, RolloutState
from trunkline.common.rpc.worker_pb2 import WorkerDescription
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub
from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.members import Member, MemberRegistry, gather_replies
from trunkline.router.fleet.traffic import HeldShares, split
from trunkline.router.fleet.version import ModelVersion, same_vocabulary, version_id
from trunkline.router.lora.catalog import LoraCatalog, LoraTable
from trunkline.router.metrics import RouterMetrics
from trunkline.router.requests.queue import RequestQueue
from trunkline.router.requests.types import Model
from trunkline.router.routing.prefill_pairing import generating_workers
from trunkline.router.weight_sync.state import latest_hold, latest_weights

SERVICE_ROLES = ("detokenizer", "tokenizer")

_QUEUED_PER_WORKER = 8192
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples cover [0, 1) evenly, so even a few requests match the shares.

_Services = dict[tuple[str, str], list[Member]]  # By role and tokenizer fingerprint.


class ModelPool:
    def __init__(self, name: str, registry: MemberRegistry, settings: Settings) -> None:
        self.name = name
        self.keys = {name}  # As in `ModelPoolState`.
        self.paths: set[str] = set()  # The --model of each worker that it has had.
        self.versions: dict[str, ModelVersion] = {}  # Also those with no worker left, for their live updates.
        self.present: list[ModelVersion] = []  # Those that have workers.
        self.hold = Hold()
        self.held_shares = HeldShares()
        self.loras = LoraCatalog()
        self.loading: set[Member] = set()  # New workers that get no traffic until they have loaded the adapters.
        self.queue = RequestQueue()
        self.metrics = RouterMetrics()
        self.capacity = _QUEUED_PER_WORKER  # The samples that may run or wait.
        self.registry = registry
        self._settings = settings
        self._point = random.random()
        self._listed_until = -math.inf
        self._generating: dict[ModelVersion, int] = {}  # Serving workers that are not only for prefill.
        self._routers: tuple[list[Lease], list[ModelPoolState]] = [], []

    @property
    def has_served(self) -> bool:
        return self._listed_until > -math.inf

    @property
    def has_unnamed_workers(self) -> bool:
        """Whether any of its workers, past or present, was started without --served-model-name."""
        return self.keys != {self.name}

    @property
    def is_listed(self) -> bool:
        """True from when it first serves until --failover-timeout after its last worker has gone."""
        return time.monotonic() < self._listed_until

    def add(self, worker: Lease) -> ModelVersion:
        self.paths.add(worker.model_path)
        if not worker.served_model_name:
            self.keys.add(worker.model_fingerprint)
        if (key := version_id(worker)) not in self.versions:
            self.versions[key] = ModelVersion(self.name, worker, self._settings)
        return self.versions[key]

    def workers(self) -> list[Member]:
        """Every worker that answers, draining or not."""
        return [worker for version in self.present for worker in version.workers()]

    def serving(self, role: str) -> list[Member]:
        return list(dict.fromkeys(member for version in self.present for member in version.serving[role]))

    def shares(self) -> dict[ModelVersion, float]:
        """The share of new requests of each version that can serve now."""
        return self._shares([each for each in self.present if each.is_complete or each.is_recovering])

    def main_version(self) -> ModelVersion:
        """The version with the most traffic. If none can serve, the last that could, or else the newest."""
        if len(self.versions) == 1:
            return next(iter(self.versions.values()))
        if shares := self.shares():
            return max(shares, key=shares.__getitem__)
        return max(reversed(self.versions.values()), key=lambda each: (each.complete_until, bool(each.members)))

    def model(self) -> Model:
        return self.main_version().model()

    def choose_version(self, session_id: str = "", vocabulary: str = "") -> ModelVersion:
        """A session's turns get the same version while the shares are unchanged, so they hit its prefix cache."""
        if len(self.present) > 1:
            able = [each for each in self.shares() if same_vocabulary(each.vocabulary, vocabulary)]
            if version := self.draw(able, session_id):
                return version
        return self.main_version()

    def draw(self, versions: list[ModelVersion], session_id: str = "") -> ModelVersion | None:
        """One of these versions, by their shares."""
        self._point = (self._point + _GOLDEN_RATIO) % 1
        point, chosen = xxh3_64_intdigest(session_id.encode()) / 2**64 if session_id else self._point, None
        for version, share in sorted(self._shares(versions).items(), key=lambda item: item[0].id):
            if share and point >= 0:
                chosen, point = version, point - share
        return chosen

    def find_version(self, name: str) -> ModelVersion:
        """The version with this id, or the only one with workers whose weights have this name."""
        named = [each for each in self.present if each.weight_version == name]
        if version := self.versions.get(name) or (named[0] if len(named) == 1 else None):
            return version
        known = ", ".join(f"{each.id} ({each.weight_version!r})" for each in self.present) or "none"
        raise RequestError(f"{name!r} does not name one version of {self.name!r}; those with workers are {known}")

    def is_ready(self) -> bool:
        return any(version.is_complete for version in self.present)

    def unavailable(self) -> UnavailableError:
        version = self.main_version()
        return version.unavailable(version.missing_role() or "worker")

    def unknown_lora(self, name: str, field: str = "lora_name") -> RequestError:
        problem = f"{field} names the adapter {reprlib.repr(name)}"
        if not (self.loras.is_enabled or self.loras.knows(name)):
            return RequestError(f"{problem}, but the server was started without --enable-lora")
        return RequestError(f"{problem}, which is not loaded; see /v1/models", 404, "model_not_found")

    def has_room(self, samples: int) -> bool:
        others = (state.requests_by_size for state in self.other_routers())
        return self.queue.ahead_of(samples, others) < self.capacity

    async def call_workers(self, start: Callable[[WorkerStub], Any]) -> dict[Member, Any]:
        """Each worker's reply to the call that `start` makes."""
        if replies := await gather_replies(self.workers(), lambda worker: start(worker.stubs.worker)):
            return replies
        raise self.main_version().unavailable("worker")

    def state_in(self, router: Lease) -> ModelPoolState | None:
        return next((state for state in router.router.pools if not self.keys.isdisjoint(state.keys)), None)

    def other_routers(self) -> list[ModelPoolState]:
        if self._routers[0] is not (leases := self.registry.other_routers):
            self._routers = leases, [state for lease in leases if (state := self.state_in(lease))]
        return self._routers[1]

    def state(self) -> ModelPoolState:
        """Its part of this router's lease."""
        weights = {key: each.rollout.weights for key, each in self.versions.items() if each.rollout.weights.serial}
        state = ModelPoolState(
            keys=self.keys, hold=self.hold, weights=weights, requests_by_size=self.queue.requests_by_size
        )
        state.MergeFrom(self.metrics.state())
        if self.loras.is_enabled:
            state.loras.CopyFrom(self.loras.state())
        return state

    def describe(self) -> dict[str, Any]:
        shares = self.shares()
        versions = [
            {
                "id": version.id,
                "weight_version": version.weight_version,
                "model_path": version.rollout.weights.base.model_path or version.members[0].lease.model_path,
                "workers": len(version.serving["worker"]),
                "share": shares.get(version, 0.0),
            }
            for version in self.present
        ]
        described = {"name": self.name, "versions": versions, "held_shares": self.held_shares.shares}
        return described | ({"loras": self.describe_loras()} if self.loras.is_enabled else {})

    def describe_loras(self) -> list[dict[str, Any]]:
        holders = Counter(itertools.chain.from_iterable(worker.lora_ids for worker in self.serving("worker")))
        return [vars(lora) | {"workers": holders[lora.id]} for lora in self.loras.named.values()]

    def is_behind_other_routers(self) -> bool:
        return any(
            state.hold.serial > self.hold.serial
            or any(
                weights.serial > self.versions[key].rollout.weights.serial
                for key, weights in state.weights.items()
                if key in self.versions
            )
            for state in self.other_routers()
        )

    def refresh(
        self,
        workers: Mapping[ModelVersion, list[Member]],
        services: list[Member],
        all_paths: Collection[str],
        loras: LoraTable,
    ) -> None:
        """`services` has the fleet's tokenizers and detokenizers that take work, and `all_paths` every pool's paths."""
        for version in self.versions.values():
            version.members = workers.get(version, [])
        self.present = [version for version in self.versions.values() if version.members]
        self.loras.refresh([worker for version in self.present for worker in version.members], loras)
        self.loading = self._loading_workers() if self.loras.named else set()
        routers = self.other_routers()
        holds = [self.hold, *(state.hold for state in routers)]
        self.hold = latest_hold(holds, (worker.lease for version in self.present for worker in version.members))
        own, borrowed = self._sort_services(services, all_paths)
        present_roles = {member.lease.role for member in services}
        for version in self.versions.values():
            heard = (state.weights[version.id] for state in routers if version.id in state.weights)
            weights = latest_weights([version.rollout.weights, *heard], (worker.lease for worker in version.members))
            version.rollout = RolloutState(weights=weights, hold=self.hold)
            keys = {role: (role, version.lease.tokenizer_fingerprint) for role in SERVICE_ROLES}
            usable = {role: own[key] or borrowed[key] for role, key in keys.items()}
            version.refresh(usable, present_roles, self.loading)
        self._generating = {
            version: sum(each.disaggregation_mode != "prefill" for each in version.serving["worker"])
            for version in self.present
        }
        has_workers = self.present and (self.has_served or any(version.has_served for version in self.present))
        deadline = min(self._listed_until, time.monotonic() + self._settings.failover_timeout)
        self._listed_until = math.inf if has_workers else deadline
        if serving := [
            worker for version, share in self.shares().items() if share for worker in version.serving["worker"]
        ]:
            self.capacity = sum(self._capacity_of(worker.lease.worker) for worker in generating_workers(serving))

    def _loading_workers(self) -> set[Member]:
        """Holding them back makes a rolling upgrade wait. If there are no others, they serve what they can at once."""
        staying = {worker for worker in self.workers() if not worker.lease.draining}
        loading = {worker for worker in staying if not worker.has_tried_loras and self.loras.is_lacking(worker)}
        return loading if loading != staying else set()

    def _shares(self, versions: list[ModelVersion]) -> dict[ModelVersion, float]:
        """Prefill workers run whole requests only if no version has others."""
        able = [each for each in versions if self._generating[each] or each.is_recovering] or versions
        shares = split(self.held_shares.shares, {each.id: self._generating[each] or 1 for each in able})
        return {version: shares.get(version.id, 0.0) for version in versions}

    def _sort_services(self, services: list[Member], all_paths: Collection[str]) -> tuple[_Services, _Services]:
        """The tokenizers and detokenizers that this pool may use: its own, and those started for another model.

        The latter are a fallback, since two models may share the tokenizer's files but not flags such as a template.
        """
        own: _Services = defaultdict(list)
        borrowed: _Services = defaultdict(list)
        for member in services:
            lease = member.lease
            if lease.served_model_name in ("", self.name):
                is_own = lease.served_model_name or lease.model_path in self.paths or lease.model_path not in all_paths
                (own if is_own else borrowed)[lease.role, lease.tokenizer_fingerprint].append(member)
        return own, borrowed

    def _capacity_of(self, worker: WorkerDescription) -> int:
        if (queued := self._settings.max_queued_requests) is None:
            queued = worker.max_queued if worker.HasField("max_queued") else _QUEUED_PER_WORKER
        return queued + sum(engine.max_running for engine in worker.engines)
