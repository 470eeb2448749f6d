"""--enable-deterministic-inference on a GPU, through HTTP, at real widths."""

import pytest

from tests.gpu.test_deepseek_models import FLAGS, assert_runs_kernels_in_graphs, written
from tests.support.agreement import Judge
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint, write_real_widths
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
            probe.check_in_a_full_batch(size)
        probe.check_in_every_way((2, 33, 128), neighbours=42, length=880)
    if not quantization:
        Judge(folder).check([probe.prompt], [probe.alone])


def check_a_long_request(folder, judge, *flags):
    """Its decodes cross into a third split of keys, and an indexer starts to discard there."""
    with serving(folder, FLAG, *FLAGS.split(), *flags) as server:
        assert_runs_kernels_in_graphs(server)
        probe = Probe(server, VOCAB_SIZE, 2030, 60, routes=True)
        probe.check_in_every_way((2, 16), neighbours=6, length=300)
    judge.check([probe.prompt], [probe.alone])


@pytest.mark.gpu(gib=3, seconds=70)
def test_qwen3_moe_at_two_ranks(tmp_path):
    widths = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 128, "intermediate_size": 128}
    folder = write_checkpoint(tmp_path, "qwen3_moe", **widths)
    check_a_long_request(folder, Judge(folder), "--tp", 2, "--ep", 2, "--gpu-id-step", 0)


@pytest.mark.gpu(gib=14, seconds=150)
def test_deepseek_v32(tmp_path):
    check_a_long_request(*written(tmp_path, "v32"))
