"""Spreads calls over the tokenizers. When one is lost, retries its calls, except those that may have killed it."""

import asyncio
import logging
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import grpc
from google.protobuf.message import Message

from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.rpc.tokenizer_pb2_grpc import TokenizerStub
from trunkline.router.errors import UnavailableError
from trunkline.router.fleet.members import Member, MemberLostError, await_reply

_LARGE_BYTES = 4096
# For each method, and for small and large requests separately. The rest wait here, so health checks are not delayed.
_CALLS_IN_FLIGHT = 256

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

    async def fetch_image(self, url: str) -> bytes:
        return (await self._call("FetchImage", pb.FetchImageRequest(url=url))).base64

    async def decode_image(self, request: pb.DecodeImageRequest) -> tuple[pb.DecodedImage, list[bytes]]:
        """The first message, and the pieces of the pixels."""
        return await self._call("DecodeImage", request)

    async def plan_output(self, constraints: pb.Demands) -> pb.OutputPlan:
        return await self._call("PlanOutput", constraints)

    async def _call(self, method: str, request: Message) -> Any:
        call, failovers_left = _Call(request.ByteSize()), self._max_failovers
        async with self._slots[method, call.size >= _LARGE_BYTES]:
            while True:
                tokenizers = await self._tokenizers()
                tokenizer = min(random.sample(tokenizers, len(tokenizers)), key=lambda member: len(member.calls))
                try:
                    return await self._attempt(tokenizer, call, method, request)
                except MemberLostError as error:
                    if call.is_suspect or call.losses > 1:
                        logger.warning("A request of %d bytes lost %s, and is not tried again", call.size, tokenizer.id)
                        message = f"{error.message}; the request may be the cause, and is not tried again"
                        raise UnavailableError(message) from error
                    if (failovers_left := failovers_left - 1) < 0:
                        raise

    async def _attempt(self, tokenizer: Member, call: _Call, method: str, request: Message) -> Any:
        peers = self._in_flight.setdefault(tokenizer, [])
        if tokenizer.channel.get_state() == grpc.ChannelConnectivity.READY:  # Otherwise it died before this call.
            peers.append(call)
        try:
            reply = getattr(TokenizerStub(tokenizer.channel), method)(request)
            if method == "DecodeImage":  # A stream. Cancelling the task cancels it.
                reply = asyncio.create_task(_read_image(reply))
            return await await_reply(tokenizer, reply)
        except MemberLostError:
            if not tokenizer.lease.draining:
                _blame(peers)
            raise
        finally:
            if call in peers:
                peers.remove(call)


async def _read_image(call: Any) -> tuple[pb.DecodedImage, list[bytes]]:
    first = await call.read()
    pieces = []
    while (message := await call.read()) is not grpc.aio.EOF:
        pieces.append(message.pixels)
    return first, pieces


def _blame(calls: list[_Call]) -> None:
    """Marks the likely causes of a tokenizer's death. Empties the list, so that one death is counted once."""
    if large := [call for call in calls if call.size >= _LARGE_BYTES]:
        large[0].is_suspect = max(large, key=lambda call: call.size).is_suspect = True
    for call in calls:
        call.losses += 1
    calls.clear()
