"""The tokenizer's gRPC server."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from trunkline.common.fleet import tracing
from trunkline.common.fleet.membership import Membership, new_member_id
from trunkline.common.grpc_support import MAX_MESSAGE_BYTES
from trunkline.common.heap import keep_freed_memory, long_lived, release_freed_memory
from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.tokenizer_pb2_grpc import TokenizerServicer, add_TokenizerServicer_to_server
from trunkline.common.settings import Settings
from trunkline.tokenizer.chat import limits
from trunkline.tokenizer.codec import Codec
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.images.service import ImageService

_LONG_REQUEST_BYTES = 64 * 1024
_HUGE_REQUEST_BYTES = 2**20  # Memory is returned to the system after these. Smaller ones run faster by reusing it.
_KEPT_BYTES = 8 * 2**20  # By default each thread's arena keeps up to 64 MiB, which even trimming does not release.
_USUAL_AMPLIFICATION = 8  # How much larger than its input a conversation may render.

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply", bound=Message)

logger = logging.getLogger(__name__)


class _AmplificationError(Exception):
    pass


class TokenizerService(TokenizerServicer):
    def __init__(self, codec: Codec | None, images: ImageService | None = None) -> None:
        self._codec = codec
        self._images = images
        # Separate pools, so that a short prompt never waits behind long ones or behind grammars.
        self._short_pool = ThreadPoolExecutor(2)
        self._long_pool = ThreadPoolExecutor(2)
        self._amplified_pool = ThreadPoolExecutor(1)  # For conversations that cost far more than their size suggests.
        self._grammar_pool = ThreadPoolExecutor(32)  # They mostly wait: the checker limits how many compile at once.

    async def Encode(self, request: pb.EncodeRequest, context: Any) -> pb.EncodeReply:
        logger.debug("Request %r has %d bytes to encode", request.request_id, request.ByteSize())
        with tracing.in_child_span("tokenize", request.traceparent):
            try:
                return await self._run(_encode_unless_amplified, request, context)
            except _AmplificationError:
                return await self._run(Codec.encode, request, context, self._amplified_pool)

    async def Decode(self, request: pb.DecodeRequest, context: Any) -> pb.DecodeReply:
        return await self._run(Codec.decode, request, context)

    async def FetchImage(self, request: pb.FetchImageRequest, context: Any) -> AsyncIterator[pb.FetchedImage]:
        async with self._image_service(context) as images:
            async for message in images.fetch(request):
                yield message

    async def DecodeImage(
        self, requests: AsyncIterator[pb.DecodeImageRequest], context: Any
    ) -> AsyncIterator[pb.DecodedImage]:
        async with self._image_service(context) as images:
            async for message in images.decode(requests):
                yield message

    async def PlanOutput(self, request: pb.Demands, context: Any) -> pb.OutputPlan:
        has_grammar = request.kind or request.requires_call
        return await self._run(Codec.plan, request, context, self._grammar_pool if has_grammar else None)

    async def Describe(self, request: pb.DescribeTokenizerRequest, context: Any) -> pb.TokenizerDescription:
        return self.description()

    def description(self) -> pb.TokenizerDescription:
        return self._codec.describe() if self._codec else pb.TokenizerDescription()

    @contextlib.asynccontextmanager
    async def _image_service(self, context: Any) -> AsyncIterator[ImageService]:
        try:
            if self._images is None:
                raise UnusableInputError("cannot be used: the tokenizer's --model has no vision tower")
            yield self._images
        except UnusableInputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _run(
        self,
        work: Callable[[Codec, Request], Reply],
        request: Request,
        context: Any,
        pool: ThreadPoolExecutor | None = None,
    ) -> Reply:
        size = request.ByteSize()
        pool = pool or (self._long_pool if size > _LONG_REQUEST_BYTES else self._short_pool)
        try:
            if self._codec is None:
                raise UnusableInputError("text cannot be used: the server runs with --skip-tokenizer-init")
            reply = await asyncio.wrap_future(pool.submit(work, self._codec, request))
        except UnusableInputError as error:
            return await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        finally:
            if size > _HUGE_REQUEST_BYTES or pool is self._amplified_pool:
                pool.submit(release_freed_memory)
        if reply.ByteSize() > MAX_MESSAGE_BYTES:  # gRPC would refuse it too, and log a traceback.
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the reply is too large")
        return reply


def _encode_unless_amplified(codec: Codec, request: pb.EncodeRequest) -> pb.EncodeReply:
    """Gives up early on a conversation that would hold its thread much longer than others of its size."""
    fraction = _USUAL_AMPLIFICATION * max(request.ByteSize(), _LONG_REQUEST_BYTES // 2) / limits.PROMPT_BYTES
    if fraction >= 1:
        return codec.encode(request)
    try:
        return codec.encode(request, fraction)
    except limits.RenderLimitError:
        raise _AmplificationError from None


def run(settings: Settings, address: str) -> None:
    keep_freed_memory(_KEPT_BYTES)
    with long_lived():  # It imports transformers.
        codec = None if settings.skip_tokenizer_init else Codec(settings)
    service = TokenizerService(codec, ImageService.for_model(settings) if codec else None)
    membership = Membership(
        new_member_id("tokenizer"), "tokenizer", settings, address, lambda: Lease(tokenizer=service.description())
    )
    # There is no draining at shutdown, because a router retries a failed call on another tokenizer.
    asyncio.run(membership.serve(lambda server: add_TokenizerServicer_to_server(service, server)))
