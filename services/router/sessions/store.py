"""Records of named fields that expire and share one byte budget. `trunkline serve` keeps them in memory."""

import asyncio
from typing import Protocol

from trunkline.router.errors import RequestError

Fields = dict[bytes, bytes]

STAMP = b"stamp"  # The field that tells a record from an earlier one of the same name.
# Charged to the budget on top of names and values, so that many small records cannot outgrow it.
RECORD_OVERHEAD_BYTES = 1024
FIELD_OVERHEAD_BYTES = 128


class StoreFullError(RequestError):
    def __init__(self) -> None:
        super().__init__("sessions have used up --max-sessions-mib; close some, or wait for them to time out", 429)


class SessionStore(Protocol):
    """A write that raises has no effect, then or later. No record is dropped before it expires."""

    async def read(self, name: str) -> Fields:
        """The record's fields, or none if there is no such record."""

    async def write(
        self, name: str, stamp: bytes, fields: Fields, seconds: float, *, is_new: bool = False, spare_bytes: int = 0
    ) -> bool:
        """Sets fields and the time to live. False unless the name is free (`is_new`) or the record has this stamp.

        Raises StoreFullError if the fields, and `spare_bytes` more, do not fit in the budget.
        """

    async def delete(self, name: str) -> None: ...

    async def release(self, name: str, stamp: bytes) -> None:
        """Deletes the record if it has this stamp. If the store is down, that happens once it is back."""


class MemorySessionStore:
    def __init__(self, budget_bytes: int) -> None:
        self._free_bytes = budget_bytes
        self._records: dict[str, Fields] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    async def read(self, name: str) -> Fields:
        return dict(self._records.get(name, {}))

    async def write(
        self, name: str, stamp: bytes, fields: Fields, seconds: float, *, is_new: bool = False, spare_bytes: int = 0
    ) -> bool:
        record, fields = self._records.get(name, {}), fields | {STAMP: stamp}
        if record.get(STAMP) != (None if is_new else stamp):
            return False
        replaced = {field: record[field] for field in fields if field in record}
        growth = RECORD_OVERHEAD_BYTES * is_new + _size(fields) - _size(replaced)
        if growth + spare_bytes > self._free_bytes:
            raise StoreFullError
        self._free_bytes -= growth
        self._records.setdefault(name, record).update(fields)
        if not is_new:
            self._expiries[name].cancel()
        self._expiries[name] = asyncio.get_running_loop().call_later(seconds, self._forget, name)
        return True

    async def delete(self, name: str) -> None:
        self._forget(name)

    async def release(self, name: str, stamp: bytes) -> None:
        if self._records.get(name, {}).get(STAMP) == stamp:
            self._forget(name)

    def _forget(self, name: str) -> None:
        if record := self._records.pop(name, None):
            self._expiries.pop(name).cancel()
            self._free_bytes += RECORD_OVERHEAD_BYTES + _size(record)


def _size(fields: Fields) -> int:
    return sum(FIELD_OVERHEAD_BYTES + len(field) + len(value) for field, value in fields.items())
