"""The two buckets and the sender thread of `update_weights_from_shared_memory`, against a stand-in for the router."""

import os
import signal
import threading
import time

import pytest
import torch

from trunkline import Engine, EngineError
from trunkline.worker.checkpoints.shared_memory import map_host_memory

END = "/end_weight_update"


class StandIn(Engine):
    """It reads each bucket's first byte, after `on_bucket` has had its say."""

    def __init__(self, on_bucket=lambda name: None):
        self._is_partly_updated, self.on_bucket, self.calls = False, on_bucket, []

    def post(self, route, /, **fields):
        if "memory" in fields:
            self.on_bucket(fields["names"][0])
        self.calls.append(int(map_host_memory(**fields["memory"])[0]) if "memory" in fields else route)

    def update(self, tensors):
        self.calls = []
        self.update_weights_from_shared_memory(tensors, bucket_bytes=1)


def numbered(count):
    """A bucket for each. They share their memory, as a trainer's may."""
    tensor = torch.empty(1, dtype=torch.uint8)
    return ((str(number), tensor.fill_(number)) for number in range(count))


def refusing(refused):
    def on_bucket(name):
        if name == refused:
            raise EngineError("refused", 400)

    return on_bucket


def test_a_bucket_is_not_refilled_while_it_is_read():
    (engine := StandIn(lambda _: time.sleep(0.02))).update(numbered(5))
    assert engine.calls[1:] == [0, 1, 2, 3, 4, END]


@pytest.mark.parametrize(("refused", "calls"), [("0", [END]), ("1", [0]), ("3", [0, 1, 2])])
def test_a_refusal_ends_the_update_and_resumes_only_if_nothing_was_written(refused, calls):
    with pytest.raises(EngineError):
        (engine := StandIn(refusing(refused))).update(numbered(4))
    assert engine.calls[1:] == calls
    engine.on_bucket = refusing("0")
    with pytest.raises(EngineError):
        engine.update(numbered(1))
    assert (END in engine.calls) == (END in calls)


def test_a_generators_error_waits_for_the_bucket_in_flight_and_stays_paused():
    def failing():
        yield from numbered(2)
        raise MemoryError

    with pytest.raises(MemoryError):
        (engine := StandIn(lambda _: time.sleep(0.1))).update(failing())
    assert engine.calls[1:] == [0]


@pytest.fixture
def press_ctrl_c(ctrl_c_raises):
    def press():
        time.sleep(0.2)  # So that the main thread is waiting.
        os.kill(os.getpid(), signal.SIGINT)

    return press


def test_ctrl_c_keeps_the_last_buckets_memory_until_it_has_been_read(press_ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        (engine := StandIn(lambda _: (press_ctrl_c(), time.sleep(0.2)))).update(numbered(1))
    assert engine.calls[1:] == [0]


def test_a_second_ctrl_c_does_not_resume_while_the_first_bucket_is_written(press_ctrl_c):
    has_left = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        (engine := StandIn(lambda _: (press_ctrl_c(), press_ctrl_c(), has_left.wait(10)))).update(numbered(3))
    has_left.set()
    assert END not in engine.calls
