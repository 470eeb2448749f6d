"""--enable-deterministic-inference on a GPU, through HTTP, at real widths."""

import pytest

from tests.support.agreement import Judge
from tests.support.checkpoints import write_real_widths
from tests.support.same_bits import FLAG, Probe
from tests.support.servers import serving

pytestmark = pytest.mark.gpu(gib=10, seconds=120)

POOL_TOKENS, PROMPT, OUTPUT = 40_000, 1500, 100
DENSE = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}


@pytest.mark.parametrize("quantization", [[], ["--quantization", "fp8"]], ids=["bf16", "fp8"])
@pytest.mark.parametrize("config", [{}, DENSE], ids=["qwen3_moe", "qwen3"])
def test_one_request_has_the_same_bits_however_it_runs(tmp_path, config, quantization):
    folder, routes = write_real_widths(tmp_path, "Qwen3-30B-A3B", layers=2, **config), not config
    flags = [FLAG, "--max-total-tokens", POOL_TOKENS, *quantization, *["--enable-return-routed-experts"] * routes]
    with serving("--model", folder, *flags) as server:
        assert server.http.get("/server_info").json()["kernels"]["decode_attention"] == "invariant"
        probe = Probe(server, 150_000, PROMPT, OUTPUT, routes=routes)
        for size in (2, 33, 128):
            probe.check_in_a_batch(size)
            probe.check_in_a_full_batch(size)
        probe.check_cached()
        probe.check_preempted(neighbours=42, length=880)
        probe.check_rescored()
    if not quantization:
        Judge(folder).check([probe.prompt], [probe.alone])
