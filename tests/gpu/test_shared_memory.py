"""A trainer on the same GPU hands over bfloat16 weights by CUDA IPC, to a model that is served in FP8."""

import pytest
import torch

from tests.gpu.test_agreement import POOL_TOKENS
from tests.support.checkpoints import write_real_widths
from tests.support.updates import PREFIX, in_memory, rewritten, upside_down
from trunkline import Engine
from trunkline.offline.bucket import Bucket
from trunkline.offline.errors import EngineError

pytestmark = pytest.mark.gpu(gib=7, seconds=60)


def test_it_gives_the_same_model_as_the_checkpoint_and_frees_its_bucket(tmp_path):
    def logprobs():
        reply = engine.generate(None, {"max_new_tokens": 0}, input_ids=PREFIX, return_logprob=True, logprob_start_len=0)
        return reply["meta_info"]["input_token_logprobs"]

    first = write_real_widths(tmp_path / "first", "Qwen3-30B-A3B", layers=2, num_experts=32, vocab_size=16_000)
    second = rewritten(first, tmp_path / "second", upside_down)
    held = {name: tensor.cuda() for name, tensor in in_memory(second).items()}
    with Engine(first, quantization="fp8", max_total_tokens=POOL_TOKENS, disable_radix_cache=True) as engine:
        before, allocated = logprobs(), torch.cuda.memory_allocated()
        engine.update_weights_from_shared_memory(held, bucket_bytes=2**27)
        after = logprobs()
        assert torch.cuda.memory_allocated() == allocated
        engine.update_weights_from_disk(second)
        assert before != after == logprobs()
        (bucket := Bucket(2**27)).add("model.norm.weight", torch.zeros_like(held["model.norm.weight"]))
        fields = bucket.take()
        for wrong, cause in [
            ({"size": 2**36}, "few"),
            ({"offset": 2**36}, "few"),
            ({"cuda_handle": "00" * 64}, "opened"),
        ]:
            with pytest.raises(EngineError, match=cause):
                engine.post("/update_weights_from_shared_memory", **fields | {"memory": fields["memory"] | wrong})
        engine.update_weights_from_shared_memory(held)
        assert logprobs() == after
