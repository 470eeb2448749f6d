"""Keeps the spelling of a special token in a client's text from becoming that token.

A marker goes inside each spelling, passes through the chat template, and is deleted by `TextEncoder` only after the
tokenizer has matched its added tokens. transformers' `sanitize_control_tokens` is not used, because it skips object
keys, also escapes the assistant's messages, and tokenizes each spelling apart from the text around it.
"""

import itertools
import json
import re
import secrets
import string
from collections.abc import Iterable
from typing import Any

# ASCII, so that a template's `tojson` and `string` filters keep it. Random, so that no text has it by chance.
MARKER = "".join(secrets.choice(string.ascii_letters) for _ in range(9))


class Escaper:
    def __init__(self, spellings: Iterable[str]) -> None:
        self.spellings = sorted({spelling for spelling in spellings if len(spelling) > 1})
        self._any_spelling = re.compile(_trie_pattern(self.spellings, or_end=False) if self.spellings else "(?!)")
        self._substitutions = []
        for first, group in itertools.groupby(self.spellings, lambda spelling: spelling[0]):
            # The start of a spelling at the end of a text counts too, because the next text could complete it.
            rest = _trie_pattern([spelling[1:] for spelling in group], or_end=not first.isalnum())
            pattern = re.compile(f"{re.escape(first)}(?={rest})")
            self._substitutions.append((first, pattern, first.replace("\\", r"\\") + MARKER))

    def escape(self, text: str) -> str:
        for first, pattern, replacement in self._substitutions:
            if first in text:
                text = pattern.sub(replacement, text)
        return text

    def escape_json(self, value: Any, *, as_tags: bool = False) -> Any:
        """Escapes every string and key. `as_tags` is for templates that write a key as `<key>` or `</key>`."""
        if isinstance(value, str):
            text = self.escape(value)
            return text[:1] + MARKER + text[1:] if as_tags and self._completes_tag(text) else text
        if isinstance(value, list):
            return [self.escape_json(item, as_tags=as_tags) for item in value]
        if isinstance(value, dict):
            return {
                self.escape_json(key, as_tags=as_tags): self.escape_json(item, as_tags=as_tags)
                for key, item in value.items()
            }
        return value

    def has_escaped(self, value: Any) -> bool:
        """Whether a result of `escape_json` holds a whole spelling, not only the start of one."""
        text = json.dumps(value, ensure_ascii=False)
        return MARKER in text and bool(self._any_spelling.search(text.replace(MARKER, "")))

    def _completes_tag(self, text: str) -> bool:
        tags = (f"<{text}>", f"</{text}>")
        return any(pattern.match(tag) for _, pattern, _ in self._substitutions for tag in tags)


def _trie_pattern(texts: list[str], or_end: bool) -> str:
    """A regex for any of the sorted `texts`. As a trie, its speed does not depend on how many there are."""
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _trie_pattern([text[1:] for text in group], or_end)
        for first, group in itertools.groupby(texts, lambda text: text[0])
    ]
    if or_end:
        branches.append(r"\s*\Z")  # Templates trim white space.
    return f"(?:{'|'.join(branches)})"
