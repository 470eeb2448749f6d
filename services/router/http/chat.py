"""`/v1/chat/completions`."""

from typing import Any

from starlette.responses import Response

from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.common.settings import Settings
from trunkline.router import limits
from trunkline.router.errors import RequestError
from trunkline.router.generation import Generation
from trunkline.router.http import openai, options
from trunkline.router.http.fields import Field, show
from trunkline.router.http.native_view import NativeView
from trunkline.router.http.sessions import read_session_turn
from trunkline.router.log import LogprobLog, Sample
from trunkline.router.request import GenerationRequest, LogprobRequest, Model, Prompt

_ROLES = ("system", "developer", "user", "assistant", "tool")
_UNSUPPORTED = {"tools": "tool calls", "functions": "tool calls", "audio": "audio", "web_search_options": "web search"}


class ChatDialect:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def parse(self, body: Field, model: Model, content_type: str) -> GenerationRequest:
        openai.check_request(body, content_type)
        body.refuse_features(_UNSUPPORTED)
        if body["tool_choice"].value not in (None, "none", "auto"):
            body.refuse_features({"tool_choice": "tool calls"})
        stream = body["stream"].boolean()
        if stream and body["return_meta_info"].boolean():
            body["return_meta_info"].refuse("cannot be used with stream")
        most = body["max_completion_tokens"] if body["max_completion_tokens"].is_set else body["max_tokens"]
        defaults = model.sampling_defaults if self._settings.sampling_defaults == "model" else {}
        budget = options.read_budget(most, body["min_tokens"], None)
        decoding = options.read_decoding(body, model, budget, body["seed"], defaults)
        options.check_stop_patterns([decoding])
        request_id, (prompt_id,) = options.read_ids(body["rid"], 1, is_batch=False)
        ids = body["input_ids"]
        prompt = Prompt(
            source=ids.packed_ids(model.vocab_size, limits.PROMPT_TOKENS) if ids.is_set else _read_conversation(body),
            field=ids.name if ids.is_set else "messages",
            id=prompt_id,
            decoding=decoding,
            logprobs=_read_logprobs(body, model),
            routed_experts_start=options.read_routed_experts_start(body, model),
            cache_salt=options.read_cache_salts(body, 1)[0],
            priority=options.read_priority(body),
        )
        n = body["n"].integer(1, 1, limits.OPENAI_N)
        return GenerationRequest(id=request_id, prompts=[prompt], n=n, stream=stream, session=read_session_turn(body))

    def reply(self, body: Field, generation: Generation) -> openai.OpenAIReply:
        with_meta_info = body["return_meta_info"].boolean()
        writers: list[openai.ChoiceWriter] = [
            ChatWriter(sample, NativeView(sample, generation.model, cumulative=False) if with_meta_info else None)
            for sample in generation.samples
        ]
        kinds = ("chat.completion", "chat.completion.chunk")
        return openai.OpenAIReply(body, generation, self._settings, writers, kinds)

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        return openai.refusal(error)


class ChatWriter:
    def __init__(self, sample: Sample, meta_info: NativeView | None) -> None:
        self._sample = sample
        self._meta_info = meta_info

    def whole(self, ids: list[int], text: str) -> openai.Choice:
        message = {"role": "assistant", "content": text, "reasoning_content": None, "tool_calls": None}
        choice = {"message": message, "logprobs": self._logprobs(ids)}
        return choice | {"meta_info": self._meta_info.take()["meta_info"]} if self._meta_info else choice

    def opening(self) -> openai.Choice:
        return {"delta": {"role": "assistant", "content": ""}}

    def deltas(self, ids: list[int], text: str, must_send: bool) -> list[openai.Choice]:
        deltas = [{"delta": {"content": text}, "logprobs": self._logprobs(ids)}] if text or must_send else []
        return deltas if self._sample.end is None else [*deltas, {"delta": {}}]

    def _logprobs(self, new_ids: list[int]) -> dict[str, Any] | None:
        if (log := self._sample.logprobs) is None:
            return None
        start = self._sample.prompt.length + len(self._sample.output_ids) - len(new_ids)
        content = [
            _entry(log, log.chosen(position), token)
            | {"top_logprobs": [_entry(log, *top) for top in log.top(position)]}
            for position, token in enumerate(new_ids, start)
        ]
        return {"content": content}


def _entry(log: LogprobLog, logprob: float, token: int) -> dict[str, Any]:
    utf8 = log.spell(token)
    return {"token": openai.token_text(utf8), "bytes": list(utf8), "logprob": logprob}


def _read_logprobs(body: Field, model: Model) -> LogprobRequest | None:
    top_count = body["top_logprobs"].integer(0, 0, min(limits.TOP_LOGPROBS, model.vocab_size))
    if body["logprobs"].boolean():
        return LogprobRequest(top_count=top_count, spelled=True)
    if top_count:
        body["top_logprobs"].refuse("needs logprobs to be true")
    return None


def _read_conversation(body: Field) -> Conversation:
    messages = [_read_message(message) for message in body["messages"].items(limits.MESSAGES)]
    if not messages:
        body["messages"].refuse("is missing or empty")
    arguments = _thinking_switches(body) | dict(body["chat_template_kwargs"].mapping())
    return Conversation(
        messages_json=Field(messages, "messages").as_json(),
        template_arguments_json=Field(arguments, "chat_template_kwargs").as_json(),
        continue_final_message=body["continue_final_message"].boolean() and messages[-1]["role"] == "assistant",
    )


def _read_message(message: Field) -> dict[str, Any]:
    role = message["role"].required_text()
    if role not in _ROLES:
        message["role"].out_of_range(f"one of {', '.join(_ROLES)}")
    content = message["content"]
    if isinstance(content.value, list):
        text = "".join(map(_read_part, content.items(limits.MESSAGES)))
    else:
        text = content.text("") if role == "assistant" else content.required_text()
    # Templates test whether a key is defined, so a null must not reach them.
    others = {key: value for key, value in message.mapping().items() if value is not None}
    return others | {"role": "system" if role == "developer" else role, "content": text}


def _read_part(part: Field) -> str:
    if (kind := part["type"].text("text")) != "text":
        part.refuse(f"has the type {show(kind)}, which is not supported: this server takes only text")
    return part["text"].required_text()


def _thinking_switches(body: Field) -> dict[str, Any]:
    """Template variables for the request's wish to think. Qwen's and DeepSeek's templates use different names."""
    switches: dict[str, Any] = {}
    if effort := body["reasoning_effort"].text(None, limits.LABEL_CHARACTERS):
        switches = {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
    if mode := body["thinking"]["type"].text(None):
        if mode not in ("enabled", "disabled"):
            body["thinking"]["type"].out_of_range("enabled or disabled")
        switches |= dict.fromkeys(("enable_thinking", "thinking"), mode == "enabled")
    return switches
