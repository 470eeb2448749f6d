"""Renders a conversation with the model's Jinja template, which transformers runs in a sandbox."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from trunkline.common import markup
from trunkline.common.call_formats import CALL_FORMATS
from trunkline.common.errors import StartupError
from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.common.settings import Settings
from trunkline.tokenizer.chat import limits
from trunkline.tokenizer.chat.capabilities import (
    MINIMAL,
    Capabilities,
    Message,
    Tool,
    detect,
    probe_roles_with_parts,
    with_parts,
)
from trunkline.tokenizer.chat.fitting import Fitter, complete_tools, shorten_call_ids
from trunkline.tokenizer.chat.images import with_image_parts
from trunkline.tokenizer.chat.renderer import RenderedPrompt, refuse_reminders
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.escaping import MARKER, Escaper

GENERIC_CALL_FORMAT = "hermes"  # For a model that has none of its own. It is a widely used format.
_TAG_FROM_DATA = re.compile(r"""</?(['"]\s*[~+]|\{\{)""")

_INLINE_REASONING = re.compile(
    rf"(\s*(?:{markup.THINK}|{markup.MM_THINK}))?(.*?)((?(1)|\n){markup.END_THINK}|{markup.END_MM_THINK}|\Z)(.*)",
    re.DOTALL,
)


class _TemplateRefusalError(UnusableInputError):
    """The template raised an error. Another form of the conversation may still render."""


def template_source(tokenizer: Any, settings: Settings) -> str:
    """The template's text, or the texts of all named templates. Empty if there is none."""
    if settings.chat_template:
        return _read_template(settings.chat_template)
    templates = tokenizer.chat_template or ""
    return "\n".join(templates.values()) if isinstance(templates, dict) else templates


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str, settings: Settings, call_format: str) -> None:
        self._tokenizer, self._source = tokenizer, source
        self._replacement = source if settings.chat_template else None
        self._call_format = CALL_FORMATS[call_format or GENERIC_CALL_FORMAT]
        self._builds_tags = bool(_TAG_FROM_DATA.search(source))
        self._default_arguments = self._read_arguments(settings.default_chat_template_kwargs)
        # Template variables share a namespace with the renderer's own parameters, one of which is the template.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = (parameters.keys() | {"messages", "conversations"}) - {"documents"}
        if clashes := self._reserved & self._default_arguments.keys():
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(clashes)!r}")

        known_text = {source}  # A template may put a token together from pieces, so its output is searched too.

        def render_probe(messages: list[Message], tools: list[Tool] | None) -> str:
            with limits.render_budget():
                text = self._apply(messages, tools, self._default_arguments | {"add_generation_prompt": True})
            known_text.add(text)
            return text

        self._roles_with_parts: set[str] = set()
        self._roles_with_parts = probe_roles_with_parts(render_probe)
        self._without_tools, self._with_tools = (detect(render_probe, with_tools=each) for each in (False, True))
        self.shows_tools = self._with_tools.tools  # If not, a generic prompt describes them.
        self.escaper = Escaper(_markup_tokens(tokenizer, "\0".join(known_text)))

    def render(self, conversation: Conversation) -> RenderedPrompt:
        if not self._source:
            raise UnusableInputError(
                "messages cannot be used: this model has no chat template. Send a prompt to /v1/completions, or start "
                "the server with --chat-template"
            )
        options, tools = self._options(conversation), self._tools(conversation)
        messages = limits.load_messages(conversation.messages_json)
        if markup.REMINDER not in self._source:
            refuse_reminders(messages)
        messages = list(self._escape(messages, (tools, options.get("documents"))))
        if conversation.image_marker:  # Even in the assistant's messages, only an image may become the image token.
            token = self._tokenizer.convert_ids_to_tokens(conversation.image_token_id) or MARKER
            messages = [self._escape_reply(each) if token in str(each) else each for each in messages]
        limits.check_prompt_size(sum(len(message["content"]) for message in messages))  # Escaping adds to them.
        first_refusal = ""
        for capabilities, tried_messages, tried_tools in self._attempts(messages, tools):
            fitter = Fitter(capabilities, self._call_format, self.escaper)
            try:
                fitted, fitted_tools = fitter.fit(tried_messages, tried_tools)
                fitted, image_order = with_image_parts(fitted, conversation.image_marker)
                text = self._apply(fitted, fitted_tools, options)
                return RenderedPrompt(text, text, image_order)
            except _TemplateRefusalError as refusal:
                first_refusal = first_refusal or str(refusal)
        raise UnusableInputError(first_refusal)

    def _escape(self, messages: list[Message], escaped_context: Any) -> Iterator[Message]:
        """The assistant's messages keep their tokens, as in transformers, until a client's text has spelled one.

        From there on they are escaped too, because the model may have copied the spelling into a reply or a call.
        """
        may_be_copied = self.escaper.has_escaped(escaped_context)
        for message in messages:
            message.pop("part_ends", None)  # A template may print a whole message.
            if message["role"] != "assistant":
                escaped = self.escaper.escape_json(message)
                may_be_copied = may_be_copied or (escaped != message and self.escaper.has_escaped(escaped))
                yield escaped
            else:
                yield self._escape_reply(message) if may_be_copied else message

    def _escape_reply(self, message: Message) -> Message:
        """Keeps the tags of reasoning that was left in the content, since templates look for them."""
        escaped = self.escaper.escape_json(message)
        if not message.get("reasoning_content") and (match := _INLINE_REASONING.match(message["content"])):
            begin, reasoning, end, answer = match.groups("")
            escaped["content"] = begin + self.escaper.escape(reasoning) + end + self.escaper.escape(answer)
        return escaped

    def _attempts(
        self, messages: list[Message], tools: list[Tool] | None
    ) -> Iterator[tuple[Capabilities, list[Message], list[Tool] | None]]:
        """`Capabilities` cannot foresee errors due to a schema or a text. Each attempt rewrites more than the last."""
        capabilities = self._with_tools if tools else self._without_tools
        yield capabilities, messages, tools
        if tools:
            yield capabilities, messages, complete_tools(tools)
        # Some templates refuse their own markup in the assistant's text.
        messages = [self.escaper.escape_json(each) if each["role"] == "assistant" else each for each in messages]
        messages = shorten_call_ids(messages)
        yield capabilities, messages, complete_tools(tools)
        if tools:
            yield replace(self._without_tools, tools=False), messages, tools
        yield MINIMAL, messages, tools

    def _read_arguments(self, text: str | bytes) -> dict[str, Any]:
        """MiniMax-M3's and Muse's templates have other variables for what requests set as `enable_thinking`."""
        arguments: dict[str, Any] = json.loads(text)
        if isinstance(thinks := arguments.get("enable_thinking"), bool):
            if markup.MM_THINK in self._source:
                arguments.setdefault("thinking_mode", "enabled" if thinks else "disabled")
            if "disable_reasoning" in self._source:
                arguments.setdefault("disable_reasoning", not thinks)
        return arguments

    def _options(self, conversation: Conversation) -> dict[str, Any]:
        arguments = self._default_arguments | self._read_arguments(conversation.template_arguments_json or b"{}")
        if clashes := self._reserved & arguments.keys():
            raise UnusableInputError(f"chat_template_kwargs cannot set {min(clashes)!r}")
        if "documents" in arguments:
            arguments["documents"] = self.escaper.escape_json(arguments["documents"])
        continues = conversation.continue_final_message
        starts_turn = not (continues or conversation.omit_generation_prompt)
        return arguments | {"add_generation_prompt": starts_turn, "continue_final_message": continues}

    def _tools(self, conversation: Conversation) -> list[Tool] | None:
        tools = self.escaper.escape_json(json.loads(conversation.tools_json or b"null"))
        for function in (tool["function"] for tool in tools or ()):
            if self._builds_tags and "parameters" in function:
                function["parameters"] = self.escaper.escape_json(function["parameters"], as_tags=True)
        return tools

    def _apply(self, messages: list[Message], tools: list[Tool] | None, options: dict[str, Any]) -> str:
        try:
            source = self._tokenizer.get_chat_template(self._replacement, tools)
            limits.enforce_limits(source)
            return self._tokenizer.apply_chat_template(
                with_parts(messages, self._roles_with_parts),
                tools=tools,
                chat_template=source,
                tokenize=False,
                **options,
            )
        except limits.RenderLimitError:
            raise
        except Exception as error:  # A template is a program, and odd messages can make it raise anything.
            if self._replacement and isinstance(error, jinja2.TemplateSyntaxError):  # Found when the template loads.
                raise StartupError(f"--chat-template is not valid Jinja: {error}") from error
            reason = str(error).replace(MARKER, "")[:500]
            raise _TemplateRefusalError(f"the chat template refused messages: {reason}") from error


def _markup_tokens(tokenizer: Any, template_text: str) -> Iterator[str]:
    """The special tokens, and the other added tokens that the template writes, except words and white space."""
    for token in tokenizer.added_tokens_decoder.values():
        if token.special or (token.content in template_text and re.search(r"[^\w\s]", token.content)):
            yield token.content


def _read_template(path_or_text: str) -> str:
    if "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    try:
        return Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template is neither a Jinja template nor a readable file: {error}") from error
