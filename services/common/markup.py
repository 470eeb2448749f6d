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


@dataclass(frozen=True)
class Dsml:
    """One version of DeepSeek's tool-call tags. A tag with attributes ends where the first value begins."""

    calls: str
    end_calls: str
    invoke: str
    end_invoke: str
    parameter: str
    end_parameter: str

    @classmethod
    def named(cls, calls: str, invoke: str = "invoke", parameter: str = "parameter") -> "Dsml":
        return cls(
            *(f"<｜DSML｜{calls}>", f"</｜DSML｜{calls}>"),
            *(f'<｜DSML｜{invoke} name="', f"</｜DSML｜{invoke}>"),
            *(f'<｜DSML｜{parameter} name="', f"</｜DSML｜{parameter}>"),
        )


DSML = {
    "deepseekv32": Dsml.named("function_calls"),
    "deepseekv4": Dsml.named("tool_calls"),
    "deepseekv41": Dsml.named(" calls", " invoke", " parameter"),
}
REASONING_FORMATS = {
    "qwen3": ReasoningFormat(),
    "qwen3-thinking": ReasoningFormat(is_always_open=True),
    "deepseek-r1": ReasoningFormat(is_always_open=True),
    "deepseek-v3": ReasoningFormat(),
    "deepseek-v4": ReasoningFormat(),
    "deepseek-v41": ReasoningFormat(),
}
REASONING_PARSERS = (*REASONING_FORMATS, HARMONY)
