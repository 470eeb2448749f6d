"""Clients that stop in the middle of a request or of its reply, against the router's HTTP server alone."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
import uvloop

from trunkline.common.rpc.detokenizer_pb2 import EncodedRows
from trunkline.common.settings import Settings
from trunkline.router.http.generate import GenerationEndpoint, event_pieces
from trunkline.router.log.sample import RowLog
from trunkline.router.main import _http_server
from trunkline.router.telemetry.recorder import Recorder

STALL_SECONDS = 0.2
HEAD = b"POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n"


async def slow_app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await asyncio.sleep(2 * STALL_SECONDS)
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


async def statuses(port, sent):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent)
    answer = await asyncio.wait_for(reader.read(), 30)
    writer.close()
    return [int(part[:3]) for part in answer.split(b"HTTP/1.1 ")[1:]]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (HEAD[:20], [408]),
        (HEAD + b"{", [408]),
        (HEAD.replace(b"content", b"connection: close\r\ncontent") + b"{}", [204]),
        (HEAD + b"{}" + HEAD[:20], [204, 408]),
        (HEAD + b"{}" + HEAD, [204, 408]),
        (b"", []),
        (b"\r\n", []),
    ],
    ids=["head", "body", "only the answer is slow", "second head", "before a second body", "silent", "empty line"],
)
def test_an_unfinished_request_times_out(sent, expected):
    async def scenario():
        server = _http_server(slow_app, Recorder(Settings()), Settings(stalled_client_timeout=STALL_SECONDS))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            assert await statuses(listener.getsockname()[1], sent) == expected
            server.should_exit = True
            await serving

    asyncio.run(scenario())


@pytest.mark.parametrize(("stream", "field"), [(True, "routed_experts"), (False, "indexer_topk")])
@pytest.mark.parametrize("reads", [False, True], ids=["stopped", "slow"])
def test_a_request_is_released_if_its_client_stops_reading_rows(stream, field, reads):
    rows, released = RowLog(joins=True), asyncio.Event()
    for _ in range(64):
        rows.extend(EncodedRows(count=1, base64=b"A" * 2**19))
    sample = SimpleNamespace(index=0, output_ids=[], logprobs=None, captures={field: rows})
    sample.reserved_captures = [] if stream else [field]
    reply = SimpleNamespace(whole=lambda: rows, opening=bytes, closing=lambda: event_pieces(rows), save=AsyncMock())
    parsed = SimpleNamespace(stream=stream, prompts=[]), lambda _: reply
    dialect = SimpleNamespace(read=AsyncMock(return_value=parsed), checks_content_type=False)

    @contextlib.asynccontextmanager
    async def run(*_):
        try:
            yield SimpleNamespace(samples=[sample], unreported=0)
        finally:
            released.set()

    async def scenario():
        settings, dispatcher = Settings(stalled_client_timeout=0.5), SimpleNamespace(run=run, fail=lambda *_: None)
        dispatcher.choose_version = AsyncMock(return_value=MagicMock())
        fleet = SimpleNamespace(select=lambda *_, **__: (MagicMock(), ""))
        server = _http_server(GenerationEndpoint(dialect, fleet, dispatcher, settings), Recorder(settings), settings)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(HEAD.replace(b"content", b"connection: close\r\ncontent") + b"{}")
            for _ in range(15 if reads else 0):
                await reader.readexactly(2**21)
                await asyncio.sleep(0.1)
            if reads:
                assert (await reader.read()).endswith(b"\r\n0\r\n\r\n")
            else:
                await asyncio.wait_for(released.wait(), 10)
                with pytest.raises(ConnectionResetError):
                    await reader.read()
            writer.close()
            server.should_exit = True
            await serving

    asyncio.run(scenario())


@pytest.mark.parametrize("kind", ["whole", "whole, and then closed", "streamed"])
@pytest.mark.parametrize("reads", [False, True], ids=["stopped", "slow"])
def test_an_unread_reply_gives_up_its_socket(kind, reads):
    size = 16 * 2**20

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(size), "more_body": kind == "streamed"})
        if kind == "streamed":
            await send({"type": "http.response.body", "body": b"end"})

    async def scenario():
        server = _http_server(app, Recorder(Settings()), Settings(stalled_client_timeout=0.3))
        loop = asyncio.get_running_loop()
        with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
            serving = asyncio.create_task(server.serve([listener]))
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            client.connect(listener.getsockname())
            client.sendall(b"GET / HTTP/1.1\r\n%b\r\n" % (b"connection: close\r\n" * ("closed" in kind)))
            client.setblocking(False)
            for _ in range(12):
                await asyncio.sleep(0.1)
                assert not reads or await loop.sock_recv(client, 2**17)
            assert len(server.server_state.connections) == reads
            client.close()
            server.should_exit = True
            await serving

    uvloop.run(scenario())
