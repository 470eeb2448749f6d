"""Requests that are parsed and admitted in the test's own process, with no fleet behind them."""

import asyncio
from types import SimpleNamespace

from trunkline.common.settings import Settings
from trunkline.router.http.api.native.generate import NativeDialect
from trunkline.router.http.body import parse_body
from trunkline.router.images.types import Tokens
from trunkline.router.requests.preprocess import Preprocessor
from trunkline.router.requests.seeds import seed_generator
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import Model

MODEL = Model(
    name="tiny",
    vocab_size=2000,
    max_sequence_length=2**17,
    bos_token_id=None,
    eos_token_ids=frozenset(),
    sampling_defaults={},
    capture_shapes={},
    weight_version="",
    has_tokenizer=True,
    reasoning_parser="",
    tool_call_parser="",
)


def admit(raw_body, dialect=NativeDialect, **flags):
    """The request's samples, and its reply."""
    settings, body = Settings(**flags), parse_body(raw_body, "")
    request, make_reply = dialect(settings).parse(body, MODEL)
    samples = asyncio.run(Preprocessor(None, None, request, MODEL, seed_generator(settings), settings).admit(Tokens()))
    return samples, make_reply(
        RequestStream(1, request, MODEL, samples, None, 1, None, SimpleNamespace(weight_version=""))
    )
