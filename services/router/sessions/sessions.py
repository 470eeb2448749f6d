"""A session stores token ids and image files, in the format that docs/redis.md describes.

Workers know nothing of sessions: a turn finds its history in the prefix cache, or prefills it again.
"""

import asyncio
import bisect
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple, NoReturn

import msgspec

from trunkline.common.images import PromptImage
from trunkline.common.settings import Settings
from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.router.errors import RequestError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pool_store import Prefixes
from trunkline.router.fleet.version import ModelVersion, same_vocabulary
from trunkline.router.images.types import Tokens
from trunkline.router.log.sample import Sample
from trunkline.router.records.store import FIELD_OVERHEAD_BYTES, STAMP, Budget, Record, RecordStore
from trunkline.router.requests import limits
from trunkline.router.requests.types import GenerationRequest, SessionTurn, new_id

_FORMAT_VERSION = b"1"
_VERSION_WITH_IMAGES = b"2"  # A router that knows no images must not take their tokens for text.
_IMAGE = b"image:"
_VERSION = b"version"
_OPTIONS = b"options"
_LATEST = b"latest"
_VOCABULARY = b"vocabulary"
_LOCK_SECONDS = 9  # A streaming session is free again this long after its router dies.
_SAVING_LOCK_SECONDS = 60  # Longer, so that a save whose reply is lost can be undone before another turn reads it.
_LOCK_WAIT_SECONDS = 0.5  # A client's retry may arrive just before its failed turn has unlocked the session.


class _Options(msgspec.Struct):
    streaming: bool
    timeout: float


class _StoredTurn(msgspec.Struct, omit_defaults=True):
    """The first `kept` tokens of the parent's prompt and output, and then `ids`."""

    parent: str | None
    kept: int
    ids: bytes
    prompt_length: int
    images: list[PromptImage] = []  # Those in `ids`, at their positions in the whole prompt.


class _Found(NamedTuple):
    name: str
    record: Record  # Empty if the session is not open. The name is then the one that it would get.
    vocabulary: str


