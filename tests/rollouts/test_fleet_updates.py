"""Two real workers, a real Redis and a real trainer. Each test starts from the old weights."""

import base64
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import torch

from tests.support.agreement import rows_of
from tests.support.fleets import running_fleet
from tests.support.servers import eventually, free_port
from tests.support.trainer import GROUP, Trainer, headers_of
from tests.support.updates import (
    ADMIN_KEY,
    PREFIX,
    as_admin,
    assert_same,
    logprobs_of,
    probe,
    rewritten,
    rollout,
    serialized,
    tensors_of,
)
from trunkline.common.rpc import rollouts_pb2 as pb
from trunkline.common.rpc.member_pb2 import GetLeaseRequest
from trunkline.common.rpc.member_pb2_grpc import MemberStub
from trunkline.common.rpc.rollouts_pb2_grpc import RolloutsStub

ROUTER_FLAGS = ("--admin-api-key", ADMIN_KEY, "--incremental-streaming-output", "--load-balance-method", "round_robin")
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def fleet(old):
    # A wait for the trainer outlasts the watchdog.
    flags = "--enable-return-routed-experts --enable-memory-saver --watchdog-timeout 4 --weight-update-timeout 5"
    with running_fleet(old.folder, *flags.split()) as fleet:
        fleet.router = as_admin(fleet.start("router", *ROUTER_FLAGS))
        fleet.join(fleet.router, "tokenizer", "detokenizer", "worker", "worker")
        old.answers = probe(fleet.router)
        yield fleet


@pytest.fixture
def router(fleet, old):
    fleet.router.post("/pause_generation")
    load(fleet.router, old, "old")
    fleet.router.post("/continue_generation")
    return fleet.router


@pytest.fixture
def trainer():
    with Trainer() as trainer:
        yield trainer


@pytest.fixture
def by_hand(fleet, router):
    """The workers as another router calls them, and the weights that they have."""
    channels = [grpc.insecure_channel(worker.address) for worker in fleet.alive("worker")]
    lease = MemberStub(channels[0]).GetLease(GetLeaseRequest())
    yield [*map(RolloutsStub, channels)], lease.worker.rollout.state.weights
    for channel in channels:
        channel.close()


def load(router, weights, version, **fields):
    return router.post("/update_weights_from_disk", model_path=str(weights.folder), weight_version=version, **fields)


def workers(router):
    return [member for member in router.members().values() if member["role"] == "worker"]


def total(router, key):
    return sum(worker[key] for worker in workers(router))


def refusal(router, path, **body):
    response = router.http.post(path, json=body)
    assert response.status_code == 400 and response.json()["success"] is False, response.text
    return response.json()["message"]


@contextmanager
def in_flight(router, count=4, tokens=250):
    """Futures of answers, all of which are being generated when the block begins."""

    def read(index):
        chunks = []
        for chunk in router.stream("/generate", **rollout(index, tokens)):
            chunks.append(chunk)
            started.add(index)
        entries = [entry for chunk in chunks for entry in chunk["meta_info"]["output_token_logprobs"]]
        meta = chunks[-1]["meta_info"] | {"output_token_logprobs": entries}
        return {"index": index, "output_ids": [entry[1] for entry in entries], "meta_info": meta}

    started = set()
    with ThreadPoolExecutor(count) as pool:
        answers = [pool.submit(read, index) for index in range(count)]
        eventually(lambda: len(started) == count)
        try:
            yield answers
        finally:
            router.post("/continue_generation")


@contextmanager
def under_load(router):
    """The answers of clients that each send one request after another, before, during and after the block."""

    def client(index):
        while not stop.is_set():
            answers.append(router.generate(**rollout(index, 40)) | {"index": index})

    answers, stop = [], threading.Event()
    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, index) for index in range(8)]
        try:
            eventually(lambda: len(answers) >= 8 or any(each.done() for each in clients))
            yield answers
        finally:
            stop.set()
        for each in clients:
            each.result()


def spans_of(answer):
    meta = answer["meta_info"]
    whole = {"version": meta["weight_version"], "start": 0, "end": len(answer["output_ids"])}
    return meta.get("weight_versions", [whole])


