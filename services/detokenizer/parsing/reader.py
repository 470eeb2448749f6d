"""An incremental reader, which lets a parser be written as if it had the whole text.

Each method is a generator that yields when it needs more text. None of them decides on text that later text could
change, so results do not depend on token boundaries. Each character is read a bounded number of times.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

_MAX_REREADS = 3  # Of the whole output.
_SPACE = re.compile(r"[ \t\r\n]*")
_JSON_STRUCTURE = re.compile(r'["\[\]{}<]')
_JSON_STRING_END = re.compile(r'["\\\n]')


class MarkupError(Exception):
    """The markup is malformed, or the text ended inside it."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0  # In `_text`.
        self._offset = 0  # Of `_text` in the whole output.
        self._kept: list[str] | None = None  # What came before `_text`, while there is a mark.
        self._reread = self._furthest = 0  # Characters that rewinds have passed, and the latest start of one.
        self.has_ended = False
        self.was_cut = False  # The output ended before the model had finished.

    def feed(self, text: str) -> None:
        if self._kept is not None and self._position:
            self._kept.append(self._text[: self._position])
        self._offset += self._position
        self._text, self._position = self._text[self._position :] + text, 0

    def mark(self) -> int:
        """The current offset. The reader can return to it until `drop_marks` is called."""
        if self._kept is None:
            self._kept = []
        return self._offset + self._position

    def drop_marks(self) -> None:
        self._kept = None

    def seek(self, mark: int) -> None:
        if mark < self._offset:
            assert self._kept
            pieces = [self._text]
            while mark < self._offset:
                pieces.append(self._kept.pop())
                self._offset -= len(pieces[-1])
            self._text = "".join(reversed(pieces))
        self._position = mark - self._offset

    def rewind(self, mark: int) -> None:
        """As `seek`, but over any distance. Callers check `may_rewind` first, which keeps parsing linear."""
        self._reread += self.mark() - mark
        self._furthest = max(self._furthest, self.mark())
        self.seek(mark)

    @property
    def may_rewind(self) -> bool:
        return self._reread <= _MAX_REREADS * self._furthest

    def since(self, mark: int) -> str:
        end = self.mark()
        self.seek(mark)
        return self._consume(end - self._offset)

    def attempt(self, reading: Reading[Result]) -> Reading[Result | None]:
        """Consumes nothing, and returns None, if `reading` raises MarkupError."""
        mark = self.mark()
        try:
            return (yield from reading)
        except MarkupError:
            self.seek(mark)
            return None

    def look_ahead(self, reading: Reading[Result]) -> Reading[Result | None]:
        """As `attempt`, but it never consumes anything."""
        mark = self.mark()
        result = yield from self.attempt(reading)
        self.seek(mark)
        return result

    def is_at_end(self) -> Reading[bool]:
        while self._position == len(self._text) and not self.has_ended:
            yield
        return self._position == len(self._text)

    def peek(self, *options: str) -> Reading[str | None]:
        """The option that comes next, left unread. No option may be a prefix of another."""
        while True:
            may_match = False
            for option in options:
                ahead = self._text[self._position : self._position + len(option)]
                if ahead == option:
                    return option
                may_match = may_match or option.startswith(ahead)
            if self.has_ended or not may_match:
                return None
            yield

    def accept(self, *options: str) -> Reading[str | None]:
        if option := (yield from self.peek(*options)):
            self._consume(self._position + len(option))
        return option

    def expect(self, *options: str) -> Reading[str]:
        """Consumes white space, and then one of the options."""
        yield from self.space()
        if option := (yield from self.accept(*options)):
            return option
        raise MarkupError

    def space(self) -> Reading[str]:
        pieces = []
        while True:
            match = _SPACE.match(self._text, self._position)
            assert match
            pieces.append(self._consume(match.end()))
            if self.has_ended or self._position < len(self._text):
                return "".join(pieces)
            yield

    def copy_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Passes on the text before the first marker, which is left unread. None if the text ended first."""
        search = _marker_pattern(markers).search
        while True:
            match = search(self._text, self._position)
            marker = match[0] if match and match[0] in markers else None
            end = match.start() if match and (marker or not self.has_ended) else len(self._text)
            if end > self._position:
                sink(self._consume(end))
            if marker or self.has_ended:
                return marker
            yield

    def text_before(self, *markers: str) -> Reading[str]:
        pieces: list[str] = []
        if (yield from self.copy_until(markers, pieces.append)) is None:
            raise MarkupError
        return "".join(pieces)

    def bracketed(self) -> Reading[str]:
        """A JSON object or list, found by its brackets alone. A marker within one of its strings is only text."""
        yield from self.space()
        if not (yield from self.peek("{", "[")):
            raise MarkupError
        pieces, depth, is_in_string, is_escaped = [], 0, False, False
        while True:
            if is_escaped and self._position < len(self._text):
                pieces.append(self._consume(self._position + 1))
                is_escaped = False
            match = (_JSON_STRING_END if is_in_string else _JSON_STRUCTURE).search(self._text, self._position)
            if match and match[0] in "<\n":  # Invalid JSON. Failing here keeps later calls readable.
                self._consume(match.start())
                raise MarkupError
            pieces.append(self._consume(match.end() if match else len(self._text)))
            if match is None:
                if self.has_ended:
                    raise MarkupError
                yield
            elif match[0] == "\\":
                is_escaped = True
            elif match[0] == '"':
                is_in_string = not is_in_string
            elif (depth := depth + (1 if match[0] in "[{" else -1)) == 0:
                return "".join(pieces)

    def _consume(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        return text


@functools.cache
def _marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Matches a marker, or the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    options = [*map(re.escape, markers), *(re.escape(start) + r"\Z" for start in sorted(starts))]
    return re.compile("|".join(options) or "(?!)")
