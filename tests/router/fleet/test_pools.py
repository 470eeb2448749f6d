import pytest

from tests.router.fleet.simulated import SimulatedRouter
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.rollouts_pb2 import Revision
from trunkline.router.errors import RequestError
from trunkline.router.fleet.version import same_vocabulary


def started(**flags):
    router = SimulatedRouter(**flags)
    router.add_services()
    return router


def refusal(router, name, **options):
    with pytest.raises(RequestError) as caught:
        router.resolve(name, **options)
    return caught.value.status, caught.value.message


def names(router):
    return [pool.name for pool in router.listed()]


def test_one_model_answers_to_any_name_and_several_only_to_their_own():
    router = started()
    assert refusal(router, "a")[0] == 503
    router.add_worker("a")
    assert {router.resolve(name).name for name in (None, "", "/a", "gpt-4", "qwen3:30b")} == {"/a"}
    assert refusal(router, "gpt-4", is_strict=True)[0] == 404
    router.add_worker("b", name="b:chat")
    assert [router.resolve(name).name for name in ("/a", "b:chat")] == ["/a", "b:chat"]
    for name, status in [("gpt-4", 404), ("/a:8b", 404), ("c:sql", 404), (None, 400)]:
        assert refusal(router, name)[0] == status and "'/a', 'b:chat'" in refusal(router, name)[1]
    assert refusal(router, "b:chat:sql")[0] == 400 and "adapter 'sql'" in refusal(router, "b:chat:sql")[1]


def test_a_model_that_has_gone_is_never_answered_by_another():
    router = started(failover_timeout=0)
    gone, _ = router.add_worker("a"), router.add_worker("b")
    router.remove(gone)
    assert names(router) == ["/b"] == [router.resolve("any").name]
    assert router.resolve("/a").name == "/a" and not router.resolve("/a").is_ready()


def test_the_routers_name_goes_to_workers_without_one_and_to_requests_without_a_model():
    router = started(served_model_name="chat")
    router.add_worker("a"), router.add_worker("b"), router.add_worker("c", name="code")
    assert names(router) == ["chat", "code"] and router.choices(None).keys() == {"a", "b"}


def test_requests_without_a_model_stay_with_the_routers_own_when_its_workers_have_gone():
    router = started(served_model_name="chat", failover_timeout=0)
    gone, _ = router.add_worker("a"), router.add_worker("b", name="code")
    router.remove(gone)
    assert router.resolve(None).name == router.resolve(None, is_strict=True).name == "chat"


def test_the_same_weights_at_two_paths_are_one_model_and_under_two_names_are_two():
    router = started()
    router.add_worker("a", "/first"), router.add_worker("a", "/second"), router.add_worker("a", name="copy")
    assert names(router) == ["/first", "copy"]
    assert router.resolve("/second") is router.resolve("/first") and len(router.resolve("/first").workers()) == 2


@pytest.mark.parametrize("name", [None, "chat"])
def test_a_router_with_a_model_of_its_own_serves_no_other(name):
    router = started(model_path="/a", served_model_name=name)
    strangers = [router.add_worker("b"), router.add_worker("c", name="code")]
    copy, _ = router.add_worker("a", "/copy"), router.add_worker("a")
    successor = router.add_worker("a2", name=name or "/a")
    assert names(router) == [name or "/a"]
    assert [router.standing(each).state for each in (copy, successor)] == ["serving"] * 2
    assert {router.standing(each) for each in strangers} == {("mismatched", "the router serves only --model '/a'")}


def test_each_model_uses_the_tokenizers_that_were_started_for_it():
    router = SimulatedRouter()
    router.add_worker("a"), router.add_worker("b"), router.add_worker("c", tokenizer="other")
    of_a, _ = router.add_services(path="/a")
    assert router.resolve("/b").serving("tokenizer") == [of_a] and names(router) == ["/a", "/b"]
    of_b, _ = router.add_services(path="/b")
    only_a, _ = router.add_services(name="/a")
    of_c, _ = router.add_services(tokenizer="other")
    used = [router.resolve(name).serving("tokenizer") for name in ("/a", "/b", "/c")]
    assert used == [[of_a, only_a], [of_b], [of_c]]
    router.remove(of_a), router.remove(of_b)
    assert not router.resolve("/b").is_ready()