class Turn:
    """A request in a session. In a streaming session it holds a lock, which is a record of its own."""

    def __init__(self, store: RecordStore, name: str, record: Record) -> None:
        self.history = Tokens()
        self._store = store
        self._name = name
        self._stamp = record.get(STAMP, b"")
        self._options = msgspec.msgpack.decode(record[_OPTIONS], type=_Options)
        self._parent: str | None = None
        self._session_bytes = 0
        self._image_bytes: dict[bytes, int] = {}  # By the field of each stored file.
        self._lock_name = f"{name}:busy:{self._stamp.decode()}"
        self._lock_stamp = new_id().encode()
        self._lock_seconds = 0  # Nonzero while the lock is held.
        self._shared_prompts: dict[int, str] = {}  # By the index of the prompt's first sample.
        self._shares_prompts = False
        self._unsaved: list[Sample] = []
        self._saving = asyncio.Lock()
        self._save_error: RequestError | None = None

    async def begin(self, request: GenerationRequest, asked: SessionTurn, record: Record) -> None:
        self._parent, self._shares_prompts = asked.parent, request.n > 1
        if self._options.streaming:
            _check_streaming(request, asked)
            record = await self._lock()
            self._parent = _latest(record)
        turns = [stored for field, stored in record.items() if field.startswith(_field(""))]
        self._session_bytes = sum(map(len, turns))
        self._image_bytes = {field: len(stored) for field, stored in record.items() if field.startswith(_IMAGE)}
        if len(turns) >= limits.SESSION_TURNS:
            raise RequestError(f"session_params.id names a session with the limit of {limits.SESSION_TURNS} turns")
        if any(prompt.id and _field(prompt.id) in record for prompt in request.prompts):
            raise RequestError("rid is that of an earlier turn of this session")
        self.history = _history(record, self._parent, asked)

    async def check_room(self, samples: list[Sample]) -> None:
        """Refuses a turn before it runs if even its prompts would not fit."""
        size = sum(max(0, len(each.prompt.ids) - len(self.history.ids)) for each in samples if each.sample_index == 0)
        self._check_session_size(size)
        files = self._new_files(samples)
        spare_bytes = (
            size + sum(map(len, [*files, *files.values()])) + FIELD_OVERHEAD_BYTES * (len(samples) + len(files))
        )
        await self._store.write(self._name, self._stamp, {}, self._options.timeout, spare_bytes=spare_bytes)

    async def save(self, sample: Sample) -> None:
        """Adds a finished sample to the session. Those that finish during one write share the next."""
        self._unsaved.append(sample)
        async with self._saving:
            samples, self._unsaved = self._unsaved, []
            if samples and not self._save_error:
                try:
                    await self._write(samples)
                except RequestError as error:
                    self._save_error = error
            if self._save_error:
                raise RequestError(self._save_error.message, self._save_error.status)

    async def unlock(self) -> None:
        if self._lock_seconds:
            async with self._saving:
                self._lock_seconds = 0
            await self._store.release(self._lock_name, self._lock_stamp)

    async def keep_alive(self) -> NoReturn:
        while True:
            with contextlib.suppress(RequestError):
                await self._store.write(self._name, self._stamp, {}, self._options.timeout)
                if self._lock_seconds:
                    await self._renew_lock()
            await asyncio.sleep(min(self._options.timeout, _LOCK_SECONDS) / 3)

    async def _lock(self) -> Record:
        """Takes the lock, and returns the session as it is then."""
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not await self._store.write(self._lock_name, self._lock_stamp, {}, _LOCK_SECONDS, is_new=True):
            if time.monotonic() > deadline:
                raise RequestError("session_params.id names a streaming session that is running another request")
            await asyncio.sleep(_LOCK_WAIT_SECONDS / 10)
        self._lock_seconds = self._lock_seconds or _LOCK_SECONDS
        return await self._store.read(self._name)

    async def _renew_lock(self) -> bool:
        return await self._store.write(self._lock_name, self._lock_stamp, {}, self._lock_seconds)

    async def _write(self, samples: list[Sample]) -> None:
        fields: Record = {}
        for sample in samples:
            fields |= self._fields_of(sample)
        self._check_session_size(size := sum(map(len, fields.values())))
        self._session_bytes += size
        if files := self._new_files(samples):
            fields |= files | {_VERSION: _VERSION_WITH_IMAGES}
            self._image_bytes |= {field: len(file) for field, file in files.items()}
        if self._options.streaming:
            if not self._lock_seconds:  # The client has gone, and another turn may have begun.
                return
            self._lock_seconds = _SAVING_LOCK_SECONDS
            if not await self._renew_lock():  # It expired while the store was unreachable.
                record = await self._lock()
                if record.get(STAMP, b"") == self._stamp and record and _latest(record) != self._parent:
                    raise RequestError("another turn of this streaming session ended first, so this one is lost", 409)
            fields[_LATEST] = samples[-1].id.encode()
        await self._store.write(self._name, self._stamp, fields, self._options.timeout)

    def _fields_of(self, sample: Sample) -> Record:
        """A prompt with several samples is stored once, as a turn with no output that is the parent of each."""
        prompt, fields = sample.prompt, {}
        parent, kept = self._parent, min(len(self.history.ids), len(prompt.ids))
        images = [image for image in prompt.images if image.start * ID_BYTES >= kept]
        if self._shares_prompts:
            if (first := sample.index - sample.sample_index) not in self._shared_prompts:
                self._shared_prompts[first] = new_id()
                fields[self._shared_prompts[first]] = _StoredTurn(
                    parent, kept // ID_BYTES, prompt.ids[kept:], prompt.length, images
                )
            parent, kept, images = self._shared_prompts[first], len(prompt.ids), []
        ids = prompt.ids[kept:] + pack_ids(sample.output_ids)
        fields[sample.id] = _StoredTurn(parent, kept // ID_BYTES, ids, prompt.length, images)
        return {_field(turn_id): msgspec.msgpack.encode(turn) for turn_id, turn in fields.items()}

    def _new_files(self, samples: list[Sample]) -> Record:
        """The fields for the samples' images that the session does not have yet."""
        files = {_IMAGE + key.hex().encode(): file for each in samples for key, file in each.prompt.image_files.items()}
        new = {field: file for field, file in files.items() if field not in self._image_bytes}
        if sum(self._image_bytes.values()) + sum(map(len, new.values())) > limits.IMAGE_BYTES:
            raise RequestError(
                f"this turn would take its session past the limit of {limits.IMAGE_BYTES} bytes of images"
            )
        return new

    def _check_session_size(self, more_bytes: int) -> None:
        if self._session_bytes + more_bytes > limits.SESSION_TOKENS * ID_BYTES:
            raise RequestError(f"this turn would take its session past the limit of {limits.SESSION_TOKENS} tokens")


def session_budget(settings: Settings) -> Budget:
    message = "sessions have used up --max-sessions-mib; close some, or wait for them to time out"
    return Budget("session", settings.max_sessions_mib * 2**20, message)


class Sessions:
    def __init__(self, store: RecordStore, prefixes: Callable[[ModelPool], Awaitable[Prefixes]]) -> None:
        self._store = store
        self._prefixes = prefixes

    async def open(self, pool: ModelPool, session_id: str, streaming: bool, timeout: float) -> None:
        fields = {_VERSION: _FORMAT_VERSION, _OPTIONS: msgspec.msgpack.encode(_Options(streaming, timeout))}
        name, record, _ = await self._find(pool, session_id)
        fields[_VOCABULARY] = pool.choose_version(session_id).vocabulary.encode()
        if record or not await self._store.write(name, new_id().encode(), fields, timeout, is_new=True):
            raise RequestError("session_id names a session that is already open")

    async def close(self, pool: ModelPool, session_id: str) -> None:
        for name in await self._names(pool, session_id):
            await self._store.delete(name)

    async def vocabulary(self, pool: ModelPool, session_id: str) -> str:
        return (await self._find(pool, session_id)).vocabulary

    @contextlib.asynccontextmanager
    async def turn(
        self, request: GenerationRequest, pool: ModelPool, version: ModelVersion
    ) -> AsyncIterator[Turn | None]:
        if request.session is None:
            yield None
            return
        name, record, vocabulary = await self._find(pool, request.session.id)
        if not record:
            raise RequestError("session_params.id names no open session; it may have been closed, or timed out")
        if record.get(_VERSION) not in (_FORMAT_VERSION, _VERSION_WITH_IMAGES):
            raise RequestError("session_params.id names a session in a newer format than this router reads", 409)
        if not same_vocabulary(vocabulary, version.vocabulary):
            message = "session_params.id names a session whose tokenizer the model no longer has; open a new session"
            raise RequestError(message, 409)
        turn = Turn(self._store, name, record)
        keeping_alive = asyncio.create_task(turn.keep_alive())
        try:
            await turn.begin(request, request.session, record)
            del record
            yield turn
        finally:
            keeping_alive.cancel()
            await turn.unlock()

    async def _find(self, pool: ModelPool, session_id: str) -> _Found:
        names = await self._names(pool, session_id)
        for name, vocabulary in names.items():
            if record := await self._store.read(name):
                return _Found(name, record, record[_VOCABULARY].decode() if _VOCABULARY in record else vocabulary)
        return _Found(next(iter(names)), {}, "")

    async def _names(self, pool: ModelPool, session_id: str) -> dict[str, str]:
        """Each name that the session may have, with the vocabulary of its prefix."""
        digest = hashlib.sha256(session_id.encode()).hexdigest()
        return {f"{prefix}:{digest}": vocabulary for prefix, vocabulary in (await self._prefixes(pool)).items()}


def _latest(record: Record) -> str | None:
    return record[_LATEST].decode() if _LATEST in record else None


def _field(request_id: str) -> bytes:
    return b"turn:" + request_id.encode()


def _check_streaming(request: GenerationRequest, asked: SessionTurn) -> None:
    if asked.drops_output:
        raise RequestError("session_params.drop_previous_output cannot be used in a streaming session")
    if asked.offset > 0:
        raise RequestError("session_params.offset cannot be positive in a streaming session")
    if len(request.prompts) * request.n > 1:
        raise RequestError("a streaming session takes one prompt at a time, with n of 1")


def _history(record: Record, parent: str | None, asked: SessionTurn) -> Tokens:
    turns = []
    while parent is not None:
        if (stored := record.pop(_field(parent), None)) is None:
            raise RequestError("session_params.rid names no finished turn of this session")
        turns.append(msgspec.msgpack.decode(stored, type=_StoredTurn))
        parent = turns[-1].parent
    history, images = bytearray(), list[PromptImage]()
    for turn in reversed(turns):
        history[turn.kept * ID_BYTES :] = turn.ids
        images[bisect.bisect_left(images, turn.kept, key=lambda image: image.start) :] = turn.images
    if turns and asked.drops_output:
        del history[turns[0].prompt_length * ID_BYTES :]
    files = {image.digest: record[_IMAGE + image.digest.hex().encode()] for image in images}
    whole = Tokens(bytes(history), tuple(images), files)
    kept = whole.cut(0, end := slice(asked.offset or None).indices(whole.length)[1])
    if kept.length < end:
        raise RequestError("session_params.offset would cut the history inside an image")
    return kept
