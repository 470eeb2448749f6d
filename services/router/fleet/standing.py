"""Each member's standing: whether it can get traffic, and if not, why. The router logs it, and tells the member."""

import asyncio
import logging
from typing import NamedTuple, NoReturn

import grpc

from trunkline.common.rpc.member_pb2 import SetStandingRequest
from trunkline.router.fleet.members import Member
from trunkline.router.fleet.model_pool import SERVICE_ROLES
from trunkline.router.fleet.pools import Fleet

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 3

logger = logging.getLogger(__name__)


class Standing(NamedTuple):
    state: str
    reason: str = ""


def standings(fleet: Fleet) -> dict[Member, Standing]:
    shares = {version: share for pool in fleet.pools.values() for version, share in pool.shares().items()}
    versions = [version for pool in fleet.pools.values() for version in pool.present]
    used = {member for version in versions for role in SERVICE_ROLES for member in version.serving[role]}

    def of_worker(worker: Member) -> Standing:
        if worker not in fleet.placements:
            return Standing("mismatched", f"the router serves only --model {fleet.settings.model_path!r}")
        pool, version = fleet.placements[worker]
        if version.is_stale(worker):
            return Standing("stale", "it lacks the fleet's latest weight update or pause")
        if worker in pool.loading:
            return Standing("waiting", "it is loading the fleet's LoRA adapters")
        if (role := version.missing_role()) and version.has_only_unmatched(role):
            return Standing("mismatched", f"no {role} has its tokenizer's files and serves {pool.name!r}")
        if role:
            return Standing("waiting", f"no {role} is serving")
        if shares.get(version):
            return Standing("serving")
        if all(each.disaggregation_mode == "prefill" for each in version.serving["worker"]):
            return Standing("standby", f"no decode worker has its weights, version {version.id}")
        return Standing("standby", f"/set_traffic leaves no share of {pool.name!r} to its version, {version.id}")

    def of(member: Member) -> Standing:
        if not member.is_reachable:
            return Standing("unreachable", f"it does not answer at {member.lease.address!r}")
        if member.lease.draining:
            return Standing("draining")
        if member.lease.role == "worker":
            return of_worker(member)
        if member in used:
            return Standing("serving")
        if not versions:
            return Standing("waiting", "no worker has joined")
        name = member.lease.served_model_name
        return Standing("mismatched", f"no worker {f'of {name!r} ' if name else ''}has its tokenizer's files")

    return {member: of(member) for member in fleet.registry.members.values()}


async def report_standings(fleet: Fleet, router_id: str) -> NoReturn:
    """A reason must hold for two polls, since every pause and update leaves workers stale for a moment."""
    before: dict[Member, Standing] = {}
    logged: dict[Member, Standing] = {}
    told: dict[Member, Standing] = {}

    async def tell(member: Member, standing: Standing) -> None:
        request = SetStandingRequest(router_id=router_id, reason=standing.reason)
        try:
            await member.stubs.member.SetStanding(request, timeout=_ANSWER_SECONDS)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            told.pop(member, None)  # The next poll tries again.

    async with asyncio.TaskGroup() as calls:
        while True:
            now = standings(fleet)
            for member in before.keys() - now.keys():
                logged.pop(member, None)
                told.pop(member, None)
            for member, standing in now.items():
                if standing.state == "draining" or (standing.reason and standing != before.get(member)):
                    continue
                if standing != logged.get(member, Standing("serving")):
                    _log(member, standing)
                    logged[member] = standing
                if member.is_reachable and standing != told.get(member):
                    told[member] = standing
                    calls.create_task(tell(member, standing))
            before = now
            await asyncio.sleep(_POLL_SECONDS)


def _log(member: Member, standing: Standing) -> None:
    if standing.reason:
        level = logging.INFO if standing.state in ("waiting", "standby") else logging.WARNING
        logger.log(level, "%s (%s) gets no traffic: %s", member.id, standing.state, standing.reason)
    else:
        logger.info("%s now gets traffic", member.id)
