"""Aborts that do not find their request here: it may be on another router, or still on the way."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal, NoReturn

import msgspec
from redis.asyncio import Redis
from redis.asyncio.client import PubSub

from trunkline.common.fleet.store import ABORTS_CHANNEL, STORE_ERRORS, Outages
from trunkline.router.errors import UnavailableError

_EARLY_ABORT_SECONDS = 30
_EARLY_ABORTS = 65_536
_PING_SECONDS = 5
_RETRY_SECONDS = 0.25


class EarlyAborts:
    def __init__(self) -> None:
        self._deadlines: OrderedDict[str, float] = OrderedDict()

    def add(self, request_id: str) -> None:
        self._deadlines[request_id] = time.monotonic() + _EARLY_ABORT_SECONDS
        self._deadlines.move_to_end(request_id)
        if len(self._deadlines) > _EARLY_ABORTS:
            self._deadlines.popitem(last=False)

    def claim(self, request_id: str) -> bool:
        return self._deadlines.pop(request_id, 0) > time.monotonic()


class Notice(msgspec.Struct):
    kind: Literal["abort", "abort_all", "found"]  # `found`: the abort has met its request, and can be forgotten.
    request_id: str = ""
    model: str = ""
    sender: str = ""


class AbortChannel:
    """Carries notices among the routers of one model."""

    def __init__(self, redis: Redis | None, router_id: str, model_fingerprint: Callable[[], str]) -> None:
        self._redis = redis
        self._router_id = router_id
        self._model_fingerprint = model_fingerprint
        self._sending: set[asyncio.Task[None]] = set()

    async def send(self, notice: Notice) -> None:
        if self._redis:
            notice.model, notice.sender = self._model_fingerprint(), self._router_id
            try:
                await self._redis.publish(ABORTS_CHANNEL, msgspec.json.encode(notice))
            except STORE_ERRORS as error:
                raise UnavailableError("Redis does not answer, so only this router has heard the abort") from error

    def send_found(self, request_id: str) -> None:
        async def send() -> None:
            with contextlib.suppress(UnavailableError):
                await self.send(Notice("found", request_id))

        self._sending.add(task := asyncio.create_task(send()))
        task.add_done_callback(self._sending.discard)

    async def listen(self, obey: Callable[[Notice], None]) -> NoReturn:
        assert self._redis is not None
        outages = Outages("listen for aborts")
        while True:
            with outages.tolerated():
                async with self._redis.pubsub() as channel:
                    await channel.subscribe(ABORTS_CHANNEL)
                    outages.note_success()
                    await self._hear_all(channel, obey)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _hear_all(self, channel: PubSub, obey: Callable[[Notice], None]) -> None:
        """Returns when a ping goes unanswered."""
        while True:
            if not (message := await channel.get_message(timeout=_PING_SECONDS)):
                await channel.ping()
                if not (message := await channel.get_message(timeout=_PING_SECONDS)):
                    return
            if message["type"] == "message":
                self._hear(message["data"], obey)

    def _hear(self, data: bytes, obey: Callable[[Notice], None]) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            notice = msgspec.json.decode(data, type=Notice)
            if notice.sender != self._router_id and notice.model == self._model_fingerprint():
                obey(notice)
