"""Spreads calls over the tokenizers. When one is lost, retries its calls, except those that may have killed it."""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from google.protobuf.message import Message

from trunkline.common.images import in_pieces
from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.rpc.tokenizer_pb2_grpc import TokenizerStub
from trunkline.router.errors import UnavailableError
from trunkline.router.fleet.members import Member, MemberLostError, await_reply

_LARGE_BYTES = 4096
# For each method, and for small and large requests separately. The rest wait here, so health checks are not delayed.
_CALLS_IN_FLIGHT = 256

_Start = Callable[[TokenizerStub], Any]  # Returns a call, or a task that reads one, which can be awaited or cancelled.

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Call:
    size: int
    losses: int = 0  # Tokenizers that were lost while they had it.
    is_suspect: bool = False


class TokenizerClient:
    """Calls the least busy tokenizer.

    Nothing says which call killed or exhausted a tokenizer. The likeliest are its largest and its oldest large call, so
    those are not retried. Any other is retried until it has been in flight at a second loss.
    """

    def __init__(self, tokenizers: Callable[[], Awaitable[list[Member]]], max_failovers: int) -> None:
        self._tokenizers = tokenizers
        self._max_failovers = max_failovers
        self._slots: dict[tuple[str, bool], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CALLS_IN_FLIGHT)
        )
        self._in_flight: WeakKeyDictionary[Member, list[_Call]] = WeakKeyDictionary()  # Oldest first.

    async def encode(self, request: pb.EncodeRequest) -> Sequence[pb.EncodedPrompt]:
        return (await self._call("Encode", request)).prompts

    async def decode(self, ids: list[bytes], skip_special_tokens: bool) -> Sequence[str]:
        return (await self._call("Decode", pb.DecodeRequest(ids=ids, skip_special_tokens=skip_special_tokens))).texts

    async def fetch_image(self, url: str) -> list[bytes]:
        """The pieces of the file's base64."""

        async def fetch(stub: TokenizerStub) -> list[bytes]:
            return [message.base64 async for message in stub.FetchImage(pb.FetchImageRequest(url=url))]

        return await self._retried("FetchImage", 0, lambda stub: asyncio.create_task(fetch(stub)))

    async def decode_image(self, base64: bytes, **fields: Any) -> tuple[pb.DecodedImage, list[bytes]]:
        """The first message of the reply, and the pieces of the pixels."""

        async def decode(stub: TokenizerStub) -> tuple[pb.DecodedImage, list[bytes]]:
            replies = aiter(
                stub.DecodeImage(pb.DecodeImageRequest(base64=each, **fields) for each in in_pieces(base64))
            )
            return await anext(replies), [message.pixels async for message in replies]

        size = 0 if fields.get("rows") else len(base64)  # A file that was decoded before is not blamed for a death.
        return await self._retried("DecodeImage", size, lambda stub: asyncio.create_task(decode(stub)))

    async def plan_output(self, constraints: pb.Demands) -> pb.OutputPlan:
        return await self._call("PlanOutput", constraints)

    async def _call(self, method: str, request: Message) -> Any:
        return await self._retried(method, request.ByteSize(), lambda stub: getattr(stub, method)(request))

    async def _retried(self, method: str, size: int, start: _Start) -> Any:
        call, failovers_left = _Call(size), self._max_failovers
        async with self._slots[method, call.size >= _LARGE_BYTES]:
            while True:
                tokenizers = await self._tokenizers()
                tokenizer = min(random.sample(tokenizers, len(tokenizers)), key=lambda member: len(member.calls))
                try:
                    return await self._attempt(tokenizer, call, start)
                except MemberLostError as error:
                    if call.is_suspect or call.losses > 1:
                        logger.warning("A request of %d bytes lost %s, and is not tried again", call.size, tokenizer.id)
                        message = f"{error.message}; the request may be the cause, and is not tried again"
                        raise UnavailableError(message) from error
                    if (failovers_left := failovers_left - 1) < 0:
                        raise

    async def _attempt(self, tokenizer: Member, call: _Call, start: _Start) -> Any:
        peers = self._in_flight.setdefault(tokenizer, [])
        if tokenizer.is_connected:  # Otherwise it died before this call.
            peers.append(call)
        try:
            return await await_reply(tokenizer, lambda: start(tokenizer.stubs.tokenizer))
        except MemberLostError:
            if not tokenizer.lease.draining:
                _blame(peers)
            raise
        finally:
            if call in peers:
                peers.remove(call)


def _blame(calls: list[_Call]) -> None:
    """Marks the likely causes of a tokenizer's death. Empties the list, so that one death is counted once."""
    if large := [call for call in calls if call.size >= _LARGE_BYTES]:
        large[0].is_suspect = max(large, key=lambda call: call.size).is_suspect = True
    for call in calls:
        call.losses += 1
    calls.clear()
