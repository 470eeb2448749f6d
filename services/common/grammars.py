"""llguidance, set up in the same way where grammars are checked (the tokenizer) and where they run (the worker)."""

import json
from collections.abc import Iterable
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from trunkline.common.tokenizer_files import converted_definition

_LIMITS = LLParserLimits(verbose_errors=False)  # Verbose errors quote the output and the whole grammar.
_LONGEST_WORD = 80
_LONGEST_REASON = 400


class GrammarError(Exception):
    """A grammar cannot be used. The message is for the client."""


def load_vocabulary(directory: Path, size: int | None = None, eos_token_ids: Iterable[int] = ()) -> LLTokenizer:
    """`size` is the model's vocabulary size, which may be padded. A finished grammar allows only EOS tokens."""
    try:
        definition = converted_definition(directory) or json.loads((directory / "tokenizer.json").read_bytes())
    except OSError:
        raise GrammarError("structured output needs a tokenizer.json, and this model has none") from None
    definition |= {"padding": None, "truncation": None}
    ends = sorted({*eos_token_ids, *_tokenizer_eos(directory, definition["added_tokens"])})
    try:
        return LLTokenizer(json.dumps(definition), n_vocab=size, eos_token=ends or None)
    except ValueError as error:
        raise GrammarError(f"structured output does not work with this model's tokenizer: {error}") from error


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # The first mask is the slowest, and copies of the matcher reuse its work.
    if matcher.is_error():
        raise GrammarError(reason(matcher))
    return matcher


def reason(matcher: LLMatcher) -> str:
    """The matcher's error, shortened: llguidance quotes the faulty source at any length."""
    words = matcher.get_error().replace("<non-verbose/>", "").split()
    return " ".join(word if len(word) < _LONGEST_WORD else word[:20] + "..." for word in words)[:_LONGEST_REASON]


def _tokenizer_eos(directory: Path, added_tokens: list[dict]) -> list[int]:
    file = directory / "tokenizer_config.json"
    eos = json.loads(file.read_text(encoding="utf-8")).get("eos_token") if file.exists() else None
    spelling = eos.get("content") if isinstance(eos, dict) else eos
    return [token["id"] for token in added_tokens if token["content"] == spelling]