def replay_errors(answer, weights_by_version):
    """For each span, how far its logprobs are from transformers', under its weights and the reported routes."""
    prompt, spans = rollout(answer["index"], 0)["input_ids"], spans_of(answer)
    assert [0, *(span["end"] for span in spans)] == [*(span["start"] for span in spans), len(answer["output_ids"])]
    errors, ids = [], prompt + answer["output_ids"]
    routes = rows_of(answer["meta_info"], "routed_experts").copy()
    for span in spans:
        logprobs = weights_by_version[span["version"]].reference.forward(ids[:-1], routes).logprobs
        expected = logprobs[range(len(prompt) - 1, len(ids) - 1), answer["output_ids"]].numpy()
        errors.append(np.abs(expected - logprobs_of(answer))[span["start"] : span["end"]].max())
    return errors


@pytest.mark.parametrize("source", ["disk", "trainer"])
def test_an_update_under_load_loses_nothing_and_later_answers_are_a_fresh_servers(router, old, new, source, request):
    if source == "trainer":
        (trainer := request.getfixturevalue("trainer")).join(router)
    with under_load(router) as answers:
        assert all(answer["meta_info"]["cached_tokens"] >= len(PREFIX) for answer in probe(router))
        reply = load(router, new, "new") if source == "disk" else trainer.send(new.folder, weight_version="new").json()
        assert reply["success"]
        during = probe(router)
    assert all(len(answer["output_ids"]) == 40 for answer in answers)
    assert max(error for answer in answers for error in replay_errors(answer, {"old": old, "new": new})) < 1e-3
    assert ["old", "new"] in ([span["version"] for span in spans_of(answer)] for answer in answers)
    after = probe(router)
    assert len({answer["meta_info"]["worker_id"] for answer in answers + after}) == 2
    assert all(answer["meta_info"]["cached_tokens"] >= len(PREFIX) for answer in after)
    assert_same(during + after, new.answers * 2, "new")
    assert router.http.get("/model_info").json()["weight_version"] == "new"


def test_an_update_withdraws_the_published_prefixes(router, new):
    probe(router)
    eventually(lambda: total(router, "indexed_pages"))
    load(router, new, "new", flush_cache=False)
    eventually(lambda: not total(router, "indexed_pages"))
    assert router.generate(**rollout(0, 1))["meta_info"]["cached_tokens"] == 0


def test_a_pause_that_aborts_ends_what_runs_and_holds_what_comes(router, old):
    with ThreadPoolExecutor(1) as pool, in_flight(router, tokens=4000) as answers:
        assert router.post("/pause_generation")["status"] == "ok"
        assert {answer.result()["meta_info"]["finish_reason"]["type"] for answer in answers} == {"abort"}
        later = pool.submit(probe, router)
        eventually(lambda: total(router, "waiting") == 8)
        assert router.http.get("/health").status_code == 200 and not total(router, "running")
        assert all(worker["paused"] for worker in workers(router))
    assert_same(later.result(), old.answers, "old")
    assert not total(router, "paused")


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_paused_requests_go_on_under_new_weights_and_leave_nothing_for_others(router, old, new, mode):
    with in_flight(router) as futures:
        router.post("/pause_generation", mode=mode)
        assert total(router, "waiting" if mode == "retract" else "running") == 4
        assert router.http.post("/flush_cache").status_code == (200 if mode == "retract" else 400)
        assert load(router, new, "new")["num_paused_requests"] == 4
    for answer in (future.result() for future in futures):
        before, after = replay_errors(answer, {"old": old, "new": new})
        assert before < 1e-3 and (after < 1e-3 if mode == "retract" else after > 0.1)  # In place, old keys are read.
        assert answer["meta_info"]["num_retractions"] == (mode == "retract")
    assert router.generate(**rollout(0, 1))["meta_info"]["cached_tokens"] == 0
    assert_same(probe(router), new.answers, "new")


def test_buckets_of_tensors_between_begin_and_end_are_one_version(router, old, new):
    tensors = list(tensors_of(new.folder).items())
    with in_flight(router) as futures:
        router.post("/begin_weight_update", selector="all")
        for first in range(0, len(tensors), 50):
            files = [serialized(dict(tensors[first : first + 20])), serialized(dict(tensors[first + 20 : first + 50]))]
            router.post("/update_weights_from_tensor", serialized_named_tensors=files * 2, weight_version=7)
        in_pieces = serialized({"model.rotary_emb.inv_freq": torch.zeros(5_000_000)})
        router.post("/update_weights_from_tensor", serialized_named_tensors=[in_pieces])
        escaped = json.dumps({"serialized_named_tensors": [serialized(dict(tensors[:3]))]}).replace("/", "\\/")
        assert router.http.post("/update_weights_from_tensor", content=escaped).status_code == 200
        router.post("/end_weight_update")
        for future in futures:
            errors = replay_errors(future.result(), {"old": old, "7": new})
            assert len(errors) == 2 and max(errors) < 1e-3
    assert_same(probe(router), new.answers, "7")


