"""verl's two interfaces: a replica starts the engine in a Ray actor, and each trainer process has an adapter to it."""

import asyncio
import os
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput
from verl.workers.rollout.utils import ensure_async_iterator

from trunkline.offline.bucket import Bucket
from trunkline.offline.errors import EngineError
from trunkline.offline.verl.server import MEMORY_TAGS, RolloutServer


class _ServerActor(RolloutServer):
    async def generate(self, **request: Any) -> TokenOutput:
        return TokenOutput(**await self.sample(**request))


class EngineReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        if self.nnodes > 1:
            raise EngineError(f"a replica of {self.world_size} GPUs does not fit on one node")
        places = await asyncio.gather(*(worker.__ray_call__.remote(_place) for worker in self.workers))
        role = "reward" if self.is_reward_model else "teacher" if self.is_teacher_model else "policy"
        name = _actor_name(role + self.name_suffix, self.replica_rank)
        actor = ray.remote(_ServerActor).options(
            name=name,
            num_cpus=0,
            max_concurrency=self.max_concurrency,
            scheduling_strategy=NodeAffinitySchedulingStrategy(places[0][0], soft=False),
        )
        gpus = [gpu for _, own in places for gpu in own]
        server = actor.remote(self.config, self.model_config.local_path, self.replica_rank, gpus)
        await server.start.remote(trust_remote_code=self.model_config.trust_remote_code)
        self.servers, self._server_handle, self._server_address = [server], server, name


class ServerAdapter(BaseRollout):
    """Only the first trainer process of a replica calls the engine."""

    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1) -> None:
        super().__init__(config, model_config, device_mesh)
        own = self.config
        size = own.tensor_model_parallel_size * own.data_parallel_size * own.pipeline_model_parallel_size
        replica, rank = divmod(int(os.environ["RANK"]), size)
        self._name = _actor_name("policy", replica if replica_rank < 0 else replica_rank)
        self._is_first = rank == 0

    async def resume(self, tags: list[str]) -> None:
        if self._is_first:
            await ray.get_actor(self._name).set_released.remote(False, tags)

    async def release(self) -> None:
        if self._is_first:
            await ray.get_actor(self._name).set_released.remote(True, MEMORY_TAGS)

    async def update_weights(
        self, weights: Any, wire_format: str = "named_tensors", global_steps: int | None = None, **options: Any
    ) -> None:
        if options.get("peft_config") or wire_format != "named_tensors":
            raise EngineError("trunkline takes whole tensors: merge LoRA adapters, and send no deltas")
        if not self._is_first:
            async for _ in ensure_async_iterator(weights):
                pass  # Gathering a tensor is a collective, in which every process must take part.
            return
        server = ray.get_actor(self._name)
        bucket = Bucket(self.config.checkpoint_engine.update_weights_bucket_megabytes << 20)
        await server.post.remote("/begin_weight_update")
        async for name, tensor in ensure_async_iterator(weights):
            if not bucket.fits(name, tensor):
                await server.load.remote(bucket.take(), global_steps)
            bucket.add(name, tensor)
        if bucket:
            await server.load.remote(bucket.take(), global_steps)
        await server.post.remote("/end_weight_update")


def _actor_name(role: str, replica_rank: int) -> str:
    return f"trunkline_{role}_{replica_rank}"


def _place(worker: object) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])
