"""A fleet in which one worker drafts by default and one does not, and a trainer that has no MTP head."""

import pytest

from tests.support.fleets import running_fleet
from tests.support.qwen3_next import NEXT, write_hybrid
from tests.support.servers import serving
from tests.support.updates import (
    ADMIN_KEY,
    as_admin,
    assert_same,
    in_memory,
    probe,
    rewritten,
    serialized,
    upside_down,
)

pytestmark = pytest.mark.slow

FLAGS = "--enable-return-routed-experts --skip-tokenizer-init --max-total-tokens 2048 --max-running-requests 8"
PLAIN = "--speculative-algorithm", "NONE"


def test_both_take_updates_without_a_head_and_answer_alike(tmp_path):
    def check(expected, version):
        assert_same(answers := probe(router), expected, version)
        metas = [answer["meta_info"] for answer in answers]
        assert len({meta["worker_id"] for meta in metas}) == 2
        assert len({meta["worker_id"] for meta in metas if "spec_verify_ct" in meta}) == 1

    def headless(tensors):
        return upside_down({name: each for name, each in tensors.items() if not name.startswith("mtp.")})

    first = write_hybrid(tmp_path / "first", NEXT)
    second = rewritten(first, tmp_path / "second", headless)
    with serving(second, "--device", "cpu", "--dtype", "float32", *FLAGS.split()) as server:
        after = probe(server)
        assert "MTP" not in server.log
    with running_fleet(first, *FLAGS.split(), "--speculative-disable-backoff", "--weight-version", "first") as fleet:
        balanced = "--load-balance-method", "round_robin", "--skip-tokenizer-init"
        router = as_admin(fleet.start("router", "--admin-api-key", ADMIN_KEY, *balanced))
        plain, drafting = fleet.start("worker", *PLAIN), fleet.start("worker", "--tp-size", 2)
        router.wait_for(plain, drafting, fleet.start("detokenizer", "--skip-tokenizer-init"))
        assert drafting.log.count("Drafting with the checkpoint's MTP head") == 1 and "MTP" not in plain.log
        check(before := probe(router), "first")
        trained = [serialized(in_memory(first))]
        for action in ("snapshot", "reset_tensors"):
            router.post("/weights_checker", action=action)
        router.post("/update_weights_from_tensor", serialized_named_tensors=trained, weight_version="same")
        router.post("/weights_checker", action="compare")
        router.post("/update_weights_from_disk", model_path=str(second), weight_version="second")
        check(after, "second")
        router.post("/update_weights_from_tensor", serialized_named_tensors=trained, weight_version="third")
        check(before, "third")
