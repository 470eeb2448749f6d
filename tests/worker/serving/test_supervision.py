"""A real front process and a real rank process, and the ways in which they end."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
import pytest

from tests.worker.serving.callers import gather, sequence
from trunkline.common.rpc import worker_pb2, worker_pb2_grpc

pytestmark = pytest.mark.timeout(120)

FRONT = """
import sys
from tests.support.simulated_executor import settings_for
from trunkline.common.errors import StartupError
from trunkline.worker import main
from trunkline.worker.serving import rank_process

rank_process._RANK_MODULE = "tests.worker.serving.simulated_rank"
model, address, watchdog = sys.argv[1:]
sizes = {"context_length": 10**7, "max_total_tokens": None}
try:
    main.run(settings_for(model_path=model, watchdog_timeout=float(watchdog), **sizes), address)
except StartupError as error:
    sys.exit(f"StartupError: {error}")
assert "torch" not in sys.modules
"""


@contextlib.contextmanager
def front(model="fine", watchdog=300):
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/worker"
        command = [sys.executable, "-c", FRONT, model, address, str(watchdog)]
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
        with (
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process,
            grpc.insecure_channel(address, options) as channel,
        ):
            try:
                yield process, worker_pb2_grpc.WorkerStub(channel)
            finally:
                process.kill()


def rank_of(process, stub):
    stub.Describe(worker_pb2.DescribeWorkerRequest(), wait_for_ready=True, timeout=60)
    [rank] = psutil.Process(process.pid).children()
    return rank


def lane(stub, max_new_tokens):
    return stub.Lane(iter([worker_pb2.WorkerInput(submit=[sequence(1, max_new_tokens=max_new_tokens)])]))


def wait_until_gone(rank):
    with contextlib.suppress(psutil.NoSuchProcess):
        while rank.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("missing", "There is no such model"),
        ("too-large", "Out of memory"),
        ("no-room", "Too little memory"),
        ("killed", "lack of memory"),
        ("always-crashing", "while starting"),
    ],
)
def test_a_failed_start_is_one_error(model, words):
    with front(model) as (process, _):
        log = process.communicate()[1]
    assert "Traceback" not in log and log.count("StartupError") == 1 and words in log.splitlines()[-1]


def test_a_kernel_that_crashes_its_check_costs_one_restart():
    with front("crashing-kernel") as (process, stub):
        rank_of(process, stub)
        assert len(gather(lane(stub, 4))[1].tokens) == 4


@pytest.mark.parametrize(("fault", "words"), [(signal.SIGKILL, "killed"), (signal.SIGSTOP, "--watchdog-timeout")])
def test_a_lost_rank_ends_its_requests_and_the_worker(fault, words):
    with front(watchdog=2) as (process, stub):
        rank = rank_of(process, stub)
        call = lane(stub, 10**6)
        next(call)
        rank.send_signal(fault)
        with pytest.raises(grpc.RpcError):
            list(call)
        log = process.communicate()[1]
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert process.returncode == 1 and words in log and "Traceback" not in log
    wait_until_gone(rank)


def test_sigterm_lets_a_sequence_finish():
    with front() as (process, stub):
        rank_of(process, stub)
        call = lane(stub, 1000)
        first = next(call)
        process.terminate()
        assert len(gather([first, *call])[1].tokens) == 1000
        assert process.wait() == 0


def test_the_watchdog_spares_an_idle_engine():
    with front(watchdog=1) as (process, stub):
        rank_of(process, stub)
        time.sleep(1.5)
        assert len(gather(lane(stub, 4))[1].tokens) == 4


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_the_rank_never_outlives_the_front(ending, status):
    with front() as (process, stub):
        rank = rank_of(process, stub)
        rank.suspend()  # Like a rank stuck in a kernel, it cannot notice that its socket has closed.
        process.send_signal(ending)
        assert process.wait() == status
        wait_until_gone(rank)
