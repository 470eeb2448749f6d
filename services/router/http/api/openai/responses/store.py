"""Stored responses, which every router of a fleet can read. docs/redis.md describes the records."""

import asyncio
import hashlib
import itertools
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError
from trunkline.router.http.api.images import is_image
from trunkline.router.http.body import parse_body
from trunkline.router.http.fields import Field, show
from trunkline.router.records.store import Budget, RecordStore
from trunkline.router.requests import limits

_FORMAT_VERSION = b"1"
_VERSION_WITH_IMAGES = b"2"
_STAMP = b"response"  # Ids are never reused, so records need no stamps of their own.
_ID = re.compile(r"[0-9a-f]{32}")
_ITEM_ID = re.compile(rf"[a-z]+_({_ID.pattern})_(\d{{1,9}})")
_BUDGET_SHARE = 8  # A response may fill at most an eighth of the budget, so that it cannot evict all the others.
_IMAGES_SHARE = 2  # And its images half of it. They are records of their own, which a conversation's turns share.
_CALLS_AT_ONCE = 8

Result = TypeVar("Result")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Holds the response's id, so that a reference to the item can be resolved without an index."""
    return f"{prefix}_{response_id}_{index}"


def response_budget(settings: Settings) -> Budget:
    message = "store cannot be true: the response does not fit in --max-stored-responses-mib"
    return Budget("response", settings.max_stored_responses_mib * 2**20, message, evicts=True)


class _ImagePlace(NamedTuple):
    """An image was at `input[item][key][part]`, and is in the record `name`."""

    item: int
    key: str
    part: int
    name: str


class StoredInput(NamedTuple):
    """A conversation as JSON, with a null for each image."""

    json: bytes
    places: list[_ImagePlace]
    images: dict[str, bytes]  # Each part's JSON, by its record's name.

    @classmethod
    def of(cls, items: list[Field], cache_salt: Field) -> "StoredInput":
        """Clients with different salts share no record, so a quick write tells none of them about another's images."""
        values, places, images, salt = [], [], {}, hashlib.sha256(cache_salt.as_json())
        for number, item in enumerate(items):
            values.append(value := dict(item.value))
            for key in (key for key in ("content", "output") if type(value.get(key)) is list):
                value[key] = parts = list(value[key])
                for index, part in enumerate(item[key].items(limits.MESSAGES)):
                    if is_image(part):
                        (digest := salt.copy()).update(text := part.as_json())
                        places.append(place := _ImagePlace(number, key, index, f"image:{digest.hexdigest()}"))
                        parts[index], images[place.name] = None, text
        return cls(Field(values, "input").as_json(), places, images)


class StoredItems(NamedTuple):
    """What a request refers to. It stays JSON until `resolve`, which runs off the event loop."""

    previous: dict[bytes, bytes]  # The record of the previous response, or empty.
    referenced: dict[int, msgspec.Raw]  # By the position of the reference in `input`.
    images: dict[str, bytes]  # Those of the previous response, as in `StoredInput`.

    def resolve(self, items: list[Field]) -> list[Field]:
        """The whole conversation: the previous response's input and output, then `items` with references replaced."""
        for position, item in self.referenced.items():
            items[position].value = msgspec.json.decode(item)
        if not self.previous:
            return items
        # Each turn adds to the stored input, so it has the limits of a body that holds the whole conversation.
        output = msgspec.json.decode(self.previous[b"response"], type=dict[str, msgspec.Raw])["output"]
        text = b'{"input":%b,"output":%b}' % (self.previous[b"input"], output)
        stored = parse_body(text, "", "the conversation of previous_response_id").value
        earlier = stored["input"] + stored["output"]
        parts = {name: msgspec.json.decode(part) for name, part in self.images.items()}
        for place in _places(self.previous):
            earlier[place.item][place.key][place.part] = parts[place.name]
        limits.check_total("items in input and earlier responses", len(earlier) + len(items), limits.MESSAGES)
        return [Field(item, f"previous_response_id[{index}]") for index, item in enumerate(earlier)] + items


