"""What the router decides about a request before it runs."""

import asyncio
import threading

from trunkline.common.settings import Settings
from trunkline.router.http.api.native.generate import NativeDialect
from trunkline.router.http.body import parse_body
from trunkline.router.requests import preprocess
from trunkline.router.requests.types import Model

MODEL = Model(
    name="tiny",
    fingerprint="",
    vocab_size=2000,
    max_sequence_length=2**17,
    bos_token_id=None,
    eos_token_ids=frozenset(),
    sampling_defaults={},
    routed_experts_row_shape=(),
    indexer_topk_row_shape=(),
    weight_version="",
    has_tokenizer=True,
    reasoning_parser="",
    tool_call_parser="",
)


def admit(body, dialect=NativeDialect, **flags):
    settings = Settings(**flags)
    request = dialect(settings).parse(parse_body(body, ""), MODEL, "")
    return asyncio.run(preprocess.Preprocessor(None, settings).admit(request, MODEL, b""))


def test_routers_with_one_random_seed_repeat_their_own_seeds_and_no_others():
    def seeds(**flags):
        return {sample.prompt.seed for sample in admit(b'{"input_ids": [[1], [1], [1]]}', random_seed=7, **flags)}

    assert seeds(port=1) == seeds(port=2)  # `trunkline serve` has one router.
    first, again, second = (seeds(redis_url="redis://127.0.0.1", port=port) for port in (1, 1, 2))
    assert first == again and len(first | second) == 6


def test_stop_patterns_compile_off_the_event_loop_however_the_key_is_spelled(monkeypatch):
    threads = []
    monkeypatch.setattr(preprocess, "compile_stop_pattern", lambda _: threads.append(threading.current_thread()))
    admit(rb'{"input_ids": [1], "sampling_params": {"stop_rege\u0078": "a+"}}')
    assert len(threads) == 1 and threads[0] is not threading.main_thread()
