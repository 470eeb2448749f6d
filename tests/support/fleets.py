"""A real redis-server and services that run alone, all on loopback.

with running_fleet(checkpoint) as fleet:
    router = fleet.start("router")
    fleet.join(router, "tokenizer", "detokenizer", "worker", "worker")
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
import redis

from tests.support.servers import TRUNKLINE, Api, eventually, free_port

STAND_IN_WORKER = [sys.executable, str(Path(__file__).with_name("stand_in_worker.py"))]


class RedisServer:
    def __init__(self, *flags):
        self._flags = flags
        self._program = shutil.which("redis-server", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        if not self._program:
            pytest.skip("needs redis-server, which `make test` installs")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", retry=None)
        self.start()

    def start(self):
        command = [self._program, "--port", str(self.port), "--bind", "127.0.0.1", "--save", "", *self._flags]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir())
        eventually(self._answers)

    def signal(self, number):
        self._process.send_signal(number)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


@pytest.fixture(scope="module")
def redis_server():
    server = RedisServer()
    yield server
    server.stop()


class Service(Api):
    def __init__(self, role, command, folder):
        super().__init__(free_port())
        self.role = role
        self.address = f"127.0.0.1:{self.port}"
        self._log_path = folder / f"{role}-{self.port}.log"
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*map(str, command), "--port", str(self.port)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def signal(self, number):
        """Reaches a worker's ranks too."""
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process.returncode is None:
            self.signal(signal.SIGKILL)
            self.process.wait()

    def members(self):
        """What this router knows of the fleet, by address."""
        with contextlib.suppress(httpx.TransportError):
            return {member["address"]: member for member in self.http.get("/fleet").json()["members"]}
        return {}

    def entry(self, service):
        return self.members().get(service.address, {})

    def wait_for(self, *services, state="serving"):
        def is_so():
            for service in (self, *services):
                assert service.process.poll() is None, service.log
            members = self.members()
            return all(members.get(service.address, {}).get("state") == state for service in services)

        eventually(is_so, 120)


class Fleet:
    def __init__(self, model, worker_flags, log_level, folder):
        self.model = model
        self.redis = RedisServer()
        self.services = []
        self._worker_flags = worker_flags
        self._log_level = log_level
        self._folder = folder

    def start(self, role, *flags, model=None, program=None):
        command = [*(program or [*TRUNKLINE, role]), "--redis-url", self.redis.url, "--log-level", self._log_level]
        command += ["--enable-metrics"] if role == "router" else ["--model", model or self.model]
        if role == "worker":
            command += ["--device", "cpu", "--dtype", "float32", *self._worker_flags]
        self.services.append(Service(role, [*command, *flags], self._folder))
        return self.services[-1]

    def join(self, router, *roles):
        """Starts one service for each role, and waits until the router uses them."""
        services = [self.start(role) for role in roles]
        router.wait_for(*services)
        return services

    def alive(self, role):
        return [service for service in self.services if service.role == role and service.process.poll() is None]


@contextlib.contextmanager
def running_fleet(model, *worker_flags, log_level="info"):
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(model, worker_flags, log_level, Path(folder))
        try:
            yield fleet
        finally:
            for service in fleet.services:
                service.kill()
                service.http.close()
                print(f"--- the log of the {service.role} at {service.address} ---\n{service.log}", file=sys.stderr)
            fleet.redis.stop()
        assert not any("Traceback" in service.log for service in fleet.services)