class ResponseStore:
    """Each response is stored with its whole input, so it outlives the responses before it.

    Its output is also a small record of its own. A client that sends item references keeps only those records in use,
    and the large ones are evicted first.
    """

    def __init__(self, records: RecordStore, settings: Settings) -> None:
        self._records = records
        self._seconds = settings.stored_response_timeout
        self._budget_bytes = settings.max_stored_responses_mib * 2**20

    async def save(self, response: dict[str, Any], input: StoredInput) -> None:
        name, output = response["id"], msgspec.json.encode(response["output"])
        whole = {b"response": msgspec.json.encode(response), b"input": input.json}
        if input.places:
            whole |= {b"images": msgspec.json.encode(input.places), b"version": _VERSION_WITH_IMAGES}
        self._check_size("the response and its input", [output, *whole.values()], _BUDGET_SHARE)
        # A repeated image counts each time, since a request that continues the conversation holds it each time.
        self._check_size("the images of its input", (input.images[each.name] for each in input.places), _IMAGES_SHARE)
        # Those that are there are renewed first, so that the new ones do not evict them.
        missing = [key async for key, exists in _in_batches(self._renew, input.images) if not exists]
        records = {key: {b"part": input.images[key]} for key in missing}
        # The output goes last: without the large record, a failure leaves nothing that the client could find.
        for key, fields in (records | {name: whole, f"{name}:output": {b"output": output}}).items():
            await self._records.write(key, _STAMP, {b"version": _FORMAT_VERSION} | fields, self._seconds, is_new=True)

    async def get(self, response_id: str) -> bytes:
        if not (record := await self._read(response_id)):
            raise _not_found("the path", response_id, 404)
        return record[b"response"]

    async def delete(self, response_id: str) -> None:
        if not (await self._read(response_id) or await self._read(response_id, ":output")):
            raise _not_found("the path", response_id, 404)
        await self._records.delete(f"{response_id}:output")
        await self._records.delete(response_id)

    async def load(self, body: Field) -> StoredItems:
        previous_id = body["previous_response_id"]
        record: dict[bytes, bytes] = {}
        if previous_id.text("") and not (record := await self._read(previous_id.value)):
            raise _not_found(previous_id.name, previous_id.value, 400, "previous_response_not_found")
        images = {}
        async for name, image in _in_batches(self._records.read, {place.name for place in _places(record)}):
            if not image:
                raise _not_found(previous_id.name, previous_id.value, 400, "previous_response_not_found")
            images[name] = image[b"part"]
        return StoredItems(record, await self._referenced_items(body["input"]), images)

    def _check_size(self, what: str, values: Iterable[bytes], share: int) -> None:
        if (size := sum(map(len, values))) > (most := self._budget_bytes // share):
            raise RequestError(
                f"store cannot be true: {what} take {size} bytes, and --max-stored-responses-mib allows {most} for each"
            )

    async def _referenced_items(self, input: Field) -> dict[int, msgspec.Raw]:
        values = input.value[: limits.MESSAGES] if input.is_list else []
        ids = {position: value.get("id") for position, value in enumerate(values) if _is_reference(value)}
        matches = {position: _ITEM_ID.fullmatch(name) if type(name) is str else None for position, name in ids.items()}
        outputs = await self._outputs({match[1] for match in matches.values() if match})
        items, size = {}, 0
        for position, match in matches.items():
            if not match or int(match[2]) >= len(outputs[match[1]]):
                raise _not_found(f"{input.name}[{position}].id", ids[position], 404)
            item = outputs[match[1]][int(match[2])]
            limits.check_total("bytes in referenced items", size := size + len(item), limits.BODY_BYTES)
            items[position] = item
        return items

    async def _outputs(self, response_ids: set[str]) -> dict[str, list[msgspec.Raw]]:
        limits.check_total("referenced responses", len(response_ids), limits.REFERENCED_RESPONSES)
        outputs, size = {}, 0
        async for name, record in _in_batches(lambda name: self._read(name, ":output"), response_ids):
            output = record.get(b"output", b"[]")
            limits.check_total("bytes in referenced responses", size := size + len(output), limits.BODY_BYTES)
            outputs[name] = msgspec.json.decode(output, type=list[msgspec.Raw])
        return outputs

    async def _read(self, response_id: str, suffix: str = "") -> dict[bytes, bytes]:
        """Also renews the record and its images."""
        if not (_ID.fullmatch(response_id) and (record := await self._records.read(response_id + suffix))):
            return {}
        if record.get(b"version") not in (_FORMAT_VERSION, _VERSION_WITH_IMAGES):
            raise RequestError(f"the response {response_id} is stored in a newer format than this router reads", 409)
        async for _ in _in_batches(self._renew, {response_id + suffix, *(place.name for place in _places(record))}):
            pass
        return record

    async def _renew(self, name: str) -> bool:
        """Restarts a record's time to live, which makes it the last to be evicted. False if there is none."""
        return await self._records.write(name, _STAMP, {}, self._seconds)


async def _in_batches(
    call: Callable[[str], Awaitable[Result]], names: Iterable[str]
) -> AsyncIterator[tuple[str, Result]]:
    unread = iter(names)
    while batch := list(itertools.islice(unread, _CALLS_AT_ONCE)):
        for pair in zip(batch, await asyncio.gather(*map(call, batch)), strict=True):
            yield pair


def _places(record: dict[bytes, bytes]) -> list[_ImagePlace]:
    return msgspec.json.decode(record.get(b"images", b"[]"), type=list[_ImagePlace])


def _is_reference(item: Any) -> bool:
    """A reference may leave out its type, as a message may."""
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _not_found(field: str, name: Any, status: int, code: str | None = None) -> RequestError:
    message = f"{field} names {show(name)}, which was not found: it was never stored, was deleted, or has expired"
    return RequestError(message, status, code)
