"""Names and routing, over members that are no more than a lease. tests/fleet/test_loras.py has real ones."""

from unittest.mock import Mock

import pytest

from tests.router.fleet.simulated import SimulatedRouter
from trunkline.router.errors import RequestError
from trunkline.router.lora.catalog import LoraTable
from trunkline.router.requests.types import Lora
from trunkline.router.routing.version_choice import workers_for


def started():
    router = SimulatedRouter()
    router.add_services()
    return router


def add_worker(router, model="base", held=None, **initial):
    """Each keyword is a name in its --lora-paths, with the adapter's id."""
    adapters = {name: {"id": each, "path": f"/{each}"} for name, each in initial.items()}
    loras = {"ids": list(initial.values()) if held is None else held, "initial": adapters}
    return router.add_worker(model, name=model, loras=loras)


def chosen(router, name, **options):
    try:
        pool, lora_name = router.select(name, **options)
    except RequestError as error:
        return error.status
    return pool.name, lora_name and pool.loras.named[lora_name].id


def test_no_unknown_name_gets_the_base_model():
    router = started()
    add_worker(router, "base:8b", **{"sql": "s", "team:v2": "t", "7": "n"})
    for name, lora_id in {None: "", "base:8b": "", "sql": "s", "base:8b:sql": "s", "any:sql": "s"}.items():
        assert chosen(router, name) == ("base:8b", lora_id)
    assert [chosen(router, name)[1] for name in ("team:v2", "base:8b:team:v2", "base:8b:7")] == ["t", "t", "n"]
    for name in ("sqk", "SQL", "gpt-4", "base:8b:sqk", "base:8b:8", "base:8b:latest", "base:8b:", "any:sqk"):
        assert chosen(router, name) == 404
    assert chosen(router, "default", has_lora_path=True) == ("base:8b", "")


def test_a_route_that_changes_a_model_takes_no_adapter_for_it():
    router = started()
    add_worker(router, sql="s")
    assert router.resolve("sql").name == "base"
    with pytest.raises(RequestError, match="base model"):
        router.resolve("sql", is_strict=True)


def test_a_name_that_two_models_have_needs_its_base():
    router = started()
    add_worker(router, "a", sql="1", only="2"), add_worker(router, "b", sql="3"), router.add_worker("c", name="c")
    names = ("a:sql", "b:sql", "only", "sql", "b:only", "c:sql", "d:sql")
    assert [chosen(router, name) for name in names] == [("a", "1"), ("b", "3"), ("a", "2"), 400, 404, 400, 404]


def test_the_routes_override_the_flags_and_a_newer_worker_an_older():
    router = started()
    add_worker(router, sql="old", chat="c", code="d")
    newer = add_worker(router, sql="new")
    assert chosen(router, "sql") == ("base", "new")
    router.remove(newer)
    assert chosen(router, "sql") == ("base", "old")
    router.set_loras("base", LoraTable(2, {"sql": Lora("sql", "loaded", "/x"), "chat": None}))
    router.set_loras("base", LoraTable(1, {}))
    add_worker(router, sql="restarted", chat="c")
    assert [chosen(router, name) for name in ("sql", "chat", "code")] == [("base", "loaded"), 404, ("base", "d")]


def test_names_outlast_the_workers_and_are_refused_once_lora_is_off():
    router = started()
    router.remove(add_worker(router, sql="s"))
    assert (chosen(router, "sql"), chosen(router, "other")) == (("base", "s"), 404)
    router.add_worker("base", name="base")
    assert (chosen(router, "sql"), chosen(router, "other")) == (404, ("base", ""))


def test_a_new_worker_gets_traffic_once_it_has_tried_the_adapters_or_is_the_only_one():
    router = started()
    old, new = add_worker(router, sql="s"), add_worker(router, held=[])
    assert router.pools["base"].serving("worker") == [old] and "LoRA" in router.standing(new).reason
    new.has_tried_loras = True
    newest = add_worker(router, held=[])
    assert router.pools["base"].serving("worker") == [old, new]
    router.drain(old), router.drain(new)
    assert router.pools["base"].serving("worker") == [newest]


def test_in_a_rolling_upgrade_a_request_goes_to_the_version_that_has_its_adapter():
    router = started()
    old, new = add_worker(router, sql="s"), router.add_worker("retrained", name="base")
    pool = router.pools["base"]
    for lora, expected in [(None, [new]), (pool.loras.named["sql"], [old]), (Lora("lost", "l", "/l"), [])]:
        sample = Mock(required_length=5, prompt=Mock(captures={}, params=Mock(lora=lora), images=()))
        generation = Mock(pool=pool, version=router.version(new), model=pool.model())
        assert workers_for(sample, generation) == expected
