"""Reads tool calls in any declared format. A block is the markup from an opener to its closer."""

import enum
from collections.abc import Set

from trunkline.common.call_formats import ARGUMENTS, NAME, CallFormat, Grouping, split_slots, tags_of
from trunkline.detokenizer.parsing import values
from trunkline.detokenizer.parsing.elements import ElementReader
from trunkline.detokenizer.parsing.quoted import QuotedReader
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading
from trunkline.detokenizer.parsing.values import Call, ParameterTypes, Tools

NEW_LINE = "\n"
_JSON_START = '{"name"'
_NOT_IN_NAMES = ("\n", "<")


class _End(enum.Enum):
    """How certain it is that a closing tag ends a value, judging by the text after it."""

    LIKELY = enum.auto()
    CERTAIN = enum.auto()


class CallReader:
    """Its methods raise MarkupError for markup that is malformed or cut off."""

    def __init__(self, format: CallFormat, reader: Reader, tools: Tools, ends: tuple[str, ...] = ()) -> None:
        """`ends` are what may end the message that holds the calls."""
        self._format = format
        self._reader = reader
        self._tools = tools
        self._pieces = split_slots(format.call)
        self._head = ("{",) if format.is_json else tags_of(self._pieces[0])[:1]
        self.openers = (*tags_of(format.opener)[:1], *format.other_openers)
        self.markers = (format.opener, format.call, format.closer, format.parameter, *format.other_openers)
        self.markers += (format.quote,)
        heads = (_JSON_START,) if format.is_json else self._head
        if format.grouping == Grouping.LIST:
            heads += (f"[{_JSON_START}",)
        self.triggers = (*self.openers, *heads, *ends)  # A block, or the next message, may begin at one of these.
        self.bare_starts: tuple[str, ...] = ()  # At the start of an answer, one may begin with these too.
        if format.is_json and not format.closer:
            self.bare_starts = ("[",) if format.grouping == Grouping.LIST else ("{",)
        elif not self._head and format.parameter:  # A call starts with its name, so look for one on each new line.
            follows = [self._pieces[2] + tags_of(each)[0] for each in (split_slots(format.parameter)[0], format.closer)]
            self.bare_starts = tuple(name + each for name in tools for each in follows)
            self.triggers += (NEW_LINE,)

    def read_start(self) -> Reading[bool]:
        """Reads enough to tell a call from a mention of its opener."""
        yield from self._read_opener()
        if self._format.is_json:
            return bool((yield from self._reader.expect("{", "[")))
        yield from self._expect(self._pieces[0])
        return (yield from self._read_name(self._pieces[2])) in self._tools

    def read_block(self, is_at_start: bool) -> Reading[list[Call]]:
        """Without its opener, a block needs other evidence: its closer, or its place at an edge of the answer."""
        reader, format = self._reader, self._format
        has_opener = yield from self._read_opener()
        if format.is_json and not (has_opener or is_at_start):
            yield from self._check_json_name()
        calls = yield from self._read_call(has_opener)
        while format.closer:
            if (yield from self._accept(format.closer)):
                return calls
            if (yield from reader.attempt(self._read_separator())):
                calls += yield from self._read_call(has_opener)
            elif has_opener or format.is_json or not self._head:
                raise MarkupError
            else:
                break
        if not (has_opener or is_at_start or (yield from reader.look_ahead(self._read_boundary()))):
            raise MarkupError
        return calls

    def skip_separator(self) -> Reading[None]:
        """Call this after a block, since calls without a closer are read one at a time."""
        if not self._format.closer and self._format.grouping == Grouping.SHARED:
            yield from self._accept(self._format.separator)

    def _read_opener(self) -> Reading[bool]:
        opener = yield from self._reader.accept(*self.openers)
        if opener and opener not in self._format.other_openers:
            yield from self._expect(self._format.opener.partition(opener)[2])
        return bool(opener)

    def _check_json_name(self) -> Reading[None]:
        """Fails early on JSON that only resembles a call, so that it is not held back until it closes."""
        start = self._reader.mark()
        yield from self._reader.accept("[")
        for tag in (_JSON_START, ":", '"'):
            yield from self._reader.expect(tag)
        if (yield from self._read_name('"')) not in self._tools:
            raise MarkupError
        self._reader.seek(start)

    def _read_separator(self) -> Reading[bool]:
        """Reads up to the next call of the same block."""
        yield from self._accept(self._format.separator)
        yield from self._reader.space()
        if not (yield from self._reader.peek(*self._head)):
            raise MarkupError
        return True

    def _read_boundary(self) -> Reading[bool]:
        """Whether the output ends here, or goes on with another block."""
        yield from self.skip_separator()
        yield from self._reader.space()
        return (yield from self._reader.is_at_end()) or bool((yield from self._reader.peek(*self.triggers)))

    def _read_call(self, has_opener: bool) -> Reading[list[Call]]:
        if self._format.is_json:
            return values.json_calls((yield from self._reader.bracketed()), needs_arguments=not has_opener)
        name = arguments = ""
        yield from self._expect(self._pieces[0])
        for slot, literal in zip(self._pieces[1::2], self._pieces[2::2], strict=True):
            if slot == ARGUMENTS:
                arguments = yield from self._read_arguments(self._tools.get(name, {}))
            else:
                word = yield from self._read_name(literal)
                name = word if slot == NAME else name
            yield from self._expect(literal)
        return [(name, arguments)]

    def _read_name(self, following: str) -> Reading[str]:
        yield from self._reader.space()
        ends = ("{",) if self._format.quote else tags_of(following)[:1]
        return (yield from self._reader.text_before(*_NOT_IN_NAMES, *ends)).strip()

    def _read_arguments(self, types: ParameterTypes) -> Reading[str]:
        reader, format = self._reader, self._format
        yield from reader.space()
        if format.quote:
            return values.checked_arguments((yield from QuotedReader(reader, format.quote).read_value()))
        if not format.parameter or (yield from reader.peek("{")):
            return values.checked_arguments((yield from reader.bracketed()))
        if format.element_marker:
            return (yield from ElementReader(reader, format.element_marker, types).read_arguments())
        arguments: dict[str, str] = {}
        while found := (yield from reader.attempt(self._read_key())):
            key, template = found
            arguments[key] = ""
            text = yield from self._read_value(types, arguments.keys())
            if not format.json_parameter:
                arguments[key] = values.typed_value(text, key, types, format.has_python_literals)
            else:
                arguments[key] = values.json_string(text) if template == format.parameter else values.json_literal(text)
        return values.json_object(arguments)

    def _read_key(self) -> Reading[tuple[str, str]]:
        """Reads up to a parameter's value. Returns its key, and the template that it follows."""
        templates = [template for template in (self._format.parameter, self._format.json_parameter) if template]
        head, middles = split_slots(templates[0])[0], [split_slots(template)[2] for template in templates]
        yield from self._expect(head)
        key = yield from self._reader.text_before("\n", tags_of(head)[0], *(tags_of(middle)[0] for middle in middles))
        for template, middle in zip(templates, middles, strict=True):
            if (yield from self._accept(middle)):
                return key.strip(), template
        raise MarkupError

    def _read_value(self, types: ParameterTypes, seen_keys: Set[str]) -> Reading[str]:
        """Reads a value and its closing tag.

        Values are not escaped, so they may contain any markup, even whole calls. A closing tag certainly ends a value
        if it closes no parameter that was opened inside it, and the call goes on properly after it. If the output has
        no such tag, the value ends at the first place where it could, which also covers a forgotten closing tag.
        """
        reader = self._reader
        head, _, middle, _, tail = split_slots(self._format.parameter)
        opening, closing, call_end = (
            tags_of(head)[0],
            tags_of(tail)[0],
            tags_of(self._pieces[-1] + self._format.closer)[0],
        )
        before, after = middle[len(middle.rstrip()) :], tail[: tail.index(closing)]  # The white space around a value.
        is_laid_out = not before or bool((yield from reader.peek(before)))  # As the format shows it.
        start, pieces, depth = reader.mark(), [""], 0
        fallback: tuple[int, int] | None = None  # Where the value would end, and where the call would go on.
        is_likely = False  # Whether the fallback stands even if the output was cut.

        while (fallback is None or reader.may_rewind) and (
            tag := (yield from reader.copy_until((opening, closing, call_end), pieces.append))
        ):
            end, is_in_place = reader.mark(), pieces[-1].endswith(after) or not is_laid_out
            if tag == opening:
                found = yield from reader.attempt(self._read_key())
                if found and (is_likely or not is_laid_out or not before or (yield from reader.peek(before))):
                    depth += 1
                    if after and is_in_place and found[0] in types and found[0] not in seen_keys:
                        fallback = fallback or (end, end)
                reader.seek(end)
            elif tag == call_end and (yield from reader.look_ahead(self._read_call_end())) == _End.CERTAIN:
                fallback = fallback or (end, end)
            pieces.append((yield from reader.expect(tag)))
            if tag == closing:
                ending = yield from reader.look_ahead(self._read_after_value(seen_keys))
                if ending == _End.CERTAIN and not depth:
                    fallback, is_likely = (end, reader.mark()), True
                    break
                if fallback is None and (ending or (is_in_place and not depth)):
                    fallback, is_likely = (end, reader.mark()), bool(ending) and not depth
                depth -= bool(depth and is_in_place)

        if fallback is None or (reader.was_cut and reader.may_rewind and not is_likely):
            raise MarkupError
        reader.rewind(fallback[1])
        return "".join(pieces)[: fallback[0] - start].removeprefix(before).removesuffix(after)

    def _read_after_value(self, seen_keys: Set[str]) -> Reading[_End]:
        if found := (yield from self._reader.attempt(self._read_key())):
            return _End.LIKELY if found[0] in seen_keys else _End.CERTAIN
        return (yield from self._read_call_end())

    def _read_call_end(self) -> Reading[_End]:
        yield from self._expect(self._pieces[-1])
        has_closer = yield from self._accept(self._format.closer)
        if (has_closer or tags_of(self._pieces[-1])) and (yield from self._read_boundary()):
            return _End.CERTAIN
        if has_closer:
            return _End.LIKELY
        raise MarkupError

    def _expect(self, literal: str) -> Reading[bool]:
        for tag in tags_of(literal):
            yield from self._reader.expect(tag)
        return True

    def _accept(self, literal: str) -> Reading[bool]:
        return bool((yield from self._reader.attempt(self._expect(literal))))
