"""One sequence's parser. Its state depends only on the text, so replaying the token ids rebuilds it.

A call is emitted whole, once its markup has closed. Markup that is cut off or malformed, or that names a function
which was not offered, becomes content, exactly as the model wrote it.
"""

from trunkline.common.call_formats import CALL_FORMATS
from trunkline.common.markup import HARMONY, MUSE, Opening, may_close_unopened, reasoning_tags
from trunkline.detokenizer.parsing import harmony, muse
from trunkline.detokenizer.parsing.calls import NEW_LINE, CallReader
from trunkline.detokenizer.parsing.output import Output, Piece
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading, Sink
from trunkline.detokenizer.parsing.values import Tools


class Parser:
    def __init__(
        self,
        reasoning_format: str,
        call_format: str,
        opening: Opening,
        tools: Tools,
        single_call: bool = False,
        separates_reasoning: bool = True,
    ) -> None:
        """An empty format leaves that markup in the content."""
        self._reader = Reader()
        self._think, self._end_think = tags = reasoning_tags(reasoning_format)
        self._may_close_unopened = may_close_unopened(reasoning_format)
        self._output = Output(tools, single_call, separates_reasoning and bool(reasoning_format))
        self._tokens = 0
        self.reasoning_tokens = 0  # The tokens up to the end of the reasoning, its markers included.
        self.markers: tuple[str, ...] = ()  # Special tokens within these must not be skipped.
        if HARMONY in (reasoning_format, call_format):
            self.markers = harmony.MARKERS
            self._steps = harmony.read_harmony(self._reader, self._output, opening)
        elif reasoning_format == MUSE or (call_format == MUSE and not reasoning_format):
            ends = muse.BODY_ENDS
            calls = CallReader(CALL_FORMATS[call_format], self._reader, tools, ends) if call_format else None
            self.markers = muse.MARKERS + (calls.markers if calls else ())
            self._steps = muse.read_muse(self._reader, self._output, opening, lambda: self._read_answer(calls, ends))
        else:
            calls = CallReader(CALL_FORMATS[call_format], self._reader, tools) if call_format else None
            self.markers += tags if reasoning_format else ()
            self.markers += calls.markers if calls else ()
            self._steps = self._read(calls, opening if reasoning_format else Opening.ANSWER)

    @property
    def is_complete(self) -> bool:
        """The one call that was allowed has been made."""
        return self._output.is_complete

    def push(self, text: str) -> list[Piece]:
        """Takes one token's text, which may be empty, and returns the pieces that are now final."""
        self._tokens += 1
        return self._resume(text)

    def finish(self, text: str = "", was_cut: bool = False) -> list[Piece]:
        """`was_cut` says that a token limit or an abort ended the output."""
        self._reader.has_ended, self._reader.was_cut = True, was_cut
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

    def _read(self, calls: CallReader | None, opening: Opening) -> Reading[None]:
        if opening != Opening.ANSWER:
            yield from self._read_reasoning(calls, opening)
        yield from self._read_answer(calls, ())

    def _read_answer(self, calls: CallReader | None, ends: tuple[str, ...]) -> Reading[None]:
        reader, output = self._reader, self._output
        if calls is None:
            yield from reader.copy_until(ends, output.content)
            return
        is_at_start = True  # Of the answer, or of what follows a call.
        while True:
            reader.drop_marks()
            if is_at_start:
                output.content((yield from reader.space()))
                is_at_start = bool((yield from reader.peek(*calls.bare_starts)))
            if not is_at_start:
                if (trigger := (yield from reader.copy_until(calls.triggers, output.content))) in (None, *ends):
                    return
                if is_at_start := trigger == NEW_LINE:
                    continue
            if is_at_start := (yield from self._read_block(calls, output.content, is_at_start)):
                yield from calls.skip_separator()

    def _read_reasoning(self, calls: CallReader | None, opening: Opening) -> Reading[None]:
        reader, output = self._reader, self._output
        write = output.reasoning if output.separates_reasoning else output.content
        if opening == Opening.REASONING:
            output.begin_reasoning()
        space = yield from reader.space()
        if (yield from reader.accept(self._think)):
            output.begin_reasoning(space + self._think)
        elif opening == Opening.REASONING:
            write(space)
        elif self._may_close_unopened and (yield from reader.accept(self._end_think)):
            output.end_reasoning(space + self._end_think)
            return
        else:
            output.content(space)
            return
        openers = calls.openers if calls else ()
        while (yield from reader.copy_until((self._end_think, *openers), write)) in openers:
            assert calls
            if not (yield from reader.look_ahead(calls.read_start())):
                write((yield from reader.expect(*openers)))
            elif (yield from self._read_calls_in_reasoning(calls, write)):
                return
            reader.drop_marks()
        output.end_reasoning((yield from reader.accept(self._end_think)) or "")

    def _read_calls_in_reasoning(self, calls: CallReader, write: Sink) -> Reading[bool]:
        """Models draft calls while they reason, and sometimes make one without closing their reasoning first.

        Only the rest of the output tells the two apart, so it is held back. Returns whether a call was made.
        """
        reader, output = self._reader, self._output
        start = reader.mark()
        output.end_reasoning()  # Stops the count of reasoning tokens.
        if (yield from reader.copy_until((self._end_think,), lambda text: None)) or reader.was_cut:
            write(reader.since(start))
            return False
        reader.seek(start)
        while (yield from reader.copy_until(calls.openers, write)):
            if (yield from self._read_block(calls, write)):
                return True
        return False

    def _read_block(self, calls: CallReader, write: Sink, is_at_start: bool = False) -> Reading[bool]:
        """Returns whether the markup was calls. If not, `write` gets it as text."""
        start = self._reader.mark()
        try:
            self._output.calls((yield from calls.read_block(is_at_start)))
        except MarkupError:
            write(self._reader.since(start))
            return False
        return True
