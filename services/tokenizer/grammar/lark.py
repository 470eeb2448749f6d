"""Writes llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from trunkline.common.call_formats import fill_slots

_ANY_TEXT = "/(?s:.*)/"
# Fast-forwarding computes all the text that a grammar fixes, which can take seconds for one mask.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Lark:
    """Collects definitions. Each method returns an expression to use in a rule."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """In llguidance, text never matches a special token, so markup must refer to those by id."""
        self._special_ids = special_ids
        self._terminals: dict[str, str] = {}
        self._rules: list[str] = []
        self._grammars: list[dict[str, Any]] = []

    def finish(self, start: str) -> str:
        lines = [_OPTIONS, f"start: {start}", *self._rules]
        lines += (f"{name}: {body}" for body, name in self._terminals.items())
        return json.dumps({"grammars": [{"name": "output", "lark_grammar": "\n".join(lines)}, *self._grammars]})

    def embed(self, **grammar: Any) -> str:
        """Takes `json_schema` or `lark_grammar`."""
        self._grammars.append({"name": f"part_{len(self._grammars)}", **grammar})
        return f"@{self._grammars[-1]['name']}"

    def rule(self, body: str) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def markup(self, text: str, slots: Mapping[str, str] | None = None) -> str:
        """What `slots` puts into the text is never taken for a special token."""
        return " ".join(self._atom(piece, slots) for piece in self._split(text))

    def text_then(self, end: str, without: Iterable[str] = (), matching: Iterable[str] = ()) -> str:
        """Free text that holds none of `without` and matches all the terminals of `matching`, and then `end`."""
        conditions = [_ANY_TEXT, *matching]
        if forbidden := " | ".join(map(literal, without)):
            conditions.append(f"~({_ANY_TEXT} ({forbidden}) {_ANY_TEXT})")
        body, rest = " & ".join(conditions), self._split(end)
        if rest and rest[0] not in self._special_ids:  # The greedy lexer would take it for more text.
            body = f"({body}) {literal(rest.pop(0))}"
        name = self._terminals.setdefault(body, f"TEXT_{len(self._terminals)}")
        return " ".join([name, *map(self._atom, rest)])

    def _split(self, text: str) -> list[str]:
        present = sorted((token for token in self._special_ids if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [piece for piece in pieces if piece]

    def _atom(self, piece: str, slots: Mapping[str, str] | None = None) -> str:
        if piece in self._special_ids:
            return f"<[{self._special_ids[piece]}]>"
        return literal(fill_slots(piece, slots) if slots else piece)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
