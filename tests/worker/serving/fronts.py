"""A real front process, whose rank processes run the simulated executor."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.worker.serving.callers import sequence
from trunkline.common.rpc import worker_pb2, worker_pb2_grpc

FRONT = """
import json, sys
from tests.support.simulated_executor import settings_for
from trunkline.common.errors import StartupError
from trunkline.worker import main
from trunkline.worker.serving import rank_process

rank_process._RANK_MODULE = "tests.worker.serving.simulated_rank"
try:
    main.run(settings_for(context_length=10**7, max_total_tokens=None, **json.loads(sys.argv[2])), sys.argv[1])
except StartupError as error:
    sys.exit(f"StartupError: {error}")
assert "torch" not in sys.modules
"""


class Stub(worker_pb2_grpc.WorkerStub, health_pb2_grpc.HealthStub):
    def __init__(self, channel):
        worker_pb2_grpc.WorkerStub.__init__(self, channel)
        health_pb2_grpc.HealthStub.__init__(self, channel)


@contextlib.contextmanager
def front(**flags):
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/worker"
        command = [sys.executable, "-c", FRONT, address, json.dumps(flags)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])}
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        with (
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process,
            grpc.insecure_channel(address, options) as channel,
        ):
            try:
                yield process, Stub(channel)
            finally:
                process.kill()


def ranks_of(process, stub):
    """Waits until they are warm."""
    stub.Check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=60)
    return sorted(psutil.Process(process.pid).children(), key=lambda rank: rank.pid)


def lane(stub, max_new_tokens):
    return stub.Lane(iter([worker_pb2.WorkerInput(submit=[sequence(1, max_new_tokens=max_new_tokens)])]))


def wait_until_gone(*ranks):
    for rank in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            while rank.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
