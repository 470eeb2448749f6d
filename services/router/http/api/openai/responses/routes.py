"""`/v1/responses` and the routes below it."""

import asyncio
import functools

from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.router.errors import ContextOverflowError, RequestError
from trunkline.router.http.api import options
from trunkline.router.http.api.conversation import CONVERSATION_FIELDS
from trunkline.router.http.api.openai.responses.reply import ECHOED, ResponsesReply
from trunkline.router.http.api.openai.responses.request import ResponseFields
from trunkline.router.http.api.openai.responses.store import ResponseStore, StoredInput, StoredItems
from trunkline.router.http.api.openai.responses.tools import ResponseTools
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import Dialect, Parsed, json_response
from trunkline.router.requests.types import Model


class ResponsesDialect(Dialect):
    fields = (ResponseFields, options.OpenAISamplingFields, *CONVERSATION_FIELDS)

    def __init__(self, settings: Settings, store: ResponseStore) -> None:
        super().__init__(settings)
        self._store = store

    async def read(self, body: Field, model: Model, in_thread: bool) -> Parsed:
        """Always parses in a thread, since what the body refers to can be large, whatever its own size."""
        return await asyncio.to_thread(self.parse, body, model, await self._store.load(body))

    def parse(self, body: Field, model: Model, stored: StoredItems | None = None) -> Parsed:
        fields = ResponseFields.read(body)
        items = stored.resolve(fields.items()) if stored else fields.items()
        for key in ECHOED:
            body[key].as_json()
        tools, save = ResponseTools(fields.tools), None
        chat = fields.chat(items, tools)
        if self._stores(fields):
            save = functools.partial(self._store.save, input=StoredInput.of(items, body["cache_salt"]))
        budget = options.read_budget(fields.max_output_tokens, fields.min_tokens, None)
        request, reports_cache = chat.request(body, model, self._settings, budget), self._settings.enable_cache_report
        return request, lambda generation: ResponsesReply(fields, generation, tools.targets, save, reports_cache)

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        # `truncation` changes nothing until the input is too long, so it is refused only then.
        if isinstance(error, ContextOverflowError) and body and body["truncation"].value == "auto":
            error.message += ". truncation 'auto' is not supported: this server drops no input"
        return super().refusal(error, body)

    async def get(self, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise RequestError("stream is not supported: this server does not replay a stored response's events")
        return Response(await self._store.get(request.path_params["name"]), media_type="application/json")

    async def delete(self, request: Request) -> Response:
        await self._store.delete(response_id := request.path_params["name"])
        return json_response({"id": response_id, "object": "response", "deleted": True})

    def _stores(self, fields: ResponseFields) -> bool:
        if not self._settings.max_stored_responses_mib:
            if fields.store:
                fields.field("store").refuse("cannot be true: the server runs with --max-stored-responses-mib 0")
            return False
        # A client that sets `rid` expects it back as the id, which a stored response cannot have.
        return not fields.given["rid"].value if fields.store is None else fields.store
