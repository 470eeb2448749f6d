from types import SimpleNamespace

import pytest

from tests.router.fleet.simulated import SimulatedRouter
from trunkline.router.fleet import version
from trunkline.router.routing.version_choice import workers_for

PROMPT = SimpleNamespace(captures={}, images=(), params=SimpleNamespace(lora=None))
SAMPLE = SimpleNamespace(required_length=50, prompt=PROMPT)


@pytest.fixture
def router():
    router = SimulatedRouter(served_model_name="chat")
    router.add_services()
    return router


def request_on(router, worker):
    pool, own = router.placements[worker]
    return SimpleNamespace(pool=pool, version=own, model=own.model(), request=SimpleNamespace(id="one"))


def test_a_request_leaves_its_version_only_when_no_worker_of_it_is_left(router):
    first, second, new = (router.add_worker(weights) for weights in ("old", "old", "new"))
    request = request_on(router, first)
    router.remove(first)
    assert workers_for(SAMPLE, request) == [second]
    router.drain(second)
    assert workers_for(SAMPLE, request) == [second]
    router.remove(second)
    assert workers_for(SAMPLE, request) == [new]
    router.add_worker("old")
    assert workers_for(SAMPLE, request) == [new]


def test_it_waits_a_moment_for_a_worker_that_is_being_checked(router, monkeypatch):
    old, new = router.add_worker("old"), router.add_worker("new")
    request = request_on(router, old)
    old.mark_suspect()
    monkeypatch.setattr(version, "_RECOVERY_SECONDS", 1000)
    assert workers_for(SAMPLE, request) == []
    monkeypatch.setattr(version, "_RECOVERY_SECONDS", 0)
    assert workers_for(SAMPLE, request) == [new]


def test_it_moves_to_no_other_vocabulary_or_model_and_to_no_shorter_context(router):
    router.add_services(tokenizer="edited")
    request = request_on(router, old := router.add_worker("old"))
    router.add_worker("a", tokenizer="edited", vocabulary="other")
    router.add_worker("b", context=49)
    router.add_worker("old", name="another model")
    router.remove(old)
    assert workers_for(SAMPLE, request) == []
    new_template = router.add_worker("c", tokenizer="edited")
    assert workers_for(SAMPLE, request) == [new_template]
