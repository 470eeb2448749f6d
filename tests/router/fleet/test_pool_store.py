import asyncio

import pytest

from tests.router.fleet.test_pools import refusal, started
from trunkline.common.fleet import store
from trunkline.router.fleet.pool_store import PoolStore


@pytest.fixture
def with_store(redis_server):
    """Runs `action(pool_store)` for a router."""

    async def run(router, action):
        async with store.connect(redis_server.url) as redis:
            return await action(PoolStore(router, redis))

    redis_server.client.flushall()
    return lambda router, action=PoolStore.sync: asyncio.run(run(router, action))


def test_two_models_with_the_same_weights_share_no_sessions_until_one_has_replaced_the_other(with_store):
    router = started(served_model_name="chat", failover_timeout=0)
    unnamed, _ = router.add_worker("a", legacy_model_fingerprint="old"), router.add_worker("a", name="canary")

    def prefixes(name):
        return set(with_store(router, lambda pool_store: pool_store.session_prefixes(router.resolve(name))))

    assert prefixes("chat") == {"a", "old"} and prefixes("canary").isdisjoint({"a", "old"})
    router.remove(unnamed)
    assert "a" in prefixes("canary")


def test_a_new_router_lets_no_other_model_answer_for_one_whose_workers_are_away(with_store, redis_server):
    first, later = started(), started()
    first.add_worker("a", name="chat")
    later.add_worker("b", name="code")
    with_store(first), with_store(later)
    assert later.resolve("chat").name == "code", "a single model may be replaced by one with another name"
    first.add_worker("b", name="code"), first.add_worker("c")
    with_store(first), with_store(later)
    assert refusal(later, "chat")[0] == 503 and later.resolve("gpt-4") is later.resolve("/c")
    redis_server.client.zincrby(store.MODEL_NAMES_KEY, -3601, "chat")
    with_store(later)
    assert later.resolve("chat").name == "code"
