"""When pulling a prefix is quicker than computing it."""

import time

import pytest
from msgspec.structs import replace

from tests.support.simulated_executor import MODELS, settings_for
from trunkline.common.token_ids import pack_ids
from trunkline.worker.engine.peers import PeerConnector
from trunkline.worker.scheduling.cost_model import CostModel, StepSize
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.scheduling.messages import Peer, SequenceRequest
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.serving.kv_transfer.plan import KVLayout

STATES = [replace(MODELS["full"][0], shape=(25_000,))]  # 100 kB a token.


def test_it_weighs_the_measured_link_against_the_measured_steps(monkeypatch):
    def match(peer_cache="auto", **fields):
        settings = settings_for(peer_cache=peer_cache, device="cuda")
        layout = size_cache(STATES, 1 << 30, settings)
        connector = PeerConnector([].append, layout, settings, costs)
        connector.note_speed(speed)
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic(): now + age)  # noqa: B008
        request = SequenceRequest(id=0, packed_ids=pack_ids([1] * 250), prompt_length=250, max_new_tokens=1, **fields)
        request.peer = Peer("worker", "address", 200, "request")
        return connector.match(Sequence(request), KVCacheManager(layout, True, False))

    costs, speed, age = CostModel(0.1), 0, 0
    assert (match(), match("always"), match("always", logprobs_start=102)) == (0, 200, 100)
    costs.add(StepSize().with_chunk(0, 64), 0.064)
    assert match() == 200
    speed = 1e7
    assert match() == 0
    age = 61
    assert match() == 200


@pytest.mark.parametrize(
    "flags",
    [{"peer_cache": "off"}, {"enable_deterministic_inference": True}, {"disable_radix_cache": True}, {"nnodes": 2}],
)
def test_workers_share_only_caches_of_one_kind(flags):
    def key(model="model", states=STATES, ranks=1, **flags):
        settings = settings_for(redis_url="redis://unused", **flags)
        return KVLayout(size_cache(states, 1 << 30, settings).pools, ranks).peer_cache_key(model, settings)

    fp8 = [replace(STATES[0], dtype="float8_e4m3fn", value_bytes=1)]
    assert key() == key(ranks=2, max_total_tokens=512) and key(**flags) == ""
    assert (
        len({key(), key("other"), key(states=fp8), key(dtype="float16"), key(page_size=8), key(quantization="fp8")})
        == 6
    )
