"""Anthropic's `/v1/messages`."""

from typing import Any

import msgspec
from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError
from trunkline.router.http.api import options
from trunkline.router.http.api.anthropic.request import PromptFields, read_chat
from trunkline.router.http.api.blocks import BlockReply, encode_reasoning, named_event
from trunkline.router.http.api.conversation import CONVERSATION_FIELDS
from trunkline.router.http.api.openai import common
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import Dialect, Parsed, json_response
from trunkline.router.log.sample import OutputPart
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import Model, TokenBudget

_ERROR_TYPES = {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesSamplingFields(options.OpenAISamplingFields, kw_only=True):
    max_tokens: options.TokenCount
    stop: options.Stops = msgspec.field(default="", name="stop_sequences")


class AnthropicDialect(Dialect):
    fields = (PromptFields, MessagesSamplingFields, *CONVERSATION_FIELDS)
    checks_content_type = False

    def parse(self, body: Field, model: Model) -> Parsed:
        omits_thinking = body["thinking"]["display"].text("") == "omitted"
        # Anthropic requires max_tokens, so clients send values meant for its models. It is lowered to fit the context.
        budget = TokenBudget(field="max_tokens", default=body["max_tokens"].integer(None, 0))
        request = read_chat(body).request(body, model, self._settings, budget, sampling=MessagesSamplingFields)
        return request, lambda generation: AnthropicReply(generation, self._settings, omits_thinking)

    @staticmethod
    def refusal(error: RequestError, body: Field | None = None) -> Response:
        return json_response({"type": "error", "error": _error(error)}, error.status)


class AnthropicReply(BlockReply):
    def __init__(self, generation: RequestStream, settings: Settings, omits_thinking: bool) -> None:
        super().__init__(generation, settings.enable_cache_report)
        self._omits_thinking = omits_thinking

    def whole(self) -> Any:
        return self._message([self._block(part, part.text) for part in self.sample.parts()]) | self._ending()

    def opening(self) -> bytes:
        return named_event("message_start", message=self._message([]))

    def block_start(self, index: int, first: OutputPart) -> bytes:
        return named_event("content_block_start", index=index, content_block=self._block(first, ""))

    def block_delta(self, index: int, piece: OutputPart) -> bytes:
        if piece.kind == "reasoning" and self._omits_thinking:
            return named_event("ping")  # Clients give up on a stream that stays silent.
        kind, key = _DELTAS[piece.kind]
        return named_event("content_block_delta", index=index, delta={"type": kind, key: piece.text})

    def block_stop(self, index: int, whole: OutputPart) -> bytes:
        data = b""
        if whole.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._block(whole, whole.text)["signature"]}
            data = named_event("content_block_delta", index=index, delta=delta)
        return data + named_event("content_block_stop", index=index)

    def closing(self) -> bytes:
        ending = named_event("message_delta", delta=self._ending(), usage=self._usage(), **self.weight_fields())
        return ending + named_event("message_stop")

    def failure(self, error: RequestError) -> bytes:
        return named_event("error", error=_error(error))

    def _message(self, content: list[Any]) -> dict[str, Any]:
        return {
            "id": self.request_id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            **self.weight_fields(),
        }

    def _block(self, part: OutputPart, text: str) -> dict[str, Any]:
        if part.kind == "reasoning":  # Clients such as litellm do not send back a block whose signature is empty.
            shown, hidden = ("", text) if self._omits_thinking else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": text and encode_reasoning(hidden)}
        if part.kind == "content":
            return {"type": "text", "text": text}
        call_id = self.sample.derived_id("toolu", part.number)
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": msgspec.Raw(text or "{}")}

    def _ending(self) -> dict[str, Any]:
        reason, matched = common.finish_reason(self.sample), self.sample.matched_stop
        if reason == "stop" and isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {
            "stop_reason": {"stop": "end_turn", "tool_calls": "tool_use"}.get(reason, "max_tokens"),
            "stop_sequence": None,
        }

    def _usage(self) -> dict[str, int]:
        return {
            "input_tokens": self.sample.prompt.length - self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": len(self.sample.output_ids),
        }


def _error(error: RequestError) -> dict[str, str]:
    return {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": error.message}
