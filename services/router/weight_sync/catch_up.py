"""Brings workers that join late up to date with their version's weights and their pool's pause."""

import asyncio
import logging
from typing import NoReturn

from trunkline.router.errors import RequestError
from trunkline.router.fleet.members import Member, await_reply
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.version import ModelVersion

_REFRESH_SECONDS = 3
_POLL_SECONDS = 0.25
_RETRY_SECONDS = 2

logger = logging.getLogger(__name__)


async def keep_workers_up_to_date(fleet: Fleet) -> NoReturn:
    jobs: dict[Member, asyncio.Task[None]] = {}
    while True:
        fleet.sync_with_other_routers()
        jobs = {worker: job for worker, job in jobs.items() if not job.done()}
        for worker, (_, version) in fleet.placements.items():
            if worker.is_reachable and worker not in jobs and version.is_stale(worker):
                jobs[worker] = asyncio.create_task(_catch_up(worker, version))
        await asyncio.sleep(_POLL_SECONDS)


async def _catch_up(worker: Member, version: ModelVersion) -> None:
    """Retries until it succeeds or the version's state changes."""
    state, problems = version.rollout, set()
    while worker.is_reachable and state == version.rollout and version.is_stale(worker):
        try:
            await await_reply(worker, lambda: worker.stubs.rollouts.CatchUp(state))
            await worker.fetch_lease(_REFRESH_SECONDS)
        except RequestError as error:
            if error.message not in problems:
                logger.warning("%s cannot take on the fleet's weights: %r", worker.id, error.message)
            problems.add(error.message)
        for _ in range(round(_RETRY_SECONDS / _POLL_SECONDS)):
            if state == version.rollout:
                await asyncio.sleep(_POLL_SECONDS)
