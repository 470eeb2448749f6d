"""Sorts the fleet's members into a pool for each model, and finds the pool that a request names."""

import logging
import re
import reprlib
from collections import defaultdict
from typing import NamedTuple

from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.members import Member, MemberRegistry
from trunkline.router.fleet.model_pool import SERVICE_ROLES, ModelPool
from trunkline.router.fleet.traffic import HeldShares
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.lora.catalog import LoraTable

_VERSION_TAG = re.compile(r"latest|\d+|[\d.x]+[bm]\b.*", re.IGNORECASE)  # Ollama's qwen3:30b-a3b, Bedrock's -v1:0.

logger = logging.getLogger(__name__)


class PoolAndVersion(NamedTuple):
    pool: ModelPool
    version: ModelVersion


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.registry = MemberRegistry(settings, self.refresh)
        # A pool is kept after its workers have gone, so that its requests never go to another model.
        self.pools: dict[str, ModelPool] = {}
        self.placements: dict[Member, PoolAndVersion] = {}  # Of the workers.
        self.held_shares: dict[str, HeldShares] = {}  # By model name. They are known before the pool's first worker.
        self.lora_tables: dict[str, LoraTable] = {}  # The same.
        self.recent_names: set[str] = set()  # Of models that any router has lately served beside another.
        self.settings = settings
        self._by_name: dict[str, ModelPool] = {}  # A model that is named by its path is listed under each of its paths.
        self._by_fingerprint: dict[str, ModelPool] = {}  # For workers that give no name.

    def listed(self) -> list[ModelPool]:
        """The models that are served. If none has workers now, those that were."""
        pools = self.pools.values()
        return [pool for pool in pools if pool.is_listed] or [pool for pool in pools if pool.has_served]

    def resolve(self, name: str | None, *, is_strict: bool = False) -> ModelPool:
        """The pool for a request's `model`. If `is_strict`, only the model's own name will do, and no adapter's."""
        pool, lora_name = self.select(name, is_strict=is_strict)
        if lora_name and is_strict:
            raise RequestError(f"model must name a base model, such as {pool.name!r}, and not an adapter")
        return pool

    def select(
        self, name: str | None, *, is_strict: bool = False, has_lora_path: bool = False
    ) -> tuple[ModelPool, str]:
        """The pool for a request's `model`, and the name of the adapter in it, if any.

        Unless `is_strict`, a single model answers to any name. With --enable-lora it does not, since the name may be
        that of an adapter which is not loaded, except if `lora_path` names each prompt's.
        """
        wanted = name or self.settings.served_model_name or ""
        if pool := self._by_name.get(wanted):
            return pool, ""
        if wanted in self.recent_names and not self.settings.model_path:
            raise UnavailableError(f"no worker of {wanted!r} is serving; one may be starting or stopping")
        if not (pools := self.listed()):
            raise self.unavailable()
        if name and (found := self._find_lora(name, pools)):
            return found
        offers_loras = any(pool.loras.is_enabled for pool in pools)
        if len(pools) == 1 and not (name and (is_strict or (offers_loras and not has_lora_path))):
            return pools[0], ""
        served = ", ".join(sorted(repr(pool.name) for pool in pools))
        if name:
            message = f"the model {reprlib.repr(name)} is not served here; these are: {served}"
            raise RequestError(message + ", and the adapters in /v1/models" * offers_loras, 404, "model_not_found")
        raise RequestError(f"model must be given, since several are served: {served}")

    def is_model_name(self, name: str) -> bool:
        return name in self._by_name or name in self.recent_names

    def unavailable(self) -> UnavailableError:
        """The error while no model can serve."""
        if pools := self.listed() or list(self.pools.values()):
            return pools[-1].unavailable()
        if any(member.lease.role == "worker" for member in self.registry.members.values()):
            return UnavailableError("no worker has this router's --model; see /fleet")
        return UnavailableError("no worker is serving; one may be starting or stopping")

    def workers(self) -> list[Member]:
        """Every pool's workers that answer."""
        return [worker for worker in self.placements if worker.is_reachable]

    def pools_of(self, member: Member) -> list[ModelPool]:
        """A worker is in at most one pool. A tokenizer or a detokenizer may serve several."""
        if (role := member.lease.role) == "worker":
            return [self.placements[member].pool] if member in self.placements else []
        return [pool for pool in self.pools.values() if any(member in each.serving[role] for each in pool.present)]

    def hold_shares(self, name: str, held: HeldShares) -> None:
        if held.serial > self.held_shares.get(name, HeldShares()).serial:
            logger.info("The held shares of traffic for %r are now %s", name, held.shares or "none")
            self.held_shares[name] = held
            self.refresh()

    def set_loras(self, name: str, table: LoraTable) -> None:
        if table.serial > self.lora_tables.get(name, LoraTable()).serial:
            self.lora_tables[name] = table
            self.refresh()

    def sync_with_other_routers(self) -> None:
        if any(pool.is_behind_other_routers() for pool in self.pools.values()):
            self.refresh()

    def refresh(self) -> None:
        members = self.registry.members.values()
        self._place([member for member in members if member.lease.role == "worker"])
        workers = defaultdict(list)
        for worker, placement in self.placements.items():
            workers[placement.version].append(worker)
        services = [
            each
            for each in members
            if each.lease.role in SERVICE_ROLES and each.is_reachable and not each.lease.draining
        ]
        all_paths = {path for pool in self.pools.values() for path in pool.paths}
        for pool in self.pools.values():
            pool.held_shares = self.held_shares.get(pool.name, pool.held_shares)
            pool.refresh(workers, services, all_paths, self.lora_tables.get(pool.name, pool.loras.table))

    def _find_lora(self, name: str, pools: list[ModelPool]) -> tuple[ModelPool, str] | None:
        """Reads NAME or BASE:NAME, either of which may hold a colon. As in SGLang, a single model is any BASE."""
        bases = [base for base in self._by_name if name.startswith(f"{base}:")]
        choices = [(self._by_name[base], name[len(base) + 1 :]) for base in sorted(bases, key=len, reverse=True)]
        if not choices and len(pools) == 1 and ":" in name:
            choices = [(pools[0], name.partition(":")[2])]
        owners = [pool for pool in pools if name in pool.loras.named]
        if len(owners) > 1:
            raise RequestError(f"several models have an adapter {name!r}, so give model as BASE:NAME")
        if owners:
            return owners[0], name
        for pool, lora_name in choices:
            if lora_name in pool.loras.named:
                return pool, lora_name
        for pool, lora_name in choices[:1]:
            if lora_name and (pool.loras.is_enabled or not _VERSION_TAG.fullmatch(lora_name)):
                raise pool.unknown_lora(lora_name, "model")
        for pool in pools:
            if pool.loras.knows(name):
                raise pool.unknown_lora(name, "model")
        return None

    def _place(self, workers: list[Member]) -> None:
        self.placements = {worker: self.placements[worker] for worker in workers if worker in self.placements}
        # The oldest comes first, so that all routers name a model by the same path.
        new = sorted(
            (worker for worker in workers if worker not in self.placements),
            key=lambda worker: (worker.lease.model_path != self.settings.model_path, worker.lease.started_at),
        )
        for worker in new:
            if pool := self._pool_for(worker.lease):
                self.placements[worker] = PoolAndVersion(pool, pool.add(worker.lease))

    def _pool_for(self, worker: Lease) -> ModelPool | None:
        """None for a worker that this router's --model rules out."""
        own_path, own_name, given = self.settings.model_path, self.settings.served_model_name, worker.served_model_name
        pool = self.pools.get(given) if given else self._by_fingerprint.get(worker.model_fingerprint)
        if pool is None:
            if own_path not in ("", worker.model_path, given) and given != own_name:
                return None
            if (name := given or own_name or worker.model_path) not in self.pools:
                self.pools[name] = self._by_name[name] = ModelPool(name, self.registry, self.settings)
            pool = self.pools[name]
        if not given:
            self._by_fingerprint[worker.model_fingerprint] = pool
            if not own_name:
                self._by_name.setdefault(worker.model_path, pool)
        return pool
