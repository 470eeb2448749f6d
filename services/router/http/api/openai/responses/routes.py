"""`/v1/responses` and the routes below it."""

import functools

from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.common.settings import Settings
from trunkline.router.errors import ContextOverflowError, RequestError
from trunkline.router.http.api import options
from trunkline.router.http.api.conversation import CONVERSATION_FIELDS
from trunkline.router.http.api.openai import common
from trunkline.router.http.api.openai.responses.reply import ECHOED, ResponsesReply
from trunkline.router.http.api.openai.responses.request import InputFields, ResponseFields
from trunkline.router.http.api.openai.responses.store import ResponseStore, StoredItems
from trunkline.router.http.api.openai.responses.tools import CallTarget, ResponseTools
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import StatefulDialect, json_response
from trunkline.router.requests.stream import Generation
from trunkline.router.requests.types import GenerationRequest, Model


class ResponsesDialect(StatefulDialect):
    fields = (ResponseFields, options.OpenAISamplingFields, *CONVERSATION_FIELDS)

    def __init__(self, settings: Settings, store: ResponseStore) -> None:
        self._settings = settings
        self._store = store
        # The rest belongs to one request.
        self._stored = StoredItems({}, {})
        self._targets: dict[str, CallTarget] = {}
        self._input_json: bytes | None = None  # None unless the response is to be stored.

    async def load(self, body: Field) -> "ResponsesDialect":
        loaded = ResponsesDialect(self._settings, self._store)
        loaded._stored = await self._store.load(body)
        return loaded

    def parse(self, body: Field, model: Model, content_type: str) -> GenerationRequest:
        common.check_content_type(content_type)
        fields = ResponseFields.read(body)
        items, self._stored = self._stored.resolve(fields.items()), StoredItems({}, {})
        for key in ECHOED:
            body[key].as_json()
        tools = ResponseTools(fields.tools)
        chat, self._targets = fields.chat(items, tools), tools.targets
        if self._stores(fields):
            self._input_json = Field([item.value for item in items], "input").as_json()
        budget = options.read_budget(fields.max_output_tokens, fields.min_tokens, None)
        return chat.request(body, model, self._settings, budget)

    def reply(self, body: Field, generation: Generation) -> ResponsesReply:
        save = functools.partial(self._store.save, input_json=self._input_json) if self._input_json else None
        reports_cache = self._settings.enable_cache_report
        return ResponsesReply(ResponseFields.read(body), generation, self._targets, save, reports_cache)

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        # `truncation` changes nothing until the input is too long, so it is refused only then.
        if isinstance(error, ContextOverflowError) and body and body["truncation"].value == "auto":
            error.message += ". truncation 'auto' is not supported: this server drops no input"
        return common.refusal(error)

    def conversation(self, body: Field) -> Conversation:
        """For counting tokens. Like `parse`, it comes after `load`."""
        fields = InputFields.read(body)
        return fields.chat(self._stored.resolve(fields.items()), ResponseTools(fields.tools)).conversation(body)

    def _stores(self, fields: ResponseFields) -> bool:
        if not self._settings.max_stored_responses_mib:
            if fields.store:
                fields.field("store").refuse("cannot be true: the server runs with --max-stored-responses-mib 0")
            return False
        # A client that sets `rid` expects it back as the id, which a stored response cannot have.
        return not fields.given["rid"].value if fields.store is None else fields.store


class StoredResponseRoutes:
    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    async def get(self, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise RequestError("stream is not supported: this server does not replay a stored response's events")
        return Response(await self._store.get(request.path_params["name"]), media_type="application/json")

    async def delete(self, request: Request) -> Response:
        await self._store.delete(response_id := request.path_params["name"])
        return json_response({"id": response_id, "object": "response", "deleted": True})
