"""The router tells the worker which sequences belong to one request, and how many it has."""

from tests.support.fixtures import CONTEXT_LENGTH
from tests.support.servers import eventually


def sampling(n, max_new_tokens):
    return {"n": n, "max_new_tokens": max_new_tokens, "ignore_eos": True}


def test_a_request_that_fills_the_slots_makes_way_for_a_small_one_but_not_for_its_like(server):
    body = {"input_ids": [5], "sampling_params": sampling(100, CONTEXT_LENGTH - 1), "stream": True}
    eventually(server.is_idle)
    before = server.engine()["preemptions"]
    with server.http.stream("POST", "/generate", json=body):
        eventually(lambda: server.engine()["waiting"] == 100 - 64)
        with server.http.stream("POST", "/generate", json=body):
            eventually(lambda: server.engine()["waiting"] == 200 - 64)
            assert len(server.generate(input_ids=[6], sampling_params=sampling(1, 4))["output_ids"]) == 4
            engine = server.engine()
            assert (engine["running"] + engine["waiting"], engine["preemptions"]) == (200, before + 1)
    eventually(server.is_idle)
