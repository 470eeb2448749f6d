"""`trunkline serve`, whose experts move between ranks before, between and after weight updates."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import eventually, serving
from tests.support.updates import ADMIN_KEY, as_admin, assert_same, probe, serialized, tensors_of

FLAGS = ["--device", "cpu", "--dtype", "float32", "--enable-return-routed-experts", "--admin-api-key", ADMIN_KEY]
FLAGS += ["--enable-memory-saver", "--enable-metrics", "--enable-eplb", "--eplb-rebalance-num-iterations", "3"]
LAYOUT = "--pp-size 2 --tp 2 --attn-dp-size 2 --moe-a2a-backend all_to_all --ep-num-redundant-experts 4"
PROBES = 4


def samples(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == f"trunkline:{name}"]


@pytest.mark.slow
def test_answers_stay_the_same_while_experts_move(old, new):
    def moved():
        return sum(sample.value for sample in samples(server, "moved_experts_total"))

    def check_until_experts_have_moved(expected, version):
        before = moved()
        eventually(lambda: assert_same(probe(server, PROBES), expected[:PROBES], version) or moved() > before)

    layers = [str(layer) for layer, routes in enumerate(new.reference.forward([3, 4]).routes[0]) if routes.any()]
    with serving(new.folder, *FLAGS, *LAYOUT.split(), "--skip-tokenizer-init", "--weight-version", "first") as server:
        check_until_experts_have_moved(new.answers, "first")
        balances = {each.labels["layer"]: each.value for each in samples(server, "expert_balance")}
        assert sorted(balances) == layers and all(0.5 <= value <= 1 for value in balances.values())
        as_admin(server).post("/weights_checker", action="snapshot")

        as_admin(server).post("/update_weights_from_disk", model_path=str(old.folder), weight_version="old")
        answers = probe(server, PROBES)
        assert answers[0]["output_ids"] != new.answers[0]["output_ids"]
        check_until_experts_have_moved(answers, "old")

        # In two parts, with steps and moves between them: each part must leave the other's experts whole.
        tensors = tensors_of(new.folder)
        for parity in (0, 1):
            part = {name: tensors[name] for name in sorted(tensors)[parity::2]}
            server.post("/release_memory_occupation")
            server.post("/resume_memory_occupation")
            server.post(
                "/update_weights_from_tensor", serialized_named_tensors=[serialized(part)], weight_version="new"
            )
            probe(server, PROBES)
        check_until_experts_have_moved(new.answers, "new")
        as_admin(server).post("/weights_checker", action="compare")
