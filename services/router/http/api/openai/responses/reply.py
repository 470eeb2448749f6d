"""A response object, and the events that stream it."""

import itertools
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from trunkline.router.errors import RequestError
from trunkline.router.http.api.blocks import BlockReply, encode_reasoning, named_event
from trunkline.router.http.api.openai import common
from trunkline.router.http.api.openai.responses.request import ReasoningFields, ResponseFields
from trunkline.router.http.api.openai.responses.store import item_id
from trunkline.router.http.api.openai.responses.tools import CallTarget
from trunkline.router.log.sample import OutputPart
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import new_id

ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "text", "top_p")),
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
}
_UNFINISHED = ("length", "abort")
# By the kind of a part, or for a call by the kind of its tool. A tool search has no events for its arguments.
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text"}
_CALL_EVENTS = {"function": ("function_call_arguments", "arguments"), "custom": ("custom_tool_call_input", "input")}


class ResponsesReply(BlockReply):
    def __init__(
        self,
        fields: ResponseFields,
        generation: RequestStream,
        targets: Mapping[str, CallTarget],
        save: Callable[[dict[str, Any]], Awaitable[None]] | None,
        reports_cache: bool,
    ) -> None:
        """`save` is None for a response that is not stored."""
        body = fields.given
        super().__init__(generation, reports_cache)
        self._targets = targets
        self._save = save
        self._must_store = fields.store is True
        self._with_summary = ReasoningFields.read(fields.reasoning).wants_summary
        self._with_encoded_reasoning = "reasoning.encrypted_content" in (fields.include or ())
        self._numbers = itertools.count()
        self._head = {
            # Anyone who knows a stored response's id can read it, so the id is never one that the client chose.
            "id": new_id() if save and body["rid"].value else self.request_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            "store": save is not None,
            **{key: body[key].value if body[key].is_set else default for key, default in ECHOED.items()},
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def save(self) -> None:
        """A client that did not ask for storage still gets its answer if storing fails."""
        try:
            if self._save:
                await self._save(self.whole())
        except RequestError:
            self._head["store"] = False
            if self._must_store:
                raise

    def whole(self) -> dict[str, Any]:
        sample = self.sample
        response = self._head | {
            **self.weight_fields(),
            "status": "completed",
            "output": [self._item(index, part, is_done=True) for index, part in enumerate(sample.parts())],
            "usage": {
                "input_tokens": sample.prompt.length,
                "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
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

    def block_start(self, index: int, first: OutputPart) -> bytes:
        data = self._event("output_item.added", output_index=index, item=self._item(index, first, is_done=False))
        if first.kind != "call":
            data += self._item_event("content_part.added", index, first, content_index=0, part=_content(first, ""))
        return data

    def block_delta(self, index: int, piece: OutputPart) -> bytes:
        return b"" if piece.kind == "call" else self._text_event("delta", index, piece, delta=piece.text)

    def block_stop(self, index: int, whole: OutputPart) -> bytes:
        data, item = b"", self._item(index, whole, is_done=True)
        if whole.kind != "call":
            part = _content(whole, whole.text)
            data += self._text_event("done", index, whole, text=whole.text)
            data += self._item_event("content_part.done", index, whole, content_index=0, part=part)
        elif event := _CALL_EVENTS.get(self._kind(whole)):
            name, key = event
            data += self._item_event(f"{name}.delta", index, whole, delta=item[key])
            data += self._item_event(f"{name}.done", index, whole, name=item["name"], **{key: item[key]})
        for summary in item.get("summary", ()):
            stages = {
                "part.added": {"part": summary | {"text": ""}},
                "text.delta": {"delta": whole.text},
                "text.done": {"text": whole.text},
                "part.done": {"part": summary},
            }
            for stage, fields in stages.items():
                data += self._item_event(f"reasoning_summary_{stage}", index, whole, summary_index=0, **fields)
        return data + self._event("output_item.done", output_index=index, item=item)

    def closing(self) -> bytes:
        response = self.whole()
        return self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> bytes:
        code = error.code or ("invalid_prompt" if error.status < 500 else "server_error")
        cause = {"code": code, "message": error.message}
        return self._event("failed", response=self._head | {"status": "failed", "store": False, "error": cause})

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _item_event(self, kind: str, index: int, part: OutputPart, /, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._item_id(index, part), output_index=index, **fields)

    def _text_event(self, stage: str, index: int, part: OutputPart, **fields: Any) -> bytes:
        if part.kind == "content":
            fields["logprobs"] = []
        return self._item_event(f"{_TEXT_EVENTS[part.kind]}.{stage}", index, part, content_index=0, **fields)

    def _kind(self, part: OutputPart) -> str:
        return self._targets[part.name].kind if part.kind == "call" else part.kind

    def _item_id(self, index: int, part: OutputPart) -> str:
        prefix = _ID_PREFIXES[self._kind(part)]
        return item_id(prefix, self._head["id"], index) if self._save else self.sample.derived_id(prefix, index)

    def _final_status(self, index: int, part: OutputPart) -> str:
        sample = self.sample
        is_cut = part.kind != "call" and sample.end is not None and common.finish_reason(sample) in _UNFINISHED
        return "incomplete" if is_cut and index == len(sample.parts()) - 1 else "completed"

    def _item(self, index: int, part: OutputPart, is_done: bool) -> dict[str, Any]:
        status = self._final_status(index, part) if is_done else "in_progress"
        item: dict[str, Any] = {"id": self._item_id(index, part), "status": status}
        if part.kind == "call":
            item["call_id"] = self.sample.derived_id("call", part.number)
            return item | self._targets[part.name].call_fields(part.text if is_done else "")
        item["content"] = [_content(part, part.text)] if is_done else []
        if part.kind == "content":
            return item | {"type": "message", "role": "assistant"}
        if is_done and self._with_encoded_reasoning:
            item["encrypted_content"] = encode_reasoning(part.text)
        # Many clients show only the summary. No model shortens the reasoning here, so it is its own summary.
        summary = [{"type": "summary_text", "text": part.text}] if is_done and self._with_summary else []
        return item | {"type": "reasoning", "summary": summary}


def _content(part: OutputPart, text: str) -> dict[str, Any]:
    content = {"type": _TEXT_EVENTS[part.kind], "text": text}
    return content | {"annotations": []} if part.kind == "content" else content
