"""OpenAI's `/v1/responses`, without stored state."""

import itertools
import time
from typing import Any

from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError
from trunkline.router.http.api import options
from trunkline.router.http.api.blocks import BlockReply, named_event
from trunkline.router.http.api.constraints import read_call, read_format
from trunkline.router.http.api.conversation import (
    CONVERSATION_FIELDS,
    Chat,
    Message,
    content_fields,
    read_parts,
    read_role,
)
from trunkline.router.http.api.openai import common
from trunkline.router.http.api.tools import ToolFields, read_chat_tools
from trunkline.router.http.declarations import JsonObject, JsonText, TextOrList
from trunkline.router.http.fields import Field
from trunkline.router.log.sample import Part
from trunkline.router.requests import limits
from trunkline.router.requests.stream import Generation
from trunkline.router.requests.types import GenerationRequest, Model

_STORED = "stored responses; send the whole conversation as input"
_UNSUPPORTED = {
    **dict.fromkeys(("previous_response_id", "conversation", "background"), _STORED),
    "prompt": "stored prompts",
    "top_logprobs": "logprobs on this route; use /v1/chat/completions",
}
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")),
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}
_UNFINISHED = ("length", "abort")
_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesFields(ToolFields, kw_only=True):
    input: TextOrList
    instructions: JsonText
    text: JsonObject
    reasoning: JsonObject
    metadata: JsonObject
    max_output_tokens: options.TokenCount
    min_tokens: options.TokenCount


class ResponsesDialect:
    fields = (ResponsesFields, options.OpenAISamplingFields, *CONVERSATION_FIELDS)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def parse(self, body: Field, model: Model, content_type: str) -> GenerationRequest:
        common.check_content_type(content_type)
        body.refuse_features(_UNSUPPORTED)
        fields = ResponsesFields.read(body)
        fields.metadata.mapping()
        for key in _ECHOED:
            body[key].as_json()
        messages = _read_input(fields.input)
        if messages and (instructions := fields.instructions.text("")):
            messages.insert(0, {"role": "system", "content": instructions})
        chat = Chat(
            messages=messages,
            field_name="input",
            tools=read_chat_tools(body),
            format=read_format(fields.text["format"]),
            effort=fields.reasoning["effort"].text(None, limits.LABEL_CHARACTERS),
        )
        budget = options.read_budget(fields.max_output_tokens, fields.min_tokens, None)
        return chat.request(body, model, self._settings, budget)

    def reply(self, body: Field, generation: Generation) -> "ResponsesReply":
        return ResponsesReply(body, generation, self._settings.enable_cache_report)

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        return common.refusal(error)


class ResponsesReply(BlockReply):
    def __init__(self, body: Field, generation: Generation, reports_cache: bool) -> None:
        super().__init__(body, generation)
        self._reports_cache = reports_cache
        self._numbers = itertools.count()
        self._head = {
            "id": self.request_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "store": False,
            **{key: body[key].value if body[key].is_set else default for key, default in _ECHOED.items()},
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def whole(self) -> Any:
        sample = self.sample
        response = self._head | {
            "status": "completed",
            "output": [self._item(index, part, is_done=True) for index, part in enumerate(sample.parts())],
            "usage": {
                "input_tokens": sample.prompt.length,
                "input_tokens_details": {
                    "cached_tokens": sample.cached_tokens if self._reports_cache else 0,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(sample.output_ids),
                "output_tokens_details": {"reasoning_tokens": sample.reasoning_tokens},
                "total_tokens": sample.prompt.length + len(sample.output_ids),
            },
        }
        if (reason := common.finish_reason(sample)) in _UNFINISHED:
            details = {"reason": "max_output_tokens"} if reason == "length" else None
            response |= {"status": "incomplete", "incomplete_details": details}
        return response

    def opening(self) -> bytes:
        return self._event("created", response=self._head) + self._event("in_progress", response=self._head)

    def block_opened(self, index: int, first: Part) -> bytes:
        data = self._event("output_item.added", output_index=index, item=self._item(index, first, is_done=False))
        if first.kind == "call":
            return data
        return data + self._event("content_part.added", **self._place(index, first), part=_content(first, ""))

    def block_grew(self, index: int, piece: Part) -> bytes:
        return self._text_event("delta", index, piece, delta=piece.text)

    def block_closed(self, index: int, whole: Part) -> bytes:
        if whole.kind == "call":
            data = self._text_event("done", index, whole, name=whole.name, arguments=whole.text)
        else:
            data = self._text_event("done", index, whole, text=whole.text)
            data += self._event("content_part.done", **self._place(index, whole), part=_content(whole, whole.text))
        return data + self._event("output_item.done", output_index=index, item=self._item(index, whole, is_done=True))

    def closing(self) -> bytes:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> bytes:
        code = error.code or ("invalid_prompt" if error.status < 500 else "server_error")
        cause = {"code": code, "message": error.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": cause})

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _text_event(self, stage: str, index: int, part: Part, **fields: Any) -> bytes:
        if part.kind == "content":
            fields["logprobs"] = []
        return self._event(f"{_EVENTS[part.kind]}.{stage}", **self._place(index, part), **fields)

    def _place(self, index: int, part: Part) -> dict[str, Any]:
        place = {"item_id": self._item_id(index, part), "output_index": index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _item_id(self, index: int, part: Part) -> str:
        return self.sample.derived_id({"reasoning": "rs", "content": "msg", "call": "fc"}[part.kind], index)

    def _final_status(self, index: int, part: Part) -> str:
        sample = self.sample
        is_cut = part.kind != "call" and sample.end is not None and common.finish_reason(sample) in _UNFINISHED
        return "incomplete" if is_cut and index == len(sample.parts()) - 1 else "completed"

    def _item(self, index: int, part: Part, is_done: bool) -> dict[str, Any]:
        status = self._final_status(index, part) if is_done else "in_progress"
        item: dict[str, Any] = {"id": self._item_id(index, part), "status": status}
        if part.kind == "call":
            call_id, arguments = self.sample.derived_id("call", part.number), part.text if is_done else ""
            return item | {"type": "function_call", "call_id": call_id, "name": part.name, "arguments": arguments}
        item["content"] = [_content(part, part.text)] if is_done else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _content(part: Part, text: str) -> dict[str, Any]:
    content = {"type": _EVENTS[part.kind], "text": text}
    return content | {"annotations": []} if part.kind == "content" else content


def _read_input(field: Field) -> list[Message]:
    if isinstance(field.value, str):
        return [{"role": "user", "content": field.required_text()}]
    messages: list[Message] = []
    for item in field.items(limits.MESSAGES):
        kind = item["type"].supported("message", "message", "reasoning", "function_call", "function_call_output")
        if kind == "function_call_output":
            result = content_fields(read_parts(item["output"]))
            messages.append({"role": "tool", "tool_call_id": item["call_id"].text(""), **result})
        elif kind == "function_call":
            call = read_call(item["call_id"], item["name"], item["arguments"])
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        elif kind == "reasoning":
            if item["content"].is_set and (reasoning := "".join(read_parts(item["content"]))):
                _assistant_turn(messages, "reasoning_content")["reasoning_content"] = reasoning
        elif (role := read_role(item["role"], "user", "assistant")) == "assistant":
            _assistant_turn(messages, "content").update(content_fields(read_parts(item["content"])))
        else:
            messages.append({"role": role, **content_fields(read_parts(item["content"]))})
    return messages


def _assistant_turn(messages: list[Message], free_key: str = "") -> Message:
    """The items of one turn come one by one, and templates take them as one message."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(free_key):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]
