"""`/v1/chat/completions`."""

from collections import defaultdict
from typing import Annotated, Any, ClassVar

from trunkline.common.markup import REMINDER
from trunkline.common.settings import Settings
from trunkline.router.http.api import options, unsupported
from trunkline.router.http.api.constraints import read_call, read_format
from trunkline.router.http.api.conversation import (
    CONVERSATION_FIELDS,
    Chat,
    Message,
    content_fields,
    read_content,
    read_role,
)
from trunkline.router.http.api.native.view import NativeView
from trunkline.router.http.api.openai import common
from trunkline.router.http.api.tools import ToolFields, read_chat_tools
from trunkline.router.http.declarations import Fields, JsonList, JsonObject, Label, object_of
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import Dialect, Parsed, event
from trunkline.router.http.sliced_json import sliced_list
from trunkline.router.log.sample import LogprobLog, OutputPart, Sample
from trunkline.router.requests import limits
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import Model

_ENTRY_VALUES = 3  # A token's text, bytes and logprob.


class ReasoningOptions(Fields, kw_only=True):
    """OpenRouter's form, which SGLang takes too."""

    effort: Label | None = None
    enabled: bool | None = None


class MessageFields(ToolFields, kw_only=True):
    """The conversation, which /tokenize takes too."""

    UNSUPPORTED: ClassVar = unsupported.CHAT

    messages: JsonList
    modalities: JsonList
    response_format: JsonObject
    reasoning_effort: Label | None = None
    reasoning: Annotated[Field, object_of(ReasoningOptions)]
    continue_final_message: bool = False


class ChatFields(common.ChoiceFields, kw_only=True):
    max_completion_tokens: options.TokenCount
    logprobs: bool = False
    top_logprobs: options.TopCount = 0


class ChatReplyFields(common.ReplyFields, kw_only=True):
    stream_reasoning: bool = True


class ChatDialect(Dialect):
    fields = (MessageFields, ChatFields, ChatReplyFields, options.OpenAISamplingFields, *CONVERSATION_FIELDS)

    def parse(self, body: Field, model: Model) -> Parsed:
        fields, reply = ChatFields.read(body), ChatReplyFields.read(body)
        max_tokens = fields.max_completion_tokens if fields.max_completion_tokens.is_set else fields.max_tokens
        budget = options.read_budget(max_tokens, fields.min_tokens, None)
        if fields.top_logprobs and not fields.logprobs:
            fields.field("top_logprobs").refuse("needs logprobs to be true")
        logprobs = fields.logprob_request(fields.top_logprobs) if fields.logprobs else None
        request = read_chat(body).request(body, model, self._settings, budget, logprobs=logprobs, n=fields.n)
        if request.stream and reply.return_meta_info:
            reply.field("return_meta_info").refuse("cannot be used with stream")
        return request, lambda generation: ChatReply(reply, generation, self._settings)


