"""How models mark reasoning, and the tags that prompts and call formats share."""

import enum
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
GRANITE_CALLS = "<|tool_call|>"
REMINDER = "latest_reminder"  # A role that DeepSeek-V4 has.

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
HARMONY_ENDS = END, _, _ = "<|end|>", "<|call|>", "<|return|>"
HARMONY = "gpt-oss"


class Opening(enum.IntEnum):
    """Whether the output starts in reasoning or in the answer. The values are those of `Opening` in tokenizer.proto."""

    ANSWER = 0
    UNDECIDED = 1  # It may begin with reasoning.
    REASONING = 2


@dataclass(frozen=True)
class ReasoningFormat:
    is_always_open: bool = False  # Output starts inside reasoning, even if the prompt does not show it.
    begin: str = THINK
    end: str = END_THINK


REASONING_FORMATS = {
    "qwen3": ReasoningFormat(),
    "qwen3-thinking": ReasoningFormat(is_always_open=True),
    "deepseek-r1": ReasoningFormat(is_always_open=True),
    "deepseek-v3": ReasoningFormat(),
    "deepseek-v4": ReasoningFormat(),
    "deepseek-v41": ReasoningFormat(),
}
REASONING_PARSERS = (*REASONING_FORMATS, HARMONY)
