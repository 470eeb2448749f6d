"""How models mark reasoning, and the tags that prompts and call formats share."""

import enum

THINK, END_THINK = "<think>", "</think>"
MINIMAX_M3, MM_THINK, END_MM_THINK = "minimax_m3", "<mm:think>", "</mm:think>"
GRANITE_CALLS = "<|tool_call|>"
REMINDER = "latest_reminder"  # A role that DeepSeek-V4 has.

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
HARMONY_ENDS = END, _, _ = "<|end|>", "<|call|>", "<|return|>"
HARMONY = "gpt-oss"
MUSE, GEMMA4 = "muse", "gemma4"
MUSE_ENDS = EOM, _ = "<|eom|>", "<|eot|>"  # Of a message, and of the turn.
MUSE_REASONING = "self"  # The recipient of reasoning.
MESSAGE_FORMATS = {HARMONY, MUSE}  # In these, a turn is a series of messages with headers.


class Opening(enum.IntEnum):
    """Whether the output starts in reasoning or in the answer. The values are those of `Opening` in tokenizer.proto."""

    ANSWER = 0
    UNDECIDED = 1  # It may begin with reasoning.
    REASONING = 2


MISTRAL_REASONING = "mistral"
INLINE_REASONING = "minimax-append-think"  # Reasoning stays in the content, which starts with the prompt's THINK.
REASONING_PARSERS = (
    *("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek-v3", "deepseek-v4", "deepseek-v41"),
    *("glm45", "kimi_k2", "minimax", INLINE_REASONING, MISTRAL_REASONING, MINIMAX_M3, HARMONY),
    *(MUSE, GEMMA4, "nemotron_3"),
)
ALWAYS_REASONING = ("qwen3-thinking", "deepseek-r1")  # Output starts in reasoning, even if the prompt does not show it.


def reasoning_tags(parser: str) -> tuple[str, str]:
    """What opens and closes reasoning, in any but the `MESSAGE_FORMATS`."""
    if parser == MINIMAX_M3:
        return MM_THINK, END_MM_THINK
    if parser == GEMMA4:
        return "<|channel>thought", "<channel|>"
    return ("[THINK]", "[/THINK]") if parser == MISTRAL_REASONING else (THINK, END_THINK)


def may_close_unopened(parser: str) -> bool:
    """Whether an answer without reasoning may start with the closing tag."""
    return parser == MINIMAX_M3
