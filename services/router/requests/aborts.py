"""Aborts of requests that are not running here: on another router, finished, being tokenized, or not yet arrived."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NoReturn

import msgspec
from cachetools import TTLCache
from redis.asyncio import Redis

from trunkline.common.fleet.store import ABORTS_CHANNEL, STORE_ERRORS, Outages
from trunkline.router.errors import UnavailableError
from trunkline.router.requests.types import new_id

_EARLY_ABORT_SECONDS = 30
_EARLY_ABORTS = 65_536
_FINISHED_IDS = 131_072  # At least this many are remembered, and at most twice as many.
_ANSWER_SECONDS = 2
_PING_SECONDS = 5
_RETRY_SECONDS = 0.25

NoticeKind = Literal["abort", "early_abort", "found", "abort_all", "answer"]


class RequestIds:
    """The request ids that this router has seen, and the aborts that wait for a request to start."""

    def __init__(self) -> None:
        self.open: Counter[str] = Counter()
        self._aborted: set[str] = set()  # Among the open ones.
        self._finished: set[int] = set()  # Hashes, since an id may be long.
        self._finished_earlier: set[int] = set()
        self._early_aborts: TTLCache[str, bool] = TTLCache(_EARLY_ABORTS, _EARLY_ABORT_SECONDS)

    @contextlib.contextmanager
    def opened(self, ids: set[str]) -> Iterator[list[str]]:
        """Tracks a request's ids until it ends. Yields those that were aborted before it arrived."""
        early = [each for each in ids if self._early_aborts.pop(each, False)]
        self.open.update(ids)
        self._aborted.update(early)
        try:
            yield early
        finally:
            if len(self._finished) >= _FINISHED_IDS:
                self._finished_earlier, self._finished = self._finished, set()
            self._finished.update(map(hash, ids))
            for each in ids:
                if others := self.open.pop(each) - 1:
                    self.open[each] = others
                else:
                    self._aborted.discard(each)

    def abort(self, request_id: str) -> bool:
        """Marks an open request as aborted. False if none has this id."""
        if request_id in self.open:
            self._aborted.add(request_id)
        return request_id in self.open

    def is_aborted(self, request_id: str) -> bool:
        return request_id in self._aborted

    def has_finished(self, request_id: str) -> bool:
        return hash(request_id) in self._finished or hash(request_id) in self._finished_earlier

    def abort_on_arrival(self, request_id: str) -> None:
        self._early_aborts[request_id] = True

    def forget_abort(self, request_id: str) -> None:
        self._early_aborts.pop(request_id, None)


class Notice(msgspec.Struct):
    """A message among routers.

    `abort` ends a request that is open. `early_abort` also ends one that arrives soon, until `found` withdraws it.
    Every router replies to each notice with an `answer`.
    """

    kind: NoticeKind
    request_id: str = ""
    pool_keys: list[str] = []  # The `ModelPoolState.keys` of the models that it is for.
    sender: str = ""
    id: str = ""  # An answer repeats it.
    is_known: bool = False  # In an answer: the router has the request, or has finished it.


class AbortChannel:
    """Carries notices among routers."""

    def __init__(self, redis: Redis | None, router_id: str) -> None:
        self._redis = redis
        self._router_id = router_id
        self._answers: dict[str, asyncio.Queue[bool]] = {}

    async def broadcast(self, notice: Notice) -> bool:
        """Returns whether another router knows the request. One that does not answer counts as knowing it.

        It returns once the others have acted, so that the notice cannot hit a request that the client sends afterwards.
        """
        if not self._redis:
            return False
        notice.sender, notice.id = self._router_id, new_id()
        answers = self._answers[notice.id] = asyncio.Queue()
        try:
            listeners = await self._redis.publish(ABORTS_CHANNEL, msgspec.json.encode(notice))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    return True in [await answers.get() for _ in range(listeners)]
            return True
        except STORE_ERRORS as error:
            raise UnavailableError("Redis does not answer, so only this router has heard the abort") from error
        finally:
            del self._answers[notice.id]

    async def listen(self, handle: Callable[[Notice], bool]) -> NoReturn:
        """`handle` acts on another router's notice, and says whether this router knows the request."""
        outages = Outages("listen for aborts")
        await outages.repeat(lambda: self._receive_all(handle, outages.note_success), _RETRY_SECONDS)

    async def _receive_all(self, handle: Callable[[Notice], bool], on_subscribed: Callable[[], None]) -> None:
        """Returns when a ping goes unanswered."""
        assert self._redis is not None
        async with self._redis.pubsub() as channel:
            await channel.subscribe(ABORTS_CHANNEL)
            on_subscribed()
            while True:
                if not (message := await channel.get_message(timeout=_PING_SECONDS)):
                    await channel.ping()
                    if not (message := await channel.get_message(timeout=_PING_SECONDS)):
                        return
                if message["type"] == "message":
                    with contextlib.suppress(msgspec.DecodeError):
                        await self._receive(msgspec.json.decode(message["data"], type=Notice), handle)

    async def _receive(self, notice: Notice, handle: Callable[[Notice], bool]) -> None:
        assert self._redis is not None
        if notice.kind != "answer" and notice.sender != self._router_id:
            answer = Notice("answer", id=notice.id, is_known=handle(notice))
            await self._redis.publish(ABORTS_CHANNEL, msgspec.json.encode(answer))
        elif answers := self._answers.get(notice.id):  # The sender's own copy counts as its answer.
            answers.put_nowait(notice.is_known)
