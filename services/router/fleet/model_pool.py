"""The members that serve this router's model, and the router's unary calls to them."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from trunkline.common.rpc import tokenizer_pb2, worker_pb2
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.rollouts_pb2 import RolloutState
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub
from trunkline.common.settings import Settings
from trunkline.router.errors import UnavailableError
from trunkline.router.fleet.members import ROLES, Member, MemberLostError, MemberRegistry, await_reply
from trunkline.router.fleet.tokenizers import TokenizerClient
from trunkline.router.requests.types import Model
from trunkline.router.routing.prefill_pairing import generating_workers
from trunkline.router.weight_sync.state import is_up_to_date, latest_state

_QUEUED_PER_WORKER = 8192

logger = logging.getLogger(__name__)


class ModelPool:
    def __init__(self, settings: Settings) -> None:
        self.registry = MemberRegistry(settings, self._refresh)
        self.serving: dict[str, list[Member]] = {role: [] for role in ROLES}  # Those that take new work.
        # The lease of the worker that fixed this router's model. Other members must have its fingerprints.
        self.reference_lease: Lease | None = None
        self.capacity = _QUEUED_PER_WORKER  # The samples that may run or wait.
        self.rollout = RolloutState()
        self.tokenizers = TokenizerClient(lambda: self.wait_for("tokenizer"), settings.max_failovers)
        self._settings = settings
        self._model: Model | None = None
        self._tokenizer = tokenizer_pb2.TokenizerDescription()
        self._wait_deadlines = dict.fromkeys(ROLES, 0.0)
        self._changed = asyncio.Event()

    @property
    def model_name(self) -> str:
        return self._settings.served_model_name or (self.reference_lease or self._settings).model_path

    def model(self) -> Model:
        if self._model is None:
            raise self.unavailable(self._missing_role() or "worker")
        return self._model

    def fingerprints(self) -> list[str]:
        """The model's fingerprint, and the one under which the first release stored its sessions."""
        self.model()
        assert self.reference_lease is not None
        both = (self.reference_lease.model_fingerprint, self.reference_lease.legacy_model_fingerprint)
        return list(dict.fromkeys(filter(None, both)))

    def matches(self, lease: Lease) -> bool:
        reference = self.reference_lease
        if reference is None or lease.tokenizer_fingerprint != reference.tokenizer_fingerprint:
            return False
        return lease.role not in ("worker", "router") or lease.model_fingerprint == reference.model_fingerprint

    def is_stale(self, lease: Lease) -> bool:
        """Whether it is a worker that lacks the fleet's weights, or has missed a pause or a resume."""
        return lease.role == "worker" and not is_up_to_date(lease, self.rollout)

    def sync_with_other_routers(self) -> None:
        if latest_state(self.rollout, filter(self.matches, self.registry.other_routers)) != self.rollout:
            self._refresh()

    def workers(self) -> list[Member]:
        """Every worker of the model that answers, draining or not."""
        members = self.registry.members.values()
        return [
            each for each in members if each.is_reachable and each.lease.role == "worker" and self.matches(each.lease)
        ]

    def check_ready(self) -> None:
        if role := self._missing_role():
            raise self.unavailable(role)

    async def wait_for(self, role: str) -> list[Member]:
        """The role's members. If the last was lost just now, this waits for another."""
        while not self.serving[role]:
            if (seconds := self._wait_deadlines[role] - time.monotonic()) <= 0:
                raise self.unavailable(role)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        return self.serving[role]

    async def call_workers(self, start: Callable[[WorkerStub], Any]) -> list[Any]:
        """Each worker's reply to the call that `start` makes."""
        calls = {worker: start(WorkerStub(worker.channel)) for worker in self.workers()}
        return list((await self.gather_replies(calls)).values())

    async def gather_replies(self, calls: dict[Member, Any], needs_all: bool = True) -> dict[Member, Any]:
        """Leaves out the workers that are lost meanwhile, and unless `needs_all`, those that return an error."""
        outcomes = await asyncio.gather(*map(await_reply, calls, calls.values()), return_exceptions=True)
        replies = {key: each for key, each in zip(calls, outcomes, strict=True) if not isinstance(each, BaseException)}
        for each in outcomes:
            if isinstance(each, BaseException) and not isinstance(each, MemberLostError) and (needs_all or not replies):
                raise each
        if not replies:
            raise self.unavailable("worker")
        return replies

    def _missing_role(self) -> str | None:
        present = {member.lease.role for member in self.registry.members.values()}
        if self.reference_lease is None:
            return next((role for role in ROLES if role not in present), "worker")
        needed = ROLES if self.reference_lease.tokenizer_fingerprint else ("worker", "detokenizer")
        return next((role for role in needed if not self.serving[role]), None)

    def unavailable(self, role: str) -> UnavailableError:
        leases = (member.lease for member in self.registry.members.values() if member.is_reachable)
        if any(lease.role == role and not self.matches(lease) for lease in leases):
            return UnavailableError(f"no {role} has the same model and tokenizer as the rest; see /fleet")
        if role == "worker" and any(self.is_stale(worker.lease) for worker in self.workers()):
            return UnavailableError("no worker has the fleet's version of the weights yet; see /fleet")
        return UnavailableError(f"no {role} is serving; one may be starting or stopping")

    def _refresh(self) -> None:
        self.reference_lease = self.reference_lease or self._choose_reference_lease()
        members = self.registry.members.values()
        leases = [*(member.lease for member in members), *self.registry.other_routers]
        self.rollout = latest_state(self.rollout, filter(self.matches, leases))
        usable = [
            each for each in members if each.is_reachable and not each.lease.draining and self.matches(each.lease)
        ]
        usable = [each for each in usable if not self.is_stale(each.lease)]
        for role in ROLES:
            self.serving[role] = [member for member in usable if member.lease.role == role]
            deadline = min(self._wait_deadlines[role], time.monotonic() + self._settings.failover_timeout)
            self._wait_deadlines[role] = math.inf if self.serving[role] else deadline
        if self.serving["tokenizer"]:
            self._tokenizer = self.serving["tokenizer"][0].lease.tokenizer
        if self.serving["worker"] and (self._model or not self._missing_role()):
            self._model = self._describe_model(self.serving["worker"])
            self.capacity = sum(
                self._capacity_of(worker.lease.worker) for worker in generating_workers(self.serving["worker"])
            )
        self._changed.set()
        self._changed = asyncio.Event()

    def _capacity_of(self, worker: worker_pb2.WorkerDescription) -> int:
        if (queued := self._settings.max_queued_requests) is None:
            queued = worker.max_queued if worker.HasField("max_queued") else _QUEUED_PER_WORKER
        return queued + sum(engine.max_running for engine in worker.engines)

    def _choose_reference_lease(self) -> Lease | None:
        """The oldest worker with a matching tokenizer and detokenizer, so that all routers choose the same."""
        leases = sorted((member.lease for member in self.registry.members.values()), key=lambda lease: lease.started_at)
        services = {("tokenizer", ""), *((lease.role, lease.tokenizer_fingerprint) for lease in leases)}
        for lease in leases:
            is_wanted = lease.role == "worker" and self._settings.model_path in ("", lease.model_path)
            if is_wanted and all((role, lease.tokenizer_fingerprint) in services for role in ROLES):
                logger.debug("Serving %r", lease.model_path)
                return lease
        return None

    def _describe_model(self, workers: list[Member]) -> Model:
        assert self.reference_lease is not None
        model = workers[0].lease.worker.model
        eos_ids = (*model.eos_token_ids, *self._tokenizer.eos_token_ids)
        return Model(
            name=self.model_name,
            vocab_size=model.vocab_size,
            max_sequence_length=max(worker.max_sequence_length for worker in workers),
            bos_token_id=self._tokenizer.bos_token_id if self._tokenizer.HasField("bos_token_id") else None,
            eos_token_ids=frozenset(token for token in eos_ids if token < model.vocab_size),
            sampling_defaults=dict(model.sampling_defaults),
            capture_shapes={name: shape for worker in workers for name, shape in worker.capture_shapes.items()},
            weight_version=model.weight_version,
            has_tokenizer=bool(self.reference_lease.tokenizer_fingerprint),
            reasoning_parser=self._tokenizer.reasoning_parser,
            tool_call_parser=self._tokenizer.tool_call_parser,
        )