def test_renaming_keeps_the_cache_and_aborts_unless_told_not_to(router, old):
    with in_flight(router) as futures:
        assert router.post("/update_weight_version", new_version="b", abort_all_requests=False)["new_version"] == "b"
    assert [[span["version"] for span in spans_of(future.result())] for future in futures] == [["old", "b"]] * 4
    with in_flight(router, tokens=4000) as futures:
        router.post("/update_weight_version", new_version="c")
    assert {future.result()["meta_info"]["finish_reason"]["type"] for future in futures} == {"abort"}
    reply = router.post("/v1/completions", prompt=PREFIX, max_tokens=1)
    assert reply["metadata"] == {"weight_version": "c"}
    assert router.generate(**rollout(0, 1))["meta_info"]["cached_tokens"] == len(PREFIX)


def test_released_memory_comes_back_and_requests_wait_for_it(router, old, new):
    with in_flight(router, tokens=4000):
        assert "requests are running" in refusal(router, "/release_memory_occupation")
        router.post("/pause_generation")
    assert router.post("/release_memory_occupation") is None
    assert "released" in refusal(router, "/update_weights_from_disk", model_path=str(new.folder))
    with ThreadPoolExecutor(1) as pool:
        answers = pool.submit(probe, router)
        router.post("/resume_memory_occupation", tags=["weights"])
        load(router, new, "new")
        eventually(lambda: total(router, "waiting") == 8)
        router.post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert_same(answers.result(), new.answers, "new")


def test_a_bad_update_is_refused_by_name_and_changes_nothing(router, old, new, tmp_path):
    def disk(name, change):
        return {"model_path": str(rewritten(new.folder, tmp_path / name, change))}

    def http(**changes):
        return {"serialized_named_tensors": [serialized(tensors | changes)]}

    tensors, place = (
        tensors_of(new.folder),
        {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1},
    )

    def config_with(name, **keys):
        body, path = disk(name, dict), tmp_path / name / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))
        return body

    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    cases = {
        "/update_weights_from_disk": [
            (disk("missing", lambda all: {k: v for k, v in all.items() if k != NORM}), f"lacks the tensor {NORM}"),
            (disk("short", lambda all: all | {NORM: all[NORM][:-1]}), f"{NORM} has the shape (63,)"),
            (config_with("theta", rope_theta=5.0), "another rope_theta"),
            (config_with("scaled", rope_scaling={"type": "linear", "factor": 4}), "another rope_scaling"),
            (config_with("nan", rms_norm_eps=float("nan")), "rms_norm_eps in the model's config should be a finite"),
            (config_with("fp8", quantization_config=fp8), "another quantization_config"),
            ({"model_path": str(tmp_path / "absent")}, "does not exist"),
            ({"model_path": "~no-such-user/model"}, "does not exist"),
            ({"model_path": str(new.folder), "load_format": "pt"}, "load_format"),
            ({}, "missing required field model_path"),
        ],
        "/update_weights_from_tensor": [
            (http(**{NORM: tensors[NORM].char()}), f"{NORM} is stored as torch.int8"),
            (http(**{"模型\n": tensors[NORM].clone()}), "does not use, the tensor 模型\n"),
            ({"serialized_named_tensors": ["gASVAQ=="]}, "safetensors format"),  # The start of a pickle.
            ({"serialized_named_tensors": ["?"]}, "[0] is not base64"),
            ({"serialized_named_tensors": [1234]}, "[0] is not base64"),
            ({"serialized_named_tensors": 1}, "with a list in"),
            ({}, "at least one"),
        ],
        "/update_weights_from_distributed": [
            (headers_of(new.folder) | {"group_name": "none"}, "no group 'none'"),
            ({"names": ["a"], "dtypes": ["load"], "shapes": [[1]]}, "dtypes[0]"),
            ({"names": ["a"], "dtypes": ["int8"], "shapes": []}, "one length"),
        ],
        "/init_weights_update_group": [
            (place | {"world_size": 2, "backend": "gloo"}, "world_size must be at least 3"),
            (place | {"world_size": 3}, "nccl needs GPUs"),
        ],
        "/pause_generation": [({"mode": "later"}, "mode must be one of")],
        "/release_memory_occupation": [({"tags": ["all"]}, "tags[0] is 'all', which is not supported")],
    }
    probe(router)
    for path, attempts in cases.items():
        for body, cause in attempts:
            assert cause in refusal(router, path, **body, weight_version="bad")
    assert_same(answers := probe(router), old.answers, "old")
    assert any(answer["meta_info"]["cached_tokens"] for answer in answers)


