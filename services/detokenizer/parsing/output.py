"""Collects a parser's results, without the white space that belongs to the markup."""

import enum
from typing import NamedTuple

from trunkline.detokenizer.parsing.reader import MarkupError
from trunkline.detokenizer.parsing.values import Call, Tools

_SPACE = " \t\r\n"


class Channel(enum.IntEnum):
    CONTENT = 0
    REASONING = 1
    CALL = 2


class Piece(NamedTuple):
    channel: Channel
    text: str  # For a call: all its arguments, as a JSON object.
    name: str = ""  # For a call: the function's name.


class Output:
    """Drops the newlines around reasoning, and the white space between content and calls."""

    def __init__(self, tools: Tools, single_call: bool, separates_reasoning: bool) -> None:
        self._tools = tools
        self._single_call = single_call
        self.separates_reasoning = separates_reasoning  # If not, it stays in the content, with its markers.
        self.is_complete = False  # The one call that was allowed has been made, and all that follows is dropped.
        self.pieces: list[Piece] = []
        self._has_calls = False
        self.is_reasoning = False
        self.has_reasoned = False  # Whether the latest token counts as reasoning. The parser clears it.
        self._separators = ""  # What to drop from the start of the content.
        self._has_text = dict.fromkeys((Channel.CONTENT, Channel.REASONING), False)
        self._held: dict[Channel, list[str]] = {Channel.CONTENT: [], Channel.REASONING: []}

    def begin_reasoning(self, marker: str = "") -> None:
        if self.separates_reasoning:
            self.is_reasoning = self.has_reasoned = True
            self._separators = self._separators or "\n"
        else:
            self.content(marker)

    def end_reasoning(self, marker: str = "") -> None:
        self.is_reasoning = False
        self.has_reasoned = True
        if not self.separates_reasoning:
            self.content(marker)

    def reasoning(self, text: str) -> None:
        self._write(Channel.REASONING, text, "\n", "\n")

    def content(self, text: str) -> None:
        self._write(Channel.CONTENT, text, self._separators, _SPACE)

    def calls(self, calls: list[Call]) -> None:
        """Raises MarkupError if there is none, or if one names a function that was not offered."""
        if not calls or any(name not in self._tools for name, _ in calls):
            raise MarkupError
        if self.is_complete:
            return
        self._has_calls = True
        self.is_complete = self._single_call
        self._separators = _SPACE
        if not self._has_text[Channel.CONTENT]:
            self._held[Channel.CONTENT].clear()
        allowed = calls[:1] if self._single_call else calls
        self.pieces += [Piece(Channel.CALL, arguments, name) for name, arguments in allowed]

    def close(self) -> None:
        if not self._has_calls and (held := self._held[Channel.CONTENT]):
            self.pieces.append(Piece(Channel.CONTENT, "".join(held)))

    def _write(self, channel: Channel, text: str, dropped_at_start: str, held_at_end: str) -> None:
        if self.is_complete:
            return
        held = self._held[channel]
        if not (self._has_text[channel] or held):
            text = text.lstrip(dropped_at_start)
        if visible := text.rstrip(held_at_end):
            self._has_text[channel] = True
            self.pieces.append(Piece(channel, "".join(held) + visible))
            held.clear()
        if len(visible) < len(text):
            held.append(text[len(visible) :])
