"""The routes that need only the tokenizer: tokenize, detokenize and count tokens."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from trunkline.common.rpc.tokenizer_pb2 import Conversation, EncodedPrompt, EncodeRequest, Texts
from trunkline.common.token_ids import ID_BYTES
from trunkline.router.errors import RequestError
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.http.admin.selection import ModelFields, pool_of
from trunkline.router.http.api import options, unsupported
from trunkline.router.http.api.anthropic import messages
from trunkline.router.http.api.anthropic import request as messages_request
from trunkline.router.http.api.conversation import TemplateFields
from trunkline.router.http.api.images import Attachments
from trunkline.router.http.api.openai import chat
from trunkline.router.http.api.openai.responses.request import InputFields
from trunkline.router.http.api.openai.responses.store import ResponseStore, StoredItems
from trunkline.router.http.api.openai.responses.tools import ResponseTools
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import JsonList, TextOrList
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import json_response
from trunkline.router.http.sliced_json import SAMPLE_VALUES, json_pieces, sliced_list
from trunkline.router.images.library import ImageLibrary
from trunkline.router.requests import limits
from trunkline.router.requests.types import text_bytes

_STREAMED_IDS = 2**18  # A longer reply is encoded in a thread, slice by slice.


class TokenizeFields(ModelFields, kw_only=True):
    UNSUPPORTED: ClassVar = unsupported.TOKENIZE

    prompt: TextOrList
    add_special_tokens: bool | None = None


class DetokenizeFields(ModelFields, kw_only=True):
    tokens: JsonList
    skip_special_tokens: bool = True


TOKENIZE_FIELDS = (TokenizeFields, chat.MessageFields, TemplateFields)
COUNT_TOKENS_FIELDS = (ModelFields, messages_request.PromptFields, TemplateFields)
INPUT_TOKENS_FIELDS = (ModelFields, InputFields, TemplateFields)


class TokenRoutes:
    def __init__(self, fleet: Fleet, responses: ResponseStore, images: ImageLibrary) -> None:
        self._images = images
        self._responses = responses
        self._fleet = fleet

    async def tokenize(self, request: Request) -> Response:
        body, version = await self._read(request)
        encoded = await self._encode(version, body, _read_prompts)
        counts = [each.length for each in encoded]
        tokens = (sliced_list(memoryview(each.ids).cast("i"), each.length) for each in encoded)
        reply: dict[str, Any] = {"max_model_len": version.model().max_sequence_length}
        if body["prompt"].is_list:
            reply |= {"tokens": sliced_list(tokens, len(counts), SAMPLE_VALUES), "count": counts}
        else:
            reply |= {"tokens": next(tokens), "count": counts[0]}
        if sum(counts) > _STREAMED_IDS:
            return StreamingResponse(json_pieces(reply), media_type="application/json")
        return Response(b"".join(json_pieces(reply)), media_type="application/json")

    async def detokenize(self, request: Request) -> Response:
        body, version = await self._read(request)
        fields = DetokenizeFields.read(body)
        if not fields.tokens.is_set:
            fields.tokens.wrong_type("a list")
        sources = await asyncio.to_thread(options.read_id_lists, fields.tokens, version.model())
        ids = [source.value for source in sources]
        if sum(map(len, ids)) > limits.DECODED_TOKENS * ID_BYTES:
            fields.tokens.refuse(f"has more than the limit of {limits.DECODED_TOKENS} ids")
        texts = list(await version.tokenizers.decode(ids, fields.skip_special_tokens))
        return json_response({"text": texts if options.is_id_batch(fields.tokens) else texts[0]})

    async def count_tokens(self, request: Request) -> Response:
        try:
            body, version = await self._read(request)
            return json_response({"input_tokens": (await self._encode(version, body, _read_messages))[0].length})
        except RequestError as error:
            return messages.AnthropicDialect.refusal(error)

    async def input_tokens(self, request: Request) -> Response:
        body, version = await self._read(request)
        stored = await self._responses.load(body)
        (prompt,) = await self._encode(version, body, functools.partial(_read_input, stored))
        return json_response({"object": "response.input_tokens", "input_tokens": prompt.length})

    async def _read(self, request: Request) -> tuple[Field, ModelVersion]:
        version = pool_of(self._fleet, request, body := await read_json(request)).main_version()
        version.model().require_tokenizer("this route")
        return body, version

    async def _encode(
        self, version: ModelVersion, body: Field, read: Callable[[Field, Attachments], EncodeRequest]
    ) -> Sequence[EncodedPrompt]:
        images = Attachments(version.model())
        encoded = await version.tokenizers.encode(await asyncio.to_thread(read, body, images))
        if not images.files:
            return encoded
        files = [images.files[index] for index in encoded[0].image_order]
        tokens = await self._images.place(version, encoded[0].ids, files, "the prompt")
        return [EncodedPrompt(ids=tokens.ids, length=tokens.length)]


def _read_prompts(body: Field, images: Attachments) -> EncodeRequest:
    fields = TokenizeFields.read(body)
    if fields.prompt.is_set == body["messages"].is_set:
        raise RequestError("exactly one of prompt and messages must be given")
    if body["messages"].is_set:
        conversation = chat.read_chat(body).conversation(body, images)
        conversation.add_special_tokens = bool(fields.add_special_tokens)
        return _checked(conversation)
    texts = [item.required_text() for item in fields.prompt.one_or_more(limits.SAMPLES)]
    limits.check_total("bytes in prompt", sum(map(text_bytes, texts)), limits.TEXT_BYTES)
    return EncodeRequest(texts=Texts(texts=texts), omit_special_tokens=fields.add_special_tokens is False)


def _read_messages(body: Field, images: Attachments) -> EncodeRequest:
    return _checked(messages_request.read_chat(body).conversation(body, images))


def _read_input(stored: StoredItems, body: Field, images: Attachments) -> EncodeRequest:
    fields = InputFields.read(body)
    whole = fields.chat(stored.resolve(fields.items()), ResponseTools(fields.tools))
    return _checked(whole.conversation(body, images))


def _checked(conversation: Conversation) -> EncodeRequest:
    limits.check_total("bytes in messages", text_bytes(conversation), limits.TEXT_BYTES)
    return EncodeRequest(conversation=conversation)
