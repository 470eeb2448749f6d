"""What the three dialects that take conversations share: each translates its body into a `Chat`."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.common.settings import Settings
from trunkline.router.http.admin.sessions import read_session_turn
from trunkline.router.http.api import options
from trunkline.router.http.api.constraints import Constraint, read_demands
from trunkline.router.http.api.tools import Tools
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits
from trunkline.router.requests.types import GenerationRequest, LogprobRequest, Model, Prompt, TokenBudget

Message = dict[str, Any]  # As chat templates take it.

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "An image"),
    **dict.fromkeys(("document", "file", "input_file"), "A file"),
}


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[Message]
    field_name: str = "messages"
    tools: Tools = field(default_factory=Tools)
    format: Constraint | None = None
    effort: str | None = None
    thinking: str = ""  # Where the body does not say: enabled, disabled, or as the template has it.
    continues: bool = False  # A final message of the assistant's is left open.

    def conversation(self, body: Field) -> Conversation:
        if not self.messages:
            body[self.field_name].refuse("is missing or empty")
        arguments = self._thinking_switches(body) | dict(body["chat_template_kwargs"].mapping())
        format = self.format if self.format and self.format.kind == "json_schema" else None
        messages, continues = self.messages, self.continues and self.messages[-1]["role"] == "assistant"
        if self.tools.note:
            end = len(messages) - continues
            messages = [*messages[:end], {"role": "system", "content": self.tools.note}, *messages[end:]]
        return Conversation(
            messages_json=Field(messages, self.field_name).as_json(),
            template_arguments_json=Field(arguments, "chat_template_kwargs").as_json(),
            continue_final_message=continues,
            tools_json=Field(self.tools.offered, "tools").as_json() if self.tools.offered else b"",
            task=body["task"].text("", limits.LABEL_CHARACTERS),
            wants_json_object=bool(format and format.is_any_object),
            response_schema_json=format.text.encode() if format and not format.is_any_object else b"",
        )

    def request(
        self,
        body: Field,
        model: Model,
        settings: Settings,
        budget: TokenBudget,
        *,
        stop_key: str = "stop",
        logprobs: LogprobRequest | None = None,
        n: int = 1,
    ) -> GenerationRequest:
        body.refuse_features(options.UNSUPPORTED)
        body["model"].text(None, limits.LABEL_CHARACTERS)
        defaults = model.sampling_defaults if settings.sampling_defaults == "model" else {}
        has_task = body["task"].value and model.tool_call_parser == "deepseekv4"  # Its answer is never a call.
        demands = read_demands(body, self.format, None if has_task else self.tools)
        decoding = options.read_decoding(body, model, budget, body["seed"], defaults, demands, stop_key)
        options.check_stop_patterns([decoding])
        request_id, (prompt_id,) = options.read_ids(body["rid"], 1, is_batch=False)
        ids = body["input_ids"]
        prompt = Prompt(
            source=ids.packed_ids(model.vocab_size, limits.PROMPT_TOKENS) if ids.is_set else self.conversation(body),
            field=ids.name if ids.is_set else self.field_name,
            id=prompt_id,
            decoding=decoding,
            logprobs=logprobs,
            routed_experts_start=options.read_routed_experts_start(body, model),
            indexer_topk=options.read_indexer_topk(body, model),
            cache_salt=options.read_cache_salts(body, 1)[0],
            priority=options.read_priority(body),
            dp_rank=options.read_dp_rank(body),
            is_chat=True,
            separates_reasoning=body["separate_reasoning"].boolean(True),
        )
        stream, session = body["stream"].boolean(), read_session_turn(body)
        return GenerationRequest(id=request_id, prompts=[prompt], n=n, stream=stream, session=session)

    def _thinking_switches(self, body: Field) -> dict[str, Any]:
        """Template variables for the request's wish to think. Qwen's and DeepSeek's templates use different names."""
        switches: dict[str, Any] = {}
        if effort := self.effort:
            switches = {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
        if mode := body["thinking"]["type"].choice(self.thinking, "enabled", "adaptive", "disabled"):
            switches |= dict.fromkeys(("enable_thinking", "thinking"), mode != "disabled")
        return switches


def read_role(role: Field, *roles: str) -> str:
    """Besides `roles`, every dialect has a system role, by either of its names."""
    role.required_text()
    name = role.choice("", "system", "developer", *roles)
    return "system" if name == "developer" else name


def content_fields(parts: list[str]) -> Message:
    """Models differ in what goes between parts, so the tokenizer is told where they end."""
    ends = [*itertools.accumulate(map(len, parts[:-1]))]
    return {"content": "".join(parts)} | ({"part_ends": ends} if ends else {})


def read_parts(content: Field) -> list[str]:
    """A string, or a list of parts that are all text."""
    if not isinstance(content.value, list):
        return [content.required_text()]
    return [read_part(part) for part in content.items(limits.MESSAGES)]


def read_part(part: Field) -> str:
    if isinstance(part.value, str):
        return part.required_text()
    kind = part["type"].supported("text", "text", "input_text", "output_text", "reasoning_text", "refusal")
    return part["refusal" if kind == "refusal" else "text"].required_text()


def read_result_parts(content: Field) -> list[str]:
    """As `read_parts`, for the result of a tool."""
    if not isinstance(content.value, list):
        return [content.required_text()]
    return [omitted_note(part) or read_part(part) for part in content.items(limits.MESSAGES)]


def omitted_note(part: Field) -> str:
    """The text that replaces an image or a binary file in a tool's result, or "" for any other part.

    The agent cannot take such a result out of its history, so refusing it would end the run.
    """
    if not isinstance(part.value, dict) or (kind := part["type"].text("text")) not in _MEDIA:
        return ""
    if kind == "document" and part["source"]["type"].value in ("text", "content"):
        return ""
    return f"[{_MEDIA[kind]} was left out here, because you can read only text.]"
