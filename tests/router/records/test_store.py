"""Both record stores, the Redis one behind a proxy that can hold back commands or replies."""

import asyncio
import contextlib
import random

import pytest

from trunkline.common.fleet import store as fleet_store
from trunkline.router.errors import UnavailableError
from trunkline.router.records.redis_store import RedisRecordStore
from trunkline.router.records.store import Budget, MemoryRecordStore, StoreFullError

BUDGET = 100_000
SESSIONS = Budget("session", BUDGET, "full")


@pytest.fixture
def redis(redis_server):
    redis_server.client.flushall()
    return redis_server


@contextlib.asynccontextmanager
async def redis_store(url, budget=SESSIONS):
    async with fleet_store.connect(url) as client:
        yield RedisRecordStore(client, budget)


class Proxy:
    """Holds back the next script, or its reply, until `let_through` is set."""

    def __init__(self, port):
        self.holds = None
        self.let_through = asyncio.Event()
        self.has_answered = asyncio.Event()
        self._port = port

    async def relay(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer), contextlib.closing(client_writer):
            while command := await client_reader.read(2**20):
                holds = self.holds if b"EVAL" in command else None
                self.holds = None if holds else self.holds
                if holds == "command":
                    await self.let_through.wait()
                writer.write(command)
                reply = await reader.read(2**20)
                if holds:
                    return await self._end_late()
                client_writer.write(reply)

    async def _end_late(self):
        await self.let_through.wait()
        self.has_answered.set()


@pytest.mark.parametrize(
    ("holds", "change"),
    [("command", "open"), ("command", "turn"), ("command", "close"), ("reply", "open"), ("reply", "turn")],
)
def test_a_change_that_times_out_has_no_effect(redis, monkeypatch, holds, change):
    monkeypatch.setattr(fleet_store, "TIMEOUT_SECONDS", 1)

    async def scenario():
        proxy = Proxy(redis.port)
        async with (
            await asyncio.start_server(proxy.relay, "127.0.0.1") as server,
            redis_store(f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}") as store,
        ):
            await store.write("old", b"1", {b"latest": b"a", b"a": b"ids"}, 60, is_new=True)
            before = await store.read("old"), redis.client.hgetall(fleet_store.budget_keys("session")[0])
            proxy.holds = holds
            with pytest.raises(UnavailableError):
                await {
                    "open": lambda: store.write("new", b"2", {b"options": b""}, 60, is_new=True),
                    "turn": lambda: store.write("old", b"1", {b"latest": b"b", b"b": b"ids"}, 60),
                    "close": lambda: store.delete("old"),
                }[change]()
            proxy.let_through.set()
            await proxy.has_answered.wait()
            assert await store.read("new") == {}
            assert (await store.read("old"), redis.client.hgetall(fleet_store.budget_keys("session")[0])) == before

    asyncio.run(scenario())


def test_the_two_stores_agree_and_keep_what_they_took(redis):
    async def outcome(store, action, name, stamp, fields):
        try:
            match action:
                case "delete":
                    return await store.delete(name)
                case "release":
                    return await store.release(name, stamp)
            return await store.write(name, stamp, fields, 60, is_new=action == "open")
        except StoreFullError:
            return "full"

    async def scenario():
        rng, memory, outcomes = random.Random(0), MemoryRecordStore(SESSIONS), set()
        async with redis_store(redis.url) as store:
            for _ in range(600):
                action = rng.choice(["open", "open", *["write"] * 12, "delete", "release"])
                name, stamp = str(rng.randrange(6)), rng.choice([b"a", b"a", b"a", b"b"])
                fields = {b"%d" % rng.randrange(9): rng.randbytes(rng.randrange(20_000))}
                outcomes.add(expected := await outcome(memory, action, name, stamp, fields))
                assert await outcome(store, action, name, stamp, fields) == expected
                records = [await memory.read(str(each)) for each in range(6)]
                assert await store.read(name) == records[int(name)]
                assert sum(len(value) for record in records for value in record.values()) <= BUDGET
        assert outcomes == {True, False, None, "full"}
        assert len(redis.client.keys("*receipt*")) <= 8

    asyncio.run(scenario())


@pytest.mark.parametrize("place", ["memory", "redis"])
def test_a_full_store_refuses_until_a_record_expires(redis, place):
    async def scenario():
        async with redis_store(redis.url) as store:
            store, large = store if place == "redis" else MemoryRecordStore(SESSIONS), {b"ids": bytes(BUDGET * 2 // 3)}
            assert await store.write("a", b"1", large, 60, is_new=True)
            with pytest.raises(StoreFullError):
                await store.write("b", b"1", large, 60, is_new=True)
            assert (await store.read("a"))[b"ids"] == large[b"ids"]
            assert await store.write("a", b"1", {}, 0.01)
            await asyncio.sleep(0.05)
            assert await store.write("b", b"1", large, 60, is_new=True)

    asyncio.run(scenario())


def test_a_record_from_before_the_budget_counts_once_it_is_used(redis):
    async def scenario():
        redis.client.hset(fleet_store.record_key("session", "old"), "ids", bytes(2 * BUDGET))
        async with redis_store(redis.url) as store:
            assert await store.write("old", b"", {}, 60)
            with pytest.raises(StoreFullError):
                await store.write("new", b"1", {}, 60, is_new=True)
            await store.delete("old")
            assert await store.write("new", b"1", {}, 60, is_new=True)

    asyncio.run(scenario())


@pytest.mark.parametrize("place", ["memory", "redis"])
def test_eviction_drops_the_least_recently_written_and_only_of_its_own_kind(redis, place):
    budget, third = Budget("response", BUDGET, "full", evicts=True), {b"text": bytes(BUDGET // 3 - 2000)}

    async def check():
        async with redis_store(redis.url) as sessions, redis_store(redis.url, budget) as store:
            store = store if place == "redis" else MemoryRecordStore(budget)
            assert await sessions.write("b", b"s", third, 30, is_new=True)
            for name in "abcade":
                assert await store.write(name, b"s", third, 60, is_new=not await store.read(name))
                await asyncio.sleep(0.003)  # Redis orders them by the millisecond.
            with pytest.raises(StoreFullError):
                await store.write("huge", b"s", {b"text": bytes(BUDGET)}, 60, is_new=True)
            assert [name for name in "abcde" if await store.read(name)] == ["a", "d", "e"]
            assert await sessions.read("b")

    asyncio.run(check())
