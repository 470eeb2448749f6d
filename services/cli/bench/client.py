"""Streams `/generate` requests and notes when their tokens arrive."""

import itertools
import random
import time
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from trunkline.cli.connection import ServerReply, check_status, read_lines
from trunkline.cli.errors import CommandError
from trunkline.common.tasks import gather_or_cancel


@dataclass(frozen=True)
class Trace:
    """One request's timeline."""

    sent: float
    arrivals: list[tuple[float, int]]  # The time, and the output tokens received by then.

    @property
    def first_token(self) -> float:
        return self.arrivals[0][0]

    @property
    def last_token(self) -> float:
        return self.arrivals[-1][0]

    def tokens_after(self, moment: float) -> int:
        return self.arrivals[-1][1] - max((tokens for at, tokens in self.arrivals if at <= moment), default=0)


class DecodeCounts(msgspec.Struct):
    """A server's running totals over its decode-only steps. All 0 if it keeps none."""

    decode_steps: float = 0
    decode_tokens: float = 0
    decode_distinct_experts: float = 0
    proposed_drafts: float = 0
    accepted_drafts: float = 0


class _ServerInfo(msgspec.Struct):
    internal_states: list[DecodeCounts] = []


class _MetaInfo(msgspec.Struct):
    completion_tokens: int = 0
    finish_reason: Any = None


class _Chunk(ServerReply):
    """Only the running total is decoded: it is the same in cumulative and incremental streams, and cheap."""

    meta_info: _MetaInfo = msgspec.field(default_factory=_MetaInfo)


class Client:
    def __init__(self, session: aiohttp.ClientSession, vocab_size: int, extra_fields: dict[str, Any]) -> None:
        self._session, self._extra_fields = session, extra_fields
        self._vocabulary = range(vocab_size)

    async def send(
        self, requests: int, concurrency: int, input_len: int, output_len: int, on_first_token: Callable[[], object]
    ) -> list[Trace]:
        """Runs requests with prompts that no server has seen, so that a prefix cache never helps."""
        bodies = iter([self._body(input_len, output_len) for _ in range(requests)])

        async def one_after_another() -> list[Trace]:
            return [await self._generate(body, output_len, on_first_token) for body in bodies]

        traces = await gather_or_cancel(one_after_another() for _ in range(concurrency))
        return list(itertools.chain.from_iterable(traces))

    async def decode_counts(self) -> DecodeCounts:
        async with self._session.get("server_info") as response:
            body = await response.read()
        try:
            states = msgspec.json.decode(body, type=_ServerInfo).internal_states
        except msgspec.DecodeError:
            states = []
        return DecodeCounts(*map(sum, zip(*map(msgspec.structs.astuple, states), strict=True)))

    def _body(self, input_len: int, output_len: int) -> bytes:
        sampling = {"max_new_tokens": output_len, "temperature": 1.0, "ignore_eos": True}
        prompt = random.choices(self._vocabulary, k=input_len)
        body = {"input_ids": prompt, "sampling_params": {}, "stream": True} | self._extra_fields
        if isinstance(given := body["sampling_params"], dict):  # The server refuses anything else.
            body["sampling_params"] = sampling | given
        return msgspec.json.encode(body)

    async def _generate(self, body: bytes, output_len: int, on_first_token: Callable[[], object]) -> Trace:
        sent = time.perf_counter()
        async with self._session.post("generate", data=body) as response:
            await check_status(response)
            return Trace(sent, await read_arrivals(response.content.iter_any(), output_len, on_first_token))


async def read_arrivals(
    stream: AsyncIterable[bytes], output_len: int, on_first_token: Callable[[], object] = lambda: None
) -> list[tuple[float, int]]:
    arrivals = []
    received, finish_reason = 0, None
    async for lines in read_lines(stream):
        now = time.perf_counter()
        events = [line for line in lines if line.startswith(b"data:") and not line.startswith(b"data: [DONE]")]
        if events:  # Chunks that arrived together share a time, so only the last one is decoded.
            chunk = _Chunk.decode(memoryview(events[-1])[5:], "a /generate chunk")
            finish_reason = chunk.meta_info.finish_reason
            if chunk.meta_info.completion_tokens > received:
                if not received:
                    on_first_token()
                received = chunk.meta_info.completion_tokens
                arrivals.append((now, received))
    if received != output_len:
        raise CommandError(f"a request ended after {received} of {output_len} tokens; finish_reason: {finish_reason}")
    return arrivals