def test_a_trainer_that_sends_a_wrong_tensor_or_dies_changes_nothing(router, old, new, trainer, tmp_path):
    trainer.join(router)
    short = rewritten(new.folder, tmp_path, lambda tensors: tensors | {NORM: tensors[NORM][:-1]})
    assert f"{NORM} has the shape" in trainer.send(short).json()["message"]
    assert trainer.send(old.folder, weight_version="again").status_code == 200  # The group is still in step.
    headers = headers_of(new.folder)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(refusal, router, "/update_weights_from_distributed", **headers)
        trainer.broadcast(new.folder, headers["names"][:40])
        assert_same(probe(router), old.answers, "again")
        trainer.kill()
    assert "did not arrive" in update.result()
    assert f"no group {GROUP!r}" in refusal(router, "/update_weights_from_distributed", **headers)
    assert router.post("/destroy_weights_update_group", group_name=GROUP)["success"]
    assert_same(probe(router), old.answers, "again")


@pytest.mark.slow
def test_a_trainer_that_never_comes_or_falls_silent_times_out_and_no_worker_is_lost(router, new, trainer):
    before, logged = {worker["id"] for worker in workers(router)}, len(router.log)
    place = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "world_size": 3}
    with under_load(router):
        assert "did not meet" in refusal(router, "/init_weights_update_group", **place, backend="gloo")
        trainer.join(router)
        assert "did not arrive" in refusal(router, "/update_weights_from_distributed", **headers_of(new.folder))
    assert {worker["id"] for worker in workers(router) if worker["state"] == "serving"} == before
    assert " lost " not in router.log[logged:]
    trainer.join(router)
    assert trainer.send(new.folder, weight_version="new").status_code == 200
    assert_same(probe(router), new.answers, "new")


@pytest.mark.parametrize("left_staged", ["new", pytest.param("abandoned", marks=pytest.mark.slow)])
def test_a_worker_catches_up_though_a_router_died_between_staging_and_committing(router, by_hand, new, left_staged):
    (first, second), parent = by_hand
    path, update_id = str(new.folder), f"new after {parent.id}"
    second.Stage(iter([pb.StageInput(id=f"{left_staged} after {parent.id}", model_path=path)]))
    fingerprint = first.Stage(iter([pb.StageInput(id=update_id, model_path=path)])).fingerprint
    base = pb.DiskUpdate(id=update_id, model_path=path, fingerprint=fingerprint)
    revision = pb.Revision(serial=parent.serial + 1, id=update_id, version="new", base=base)
    first.Commit(pb.CommitRequest(weights=revision, parent_id=parent.id))
    eventually(
        lambda: [(each["state"], each["weight_version"]) for each in workers(router)] == [("serving", "new")] * 2
    )
    assert_same(answers := probe(router), new.answers, "new")
    assert len({answer["meta_info"]["worker_id"] for answer in answers}) == 2


@pytest.mark.slow
def test_tensors_that_are_staged_behind_another_routers_commit_leave_no_worker_stale(router, by_hand, new):
    (stubs, parent), tensors = by_hand, tensors_of(new.folder)
    piece = pb.FilePiece(starts_file=True, content=base64.b64decode(serialized({NORM: tensors.pop(NORM)})))
    digests = [stub.Stage(iter([pb.StageInput(id="norm", piece=piece)])).sent_digest for stub in stubs]
    revision = pb.Revision(serial=parent.serial + 1, id="norm", base=parent.base, sent_digest=digests[0])
    # A trainer who never comes keeps the workers busy, so that the commit and the next update line up.
    join = pb.JoinGroupRequest(master_address="127.0.0.1", master_port=free_port(), backend="gloo", world_size=2)
    calls = [stub.JoinGroup.future(join) for stub in stubs]
    calls += [stub.Commit.future(pb.CommitRequest(weights=revision, parent_id=parent.id)) for stub in stubs]
    router.post("/update_weights_from_tensor", serialized_named_tensors=[serialized(tensors)], weight_version="new")
    assert [call.exception() is None for call in calls] == [False, False, True, True]
    assert [worker["state"] for worker in workers(router)] == ["serving"] * 2
    assert_same(probe(router), new.answers, "new")


