"""Starts a real `trunkline serve` for a test.

with serving("--model", checkpoint, "--dtype", "float32") as server:
    server.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 4})
    server.http.get("/server_info")
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

TRUNKLINE = [sys.executable, "-m", "trunkline"]
READY_LINE = "trunkline is ready"


def free_port():
    """Below Linux's ephemeral ports, which any connection could take before the server listens."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 12_000 + secrets.randbelow(16_000)))
            return probe.getsockname()[1]


def eventually(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


class Api:
    """A client of a router."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def post(self, path, **body):
        """The JSON answer to a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        return response.json()

    def generate(self, **body):
        return self.post("/generate", **body)

    def stream(self, path, **body):
        """Yields each event of a streamed request that must succeed."""
        with self.http.stream("POST", path, json={**body, "stream": True}) as response:
            assert response.status_code == 200, f"{response.status_code}: {response.read()}"
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line:
                    yield json.loads(line.removeprefix("data: "))
        raise AssertionError("the stream ended without [DONE]")

    def engine(self):
        return self.http.get("/server_info").json()["internal_states"][0]

    def is_idle(self):
        engine = self.engine()
        return not (engine["running"] or engine["waiting"] or any(pool["in_use"] for pool in engine["pools"]))

    def flush(self):
        response = self.http.post("/flush_cache", params={"timeout": 60})
        assert response.status_code == 200, response.text


class Server(Api):
    def __init__(self, process, port, log_path):
        super().__init__(port)
        self.process = process
        self._log_path = log_path

    @property
    def log(self):
        """All that the server's processes have printed so far."""
        return self._log_path.read_text(errors="replace")

    def wait_until_ready(self, timeout=500):
        deadline = time.monotonic() + timeout
        while READY_LINE not in self.log:
            assert self.process.poll() is None, f"the server exited with status {self.process.returncode}"
            assert time.monotonic() < deadline, f"the server was not ready after {timeout} s"
            time.sleep(0.1)

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise


@contextmanager
def launched(*flags, port=None, env=None):
    """A server that has only just been started. Its log is printed if the block fails."""
    port = port or free_port()
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder) / "server.log"
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                [*TRUNKLINE, "serve", "--port", str(port), *map(str, flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )
        server = Server(process, port, log_path)
        try:
            yield server
        except BaseException:
            print(f"--- the server's log ---\n{server.log}", file=sys.stderr)
            raise
        finally:
            server.stop()


@contextmanager
def serving(*flags, env=None):
    """A server that is ready for requests."""
    with launched(*flags, env=env) as server:
        server.wait_until_ready()
        yield server
