"""Starts a real `trunkline serve` for a test.

with serving("--model", checkpoint, "--dtype", "float32") as server:
    server.generate(input_ids=[1, 2, 3], sampling_params={"max_new_tokens": 4})
    server.http.get("/server_info")
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

TRUNKLINE = [sys.executable, "-m", "trunkline"]
READY_LINE = "trunkline is ready"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, process, port, log_path):
        self.process = process
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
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
