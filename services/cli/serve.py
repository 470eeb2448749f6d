"""`trunkline serve`: all four services on this machine, under one parent."""

import asyncio
import contextlib
import http.client
import json
import logging
import shlex
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trunkline.cli.child import Child, Orders
from trunkline.cli.errors import CommandError
from trunkline.cli.preflight import check_port, fetch_files, reachable_host, refuse_unsupported
from trunkline.common import logs
from trunkline.common.grpc_security import load_tls
from trunkline.common.processes import run_until_stopped
from trunkline.common.settings import Settings
from trunkline.common.settings.disaggregation import check_disaggregation
from trunkline.common.settings.parallel import resolve_parallel

_MEMBERS = ("worker", "tokenizer", "detokenizer")
_MAX_SOCKET_FOLDER_BYTES = 60  # A unix socket's whole path must fit in about 100.
_HEALTHY_SECONDS = 60  # A child that dies sooner waits longer each time before it is started again.
_LONGEST_PAUSE_SECONDS = 10

logger = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    logs.configure("launcher", settings.log_level)
    if settings.redis_url:
        logger.warning("--redis-url does nothing here: a fleet runs `trunkline router` and the other services alone")
        settings = replace(settings, redis_url=None)
    resolve_parallel(settings)
    refuse_unsupported(settings)
    check_disaggregation(settings)
    if not settings.node_rank:
        check_port(settings)
    load_tls(settings)
    tokenizer_folder = fetch_files(settings, weights=True)
    too_long = len(tempfile.gettempdir().encode()) > _MAX_SOCKET_FOLDER_BYTES
    with tempfile.TemporaryDirectory(prefix="trunkline-", dir="/tmp" if too_long else None) as folder:
        asyncio.run(_supervise(settings, folder, _ready_message(settings, tokenizer_folder)))


async def _supervise(settings: Settings, folder: str, ready_message: str) -> None:
    """Runs the services until a signal comes, or one of them cannot start."""

    def child(service: str, wiring: str | dict[str, list[str]]) -> Child:
        return Child(Orders(service, settings, wiring, f"{folder}/{service}.failure"))

    addresses = {service: f"unix:{folder}/{service}.sock" for service in _MEMBERS}
    if settings.node_rank:
        return await _run_alone(child("worker", addresses["worker"]))
    members = [child(service, address) for service, address in addresses.items()]
    router = child("router", {service: [address] for service, address in addresses.items()})
    announcement = asyncio.create_task(_announce_when_ready(settings, ready_message))

    def may_restart(child: Child) -> bool:
        # A worker cannot come back without its other nodes, which have ended with it.
        return announcement.done() and not (child.service == "worker" and settings.nnodes > 1)

    keepers = [asyncio.create_task(_keep_running(each, may_restart)) for each in (*members, router)]

    async def first_failure() -> None:
        ended, _ = await asyncio.wait(keepers, return_when=asyncio.FIRST_EXCEPTION)
        for keeper in ended:
            keeper.result()

    try:
        await run_until_stopped(first_failure(), router.drain)
    finally:
        for task in (announcement, *keepers):
            task.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)
        await router.stop()  # First, so that it never sees its members vanish.
        await asyncio.gather(*(member.stop() for member in members))


async def _run_alone(worker: Child) -> None:
    """A node other than 0 runs only its share of the worker."""
    try:
        await run_until_stopped(_keep_running(worker, lambda _: False), worker.drain)
    finally:
        await worker.stop()


async def _keep_running(child: Child, may_restart: Callable[[Child], bool]) -> None:
    pause = 0.0
    while not child.is_retired:
        began = time.monotonic()
        await child.start()
        cause = await child.death()
        if child.is_retired:
            return
        if child.has_refused_to_start() or not may_restart(child):
            raise CommandError(cause)
        logger.warning("%s, and is started again", cause.capitalize())
        await child.stop()
        pause = 0 if time.monotonic() - began > _HEALTHY_SECONDS else min(2 * pause + 0.1, _LONGEST_PAUSE_SECONDS)
        await asyncio.sleep(pause)


async def _announce_when_ready(settings: Settings, message: str) -> None:
    while not await asyncio.to_thread(_is_ready, reachable_host(settings), settings.port):
        await asyncio.sleep(0.1)
    print(message, flush=True)


def _is_ready(host: str, port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=1)) as connection:
            connection.request("GET", "/ready")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _ready_message(settings: Settings, tokenizer_folder: Path | None) -> str:
    host = reachable_host(settings)
    url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
    model = settings.served_model_name or settings.model_path
    body: dict[str, object]
    if tokenizer_folder is None:
        route, body = "/generate", {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 16}}
    elif _has_chat_template(tokenizer_folder):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        route, body = "/v1/chat/completions", {"model": model, "messages": messages, "max_tokens": 32}
    else:
        route, body = "/v1/completions", {"model": model, "prompt": "The capital of France is", "max_tokens": 16}
    curl = ["curl", url + route, "-H", "Content-Type: application/json", "-d", json.dumps(body)]
    key = ' -H "Authorization: Bearer $TRUNKLINE_API_KEY"' if settings.api_key else ""
    return f"trunkline is ready at {url}. Try:\n  {shlex.join(curl)}{key}"


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").exists() or (config.exists() and b'"chat_template"' in config.read_bytes())
