"""Clients that stop in the middle of a request, against the router's HTTP server alone."""

import asyncio
import socket

import pytest

from trunkline.common.settings import Settings
from trunkline.router.main import _http_server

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
        server = _http_server(slow_app, Settings(stalled_client_timeout=STALL_SECONDS))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            assert await statuses(listener.getsockname()[1], sent) == expected
            server.should_exit = True
            await serving

    asyncio.run(scenario())
