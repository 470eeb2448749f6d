"""The methods that verl calls on a rollout server, on an `Engine`. It imports neither verl nor Ray."""

import asyncio
import base64
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from trunkline.offline.engine import Engine

MEMORY_TAGS = ("weights", "kv_cache")

# With exactly these, raw logprobs are the processed ones, and need no sort of the vocabulary.
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1}


class RolloutServer:
    def __init__(self, config: Any, model_path: str, replica_rank: int, gpus: Sequence[str]) -> None:
        """`config` is verl's `RolloutConfig`."""
        self._config, self._model_path, self._replica_rank, self._gpus = config, model_path, replica_rank, gpus
        self._global_steps: int | None = None

    async def start(self, **flags: Any) -> None:
        config = self._config
        if self._gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus)
        flags |= {
            "dtype": config.dtype,
            "quantization": config.quantization,
            "tp_size": config.tensor_model_parallel_size * config.data_parallel_size,
            "dp_size": config.data_parallel_size,
            "enable_dp_attention": config.data_parallel_size > 1,
            "ep_size": config.expert_parallel_size,
            "pp_size": config.pipeline_model_parallel_size,
            "mem_fraction_static": config.gpu_memory_utilization,
            "max_running_requests": config.max_num_seqs,
            "context_length": config.max_model_len,
            "disable_cuda_graph": config.enforce_eager,
            "disable_radix_cache": not config.enable_prefix_caching,
            "enable_memory_saver": config.free_cache_engine,
            "enable_return_routed_experts": config.enable_rollout_routing_replay,
            "random_seed": config.seed + self._replica_rank,  # Replicas get the same prompts, and must differ on them.
            **(config.engine_kwargs.get("trunkline") or {}),
        }
        self.engine = await asyncio.to_thread(Engine, self._model_path, **flags)
        self._context_length = (await asyncio.to_thread(self.engine.get_server_info))["context_length"]

    async def sample(
        self, prompt_ids: Sequence[int], sampling_params: dict[str, Any], request_id: str, **others: Any
    ) -> dict[str, Any]:
        """The fields of verl's `TokenOutput`. `others` are fields of `/generate`, such as `image_data`."""
        config, sampling = self._config, dict(sampling_params)
        wants_logprobs = bool(sampling.pop("logprobs", False))
        usual = min(config.response_length, config.prompt_length + config.response_length - len(prompt_ids))
        length = sampling.pop("max_new_tokens", sampling.pop("max_tokens", usual))
        is_processed = config.logprobs_mode == "processed_logprobs" and sampling != _NEUTRAL
        sampling["max_new_tokens"] = max(0, min(length, self._context_length - len(prompt_ids) - 1))
        reply = await self.engine.async_generate(
            input_ids=prompt_ids,
            sampling_params={"ignore_eos": config.ignore_eos} | sampling,
            rid=request_id,
            return_logprob=wants_logprobs,
            logprobs_mode="sampled" if is_processed else "raw",
            return_routed_experts=config.enable_rollout_routing_replay,
            **others,
        )
        meta, routes = reply["meta_info"], None
        if "routed_experts" in meta:
            rows = np.frombuffer(base64.b64decode(meta["routed_experts"]), "<i4")
            routes = rows.reshape(meta["routed_experts_shape"]).copy()
        return {
            "token_ids": reply["output_ids"],
            "log_probs": [entry[0] for entry in meta["output_token_logprobs"]] if wants_logprobs else None,
            "routed_experts": routes,
            "stop_reason": "aborted" if meta["finish_reason"]["type"] == "abort" else "completed",
            "num_preempted": meta["num_retractions"],
            "extra_fields": {"global_steps": self._global_steps, "num_cached_tokens": meta["cached_tokens"]},
        }

    async def post(self, route: str, **fields: Any) -> Any:
        return await asyncio.to_thread(self.engine.post, route, **fields)

    async def load(self, bucket: dict[str, Any], global_steps: int | None) -> None:
        await self.post("/update_weights_from_shared_memory", **bucket, weight_version=global_steps)
        self._global_steps = global_steps

    async def set_released(self, is_released: bool, tags: Sequence[str]) -> None:
        if self._config.free_cache_engine:
            await self.post(f"/{'release' if is_released else 'resume'}_memory_occupation", tags=tags)

    async def sleep(self) -> None:
        await self.set_released(True, MEMORY_TAGS)

    async def wake_up(self) -> None:
        await self.set_released(False, MEMORY_TAGS)

    async def release_kv_cache(self) -> None:
        await self.set_released(True, ["kv_cache"])

    async def resume_kv_cache(self) -> None:
        await self.set_released(False, ["kv_cache"])

    async def clear_kv_cache(self) -> None:
        await self.post("/flush_cache")

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Later requests always wait for `resume_generation`, as they do with SGLang."""
        await self.post("/pause_generation", mode="abort")

    async def resume_generation(self) -> None:
        await self.post("/continue_generation")

    async def start_profile(self, **_: Any) -> None:
        await self.post("/start_profile")

    async def stop_profile(self) -> None:
        await self.post("/stop_profile")
