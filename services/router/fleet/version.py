"""One version of a model: the workers that were started with the same weights and tokenizer."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping

from xxhash import xxh3_64_hexdigest

from trunkline.common.fleet.lease import LOCAL
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.rollouts_pb2 import RolloutState
from trunkline.common.rpc.tokenizer_pb2 import TokenizerDescription
from trunkline.common.settings import Settings
from trunkline.router.errors import UnavailableError
from trunkline.router.fleet.members import ROLES, Member
from trunkline.router.fleet.tokenizers import TokenizerClient
from trunkline.router.log.weight_versions import NAME_LENGTH, UNNAMED, weights_name
from trunkline.router.requests.types import Model
from trunkline.router.weight_sync.state import is_up_to_date

# Time enough for a worker to pass a health check or to learn of a pause, before its requests go to other weights.
_RECOVERY_SECONDS = 1


def version_id(worker: Lease) -> str:
    if worker.model_fingerprint == LOCAL:
        return UNNAMED
    return xxh3_64_hexdigest(f"{worker.model_fingerprint} {worker.tokenizer_fingerprint}".encode())[:NAME_LENGTH]


def same_vocabulary(one: str, other: str) -> bool:
    """Each argument is a space-separated list of fingerprints. They match if they have one in common.

    Under --skip-tokenizer-init the list is empty and matches any, since only the client knows what the ids mean.
    """
    return not (one and other) or not set(one.split()).isdisjoint(other.split())


class ModelVersion:
    def __init__(self, model_name: str, first_worker: Lease, settings: Settings) -> None:
        self.id = version_id(first_worker)
        self.lease = first_worker
        # The first release's workers report only a tokenizer fingerprint, and their sessions must continue.
        self.vocabulary = f"{first_worker.vocabulary_fingerprint} {first_worker.tokenizer_fingerprint}".strip()
        self.members: list[Member] = []  # Its workers, in any state.
        self.serving: dict[str, list[Member]] = {role: [] for role in ROLES}  # Those that take new work.
        self.rollout = RolloutState()  # Its own live updates, and its pool's pause.
        self.tokenizers = TokenizerClient(lambda: self.wait_for("tokenizer"), settings.max_failovers)
        self.complete_until = -math.inf  # When it last had a member of each role. Infinite while it has.
        self._model_name = model_name
        self._settings = settings
        self._model: Model | None = None
        self._tokenizer = TokenizerDescription()
        self._unmatched_roles: set[str] = set()
        self._wait_deadlines = dict.fromkeys(ROLES, 0.0)
        self._changed = asyncio.Event()

    @property
    def weight_version(self) -> str:
        """What replies call its weights."""
        weights, workers = self.rollout.weights, self.serving["worker"]
        lease = workers[0].lease if workers else self.lease
        return weights_name(self.id, weights.id, weights.version or lease.worker.model.weight_version)

    @property
    def has_served(self) -> bool:
        return self._model is not None

    @property
    def is_complete(self) -> bool:
        return self.complete_until == math.inf

    @property
    def is_recovering(self) -> bool:
        """Whether it stopped being able to serve within `_RECOVERY_SECONDS`, and may soon serve again."""
        is_recent = 0 <= time.monotonic() - self.complete_until < _RECOVERY_SECONDS
        return is_recent and not all(worker.lease.draining for worker in self.members)

    def model(self) -> Model:
        if self._model is None:
            raise self.unavailable(self.missing_role() or "worker")
        return self._model

    def workers(self) -> list[Member]:
        """Every worker that answers, draining or not."""
        return [worker for worker in self.members if worker.is_reachable]

    def is_stale(self, worker: Member) -> bool:
        """Whether it lacks a live update, or has missed a pause or a resume."""
        return not is_up_to_date(worker.lease, self.rollout)

    def missing_role(self) -> str | None:
        needed = ROLES if self.lease.tokenizer_fingerprint else ("worker", "detokenizer")
        return next((role for role in needed if not self.serving[role]), None)

    def has_only_unmatched(self, role: str) -> bool:
        """Whether the fleet has members of this role, but all for another tokenizer or model."""
        return role in self._unmatched_roles

    def unavailable(self, role: str) -> UnavailableError:
        if self.has_only_unmatched(role):
            return UnavailableError(f"no {role} has the same model and tokenizer as the rest; see /fleet")
        if role == "worker" and any(map(self.is_stale, self.workers())):
            return UnavailableError("no worker has the fleet's version of the weights yet; see /fleet")
        return UnavailableError(f"no {role} is serving; one may be starting or stopping")

    async def wait_for(self, role: str, unless: Callable[[], bool] = lambda: False) -> list[Member]:
        """The role's members. If the last was lost just now, this waits for another."""
        while not (self.serving[role] or unless()):
            if (seconds := self._wait_deadlines[role] - time.monotonic()) <= 0:
                raise self.unavailable(role)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        return self.serving[role]

    def refresh(self, services: Mapping[str, list[Member]], present_roles: set[str], loading: set[Member]) -> None:
        """`services` has its tokenizers and detokenizers. `present_roles` are those that the fleet has at all.

        The workers in `loading` get no traffic yet.
        """
        now = time.monotonic()
        workers = [
            each for each in self.workers() if not (each.lease.draining or each in loading or self.is_stale(each))
        ]
        self.serving = {"worker": workers, **services}
        self._unmatched_roles = {role for role in present_roles if not services[role]}
        for role in ROLES:
            deadline = min(self._wait_deadlines[role], now + self._settings.failover_timeout)
            self._wait_deadlines[role] = math.inf if self.serving[role] else deadline
        self.complete_until = min(self.complete_until, now) if self.missing_role() else math.inf
        if self.serving["tokenizer"]:
            self._tokenizer = self.serving["tokenizer"][0].lease.tokenizer
        if workers and (self._model or not self.missing_role()):
            self._model = self._describe_model(workers)
        self._changed.set()
        self._changed = asyncio.Event()

    def _describe_model(self, workers: list[Member]) -> Model:
        model = workers[0].lease.worker.model
        eos_ids = (*model.eos_token_ids, *self._tokenizer.eos_token_ids)
        return Model(
            name=self._model_name,
            vocab_size=model.vocab_size,
            max_sequence_length=max(worker.max_sequence_length for worker in workers),
            bos_token_id=self._tokenizer.bos_token_id if self._tokenizer.HasField("bos_token_id") else None,
            eos_token_ids=frozenset(token for token in eos_ids if token < model.vocab_size),
            sampling_defaults=dict(model.sampling_defaults),
            capture_shapes={name: shape for worker in workers for name, shape in worker.capture_shapes.items()},
            weight_version=self.weight_version,
            has_tokenizer=bool(self.lease.tokenizer_fingerprint),
            reasoning_parser=self._tokenizer.reasoning_parser,
            tool_call_parser=self._tokenizer.tool_call_parser,
            model_type=model.model_type,
            image_input=next((worker.image_input for worker in workers if worker.image_input), None),
        )