def test_a_member_that_gets_no_traffic_has_a_reason():
    router = SimulatedRouter()
    tokenizer = router.add("tokenizer")
    assert router.standing(tokenizer) == ("waiting", "no worker has joined")
    worker = router.add_worker("a", name="chat")
    assert router.standing(worker) == ("waiting", "no detokenizer is serving")
    router.add("detokenizer")
    stranger, unused = router.add_worker("b", name="chat", tokenizer="b"), router.add("tokenizer", tokenizer="c")
    assert router.standing(stranger) == ("mismatched", "no detokenizer has its tokenizer's files and serves 'chat'")
    assert router.standing(unused) == ("mismatched", "no worker has its tokenizer's files")
    assert router.standing(worker) == router.standing(tokenizer) == ("serving", "")
    assert router.choices("chat").keys() == {"a"}


def test_traffic_follows_the_workers_unless_it_is_held():
    router = started(served_model_name="chat")
    old = [router.add_worker("old") for _ in range(3)]
    new = router.add_worker("new")
    assert router.choices("chat") == pytest.approx({"old": 750, "new": 250}, abs=3)
    router.hold("chat", {old[0]: 0.95})
    assert router.choices("chat") == pytest.approx({"old": 950, "new": 50}, abs=3)
    router.hold("chat", {new: 0})
    assert router.choices("chat") == {"old": 1000} and router.standing(new).state == "standby"
    assert router.resolve("chat").capacity == 9
    for worker in old:
        router.drain(worker)
    assert router.choices("chat") == {"new": 1000} and router.standing(new).state == "serving"


def test_a_session_keeps_its_version_and_its_vocabulary():
    router = started(served_model_name="chat")
    router.add_services(tokenizer="new")
    old, _ = router.add_worker("old"), router.add_worker("new", tokenizer="new", vocabulary="new")
    pool, sessions = router.resolve("chat"), [*map(str, range(50))]
    first = [*map(pool.choose_version, sessions)]
    assert len(set(first)) == 2 and first == [*map(pool.choose_version, sessions)]
    router.hold("chat", {old: 0})
    assert {pool.choose_version(each, "v") for each in sessions} == {router.version(old)}


def test_the_first_releases_workers_have_the_vocabulary_of_any_with_their_tokenizer():
    router = started(served_model_name="chat")
    released, new = router.add_worker("old", vocabulary=""), router.add_worker("new")
    other = router.add_worker("other", tokenizer="other", vocabulary="other")
    stored = router.version(released).vocabulary
    assert [same_vocabulary(stored, router.version(each).vocabulary) for each in (new, other)] == [True, False]


def test_prefill_workers_wait_for_a_decode_worker_of_their_version():
    router = started(served_model_name="chat")
    router.add_worker("old", mode="prefill"), router.add_worker("old", mode="decode")
    prefill = router.add_worker("new", mode="prefill")
    assert router.choices("chat").keys() == {"old"} and "no decode worker" in router.standing(prefill).reason
    decode = router.add_worker("new", mode="decode")
    assert router.choices("chat").keys() == {"old", "new"}
    assert router.version(decode).serving["worker"] == [prefill, decode]


def test_a_pause_is_a_models_own_and_a_live_update_a_versions_own():
    router = started()
    updated, late, new = (router.add_worker(weights, name="chat") for weights in ("old", "old", "new"))
    other = router.add_worker("old", name="other")
    updated.lease.worker.rollout.state.weights.MergeFrom(Revision(serial=1, id="u" * 32))
    router.refresh()
    assert [router.standing(each).state for each in (late, new, other)] == ["stale", "serving", "serving"]
    assert [router.version(each).weight_version for each in (updated, new)] == ["u" * 12, router.version(new).id]
    updated.lease.worker.rollout.state.hold.serial = 1
    router.refresh()
    assert [router.standing(each).state for each in (new, other)] == ["stale", "serving"]

    # A router that starts later learns both from the first, though no worker that has them is left.
    second = started()
    workers = [second.add_worker("old", name=name) for name in ("chat", "other")]
    second.registry.other_routers = [Lease(router={"pools": [pool.state() for pool in router.pools.values()]})]
    second.sync_with_other_routers()
    assert second.version(workers[0]).rollout == router.version(updated).rollout
    assert [second.standing(each).state for each in workers] == ["stale", "serving"]


def test_a_full_queue_is_one_models_own():
    router = started()
    router.add_worker("a"), router.add_worker("b")
    full, other = router.listed()
    with full.queue.entered(1, 3):
        assert not full.has_room(3) and other.has_room(3)
        state = full.state()
    assert full.has_room(3)
    router.registry.other_routers = [Lease(router={"pools": [state]})]
    assert not full.has_room(3) and other.has_room(3)
