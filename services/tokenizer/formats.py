"""Chooses the model's reasoning and tool-call parsers, and finds whether a prompt opens reasoning."""

import json
from dataclasses import dataclass
from pathlib import Path

from trunkline.common import markup
from trunkline.common.call_formats import MISTRAL, MISTRAL_V13, detect_call_format
from trunkline.common.markup import END_THINK, Opening
from trunkline.common.models.families import FAMILIES

# The first of these texts that a template contains decides.
_REASONING_MARKERS = {markup.END_MM_THINK: markup.MINIMAX_M3, "<channel|>": markup.GEMMA4, "<atem:": markup.MUSE}
_REASONING_MARKERS |= {markup.CHANNEL: markup.HARMONY, "<｜Assistant｜>": "deepseek-v3", END_THINK: "qwen3"}
_REASONING_MARKERS["[/THINK]"] = markup.MISTRAL_REASONING


@dataclass(frozen=True)
class Formats:
    """Parser names. Empty where the model has no such markup."""

    reasoning: str
    calls: str

    @classmethod
    def choose(cls, reasoning_flag: str, calls_flag: str, directory: Path, template: str) -> "Formats":
        family = FAMILIES.get(model_type(directory))
        found = (family and family.parsers) or (
            next((name for marker, name in _REASONING_MARKERS.items() if marker in template), ""),
            detect_call_format(template),
        )
        if (calls_flag, found[1]) == (MISTRAL, MISTRAL_V13):  # Other servers have one name for both.
            calls_flag = MISTRAL_V13
        flags = (reasoning_flag, calls_flag)
        return cls(*({"auto": own, "none": ""}.get(flag, flag) for flag, own in zip(flags, found, strict=True)))

    def opening(self, prompt_end: str, *, starts_turn: bool, continued_text: str = "") -> Opening:
        """`starts_turn` is false for a raw prompt, and for a message that continues `continued_text`."""
        prompt_end = prompt_end.rstrip()
        if markup.MESSAGE_FORMATS & {self.reasoning, self.calls}:
            return (
                Opening.UNDECIDED if starts_turn or prompt_end.endswith(f"{markup.START}assistant") else Opening.ANSWER
            )
        think, end_think = markup.reasoning_tags(self.reasoning)
        if not self.reasoning or prompt_end.endswith(end_think):
            return Opening.ANSWER
        if prompt_end.endswith(think) or continued_text.rfind(think) > continued_text.rfind(end_think):
            return Opening.REASONING
        if not starts_turn:
            return Opening.ANSWER
        return Opening.REASONING if self.reasoning in markup.ALWAYS_REASONING else Opening.UNDECIDED


def model_type(directory: Path) -> str:
    try:
        return str(json.loads((directory / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError):  # A tokenizer's own folder need not have one.
        return ""
