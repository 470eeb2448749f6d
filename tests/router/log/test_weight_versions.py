from trunkline.common.rpc.rollouts_pb2 import WeightsTag
from trunkline.router.log.weight_versions import WeightSpans

AS_LOADED = WeightsTag(id="", version="default")


def test_routed_experts_of_another_version_do_not_pass_for_a_workers_own():
    """A worker puts replayed tokens in its prefix cache if this id is its own, and every version starts with ""."""
    spans = WeightSpans()
    spans.version_id = "old"
    spans.note(AS_LOADED, 0)
    assert spans.only_id == AS_LOADED.id
    spans.version_id = "new"
    assert spans.only_id != AS_LOADED.id
    spans.note(AS_LOADED, 3)
    assert spans.only_id != AS_LOADED.id
    assert spans.fields(5)["weight_versions"] == [
        {"version": "old", "start": 0, "end": 3},
        {"version": "new", "start": 3, "end": 5},
    ]
