"""The host and disk tiers through HTTP, with real processes."""

import glob
import random

import numpy as np
import pytest

from tests.support.agreement import routes_of
from tests.support.checkpoints import write_checkpoint
from tests.support.conformance import assert_agrees
from tests.support.reference import Reference
from tests.support.servers import eventually, serving

pytestmark = pytest.mark.slow

FLAGS = "--device cpu --dtype float32 --enable-return-routed-experts --max-total-tokens 256 --hicache-ratio 4"
PROMPTS = [random.Random(seed).choices(range(3, 259), k=200) for seed in range(3)]


def tiers_hit(server, reference, prompt):
    """Asks the last attention group, whose ranks are not the scheduler's."""
    fields = {"return_logprob": True, "return_routed_experts": True, "routed_dp_rank": 1}
    answer = server.generate(input_ids=prompt, sampling_params={"max_new_tokens": 3, "ignore_eos": True}, **fields)
    meta = answer["meta_info"]
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    assert_agrees(reference, prompt + answer["output_ids"], logprobs, np.asarray(routes_of(meta)))
    return {tier for tier in ("device", "host", "storage") if (meta.get("cached_tokens_details") or {}).get(tier)}


def test_hits_survive_eviction_and_a_restart_but_not_damage_an_update_or_a_flush(tmp_path):
    first, second = (write_checkpoint(tmp_path / str(seed), "qwen3_moe", seed=seed) for seed in (0, 1))
    old, new, disk = Reference(first), Reference(second), tmp_path / "disk"
    flags = [first, *FLAGS.split(), "--hicache-storage-backend", "file", "--hicache-storage-dir", disk]
    flags += ["--tp-size", 2, "--dp-size", 2, "--enable-dp-attention", "--admin-api-key", "admin"]

    def files():
        return [disk / name for name in glob.glob("*/*/*/*.0", root_dir=disk)]

    with serving(*flags) as server:
        assert [tiers_hit(server, old, prompt) for prompt in PROMPTS] == [set()] * 3
        assert tiers_hit(server, old, PROMPTS[0]) == {"host"}
        assert server.http.get("/server_info").json()["internal_states"][1]["host_pools"][0]["cached"] >= 24
        eventually(lambda: server.http.get("/status/data").json()["model"]["cache"]["host"]["tokens"])  # A heartbeat.
        shown = server.http.get("/status/data").json()["model"]
        assert shown["prompt_sources"]["host"]
        eventually(lambda: f"cached_host={shown['prompt_sources']['host']} " in server.log)
        eventually(lambda: len(files()) == 3 * 12 * 2)  # For each page, the KV cache and the routed experts.
    with serving(*flags) as server:
        assert tiers_hit(server, old, PROMPTS[1]) == {"storage"}
        for path in files():
            path.write_bytes(path.read_bytes()[:-1] + b"?")
        assert tiers_hit(server, old, PROMPTS[2]) == set()
        server.http.headers["Authorization"] = "Bearer admin"
        server.post("/update_weights_from_disk", model_path=str(second))
        assert [tiers_hit(server, new, prompt) for prompt in PROMPTS] == [set()] * 3
        server.flush()
        eventually(lambda: not files())
        assert tiers_hit(server, new, PROMPTS[0]) == set()
