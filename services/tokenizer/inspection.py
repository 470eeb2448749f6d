"""Loads the tokenizer and the chat template, for `trunkline check`."""

from trunkline.common.settings import Settings
from trunkline.tokenizer.codec import Codec


def chosen_parsers(settings: Settings) -> tuple[str, str]:
    """For reasoning and for tool calls. Empty where there is none."""
    description = Codec(settings).describe()
    return description.reasoning_parser, description.tool_call_parser
