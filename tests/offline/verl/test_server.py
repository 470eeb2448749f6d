"""The calls that verl 0.9 makes on a rollout server, in its order and shapes, and the shared memory behind them."""

import asyncio
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.reference import Reference
from tests.support.updates import PREFIX, in_memory, rewritten, tensors_of
from trunkline import EngineError
from trunkline.offline.bucket import Bucket
from trunkline.offline.verl.server import RolloutServer

pytestmark = pytest.mark.slow

NORM = "model.norm.weight"
SAMPLING = {"temperature": 0.7, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}
CONFIG = {"dtype": "float32", "quantization": None, "gpu_memory_utilization": 0.5, "enforce_eager": False, "seed": 42}
CONFIG |= {f"{kind}_parallel_size": 1 for kind in ("tensor_model", "data", "expert", "pipeline_model")}
CONFIG |= {"max_num_seqs": 4, "max_model_len": None, "prompt_length": 64, "response_length": 6, "ignore_eos": True}
CONFIG |= dict.fromkeys(("enable_prefix_caching", "free_cache_engine", "enable_rollout_routing_replay"), True)
CONFIG |= {"logprobs_mode": "processed_logprobs", "engine_kwargs": {"trunkline": {"device": "cpu"}}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe", seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    """Its experts are fused, so a bucket must not part an expert's gate and up matrices."""
    fused = rewritten(folders[0], tmp_path_factory.mktemp("fused"), lambda _: in_memory(folders[0]))
    server = RolloutServer(SimpleNamespace(**CONFIG), str(fused), 0, [])
    asyncio.run(server.start(trust_remote_code=False))
    with server.engine:
        yield server


def sample(server, sampling=SAMPLING, **others):
    request = {"request_id": "r", "prompt_ids": PREFIX, "sampling_params": sampling, "image_data": None}
    return asyncio.run(server.sample(**request | others))


def assert_serves(server, folder):
    output = sample(server)
    with torch.inference_mode():
        logits = Reference(folder).model(torch.tensor([PREFIX + output["token_ids"][:-1]])).logits[0, -6:]
    expected = (logits / 0.7).log_softmax(-1)[range(6), output["token_ids"]]
    np.testing.assert_allclose(output["log_probs"], expected, atol=1e-3)
    return output


def test_rounds_of_sleep_update_and_rollout(server, folders):
    async def update(step):
        await server.sleep()
        await server.set_released(False, ["weights"])
        bucket = Bucket(2**24)
        for name, tensor in in_memory(folders[step % 2]).items():
            bucket.add(name, tensor)
        await server.load(bucket.take(), step)
        await server.set_released(False, ["kv_cache"])

    for step in (1, 2, 3):
        asyncio.run(update(step))
        output = assert_serves(server, folders[step % 2])
        assert output["routed_experts"].shape == (len(PREFIX) + 5, 3, 4) and output["stop_reason"] == "completed"
        assert output["extra_fields"]["global_steps"] == step
    assert len(sample(server, SAMPLING | {"max_tokens": 2})["token_ids"]) == 2
    with pytest.raises(EngineError, match="images"):
        sample(server, image_data=["a picture"])


def test_many_buckets_are_one_update_and_a_failed_one_generates_nothing(server, folders):
    engine, tensors = server.engine, tensors_of(folders[0])
    tensors[NORM] = torch.stack([tensors[NORM]] * 2, 1)[:, 0]  # Not contiguous.
    engine.update_weights_from_shared_memory(tensors, bucket_bytes=100_000, weight_version="a")
    assert_serves(server, folders[0])
    with pytest.raises(EngineError, match="no_such_tensor"):
        engine.update_weights_from_shared_memory({"no_such_tensor": torch.ones(2)})
    assert_serves(server, folders[0])

    with pytest.raises(EngineError, match="no_such_tensor"):
        engine.update_weights_from_shared_memory(
            {NORM: -tensors[NORM], "no_such_tensor": torch.ones(2)}, bucket_bytes=1
        )
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(engine.async_generate(input_ids=PREFIX, sampling_params={"max_new_tokens": 1}), 1))
    engine.update_weights_from_shared_memory({NORM: tensors[NORM]})
    assert_serves(server, folders[0])


def test_only_a_buckets_own_memory_is_read(server, folders):
    (bucket := Bucket(1024)).add(NORM, tensors_of(folders[0])[NORM])
    fields = bucket.take()
    with open(folders[0] / "model.safetensors", "rb") as file:
        for memory, others, cause in [
            ({"pid": os.getpid(), "descriptor": file.fileno()}, {}, "is not there"),
            ({"token": "other"}, {}, "is not there"),
            ({"size": 2048}, {}, "fewer than"),
            ({"cuda_handle": "00"}, {}, "runs on a CPU"),
            ({}, {"offsets": [1000]}, "not within"),
            ({}, {"offsets": []}, "as long as names"),
        ]:
            with pytest.raises(EngineError, match=cause):
                asyncio.run(server.load(fields | {"memory": fields["memory"] | memory} | others, 9))
