"""Harmony, GPT-OSS's format: a series of messages, whose headers name a channel and perhaps a recipient."""

import re

from trunkline.common import markup
from trunkline.common.markup import Opening
from trunkline.detokenizer.parsing.output import Output
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading
from trunkline.detokenizer.parsing.values import checked_arguments

MARKERS = (markup.START, markup.CHANNEL, markup.CONSTRAIN, markup.MESSAGE, *markup.HARMONY_ENDS)

_BODY_ENDS = (*markup.HARMONY_ENDS, markup.START, markup.CHANNEL)
_HEADER_STARTS = (markup.START, markup.CHANNEL, " to=")
_CHANNEL = re.compile(re.escape(markup.CHANNEL) + r"\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


def read_harmony(reader: Reader, output: Output, opening: Opening) -> Reading[None]:
    is_at_header = opening != Opening.ANSWER
    while True:
        if is_at_header and (yield from reader.peek(*_HEADER_STARTS)):
            start = reader.mark()
            try:
                yield from _read_message(reader, output)
            except MarkupError:
                output.content(reader.since(start))
            reader.drop_marks()
        if (yield from reader.copy_until(_BODY_ENDS, output.content)) is None:
            return
        yield from reader.accept(*markup.HARMONY_ENDS)
        is_at_header = True


def _read_message(reader: Reader, output: Output) -> Reading[None]:
    """Reads a call or a reasoning message whole. Of a content message, it reads only the header."""
    header = yield from reader.text_before(markup.MESSAGE, *markup.HARMONY_ENDS)
    yield from reader.expect(markup.MESSAGE)
    if recipient := _RECIPIENT.search(header):
        output.calls([(recipient[1].removeprefix("functions."), checked_arguments((yield from reader.bracketed())))])
        return
    reader.drop_marks()
    if output.separates_reasoning and (channel := _CHANNEL.search(header)) and channel[1] == "analysis":
        output.begin_reasoning()
        yield from reader.copy_until(_BODY_ENDS, output.reasoning)
        output.end_reasoning()
