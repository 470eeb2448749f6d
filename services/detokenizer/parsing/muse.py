"""Muse's format: a series of messages, each addressed to the model itself, to the user or to a tool."""

from collections.abc import Callable

from trunkline.common import markup
from trunkline.common.markup import Opening
from trunkline.detokenizer.parsing.output import Output
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading

BODY_ENDS = (*markup.MUSE_ENDS, markup.START)
MARKERS = (*BODY_ENDS, markup.MESSAGE)

_HEADER_STARTS = (markup.START, markup.MESSAGE, " to=", "to=")


def read_muse(
    reader: Reader, output: Output, opening: Opening, read_body: Callable[[], Reading[None]]
) -> Reading[None]:
    """`read_body` reads content and calls, up to one of `BODY_ENDS`."""
    is_at_header = opening != Opening.ANSWER
    while not (yield from reader.is_at_end()):
        header = (yield from _read_header(reader, output)) if is_at_header else []
        if f"to={markup.MUSE_REASONING}" in header:
            output.begin_reasoning()
            yield from reader.copy_until(BODY_ENDS, output.reasoning if output.separates_reasoning else output.content)
            output.end_reasoning()
        else:
            yield from read_body()
        yield from reader.accept(*markup.MUSE_ENDS)
        is_at_header = True


def _read_header(reader: Reader, output: Output) -> Reading[list[str]]:
    """The header's words. A header that is malformed or cut off becomes content."""
    if not (yield from reader.peek(*_HEADER_STARTS)):
        return []
    start = reader.mark()
    try:
        header = yield from reader.text_before(markup.MESSAGE, "\n", *markup.MUSE_ENDS)
        yield from reader.expect(markup.MESSAGE)
    except MarkupError:
        header = ""
        output.content(reader.since(start))
    reader.drop_marks()
    return header.split()
