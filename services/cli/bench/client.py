"""Streams `/generate` requests and notes when their tokens arrive."""

import itertools
import random
import time
from collections.abc import AsyncIterable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
import msgspec

from trunkline.cli.connection import ServerReply, check_status, read_lines
from trunkline.cli.errors import CommandError

T = TypeVar("T")


@dataclass
class Trace:
    """One request's timeline."""

    sent: float
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # The time, and the output tokens received by then.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_ids: list[int] | None = None  # Collected only if it starts as a list.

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
    decode_selected_entries: float = 0
    decode_missed_entries: float = 0


class _Schedulers(msgspec.Struct):
    internal_states: list[DecodeCounts] = []


class ServerDescription(msgspec.Struct):
    """What a result records about the server. None where the server does not say."""

    version: str | None = None
    device_name: str | None = None
    model_path: str | None = None
    tp_size: int | None = None
    kv_cache_dtype: str | None = None
    context_length: int | None = None
    max_total_num_tokens: int | None = None


class _MetaInfo(msgspec.Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reason: Any = None


class _Chunk(ServerReply):
    """Only the running totals are decoded: they are the same in cumulative and incremental streams, and cheap."""

    meta_info: _MetaInfo = msgspec.field(default_factory=_MetaInfo)


class _ChunkWithIds(_Chunk):
    output_ids: list[int] = msgspec.field(default_factory=list)


@dataclass(frozen=True)
class PreparedRequest:
    """Encoded before the clock starts, since that takes milliseconds for a long prompt."""

    body: bytes
    output_len: int


class Client:
    def __init__(
        self, session: aiohttp.ClientSession, vocab_size: int, extra_fields: dict[str, Any], loras: Sequence[str] = ()
    ) -> None:
        self._loras = itertools.cycle(loras)
        self._session, self._extra_fields = session, extra_fields
        self._vocabulary = range(vocab_size)

    def random_ids(self, count: int) -> list[int]:
        """Text that no server has seen, so that a prefix cache helps only where a workload repeats it."""
        return random.choices(self._vocabulary, k=count)

    def prepare(self, prompt: list[int], output_len: int) -> PreparedRequest:
        return self.prepare_fields({"input_ids": prompt}, output_len)

    def prepare_fields(self, prompt: dict[str, Any], output_len: int) -> PreparedRequest:
        sampling = {"max_new_tokens": output_len, "temperature": 1.0, "ignore_eos": True}
        body = prompt | {"sampling_params": {}, "stream": True} | self._extra_fields
        if lora := next(self._loras, None):
            body["lora_path"] = lora
        if isinstance(given := body["sampling_params"], dict):  # The server refuses anything else.
            body["sampling_params"] = sampling | given
        return PreparedRequest(msgspec.json.encode(body), output_len)

    async def generate(
        self, request: PreparedRequest, on_first_token: Callable[[], object] = lambda: None, *, keep_ids: bool = False
    ) -> Trace:
        trace = Trace(time.perf_counter(), output_ids=[] if keep_ids else None)
        async with self._session.post("generate", data=request.body) as response:
            await check_status(response)
            await read_stream(response.content.iter_any(), trace, request.output_len, on_first_token)
        return trace

    async def decode_counts(self) -> DecodeCounts:
        states = (await self._server_info(_Schedulers)).internal_states
        return DecodeCounts(*map(sum, zip(*map(msgspec.structs.astuple, states), strict=True)))

    async def describe_server(self) -> ServerDescription:
        return await self._server_info(ServerDescription)

    async def _server_info(self, part: type[T]) -> T:
        query = {"model": str(name)} if (name := self._extra_fields.get("model")) else {}
        async with self._session.get("server_info", params=query) as response:
            body = await response.read()
        try:
            return msgspec.json.decode(body, type=part)
        except msgspec.DecodeError:
            return part()


async def read_stream(
    stream: AsyncIterable[bytes], trace: Trace, output_len: int, on_first_token: Callable[[], object] = lambda: None
) -> None:
    totals = _MetaInfo()
    async for lines in read_lines(stream):
        now, received = time.perf_counter(), totals.completion_tokens
        events = [line[5:] for line in lines if line.startswith(b"data:") and not line.startswith(b"data: [DONE]")]
        if trace.output_ids is not None:
            for event in events:
                chunk = _ChunkWithIds.decode(event, "a /generate chunk")
                totals = chunk.meta_info
                # A chunk's ids end at the running total, whether the stream is cumulative or incremental.
                trace.output_ids[totals.completion_tokens - len(chunk.output_ids) :] = chunk.output_ids
        elif events:  # Chunks that arrived together share a time, so only the last one is decoded.
            totals = _Chunk.decode(events[-1], "a /generate chunk").meta_info
        if totals.completion_tokens > received:
            if not received:
                on_first_token()
            trace.arrivals.append((now, totals.completion_tokens))
    if (received := trace.arrivals[-1][1] if trace.arrivals else 0) != output_len:
        raise CommandError(
            f"a request ended after {received} of {output_len} tokens; finish_reason: {totals.finish_reason}"
        )
    trace.prompt_tokens, trace.cached_tokens = totals.prompt_tokens, totals.cached_tokens
