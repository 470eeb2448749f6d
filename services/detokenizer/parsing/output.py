"""Collects a parser's results, without the white space that belongs to the markup."""

import enum
from typing import NamedTuple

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

    def __init__(self, single_call: bool) -> None:
        self._single_call = single_call
        self.is_complete = False  # The one call that was allowed has been made, and all that follows is dropped.
        self.pieces: list[Piece] = []
        self.call_count = 0
        self.is_reasoning = False
        self.has_reasoned = False  # Whether the latest token counts as reasoning. The parser clears it.
        self._separators = ""  # What to drop from the start of the content.
        self._has_text = dict.fromkeys((Channel.CONTENT, Channel.REASONING), False)
        self._held: dict[Channel, list[str]] = {Channel.CONTENT: [], Channel.REASONING: []}

    def begin_reasoning(self) -> None:
        self.is_reasoning = self.has_reasoned = True
        self._separators = self._separators or "\n"

    def end_reasoning(self) -> None:
        self.is_reasoning = False
        self.has_reasoned = True

    def reasoning(self, text: str) -> None:
        self._write(Channel.REASONING, text, "\n", "\n")

    def content(self, text: str) -> None:
        self._write(Channel.CONTENT, text, self._separators, _SPACE)

    def call(self, name: str, arguments: str) -> None:
        if self.is_complete:
            return
        self.call_count += 1
        self.is_complete = self._single_call
        self._separators = _SPACE
        if not self._has_text[Channel.CONTENT]:
            self._held[Channel.CONTENT].clear()
        self.pieces.append(Piece(Channel.CALL, arguments, name))

    def close(self) -> None:
        if not self.call_count and (held := self._held[Channel.CONTENT]):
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