@pytest.mark.slow
def test_a_late_worker_that_cannot_release_memory_blocks_no_resume(fleet, router, old, monkeypatch):
    monkeypatch.setattr(fleet, "_worker_flags", ["--enable-return-routed-experts"])
    router.post("/release_memory_occupation")
    router.wait_for(late := fleet.start("worker"), state="stale")
    router.post("/resume_memory_occupation")
    router.wait_for(late)
    assert_same(probe(router), old.answers, "old")
    assert "--enable-memory-saver" in refusal(router, "/release_memory_occupation")
    late.kill()


def test_a_request_that_moves_after_an_update_keeps_its_past_and_the_late_worker_catches_up(fleet, router, old, new):
    with in_flight(router) as futures:
        router.post("/pause_generation", mode="retract")
        load(router, new, "new")
        fleet.alive("worker")[0].kill()
        fleet.join(router, "worker")
        assert total(router, "running") == 0
    for future in futures:
        errors = replay_errors(future.result(), {"old": old, "new": new})
        assert len(errors) == 2 and max(errors) < 1e-3
    assert_same(answers := probe(router), new.answers, "new")
    assert len({answer["meta_info"]["worker_id"] for answer in answers}) == 2


@pytest.mark.slow
def test_a_worker_that_missed_tensors_gets_no_traffic_until_they_are_sent_again(fleet, router, new):
    sleeper, tensors = fleet.alive("worker")[0], list(tensors_of(new.folder).items())
    sleeper.signal(signal.SIGSTOP)
    router.wait_for(sleeper, state="unreachable")
    router.post("/update_weights_from_tensor", serialized_named_tensors=[serialized(dict(tensors))], weight_version="a")
    sleeper.signal(signal.SIGCONT)
    fleet.redis.stop()
    fleet.redis.start()
    other = as_admin(fleet.start("router", *ROUTER_FLAGS))
    for each in (router, other):
        each.wait_for(sleeper, state="stale")
        each.wait_for(*fleet.alive("detokenizer"), *fleet.alive("tokenizer"), fleet.alive("worker")[1])
        assert_same(answers := probe(each), new.answers, "a")
        assert len({answer["meta_info"]["worker_id"] for answer in answers}) == 1
    for each, part, state in zip((router, other), (tensors[:9], tensors[9:]), ("stale", "serving"), strict=True):
        each.post("/update_weights_from_tensor", serialized_named_tensors=[serialized(dict(part))], weight_version="b")
        assert each.entry(sleeper)["state"] == state
    router.wait_for(sleeper)
    assert_same(answers := probe(router), new.answers, "b")
    assert len({answer["meta_info"]["worker_id"] for answer in answers}) == 2
    other.kill()


@pytest.mark.slow
def test_a_late_worker_does_not_load_files_that_were_overwritten(fleet, router, old, new, tmp_path):
    router.post("/update_weights_from_disk", model_path=str(rewritten(new.folder, tmp_path, dict)), weight_version="a")
    rewritten(old.folder, tmp_path, dict)
    router.wait_for(late := fleet.start("worker"), state="stale")
    eventually(lambda: "have changed since the fleet loaded them" in router.log)
    assert_same(probe(router), new.answers, "a")
    router.post("/update_weights_from_disk", model_path=str(tmp_path), weight_version="b")
    assert router.entry(late)["state"] == "serving"
    assert_same(probe(router), old.answers, "b")
    late.kill()


@pytest.mark.slow
def test_a_fleet_whose_workers_are_all_stale_serves_again_after_an_update(fleet, router, new):
    tensors = {"serialized_named_tensors": [serialized(tensors_of(new.folder))]}
    router.post("/update_weights_from_tensor", **tensors, weight_version="a")
    for worker in fleet.alive("worker"):
        worker.kill()
    router.wait_for(fleet.start("worker"), fleet.start("worker"), state="stale")
    assert router.http.get("/ready").status_code == 503
    assert router.http.get("/server_info").json()["weight_update_ranks"] == 2
    router.post("/update_weights_from_tensor", **tensors, weight_version="b")
    assert_same(probe(router), new.answers, "b")
