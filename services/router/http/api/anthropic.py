"""Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import Any

import msgspec
from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError
from trunkline.router.http.api.blocks import BlockReply, named_event
from trunkline.router.http.api.constraints import Tools, choose_tools, read_call, read_format, read_tool
from trunkline.router.http.api.conversation import Chat, Message, content_fields, read_part, read_parts, read_role
from trunkline.router.http.api.openai import common
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import json_response
from trunkline.router.log.sample import Part
from trunkline.router.requests import limits
from trunkline.router.requests.stream import Generation
from trunkline.router.requests.types import GenerationRequest, Model, TokenBudget

_UNSUPPORTED = {"mcp_servers": "MCP servers", "container": "containers"}
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "named"}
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


class AnthropicDialect:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def parse(self, body: Field, model: Model, content_type: str) -> GenerationRequest:
        # The field is mandatory there, so clients send ceilings that suit other models. It shrinks to fit.
        budget = TokenBudget(field="max_tokens", default=body["max_tokens"].integer(None, 0))
        return read_chat(body).request(body, model, self._settings, budget, stop_key="stop_sequences")

    def reply(self, body: Field, generation: Generation) -> "AnthropicReply":
        return AnthropicReply(body, generation, self._settings.enable_cache_report)

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        return refusal(error)


class AnthropicReply(BlockReply):
    def __init__(self, body: Field, generation: Generation, reports_cache: bool) -> None:
        super().__init__(body, generation)
        self._reports_cache = reports_cache

    def whole(self) -> Any:
        return self._message([self._block(part, part.text) for part in self.sample.parts()]) | self._ending()

    def opening(self) -> bytes:
        return named_event("message_start", message=self._message([]))

    def block_opened(self, index: int, first: Part) -> bytes:
        return named_event("content_block_start", index=index, content_block=self._block(first, ""))

    def block_grew(self, index: int, piece: Part) -> bytes:
        kind, key = _DELTAS[piece.kind]
        return named_event("content_block_delta", index=index, delta={"type": kind, key: piece.text})

    def block_closed(self, index: int, whole: Part) -> bytes:
        return named_event("content_block_stop", index=index)

    def closing(self) -> bytes:
        return named_event("message_delta", delta=self._ending(), usage=self._usage()) + named_event("message_stop")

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
        }

    def _block(self, part: Part, text: str) -> dict[str, Any]:
        if part.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": ""}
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
        cached = self.sample.cached_tokens if self._reports_cache else 0
        return {
            "input_tokens": self.sample.prompt.length - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": len(self.sample.output_ids),
        }


def refusal(error: RequestError) -> Response:
    return json_response({"type": "error", "error": _error(error)}, error.status)


def _error(error: RequestError) -> dict[str, str]:
    return {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": error.message}


def read_chat(body: Field) -> Chat:
    body.refuse_features(_UNSUPPORTED)
    messages = [each for message in body["messages"].items(limits.MESSAGES) for each in _read_message(message)]
    if messages and body["system"].is_set and any(system := read_parts(body["system"])):
        messages.insert(0, {"role": "system", **content_fields(system)})
    config = body["output_config"]
    return Chat(
        messages=messages,
        tools=_read_tools(body),
        format=read_format(config["format"] if config["format"].is_set else body["output_format"]),
        effort=config["effort"].text(None, limits.LABEL_CHARACTERS),
        thinking="disabled",  # Clients that did not ask for it take the first block to be text.
        continues=True,
    )


def _read_tools(body: Field) -> Tools:
    offered, choice = [], body["tool_choice"]
    for tool in body["tools"].items(limits.TOOLS):
        tool["type"].supported("custom", "custom")
        offered.append(read_tool(tool, "input_schema"))
    mode = _MODES[choice["type"].choice("auto", *_MODES)]
    return choose_tools(offered, mode, choice["name"], not choice["disable_parallel_tool_use"].boolean())


def _read_message(message: Field) -> Iterator[Message]:
    """Templates take each tool result as a message of its own."""
    role, content = read_role(message["role"], "user", "assistant"), message["content"]
    if not isinstance(content.value, list):
        yield {"role": role, "content": content.required_text()}
        return
    texts, thoughts, calls = [], [], []
    for block in content.items(limits.MESSAGES):
        match block["type"].text("text"):
            case "tool_result":
                result = read_parts(block["content"]) if block["content"].is_set else []
                yield {"role": "tool", "tool_call_id": block["tool_use_id"].text(""), **content_fields(result)}
            case "tool_use":
                calls.append(read_call(block["id"], block["name"], block["input"]))
            case "thinking" | "redacted_thinking":
                thoughts.append(block["thinking"].text(""))
            case _:
                texts.append(read_part(block))
    extras = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    if texts or thoughts or calls:
        parts = [text for text in texts if text or role != "user"]  # As DeepSeek's encoder reads this dialect.
        yield {"role": role, **content_fields(parts), **{key: value for key, value in extras.items() if value}}
