"""LoRA adapters on a fleet of real workers behind two routers. The tests continue from one another."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.fleets import running_fleet
from tests.support.served_loras import Tuned, asking, cached, held_ids, load
from tests.support.servers import eventually
from tests.support.updates import ADMIN_KEY, as_admin
from trunkline.common.fleet.store import LORAS_KEY

pytestmark = pytest.mark.slow

LONG = random.Random(1).choices(range(3, 259), k=400)


@pytest.fixture(scope="module")
def tuned(checkpoint, tmp_path_factory):
    adapters = {name: Tuned(checkpoint, tmp_path_factory.mktemp(name), seed) for seed, name in enumerate("abcd", 1)}
    return SimpleNamespace(base=Tuned(checkpoint), **adapters)


@pytest.fixture(scope="module")
def fleet(checkpoint, tuned):
    flags = ("--max-total-tokens", "4096", "--peer-cache", "always", "--lora-paths", f"flagged={tuned.a.path}")
    with running_fleet(checkpoint, *flags) as fleet:
        fleet.one, fleet.two = start_router(fleet), start_router(fleet)
        workers = [fleet.start("worker"), fleet.start("worker", "--max-lora-rank", "4")]
        services = fleet.join(fleet.one, "tokenizer", "detokenizer")
        for router in (fleet.one, fleet.two):
            router.wait_for(fleet.one, fleet.two, *services, *workers)
        yield fleet


def start_router(fleet):
    flags = ("--load-balance-method", "round_robin", "--disaggregation-threshold", "100")
    return as_admin(fleet.start("router", "--admin-api-key", ADMIN_KEY, *flags))


def status(router, name):
    return router.http.post("/generate", json=asking(model=name)).status_code


def test_every_router_and_worker_follows_a_load_at_once(fleet, tuned):
    for adapter in (tuned.b, tuned.c):
        load(fleet.one, "rl", adapter)
        assert all(adapter.made(fleet.two.generate(**asking(model="rl"))) for _ in range(2))
    fleet.two.post("/unload_lora_adapter", lora_name="rl")
    assert status(fleet.one, "rl") == 404


def test_loads_through_two_routers_at_once_are_all_kept(fleet, tuned):
    names = [f"n{index}" for index in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(load, [fleet.one, fleet.two] * 4, names, [tuned.b] * 8))
        assert {status(router, name) for router in (fleet.one, fleet.two) for name in names} == {200}
        list(threads.map(lambda name: fleet.one.post("/unload_lora_adapter", lora_name=name), names))


def test_an_adapter_that_one_worker_refuses_is_served_by_none(fleet, checkpoint, tuned, tmp_path):
    body = {"lora_name": "flagged", "lora_path": Tuned(checkpoint, tmp_path, r=8).path}
    assert "--max-lora-rank" in fleet.one.http.post("/load_lora_adapter", json=body).json()["error_message"]
    assert all(tuned.a.made(fleet.one.generate(**asking(model="flagged"))) for _ in range(2))
    eventually(lambda: [len(ids) for ids in held_ids(fleet.one)] == [1, 1])


def test_a_peer_gives_only_the_same_adapters_prefix(fleet, tuned):
    load(fleet.one, "b", tuned.b)
    models = {None: tuned.base, "b": tuned.b, "flagged": tuned.a}  # An odd number, so each then gets the other worker.
    firsts = [fleet.one.generate(**asking(prompt=LONG, model=name)) for name in models]
    time.sleep(1.5)  # For the prefix index.
    for first, (name, expected) in zip(firsts, models.items(), strict=True):
        second = fleet.one.generate(**asking(prompt=LONG, model=name))
        assert expected.made(first, LONG) and expected.made(second, LONG)
        assert cached(first) == 0 < second["meta_info"]["cached_tokens_details"]["storage"]


def test_a_request_fails_over_with_an_adapter_that_another_router_has_replaced(fleet, tuned):
    load(fleet.one, "rl", tuned.c)
    events = fleet.one.stream("/generate", **asking(600, model="rl"))
    next(events)
    fleet.one.post("/pause_generation", mode="in_place")
    [busy] = [worker for worker in fleet.alive("worker") if fleet.one.entry(worker)["in_flight"]]
    load(fleet.two, "rl", tuned.b)
    time.sleep(4.5)  # The idle worker would have freed an unused adapter by now.
    busy.kill()
    fleet.one.post("/continue_generation")
    *_, reply = events
    assert len(reply["output_ids"]) == 600 and tuned.c.made(reply)
    eventually(lambda: [len(ids) for ids in held_ids(fleet.one)] == [2])


def test_late_members_catch_up_and_an_empty_redis_loses_nothing(fleet, tuned, tmp_path):
    changed = SimpleNamespace(path=str(shutil.copytree(tuned.d.path, tmp_path / "changed")))
    load(fleet.one, "changed", changed)
    shutil.copytree(tuned.c.path, changed.path, dirs_exist_ok=True)
    fleet.one.post("/unload_lora_adapter", lora_name="flagged")
    fleet.redis.client.delete(LORAS_KEY)
    eventually(lambda: fleet.redis.client.exists(LORAS_KEY))
    [old] = fleet.alive("worker")
    fleet.one.kill(), fleet.two.kill()
    fleet.one, late = start_router(fleet), fleet.start("worker", "--disaggregation-mode", "decode")
    fleet.one.wait_for(old, late)
    assert status(fleet.one, "flagged") == 404 and "have changed since" in fleet.one.log
    assert all(tuned.d.made(fleet.one.generate(**asking(model="changed"))) for _ in range(2))
    old.kill()
    assert tuned.b.made(fleet.one.generate(**asking(model="rl")))


def test_a_prefill_worker_computes_the_prompt_with_the_adapter(fleet, tuned):
    fleet.one.wait_for(fleet.start("worker", "--disaggregation-mode", "prefill", "--tp-size", "2"))

    def transfers():
        lines = fleet.one.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("trunkline:transfers_total"))

    before, prompt = transfers(), LONG[::-1]
    for name, expected in [("rl", tuned.b), (None, tuned.base)]:
        assert expected.made(fleet.one.generate(**asking(prompt=prompt, model=name)), prompt)
    assert transfers() == before + 2
