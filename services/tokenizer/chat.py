"""Renders a conversation with the model's Jinja template, which transformers runs in a sandbox."""

import inspect
import json
from pathlib import Path
from typing import Any

import jinja2

from trunkline.common import markup
from trunkline.common.errors import StartupError
from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.common.settings import Settings


class UnusableInputError(Exception):
    """The caller's input is at fault. The message goes to the client."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._replacement = _read_template(settings.chat_template) if settings.chat_template else None
        self.source = self._replacement or str(tokenizer.chat_template or "")
        self._default_arguments = json.loads(settings.default_chat_template_kwargs)
        # Template variables share a namespace with the renderer's own parameters, one of which is the template.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = (parameters.keys() | {"messages", "conversations"}) - {"documents"}
        if clashes := self._reserved & self._default_arguments.keys():
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(clashes)!r}")
        self._warm_up()

    def render(self, conversation: Conversation) -> str:
        if not self.source:
            raise UnusableInputError(
                "messages cannot be used: this model has no chat template. Send a prompt to /v1/completions, or start "
                "the server with --chat-template"
            )
        try:
            arguments = self._default_arguments | json.loads(conversation.template_arguments_json or b"{}")
            if clashes := self._reserved & arguments.keys():
                raise UnusableInputError(f"chat_template_kwargs cannot set {min(clashes)!r}")
            messages = json.loads(conversation.messages_json)
            for message in messages:
                message.pop("part_ends", None)  # A template may print a whole message.
            if markup.REMINDER not in self.source:
                refuse_reminders(messages)
            return self._tokenizer.apply_chat_template(
                messages if "tool_calls" in self.source else list(map(self._with_calls_as_text, messages)),
                tools=json.loads(conversation.tools_json or b"null"),
                chat_template=self._replacement,
                add_generation_prompt=not (conversation.continue_final_message or conversation.omit_generation_prompt),
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **arguments,
            )
        except UnusableInputError:
            raise
        except Exception as error:  # A template is a program, and odd messages can make it raise anything.
            raise UnusableInputError(f"the chat template refused messages: {str(error)[:500]}") from error

    def _with_calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        """For templates that would drop earlier calls, as Granite's does."""
        if not (calls := [call["function"] for call in message.get("tool_calls", ())]):
            return message
        opener = markup.GRANITE_CALLS if markup.GRANITE_CALLS in self.source else ""
        return message | {"content": message["content"] + opener + json.dumps(calls, ensure_ascii=False)}

    def _warm_up(self) -> None:
        """Compiles the template, so that the first request does not wait and a broken one stops the start."""
        try:
            self.render(Conversation(messages_json=b'[{"role": "user", "content": "Hello"}]'))
        except UnusableInputError as error:
            if self._replacement and isinstance(error.__cause__, jinja2.TemplateSyntaxError):
                raise StartupError(f"--chat-template is not valid Jinja: {error.__cause__}") from error


def refuse_reminders(messages: list[dict[str, Any]]) -> None:
    if any(message["role"] == markup.REMINDER for message in messages):
        raise UnusableInputError(f"messages cannot have the role {markup.REMINDER} with this model")


def _read_template(path_or_text: str) -> str:
    if "{{" in path_or_text or "{%" in path_or_text:
        return path_or_text
    try:
        return Path(path_or_text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--chat-template is neither a Jinja template nor a readable file: {error}") from error
