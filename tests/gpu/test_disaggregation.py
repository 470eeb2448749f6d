"""A prefill and a decode worker that share one GPU, with graphs on."""

import pytest

from tests.disaggregation.pairs import prompt_of, running_pair
from tests.gpu.test_agreement import generate
from tests.support.agreement import Judge
from tests.support.checkpoints import write_checkpoint
from tests.support.qwen3_next import BLOCKS, NEXT, write_hybrid

pytestmark = pytest.mark.gpu(gib=4, seconds=90)

ON_THE_GPU = "--device cuda --dtype bfloat16"


@pytest.mark.parametrize(("is_hybrid", "transport"), [(False, "grpc"), (True, "grpc"), (True, "nixl")])
def test_moved_state_agrees_with_transformers(tmp_path, is_hybrid, transport):
    if is_hybrid:
        folder, drafting = write_hybrid(tmp_path, NEXT, BLOCKS), "--speculative-algorithm NEXTN"
    else:
        folder, drafting = write_checkpoint(tmp_path, "qwen3_moe", hidden_size=256), ""
    prompts = [prompt_of(length, seed=length) for length in (128, 301, 515)]
    with running_pair(
        folder, f"{ON_THE_GPU} --speculative-algorithm NONE", f"{ON_THE_GPU} {drafting}", transport
    ) as pair:
        answers = generate(pair.router, prompts, 20, return_routed_experts=True)
        assert pair.counts().tolist() == [len(prompts), 0]
        pair.assert_no_leak()
    Judge(folder).check(prompts, answers)
