"""`trunkline serve`, where several ranks or replicas each take their part of an update."""

import psutil
import pytest

from tests.support.qwen3_next import NEXT, write_hybrid
from tests.support.servers import eventually, serving
from tests.support.trainer import Trainer
from tests.support.updates import (
    ADMIN_KEY,
    as_admin,
    assert_same,
    in_memory,
    probe,
    rewritten,
    serialized,
    tensors_of,
    upside_down,
)

FLAGS = ["--device", "cpu", "--dtype", "float32", "--enable-return-routed-experts", "--admin-api-key", ADMIN_KEY]
WIDER = [
    "--tp-size 2",
    "--tp-size 2 --dp-size 2",
    "--tp-size 2 --dp-size 2 --enable-dp-attention",
    "--tp-size 2 --ep-size 2 --dp-size 2 --enable-dp-attention --moe-a2a-backend all_to_all",
    "--speculative-algorithm NGRAM",
    "--pp-size 2",
]


@pytest.mark.parametrize(
    "layout", ["--tp-size 2 --ep-size 2", *(pytest.param(x, marks=pytest.mark.slow) for x in WIDER)]
)
def test_every_source_reaches_every_rank(old, new, layout):
    flags = [*FLAGS, "--enable-memory-saver", *layout.split()]
    with Trainer() as trainer, serving(new.folder, *flags, "--load-format", "dummy") as server:
        as_admin(server).post("/update_weights_from_disk", model_path=str(old.folder), weight_version="disk")
        before = probe(server)
        assert before[0]["output_ids"] != new.answers[0]["output_ids"]
        trainer.join(server)
        assert trainer.send(new.folder, weight_version="group").status_code == 200
        assert_same(probe(server), new.answers, "group")
        server.post("/release_memory_occupation")
        server.post("/resume_memory_occupation")
        server.post("/update_weights_from_tensor", serialized_named_tensors=[serialized(in_memory(old.folder))])
        assert_same(probe(server), before, "group")
        server.post("/update_weights_from_disk", model_path=str(new.folder), weight_version="last")
        assert_same(probe(server), new.answers, "last")


@pytest.mark.slow
def test_a_hybrid_model_with_a_draft_head_is_updated_whole(tmp_path):
    first = write_hybrid(tmp_path / "first", NEXT)
    second, flags = rewritten(first, tmp_path / "second", upside_down), [*FLAGS, "--speculative-algorithm", "NEXTN"]
    with serving(second, *flags) as server:
        expected = probe(server)
    with serving(first, *flags) as server:
        probe(as_admin(server))
        server.post("/update_weights_from_disk", model_path=str(second), weight_version="second")
        assert_same(probe(server), expected, "second")


@pytest.mark.slow
def test_a_restarted_worker_loads_the_disk_update_and_waits_for_what_was_sent_since(old, new):
    def worker_states():
        return [each["state"] for each in server.http.get("/fleet").json()["members"] if each["role"] == "worker"]

    def send(*names):
        for name in names:
            server.post("/update_weights_from_tensor", serialized_named_tensors=[serialized({name: tensors[name]})])

    tensors, names = tensors_of(old.folder), ["model.norm.weight", "lm_head.weight"]
    with serving(old.folder, *FLAGS, "--failover-timeout", "0.1") as server:
        as_admin(server).post("/update_weights_from_disk", model_path=str(new.folder), weight_version="mixed")
        send(*names)
        expected, children = probe(server), psutil.Process(server.process.pid).children(recursive=True)
        next(child for child in children if "trunkline.worker.engine" in child.cmdline()).kill()
        eventually(lambda: "Loaded the fleet's weights" in server.log and worker_states() == ["stale"])
        send(names[1])
        response = server.http.post("/generate", json={"input_ids": [3]})
        assert response.status_code == 503 and "the fleet's version" in response.text
        send(names[0])
        assert_same(probe(server), expected, "mixed")
