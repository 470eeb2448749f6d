"""Sessions are token logs. No worker knows of them: a turn finds its history in the cache, or computes it again.

Routers of different releases share the stored records, whose format docs/fleet.md describes.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator
from typing import NoReturn

import msgspec

from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.router.errors import RequestError
from trunkline.router.log.sample import Sample
from trunkline.router.requests import limits
from trunkline.router.requests.types import GenerationRequest, Model, SessionTurn, new_id
from trunkline.router.sessions.store import STAMP, Fields, SessionStore

_FORMAT_VERSION = 1
_VERSION = b"version"
_OPTIONS = b"options"
_LATEST = b"latest"
_CLAIM_SECONDS = 9  # A streaming session is free again this long after its router dies.


class _Options(msgspec.Struct):
    streaming: bool
    timeout: float


class _StoredTurn(msgspec.Struct):
    """The first `kept` tokens of the parent's prompt and output, and then `ids`."""

    parent: str | None
    kept: int
    ids: bytes
    prompt_length: int


class Turn:
    """A request in a session."""

    def __init__(self, store: SessionStore, name: str, record: Fields) -> None:
        self.history = b""
        self._store = store
        self._name = name
        self._stamp = record.get(STAMP, b"")
        self._claim = f"{name}:busy:{self._stamp.decode()}"
        self._options = msgspec.msgpack.decode(record[_OPTIONS], type=_Options)
        self._parent: str | None = None
        self._has_claim = False

    async def begin(self, request: GenerationRequest, asked: SessionTurn, record: Fields) -> None:
        self._parent = asked.parent
        if self._options.streaming:
            _check_streaming(request, asked)
            self._has_claim = await self._store.write(self._claim, self._stamp, {}, _CLAIM_SECONDS, is_new=True)
            if not self._has_claim:
                raise RequestError("session_params.id names a streaming session that is running another request")
            record = await self._store.read(self._name)
            self._parent = record[_LATEST].decode() if _LATEST in record else None
        _check_room(record, request)
        self.history = _history(record, self._parent, asked)

    async def end(self, sample: Sample | None) -> None:
        """Adds the sample, if there is one, and lets the next turn in."""
        try:
            if sample:
                kept = min(len(self.history), len(sample.prompt.ids))
                ids = sample.prompt.ids[kept:] + pack_ids(sample.output_ids)
                stored = _StoredTurn(self._parent, kept // ID_BYTES, ids, sample.prompt.length)
                fields = {_field(sample.id): msgspec.msgpack.encode(stored), _LATEST: sample.id.encode()}
                await self._store.write(self._name, self._stamp, fields, self._options.timeout, is_new=False)
        finally:
            if self._has_claim:
                self._has_claim = False
                with contextlib.suppress(RequestError):
                    await self._store.delete(self._claim)

    async def keep_alive(self) -> NoReturn:
        while True:
            with contextlib.suppress(RequestError):
                await self._store.write(self._name, self._stamp, {}, self._options.timeout, is_new=False)
                if self._has_claim:
                    await self._store.write(self._claim, self._stamp, {}, _CLAIM_SECONDS, is_new=False)
            await asyncio.sleep(min(self._options.timeout, _CLAIM_SECONDS) / 3)


class Sessions:
    def __init__(self, store: SessionStore) -> None:
        self._store = store

    async def open(self, model: Model, session_id: str, streaming: bool, timeout: float) -> None:
        fields = {_VERSION: b"%d" % _FORMAT_VERSION, _OPTIONS: msgspec.msgpack.encode(_Options(streaming, timeout))}
        if not await self._store.write(_name(model, session_id), new_id().encode(), fields, timeout, is_new=True):
            raise RequestError("session_id names a session that is already open")

    async def close(self, model: Model, session_id: str) -> None:
        await self._store.delete(_name(model, session_id))

    @contextlib.asynccontextmanager
    async def turn(self, model: Model, request: GenerationRequest) -> AsyncIterator[Turn | None]:
        if request.session is None:
            yield None
            return
        name = _name(model, request.session.id)
        if not (record := await self._store.read(name)):
            raise RequestError("session_params.id names no open session; it may have been closed, or timed out")
        if record.get(_VERSION) != b"%d" % _FORMAT_VERSION:
            raise RequestError("session_params.id names a session in a newer format than this router reads", 409)
        turn = Turn(self._store, name, record)
        keeping_alive = asyncio.create_task(turn.keep_alive())
        try:
            await turn.begin(request, request.session, record)
            del record
            yield turn
        finally:
            keeping_alive.cancel()
            await turn.end(None)


def _name(model: Model, session_id: str) -> str:
    return f"{model.fingerprint}:{hashlib.sha256(session_id.encode()).hexdigest()}"


def _field(request_id: str) -> bytes:
    return b"turn:" + request_id.encode()


def _check_streaming(request: GenerationRequest, asked: SessionTurn) -> None:
    if asked.drops_output:
        raise RequestError("session_params.drop_previous_output cannot be used in a streaming session")
    if asked.offset > 0:
        raise RequestError("session_params.offset cannot be positive in a streaming session")
    if len(request.prompts) * request.n > 1:
        raise RequestError("a streaming session takes one prompt at a time, with n of 1")


def _check_room(record: Fields, request: GenerationRequest) -> None:
    turns = [stored for field, stored in record.items() if field.startswith(_field(""))]
    if len(turns) >= limits.SESSION_TURNS or sum(map(len, turns)) > limits.SESSION_TOKENS * ID_BYTES:
        raise RequestError(
            f"session_params.id names a session that has reached the limit of {limits.SESSION_TURNS} turns or "
            f"{limits.SESSION_TOKENS} tokens"
        )
    if any(prompt.id and _field(prompt.id) in record for prompt in request.prompts):
        raise RequestError("rid is that of an earlier turn of this session")


def _history(record: Fields, parent: str | None, asked: SessionTurn) -> bytes:
    turns = []
    while parent is not None:
        if (stored := record.pop(_field(parent), None)) is None:
            raise RequestError("session_params.rid names no finished turn of this session")
        turns.append(msgspec.msgpack.decode(stored, type=_StoredTurn))
        parent = turns[-1].parent
    history = bytearray()
    for turn in reversed(turns):
        history[turn.kept * ID_BYTES :] = turn.ids
    if turns and asked.drops_output:
        del history[turns[0].prompt_length * ID_BYTES :]
    return bytes(history[: asked.offset * ID_BYTES or None])
