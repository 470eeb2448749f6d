"""What chat templates and DeepSeek's encodings have in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from trunkline.common import markup
from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.tokenizer.chat.capabilities import Message
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.escaping import Escaper


class RenderedPrompt(NamedTuple):
    text: str  # Spellings of special tokens that came from the client are escaped.
    ending: str  # A text whose end shows whether the model starts in reasoning. Usually the same.
    image_order: Sequence[int] = ()


class Renderer(Protocol):
    escaper: Escaper

    def render(self, conversation: Conversation) -> RenderedPrompt: ...


def refuse_reminders(messages: list[Message]) -> None:
    if any(message["role"] == markup.REMINDER for message in messages):
        raise UnusableInputError(f"messages cannot have the role {markup.REMINDER} with this model")
