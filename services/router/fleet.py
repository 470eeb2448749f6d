"""The other services, and the router's one-off calls to them."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc import tokenizer_pb2, worker_pb2
from trunkline.common.rpc.detokenizer_pb2_grpc import DetokenizerStub
from trunkline.common.rpc.tokenizer_pb2_grpc import TokenizerStub
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub
from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.request import Model

_HEALTH_SECONDS = 5
_CONTROL_SECONDS = 60

Reply = TypeVar("Reply")


class Fleet:
    def __init__(self, members: Mapping[str, Sequence[str]], settings: Settings) -> None:
        self._settings = settings
        self._channels = {role: open_channel(address) for role, (address,) in members.items()}
        self._tokenizer = TokenizerStub(self._channels["tokenizer"])
        self._worker = WorkerStub(self._channels["worker"])
        self._model: Model | None = None
        self.detokenizer = DetokenizerStub(self._channels["detokenizer"])
        self.worker_address = members["worker"][0]

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    async def check_ready(self) -> None:
        await asyncio.gather(*map(self._check_serving, self._channels))

    async def model(self) -> Model:
        if self._model is None:
            await self.check_ready()
            describe = self._tokenizer.Describe(tokenizer_pb2.DescribeTokenizerRequest(), timeout=_CONTROL_SECONDS)
            tokenizer = await _answer("tokenizer", describe)
            model = (await self.describe_worker()).model
            eos_ids = (*model.eos_token_ids, *tokenizer.eos_token_ids)
            self._model = Model(
                name=self._settings.served_model_name or self._settings.model_path,
                vocab_size=model.vocab_size,
                max_sequence_length=model.max_sequence_length,
                eos_token_ids=frozenset(token for token in eos_ids if token < model.vocab_size),
                sampling_defaults=dict(model.sampling_defaults),
                routed_experts_row_shape=tuple(model.routed_experts_row_shape),
                weight_version=model.weight_version,
                has_tokenizer=not self._settings.skip_tokenizer_init,
            )
        return self._model

    async def describe_worker(self) -> worker_pb2.WorkerDescription:
        request = worker_pb2.DescribeWorkerRequest()
        return await _answer("worker", self._worker.Describe(request, timeout=_CONTROL_SECONDS))

    async def flush_cache(self, timeout: float) -> bool:
        request = worker_pb2.FlushCacheRequest(timeout_seconds=timeout)
        return (await _answer("worker", self._worker.FlushCache(request, timeout=timeout + _CONTROL_SECONDS))).flushed

    async def encode(self, request: tokenizer_pb2.EncodeRequest) -> Sequence[tokenizer_pb2.EncodedPrompt]:
        return (await _answer("tokenizer", self._tokenizer.Encode(request))).prompts

    async def decode(self, ids: bytes, skip_special_tokens: bool) -> str:
        request = tokenizer_pb2.DecodeRequest(ids=[ids], skip_special_tokens=skip_special_tokens)
        return (await _answer("tokenizer", self._tokenizer.Decode(request))).texts[0]

    async def _check_serving(self, role: str) -> None:
        health = health_pb2_grpc.HealthStub(self._channels[role])
        reply = await _answer(role, health.Check(health_pb2.HealthCheckRequest(), timeout=_HEALTH_SECONDS))
        if reply.status != health_pb2.HealthCheckResponse.SERVING:
            raise UnavailableError(f"the {role} is not serving")


async def _answer(role: str, call: Awaitable[Reply]) -> Reply:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        match error.code():
            case grpc.StatusCode.INVALID_ARGUMENT:
                raise RequestError(error.details() or f"the {role} refused the request") from error
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise RequestError(f"the request is too large for the {role}", 413) from error
            case grpc.StatusCode.UNKNOWN:
                raise RequestError(f"the {role} failed; its log has the cause", 500) from error
            case _:
                raise UnavailableError(f"the {role} does not answer; it may be starting or stopping") from error
