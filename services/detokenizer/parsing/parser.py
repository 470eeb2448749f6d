"""One sequence's parser. It depends on the text alone, so replaying the ids rebuilds it.

A call is given out whole, once its markup has closed. Markup that is cut off or malformed, or that names a function
which was not offered, becomes content, exactly as the model wrote it.
"""

from trunkline.common import markup
from trunkline.common.markup import Opening
from trunkline.detokenizer.parsing import harmony
from trunkline.detokenizer.parsing.calls import CALL_FORMATS, Call, CallFormat, Tools
from trunkline.detokenizer.parsing.output import Output, Piece
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading


class Parser:
    def __init__(
        self, reasoning_format: str, call_format: str, opening: Opening, tools: Tools, single_call: bool = False
    ) -> None:
        """An empty format leaves that markup in the content."""
        self._reader = Reader()
        self._output = Output()
        self._tools = tools
        self._single_call = single_call
        self._tokens = 0
        self.reasoning_tokens = 0  # The tokens up to the end of the reasoning, its markers included.
        self.markers: tuple[str, ...] = ()  # They must survive detokenization.
        if markup.HARMONY in (reasoning_format, call_format):
            self.markers = harmony.MARKERS
            self._steps = harmony.read_harmony(
                self._reader, self._output, opening, bool(reasoning_format), self._deliver
            )
        else:
            reasoning = markup.REASONING_FORMATS[reasoning_format] if reasoning_format else None
            calls = CALL_FORMATS[call_format] if call_format else None
            self.markers += (markup.THINK, *reasoning.ends) if reasoning else ()
            self.markers += (*calls.openers, *calls.markers) if calls else ()
            self._steps = self._read(reasoning, calls, opening)

    @property
    def is_complete(self) -> bool:
        """The one call that was allowed has been made."""
        return self._single_call and self._output.call_count > 0

    def push(self, text: str) -> list[Piece]:
        """Takes one token's text, which may be empty, and returns what is now certain."""
        self._tokens += 1
        return self._resume(text)

    def finish(self, text: str = "") -> list[Piece]:
        self._reader.has_ended = True
        pieces = self._resume(text)
        self._output.close()
        return pieces + self._output.pieces

    def _resume(self, text: str) -> list[Piece]:
        output = self._output
        self._reader.feed(text)
        next(self._steps, None)
        if output.has_reasoned:
            self.reasoning_tokens = self._tokens
            output.has_reasoned = output.is_reasoning
        pieces, output.pieces = output.pieces, []
        return pieces

    def _read(
        self, reasoning: markup.ReasoningFormat | None, calls: CallFormat | None, opening: Opening
    ) -> Reading[None]:
        reader, output = self._reader, self._output
        if reasoning and opening != Opening.ANSWER:
            yield from self._read_reasoning(reasoning, opening)
        if calls and calls.may_be_bare:
            output.content((yield from reader.space()))
            if (yield from reader.peek("[")):
                yield from self._read_block(calls)
        while (yield from reader.copy_until(calls.openers if calls else (), output.content)):
            assert calls
            yield from self._read_block(calls)

    def _read_reasoning(self, reasoning: markup.ReasoningFormat, opening: Opening) -> Reading[None]:
        reader, output = self._reader, self._output
        if opening == Opening.REASONING:
            output.begin_reasoning()
        space = yield from reader.space()
        if (yield from reader.accept(markup.THINK)):
            output.begin_reasoning()
        elif opening == Opening.REASONING:
            output.reasoning(space)
        else:
            output.content(space)
            return
        yield from reader.copy_until(reasoning.ends, output.reasoning)
        yield from reader.accept(markup.END_THINK)
        output.end_reasoning()

    def _read_block(self, calls: CallFormat) -> Reading[None]:
        self._reader.start_record()
        try:
            self._deliver((yield from calls.read(self._reader, self._tools)))
            self._reader.take_record()
        except MarkupError:
            self._output.content(self._reader.take_record())

    def _deliver(self, calls: list[Call]) -> None:
        if not calls or any(name not in self._tools for name, _ in calls):
            raise MarkupError
        for name, arguments in calls:
            if not self.is_complete:
                self._output.call(name, arguments)
