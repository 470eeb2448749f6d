"""`trunkline serve`: all four services on this machine, under one parent."""

import asyncio
import contextlib
import http.client
import json
import shlex
from pathlib import Path

from trunkline.cli.launcher import Launcher
from trunkline.cli.preflight import reachable_host
from trunkline.common import logs
from trunkline.common.grpc_support import join_address, open_port
from trunkline.common.processes import run_until_stopped
from trunkline.common.settings import Settings
from trunkline.common.settings.parsing import Resolution


def serve(resolution: Resolution) -> None:
    settings = resolution.settings
    logs.configure("launcher", settings.log_level, settings.log_format)
    resolution.log_passed_over()
    if not settings.node_rank:
        open_port(settings).close()  # A port in use fails now rather than after a download.
    asyncio.run(_serve(Launcher(settings), settings))


async def _serve(launcher: Launcher, settings: Settings) -> None:
    announcement = asyncio.create_task(_announce_when_ready(launcher, settings))
    try:
        await run_until_stopped(launcher.run(), launcher.drain)
    finally:
        announcement.cancel()
        await launcher.stop()


async def _announce_when_ready(launcher: Launcher, settings: Settings) -> None:
    if settings.node_rank:
        return
    while not await asyncio.to_thread(_is_ready, reachable_host(settings), settings.port):
        await asyncio.sleep(0.1)
    launcher.has_been_ready = True
    message = _ready_message(settings, launcher.tokenizer_folder)
    print(json.dumps({"message": message}) if settings.log_format == "json" else message, flush=True)


def _is_ready(host: str, port: int) -> bool:
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=1)) as connection:
            connection.request("GET", "/ready")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _ready_message(settings: Settings, tokenizer_folder: Path | None) -> str:
    url = f"http://{join_address(reachable_host(settings), settings.port)}"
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
