"""`trunkline serve`: all four services on this machine, under one parent."""

import asyncio
import contextlib
import http.client
import json
import shlex
import signal
import socket
import tempfile
from pathlib import Path

from trunkline.cli.child import Child, Orders
from trunkline.cli.errors import CommandError
from trunkline.common import logs, model_files
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings

_MEMBERS = ("worker", "tokenizer", "detokenizer")
_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_MAX_SOCKET_FOLDER_BYTES = 60  # A unix socket's whole path must fit in about 100.


def serve(settings: Settings) -> None:
    logs.configure("launcher", settings.log_level)
    _check_port(settings.host, settings.port)
    tokenizer_folder = _fetch_files(settings)
    too_long = len(tempfile.gettempdir().encode()) > _MAX_SOCKET_FOLDER_BYTES
    with tempfile.TemporaryDirectory(prefix="trunkline-", dir="/tmp" if too_long else None) as folder:
        asyncio.run(_supervise(settings, folder, _ready_message(settings, tokenizer_folder)))


def _check_port(host: str, port: int) -> None:
    """Fails now rather than after a download."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except (OSError, TypeError) as error:  # A host that is no valid name gives a TypeError.
        reason = getattr(error, "strerror", error)
        raise StartupError(f"cannot listen on {host} port {port}: {reason}; choose another --port or --host") from error


def _fetch_files(settings: Settings) -> Path | None:
    """Downloads once what the services would each ask for. Returns the tokenizer's folder, if one is to be loaded."""
    folder = model_files.fetch(settings.model_path, settings.revision, weights=settings.load_format != "dummy")
    if not (folder / "config.json").is_file():
        raise StartupError(f"the model {settings.model_path!r} has no config.json")
    if settings.skip_tokenizer_init:
        return None
    return model_files.fetch(settings.tokenizer_path, None, weights=False) if settings.tokenizer_path else folder


async def _supervise(settings: Settings, folder: str, ready_message: str) -> None:
    """Runs the services until a signal comes or one of them ends."""
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)

    async def start(service: str, wiring: str | dict[str, list[str]]) -> Child:
        return await Child.start(Orders(service, settings, wiring, f"{folder}/{service}.failure"))

    addresses = {service: f"unix:{folder}/{service}.sock" for service in _MEMBERS}
    members = [await start(service, address) for service, address in addresses.items()]
    router = await start("router", {service: [address] for service, address in addresses.items()})

    deaths = [asyncio.create_task(child.death()) for child in (*members, router)]
    announcement = asyncio.create_task(_announce_when_ready(settings, ready_message))
    try:
        await asyncio.wait([asyncio.create_task(signalled.wait()), *deaths], return_when=asyncio.FIRST_COMPLETED)
        if not signalled.is_set():
            raise CommandError(next(death.result() for death in deaths if death.done()))
    finally:
        announcement.cancel()
        await router.stop()  # First, so that it never sees its members vanish.
        await asyncio.gather(*(member.stop() for member in members))


async def _announce_when_ready(settings: Settings, message: str) -> None:
    while not await asyncio.to_thread(_is_ready, _reachable_host(settings), settings.port):
        await asyncio.sleep(0.1)
    print(message, flush=True)


def _is_ready(host: str, port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=1)) as connection:
            connection.request("GET", "/ready")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _reachable_host(settings: Settings) -> str:
    return _LOOPBACK_OF_WILDCARD.get(settings.host, settings.host)


def _ready_message(settings: Settings, tokenizer_folder: Path | None) -> str:
    host = _reachable_host(settings)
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
    return f"trunkline is ready at {url}. Try:\n  {shlex.join(curl)}"


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").exists() or (config.exists() and b'"chat_template"' in config.read_bytes())
