"""A real front process and real rank processes, and the ways in which they end."""

import signal
import time

import grpc
import pytest

from tests.worker.serving.callers import gather
from tests.worker.serving.fronts import front, lane, ranks_of, wait_until_gone

pytestmark = pytest.mark.timeout(120)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("missing", "There is no such model"),
        ("missing-even-with-its-head", "There is no such model"),
        ("damaged-even-with-its-head", "A tensor is damaged"),
        ("too-large", "Out of memory"),
        ("no-room", "Too little memory"),
        ("killed", "lack of memory"),
        ("always-crashing", "crashed in wild"),
    ],
)
def test_a_failed_start_is_one_error(model, words):
    with front(model_path=model, tp_size=2) as (process, _):
        log = process.communicate()[1]
    assert "Traceback" not in log and log.count("StartupError") == 1 and words in log.splitlines()[-1]
    assert ("Starting again" in log) == (model == "missing-even-with-its-head")


def test_an_mtp_head_that_stops_the_start_costs_one_restart():
    with front(model_path="too-large-with-its-head", tp_size=2) as (process, stub):
        assert len(ranks_of(process, stub)) == 2
        assert len(gather(lane(stub, 4))[1].tokens) == 4
        process.terminate()
        assert process.communicate()[1].count("without the checkpoint's MTP head: Out of memory") == 1


def test_a_kernel_that_crashes_its_check_costs_one_restart():
    with front(model_path="crashing-kernel", tp_size=2) as (process, stub):
        assert len(ranks_of(process, stub)) == 2
        assert len(gather(lane(stub, 4))[1].tokens) == 4


@pytest.mark.parametrize(
    ("tp_size", "fault", "words"),
    [
        (1, signal.SIGKILL, "The engine was ended by signal 9"),
        (2, signal.SIGKILL, "Rank 1 was ended by signal 9"),
        (2, signal.SIGSTOP, "--watchdog-timeout"),
    ],
)
def test_a_lost_rank_ends_its_requests_and_the_worker(tp_size, fault, words):
    with front(watchdog_timeout=2, tp_size=tp_size) as (process, stub):
        ranks = ranks_of(process, stub)
        call = lane(stub, 10**6)
        next(call)
        ranks[-1].send_signal(fault)
        with pytest.raises(grpc.RpcError):
            list(call)
        log = process.communicate()[1]
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert process.returncode == 1 and words in log and "Traceback" not in log
    wait_until_gone(*ranks)


def test_sigterm_to_every_process_lets_a_sequence_finish():
    with front(tp_size=2) as (process, stub):
        ranks = ranks_of(process, stub)
        call = lane(stub, 1000)
        first = next(call)
        for each in (*ranks, process):
            each.terminate()
        assert len(gather([first, *call])[1].tokens) == 1000
        assert process.wait() == 0


def test_the_watchdog_spares_idle_ranks_but_not_an_idle_one_that_hangs():
    with front(watchdog_timeout=2, tp_size=2) as (process, stub):
        ranks = ranks_of(process, stub)
        time.sleep(2.5)
        assert len(gather(lane(stub, 4))[1].tokens) == 4
        ranks[1].suspend()
        assert "--watchdog-timeout" in process.communicate()[1]
        wait_until_gone(*ranks)


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_rank_outlives_the_front(ending, status):
    with front(dp_size=2) as (process, stub):
        ranks = ranks_of(process, stub)
        ranks[1].suspend()  # Like a rank stuck in a kernel, it cannot notice that its socket has closed.
        process.send_signal(ending)
        assert process.wait() == status
        wait_until_gone(*ranks)
