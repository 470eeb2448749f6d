"""Records of named fields that expire and share one byte budget. `trunkline serve` keeps them in memory."""

import asyncio
from typing import NamedTuple, Protocol

from trunkline.router.errors import RequestError

Record = dict[bytes, bytes]

STAMP = b"stamp"  # The field that tells a record from an earlier one of the same name.
# Charged to the budget on top of names and values, so that many small records cannot outgrow it.
RECORD_OVERHEAD_BYTES = 1024
FIELD_OVERHEAD_BYTES = 128


class Budget(NamedTuple):
    """Each kind of record has its own, so one kind cannot crowd out another."""

    kind: str
    size_bytes: int
    full_message: str
    evicts: bool = False  # A new record evicts the least recently written ones. They must all have one time to live.


class StoreFullError(RequestError):
    def __init__(self, budget: Budget) -> None:
        super().__init__(budget.full_message, 429)


class RecordStore(Protocol):
    """A write that raises has no effect, then or later. Unless the budget evicts, records stay until they expire."""

    async def read(self, name: str) -> Record:
        """The record's fields, or none if there is no such record."""

    async def write(
        self, name: str, stamp: bytes, fields: Record, seconds: float, *, is_new: bool = False, spare_bytes: int = 0
    ) -> bool:
        """Sets fields and the time to live. False unless the name is free (`is_new`) or the record has this stamp.

        Raises StoreFullError if the fields, and `spare_bytes` more, do not fit in the budget.
        """

    async def delete(self, name: str) -> None: ...

    async def release(self, name: str, stamp: bytes) -> None:
        """Deletes the record if it has this stamp. If the store is down, that happens once it is back."""


class MemoryRecordStore:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._free_bytes = budget.size_bytes
        self._records: dict[str, Record] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}  # In the order of their last writes.

    async def read(self, name: str) -> Record:
        return dict(self._records.get(name, {}))

    async def write(
        self, name: str, stamp: bytes, fields: Record, seconds: float, *, is_new: bool = False, spare_bytes: int = 0
    ) -> bool:
        record, fields = self._records.get(name, {}), fields | {STAMP: stamp}
        if record.get(STAMP) != (None if is_new else stamp):
            return False
        replaced = {field: record[field] for field in fields if field in record}
        growth = RECORD_OVERHEAD_BYTES * is_new + _size(fields) - _size(replaced)
        if is_new and self._budget.evicts:
            while self._free_bytes < growth + spare_bytes <= self._budget.size_bytes:
                self._forget(next(iter(self._expiries)))
        if growth + spare_bytes > self._free_bytes:
            raise StoreFullError(self._budget)
        self._free_bytes -= growth
        self._records.setdefault(name, record).update(fields)
        if not is_new:
            self._expiries.pop(name).cancel()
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


def _size(fields: Record) -> int:
    return sum(FIELD_OVERHEAD_BYTES + len(field) + len(value) for field, value in fields.items())
