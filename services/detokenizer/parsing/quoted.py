"""Reads Gemma's arguments: like JSON, but keys are bare, and strings stand unescaped between two quote tokens."""

import json

from trunkline.detokenizer.parsing import values
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading

_MAX_DEPTH = 64


class QuotedReader:
    """It takes JSON's strings too, which grammars force within lists and objects. It raises MarkupError."""

    def __init__(self, reader: Reader, quote: str) -> None:
        self._reader, self._quote = reader, quote

    def read_value(self, depth: int = 0) -> Reading[str]:
        """Returns its JSON."""
        reader = self._reader
        if (text := (yield from self._read_string())) is not None:
            return values.json_string(text)
        if not (bracket := (yield from reader.accept("{", "["))):
            return values.json_literal((yield from reader.text_before(",", "}", "]", "<")))
        if depth == _MAX_DEPTH:
            raise MarkupError
        closing, members = "}" if bracket == "{" else "]", []
        ending = yield from reader.attempt(reader.expect(closing))
        while ending != closing:
            key = (yield from self._read_key()) if bracket == "{" else ""
            members.append((key, (yield from self.read_value(depth + 1))))
            ending = yield from reader.expect(",", closing)
        return values.json_object(dict(members)) if bracket == "{" else f"[{', '.join(each for _, each in members)}]"

    def _read_key(self) -> Reading[str]:
        if (key := (yield from self._read_string())) is None:
            key = (yield from self._reader.text_before(":", "}", "<")).strip()
        yield from self._reader.expect(":")
        return key

    def _read_string(self) -> Reading[str | None]:
        reader = self._reader
        yield from reader.space()
        if not (quote := (yield from reader.accept(self._quote, '"'))):
            return None
        if quote == self._quote:
            text = yield from reader.text_before(quote)
            yield from reader.expect(quote)
            return text
        pieces = [quote]
        while pieces[-1] != quote or len(pieces) == 1:
            pieces.append((yield from reader.text_before(quote, "\\", "\n")))
            if not (special := (yield from reader.accept(quote, "\\"))):
                raise MarkupError
            pieces.append(special if special == quote else special + ((yield from reader.accept(quote, "\\")) or ""))
        return str(json.loads(values.json_literal("".join(pieces))))
