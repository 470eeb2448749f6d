"""A router whose standard error nobody reads."""

import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import TRUNKLINE, Api, eventually, free_port
from trunkline.router.telemetry import stderr

REQUESTS = 600  # Their lines are several times what a pipe or a socket holds.


def unix_socket_pair():
    return [each.detach() for each in socket.socketpair()]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("connect", [os.pipe, unix_socket_pair])
def test_the_router_serves_on_and_its_lines_arrive_once_they_are_read(redis_server, connect):
    api, (reading, writing) = Api(free_port()), connect()
    command = [*TRUNKLINE, "router", "--redis-url", redis_server.url, "--port", str(api.port)]
    with open(reading) as log, ThreadPoolExecutor(1) as pool, api.http:
        router = subprocess.Popen(command, stderr=writing)
        try:
            eventually(lambda: listens(api.port))
            for number in range(REQUESTS):  # Half get 503, since there is no worker, and half 404.
                path, headers = ("/generate", "/absent")[number % 2], {"x-request-id": f"{number:0500}"}
                api.http.post(path, json={}, headers=headers, timeout=10)
            pool.submit(os.write, writing, b"Another process has room for its lines.\n" * 100).result(10)
            text = pool.submit(log.read)
            router.terminate()
            assert router.wait(30) == 0
        finally:
            router.kill()
            os.close(writing)
        assert sorted(map(int, re.findall(r"Request id=(\d+) .*total_ms", text.result()))) == [*range(REQUESTS)]


def test_the_backlog_is_bounded_and_its_loss_is_reported(monkeypatch, caplog):
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "w") as writer:
        monkeypatch.setattr(stderr.sys, "__stderr__", writer)
        stream, line, received = stderr.NonBlockingStderr(), "x" * 1023 + "\n", 0
        for _ in range(5000):
            stream.write(line)
            stream.flush()
        assert len(stream.backlog) <= 4 * 2**20
        while stream.backlog:
            received += reader.read(2**16).count(b"\n")
            stream.flush()
        received += reader.read(2**16).count(b"\n")
    stream.report_dropped_lines()
    assert 0 < 5000 - received == int(caplog.messages[0].split()[0])
