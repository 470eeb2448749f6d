"""What the router decides about a request before it runs."""

import json
import random
import threading

import pytest

from tests.router.in_process import MODEL, admit
from trunkline.router.errors import RequestError
from trunkline.router.http.api.openai.chat import ChatDialect
from trunkline.router.requests import limits, preprocess


def test_a_server_repeats_the_series_of_its_random_seed():
    series, (samples, _) = random.Random(7), admit(b'{"input_ids": [[1], [1], [1]]}', random_seed=7)
    assert [sample.prompt.seed for sample in samples] == [series.getrandbits(64) for _ in samples]


def test_stop_patterns_compile_off_the_event_loop_however_the_key_is_spelled(monkeypatch):
    threads = []
    monkeypatch.setattr(preprocess, "compile_stop_pattern", lambda _: threads.append(threading.current_thread()))
    admit(rb'{"input_ids": [1], "sampling_params": {"stop_rege\u0078": "a+"}}')
    assert len(threads) == 1 and threads[0] is not threading.main_thread()


def test_output_logprobs_refuse_a_budget_past_their_limit_and_shorten_an_open_one():
    def budget(**fields):
        body = {"input_ids": [1], "logprobs": True, "top_logprobs": 128, "n": 64} | fields
        return admit(json.dumps(body).encode(), ChatDialect)[0][0].prompt.max_new_tokens

    longest = limits.OUTPUT_LOGPROBS // (128 * 64)
    assert budget() == budget(max_tokens=longest) == longest
    assert budget(top_logprobs=0) == budget(top_logprobs=20, n=1) == MODEL.max_sequence_length - 1
    for key in ("max_tokens", "min_tokens"):
        with pytest.raises(RequestError, match=f"{limits.OUTPUT_LOGPROBS} output logprobs"):
            budget(**{key: longest + 1})
