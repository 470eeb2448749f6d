"""Chat Completions, Responses and Messages each translate their body into a `Chat`, which builds the request."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.common.settings import Settings
from trunkline.router.http.api import options, unsupported
from trunkline.router.http.api.constraints import Constraint, OpenAIGrammarFields, read_constraints
from trunkline.router.http.api.images import Attachments, MixedContent, Part, is_image
from trunkline.router.http.api.tools import Tools
from trunkline.router.http.declarations import Fields, JsonList, JsonObject, Label
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits
from trunkline.router.requests.types import GenerationRequest, LogprobRequest, Model, TokenBudget

Message = dict[str, Any]  # In the form that chat templates take.

_FILES = ("document", "file", "input_file")

# The template variables of Qwen, GLM and Nemotron.
_KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False, "truncate_history_thinking": False}


class TemplateFields(Fields, kw_only=True):
    """The fields that every route with a conversation passes to the chat template."""

    UNSUPPORTED: ClassVar = unsupported.TEMPLATE

    chat_template_kwargs: JsonObject
    add_generation_prompt: bool = True
    documents: JsonList
    thinking: JsonObject
    task: Label = ""


class TurnFields(options.RequestFields, kw_only=True):
    input_ids: JsonList
    separate_reasoning: bool = True


CONVERSATION_FIELDS = (TurnFields, TemplateFields, OpenAIGrammarFields)  # `Chat.request` reads these and `sampling`.


@dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[Message]
    field_name: str = "messages"
    tools: Tools = field(default_factory=Tools)
    format: Constraint | None = None
    effort: str | None = None
    default_thinking: str = ""  # "enabled" or "disabled". Empty leaves it to the template.
    keeps_reasoning: bool = False  # Asks the template to show the reasoning of earlier turns too.
    continues: bool = False  # If the last message is the assistant's, the model continues it.

    @property
    def _continues_last_message(self) -> bool:
        return self.continues and bool(self.messages) and self.messages[-1]["role"] == "assistant"

    def conversation(self, body: Field, images: Attachments | None = None) -> Conversation:
        """Adds the messages' images to `images`. Without it, the model reads only text."""
        if not self.messages:
            body[self.field_name].refuse("is missing or empty")
        fields = TemplateFields.read(body)
        arguments = self._thinking_variables(fields.thinking) | dict(fields.chat_template_kwargs.mapping())
        if documents := fields.documents.items(limits.MESSAGES):
            arguments["documents"] = [document.mapping() for document in documents]
        format = self.format if self.format and self.format.kind == "json_schema" else None
        images = images or Attachments(None)
        messages, continues = self._with_marks(images), self._continues_last_message
        if self.tools.note:
            end = len(messages) - continues
            messages = [*messages[:end], {"role": "system", "content": self.tools.note}, *messages[end:]]
        messages_json = Field(messages, self.field_name).as_json()
        arguments_json = Field(arguments, "chat_template_kwargs").as_json()
        tools_json = Field(self.tools.offered, "tools").as_json() if self.tools.offered else b""
        # The whole message is checked later too, but protobuf holds the GIL while it copies and measures these.
        size = len(messages_json) + len(arguments_json) + len(tools_json)
        limits.check_total(f"bytes in {self.field_name}", size, limits.TEXT_BYTES)
        return Conversation(
            messages_json=messages_json,
            template_arguments_json=arguments_json,
            continue_final_message=continues,
            omit_generation_prompt=not fields.add_generation_prompt,
            tools_json=tools_json,
            image_marker=images.marker if images.files else "",
            image_token_id=images.token_id,
            task=fields.task,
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
        sampling: type[options.OpenAISamplingFields] = options.OpenAISamplingFields,
        logprobs: LogprobRequest | None = None,
        n: int = 1,
    ) -> GenerationRequest:
        fields, params = TurnFields.read(body), sampling.read(body)
        defaults = model.sampling_defaults if settings.sampling_defaults == "model" else {}
        has_task = body["task"].value and model.tool_call_parser == "deepseekv4"  # A task's answer is never a call.
        constraints = read_constraints(OpenAIGrammarFields.read(body), self.format, None if has_task else self.tools)
        decoding, ids = params.decoding(model, budget, params.seed, defaults, constraints), fields.input_ids
        decoding.text.starts_reply = not self._continues_last_message
        images = Attachments(model)
        if ids.is_set and model.takes_images:  # The ids stand for the messages' text, and have places for their images.
            self._with_marks(images)
        prompt = {
            "source": ids.packed_ids(model.vocab_size, limits.PROMPT_TOKENS)
            if ids.is_set
            else self.conversation(body, images),
            "images": images.files,
            "field": ids.name if ids.is_set else self.field_name,
            "decoding": decoding,
            "logprobs": logprobs,
            "is_chat": True,
            "separates_reasoning": fields.separate_reasoning,
        }
        return fields.request(model, [prompt], n, is_batch=False)

    def _with_marks(self, images: Attachments) -> list[Message]:
        return [
            each | content_fields(images.texts(each["content"], each["role"]))
            if isinstance(each["content"], MixedContent)
            else each
            for each in self.messages
        ]

    def _thinking_variables(self, thinking: Field) -> dict[str, Any]:
        """The template variables that turn thinking on or off. Qwen and DeepSeek name them differently."""
        variables: dict[str, Any] = dict(_KEEP_REASONING) if self.keeps_reasoning else {}
        if effort := self.effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
        if mode := thinking["type"].choice(self.default_thinking, "enabled", "adaptive", "disabled"):
            variables |= dict.fromkeys(("enable_thinking", "thinking"), mode != "disabled")
        return variables


def read_role(role: Field, *roles: str) -> str:
    """Accepts `roles`, and also `system`, which OpenAI calls `developer`."""
    role.required_text()
    name = role.choice("", "system", "developer", *roles)
    return "system" if name == "developer" else name


def content_fields(parts: Sequence[Part]) -> Message:
    """Joins the parts and records where they end, since some models put a separator between them."""
    if len(texts := [part for part in parts if isinstance(part, str)]) < len(parts):
        return {"content": MixedContent(list(parts))}
    ends = [*itertools.accumulate(map(len, texts[:-1]))]
    return {"content": "".join(texts)} | ({"part_ends": ends} if ends else {})


def read_parts(content: Field) -> list[str]:
    """Reads a string, or a list of text parts."""
    return list(map(read_part, content.items(limits.MESSAGES))) if content.is_list else [content.required_text()]


def read_content(content: Field, role: str) -> Sequence[Part]:
    """As `read_parts`, for a message that may have images."""
    if not content.is_list:
        return read_parts(content)
    return [
        part if is_image(part) else (role == "tool" and omitted_note(part)) or read_part(part)
        for part in content.items(limits.MESSAGES)
    ]


def read_part(part: Field) -> str:
    if isinstance(part.value, str):
        return part.required_text()
    kind = part["type"].supported("text", "text", "input_text", "output_text", "reasoning_text", "refusal")
    return part["refusal" if kind == "refusal" else "text"].required_text()


def omitted_note(part: Field) -> str:
    """The text that replaces a binary file in a tool's result, or "" for any other part.

    The agent cannot take such a result out of its history, so refusing it would end the run.
    """
    if not isinstance(part.value, dict) or (kind := part["type"].text("text")) not in _FILES:
        return ""
    if kind == "document" and part["source"]["type"].value in ("text", "content"):
        return ""
    return "[A file was left out here, because you can read only text.]"