class ChatReply(common.OpenAIReply):
    kinds = ("chat.completion", "chat.completion.chunk")

    def __init__(self, fields: ChatReplyFields, generation: RequestStream, settings: Settings) -> None:
        super().__init__(fields, generation, settings)
        self._with_meta_info = fields.return_meta_info
        self._streams_reasoning = fields.stream_reasoning
        self._held_reasoning: dict[int, list[str]] = defaultdict(list)  # By the sample's index.

    def opening(self) -> bytes:
        first = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(event(self._chunk(sample, self._choice(sample, first))) for sample in self._samples)

    def _content(self, sample: Sample, ids: list[int], text: str) -> common.Choice:
        parts = sample.parts()
        calls = [_call(sample, part) for part in parts if part.kind == "call"]
        message = {
            "role": "assistant",
            "content": (text or None) if calls else text,
            "reasoning_content": "".join(part.text for part in parts if part.kind == "reasoning") or None,
            "tool_calls": calls or None,
        }
        choice = {"message": message, "logprobs": _logprobs(sample, ids)}
        if self._with_meta_info:
            choice["meta_info"] = NativeView(sample, self._model, cumulative=False).take()["meta_info"]
        return choice

    def _deltas(self, sample: Sample, ids: list[int], text: str, must_send: bool) -> list[common.Choice]:
        parts = sample.parts(len(sample.output_ids) - len(ids))
        if not self._streams_reasoning:
            held = self._held_reasoning[sample.index]
            held += [part.text for part in parts if part.kind == "reasoning"]
            parts = [part for part in parts if part.kind != "reasoning"]
            if held and (parts or sample.end is not None):
                parts.insert(0, OutputPart("reasoning", "".join(held)))
                held.clear()
        if must_send and not parts:
            parts = [OutputPart("content", "")]
        choices: list[common.Choice] = [{"delta": _delta(sample, part)} for part in parts]
        if must_send:
            choices[0]["logprobs"] = _logprobs(sample, ids)
        return choices if sample.end is None else [*choices, {"delta": {}}]


def _delta(sample: Sample, part: OutputPart) -> dict[str, Any]:
    if part.kind == "call":
        return {"tool_calls": [{"index": part.number, **_call(sample, part)}]}
    return {"content" if part.kind == "content" else "reasoning_content": part.text}


def _call(sample: Sample, part: OutputPart) -> dict[str, Any]:
    function = {"name": part.name, "arguments": part.text}
    return {"id": sample.derived_id("call", part.number), "type": "function", "function": function}


def _logprobs(sample: Sample, new_ids: list[int]) -> dict[str, Any] | None:
    if (log := sample.logprobs) is None:
        return None
    start = sample.prompt.length + len(sample.output_ids) - len(new_ids)
    content = (
        _entry(log, log.chosen(position), token) | {"top_logprobs": [_entry(log, *top) for top in log.top(position)]}
        for position, token in enumerate(new_ids, start)
    )
    return {"content": sliced_list(content, len(new_ids), _ENTRY_VALUES * (1 + log.top_count))}


def _entry(log: LogprobLog, logprob: float, token: int) -> dict[str, Any]:
    utf8 = log.token_bytes(token)
    return {"token": common.token_text(utf8), "bytes": list(utf8), "logprob": logprob}


def read_chat(body: Field) -> Chat:
    fields = MessageFields.read(body)
    reasoning = ReasoningOptions.read(fields.reasoning)
    for modality in fields.modalities.items(8):
        modality.supported("text", "text")
    messages = [_read_message(message) for message in fields.messages.items(limits.MESSAGES)]
    return Chat(
        messages=messages,
        tools=read_chat_tools(fields),
        format=read_format(fields.response_format),
        effort=body["thinking"]["effort"].text(reasoning.effort or fields.reasoning_effort, limits.LABEL_CHARACTERS),
        default_thinking={True: "enabled", False: "disabled", None: ""}[reasoning.enabled],
        # `prefix` is DeepSeek's and Mistral's form, which SGLang takes too.
        continues=fields.continue_final_message or any(last.get("prefix") is True for last in messages[-1:]),
    )


def _read_message(message: Field) -> Message:
    message.refuse_features(unsupported.MESSAGE)
    role, content = read_role(message["role"], "user", "assistant", "tool", REMINDER), message["content"]
    if role == "assistant" and not content.value and message["refusal"].value:
        content = message["refusal"]
    has_content = content.is_set or role in ("system", "user", REMINDER)
    parts = read_content(content, role) if has_content else []
    calls = [
        read_call(call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message["tool_calls"].items(limits.MESSAGES)
    ]
    fields = {
        **message.mapping(),
        "role": role,
        "part_ends": None,
        **content_fields(parts),
        "tool_calls": calls or None,
    }
    # Templates test whether a key is defined, so a null must not reach them.
    return {key: value for key, value in fields.items() if value is not None}
