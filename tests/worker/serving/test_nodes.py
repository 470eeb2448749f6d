"""Two nodes on loopback: how they meet, and how each ends with the other."""

import contextlib
import socket
import subprocess

import grpc
import pytest

from tests.support.servers import eventually, free_port
from tests.worker.serving.callers import gather
from tests.worker.serving.fronts import front, lane, ranks_of, wait_until_gone

pytestmark = pytest.mark.timeout(120)


def node(node_rank, port, **flags):
    return front(**{"tp_size": 2, "nnodes": 2, "node_rank": node_rank, "dist_init_addr": f"127.0.0.1:{port}", **flags})


@contextlib.contextmanager
def two_nodes(**flags):
    port = free_port()
    with node(1, port, **flags) as second, node(0, port, **flags) as first:
        yield first[1], [first[0], second[0]], [*ranks_of(*first), *ranks_of(*second)]


@pytest.mark.parametrize("lost", [0, 1])
def test_the_death_of_a_node_ends_the_other_at_once(lost):
    with two_nodes() as (stub, fronts, ranks):
        call = lane(stub, 10**6)
        next(call)
        fronts[lost].kill()
        with pytest.raises(grpc.RpcError):
            list(call)
        log = fronts[1 - lost].communicate()[1]
        assert fronts[1 - lost].returncode == 1 and f"on node {lost} is gone" in log and "Traceback" not in log
        wait_until_gone(*ranks)


@pytest.mark.parametrize("lost", [0, 1])
def test_an_idle_node_that_falls_silent_ends_the_other(lost):
    with two_nodes(watchdog_timeout=2) as (_, fronts, ranks):
        ranks[lost].parent().suspend()
        ranks[lost].suspend()
        assert "--watchdog-timeout" in fronts[1 - lost].communicate()[1]
        wait_until_gone(ranks[1 - lost])


def test_all_nodes_start_again_if_one_fails_with_the_mtp_head():
    with two_nodes(model_path="too-large-with-its-head") as (stub, *_):
        assert len(gather(lane(stub, 4))[1].tokens) == 4


def test_after_sigterm_another_node_stays_until_node_0_has_finished():
    with two_nodes() as (stub, fronts, ranks):
        fronts[1].terminate()
        with pytest.raises(subprocess.TimeoutExpired):  # Its idle rank cannot know what node 0 has yet to do.
            fronts[1].wait(2)
        call = lane(stub, 2000)
        first = next(call)
        fronts[0].terminate()
        assert len(gather([first, *call])[1].tokens) == 2000
        assert [process.wait() for process in fronts] == [0, 0]
        wait_until_gone(*ranks)


def test_sigterm_to_another_node_alone_ends_both_after_the_drain_timeout():
    with two_nodes(drain_timeout=0.2) as (_, fronts, ranks):
        fronts[1].terminate()
        assert [process.wait() for process in fronts] == [1, 0]
        wait_until_gone(*ranks)


def test_nodes_that_disagree_both_name_the_flag_and_a_port_check_does_no_harm():
    port = free_port()

    def has_probed():
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)) as probe:
            return probe.send(b"GET / HTTP/1.1\r\n\r\n")

    with node(0, port) as (first, _):
        eventually(has_probed)
        with node(1, port, page_size=8) as (second, _):
            for process in (first, second):
                assert "StartupError: --page-size is 4 on node 0, but 8 on another" in process.communicate()[1]


@pytest.mark.parametrize(("node_rank", "words"), [(0, "node 1 did not come"), (1, "Node 0 did not answer")])
def test_a_node_does_not_wait_for_ever(node_rank, words):
    with node(node_rank, free_port(), dist_timeout=1) as (process, _):
        assert words in process.communicate()[1]
