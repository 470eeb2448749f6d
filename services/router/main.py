"""The router service."""

import asyncio
import contextlib
import gc
import logging
import socket
from collections.abc import Awaitable, Iterable, Iterator, Mapping

import uvicorn
import uvloop
from starlette.types import ASGIApp

from trunkline.common import logs
from trunkline.common.fleet import store
from trunkline.common.fleet.lease import LeaseHolder, new_member_id
from trunkline.common.grpc_support import join_address, listen, open_port
from trunkline.common.heap import keep_freed_memory
from trunkline.common.processes import raise_open_file_limit, run_until_stopped
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import Settings
from trunkline.router.fleet.pool_store import PoolStore
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.standing import report_standings
from trunkline.router.http.admin.monitoring import MonitoringRoutes
from trunkline.router.http.api.openai.responses.store import ResponseStore, response_budget
from trunkline.router.http.app import build_apps
from trunkline.router.http.connection import Connection
from trunkline.router.http.status.routes import StatusRoutes
from trunkline.router.lora.catch_up import keep_loras_loaded
from trunkline.router.lora.coordinator import LoraCoordinator
from trunkline.router.lora.table_store import LoraTableStore
from trunkline.router.records.redis_store import RedisRecordStore
from trunkline.router.records.store import Budget, MemoryRecordStore, RecordStore
from trunkline.router.requests.aborts import AbortChannel
from trunkline.router.requests.manager import RequestManager
from trunkline.router.requests.seeds import take_rng_stream
from trunkline.router.routing.balancer import Balancer
from trunkline.router.routing.prefix_index import PrefixIndex
from trunkline.router.sessions.sessions import Sessions, session_budget
from trunkline.router.telemetry.load_history import LoadHistory
from trunkline.router.telemetry.recorder import Recorder
from trunkline.router.weight_sync.catch_up import keep_workers_up_to_date

_BACKLOG = 8192
# Longer than clients keep idle connections, so that they never reuse one just as it is closed.
_KEEP_ALIVE_SECONDS = 620
_STOP_GRACE_SECONDS = 2

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve` handles them, to end the open streams first.


def run(settings: Settings, addresses: Mapping[str, str]) -> None:
    """Serves with the services at these addresses, by role, and with those that Redis lists.

    An address for the router itself is a unix socket's path, on which it listens in place of its port.
    """
    raise_open_file_limit()
    members = dict(addresses)
    path = members.pop("router", None)
    with contextlib.ExitStack() as stack:
        main = socket.create_server(path, family=socket.AF_UNIX) if path else open_port(settings)
        listeners = [stack.enter_context(main)]
        if port := settings.trainer_port:
            listeners.append(
                stack.enter_context(listen(settings.trainer_host, port, "--trainer-port or --trainer-host"))
            )
            logger.warning("Whoever reaches %s can change the weights", join_address(settings.trainer_host, port))
        uvloop.run(_serve(settings, members.values(), listeners))


async def _serve(settings: Settings, members: Iterable[str], listeners: list[socket.socket]) -> None:
    """The second listener, if there is one, is the trainer port."""
    router_id, fleet, index = new_member_id("router"), Fleet(settings), PrefixIndex()
    redis = store.connect(settings.redis_url) if settings.redis_url else None

    def records(budget: Budget) -> RecordStore:
        return RedisRecordStore(redis, budget) if redis else MemoryRecordStore(budget)

    async def sync_stores() -> None:
        await pool_store.sync()
        await lora_store.sync()

    pool_store, lora_store = PoolStore(fleet, redis), LoraTableStore(fleet, redis)
    sessions = Sessions(records(session_budget(settings)), pool_store.session_prefixes)
    aborts = AbortChannel(redis, router_id)
    manager = RequestManager(fleet, Balancer(settings.load_balance_method, index), sessions, aborts, settings)
    recorder = Recorder(settings)
    logs.write_to(recorder.stderr)
    identity = Lease(id=router_id, role="router", address=join_address(settings.host, settings.port))
    holder = LeaseHolder(identity, settings, lambda: _describe(fleet, recorder))
    monitoring = MonitoringRoutes(fleet, index, holder.lease)
    history = LoadHistory(fleet, monitoring.routers, recorder.events)
    status = StatusRoutes(fleet, monitoring, history, recorder.events)
    responses = ResponseStore(records(response_budget(settings)), settings)
    loras = LoraCoordinator(fleet, lora_store)
    apps = build_apps(fleet, manager, monitoring, status, pool_store, loras, responses, settings)
    servers = {_http_server(app, recorder, settings): each for app, each in zip(apps, listeners, strict=True)}

    jobs: list[Awaitable[None]] = [fleet.registry.follow_address(address) for address in members]
    jobs += [keep_workers_up_to_date(fleet), history.keep_sampling(), recorder.keep_flushing()]
    jobs.append(keep_loras_loaded(fleet, lora_store))
    if redis:
        jobs += [fleet.registry.follow_leases(redis, router_id, sync_stores), report_standings(fleet, router_id)]
        jobs += [index.follow(redis, fleet.workers), aborts.listen(manager.handle_notice)]
        if settings.random_seed is not None:
            jobs.append(take_rng_stream(manager.seeds, settings.random_seed, redis))

    async def drain() -> None:
        manager.is_draining = True
        await holder.drain(manager.is_busy)

    async def run_jobs() -> None:
        await asyncio.gather(*jobs, asyncio.shield(serving))  # A cancelled gather that nobody awaits logs an error.

    keep_freed_memory()
    gc.freeze()  # Full collections then skip the modules, and pause the streams for less time.
    async with holder.held():
        serving = asyncio.gather(*(server.serve([listener]) for server, listener in servers.items()))
        try:
            await run_until_stopped(run_jobs(), drain)
        finally:
            manager.stop()
            for server in servers:
                server.should_exit = True
            await serving
            recorder.flush()
            recorder.stderr.close()


def _describe(fleet: Fleet, recorder: Recorder) -> Lease:
    lease = Lease()
    lease.router.replies.extend(recorder.reply_counts())
    lease.router.pools.extend(pool.state() for pool in fleet.pools.values())
    if len(pools := fleet.listed()) == 1:
        reference = pools[0].main_version().lease
        lease.model_path = reference.model_path
        lease.model_fingerprint = reference.model_fingerprint
        lease.tokenizer_fingerprint = reference.tokenizer_fingerprint
    for member in fleet.registry.members.values():
        if member.own_samples or member.own_prompt_tokens:  # A prefill worker has only prompt tokens.
            share = lease.router.shares[member.id]
            share.samples, share.prompt_tokens = member.own_samples, member.own_prompt_tokens
    return lease


def _http_server(app: ASGIApp, recorder: Recorder, settings: Settings) -> _Server:
    class TimedConnection(Connection):
        stall_seconds = settings.stalled_client_timeout
        count_reply = recorder.count_unparsed

    config = uvicorn.Config(
        recorder.around(app),
        interface="asgi3",
        http=TimedConnection,
        ws="none",
        lifespan="off",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_STOP_GRACE_SECONDS,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="warning",
    )
    return _Server(config)
