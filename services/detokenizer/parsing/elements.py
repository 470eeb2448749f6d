"""Reads arguments that are nested elements, each named by its key. A marker comes before every tag."""

from collections.abc import Sequence

from trunkline.common.call_formats import ITEM, MEMBERS, OTHER_KEYS
from trunkline.detokenizer.parsing import values
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading
from trunkline.detokenizer.parsing.values import ParameterTypes

_MAX_DEPTH = 64
_NO_TABLE = "\n"  # No key of `ParameterTypes` starts with it.
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}  # An empty element is the first that fits.


class ElementReader:
    """Its methods raise MarkupError for markup that is malformed or cut off."""

    def __init__(self, reader: Reader, marker: str, types: ParameterTypes) -> None:
        self._reader, self._opening, self._closing, self._types = reader, f"{marker}<", f"{marker}</", types

    def read_arguments(self) -> Reading[str]:
        return values.json_object(dict((yield from self._read_children("", 0))))

    def _read_children(self, table: str, depth: int) -> Reading[list[tuple[str, str]]]:
        """Keys and their JSON, up to the parent's closing tag. `table` comes before the keys of their types."""
        children = []
        while key := (yield from self._reader.attempt(self._read_opening())):
            types = self._types.get(table + key, self._types.get(table + OTHER_KEYS))
            children.append((key, (yield from self._read_value(key, types, depth))))
            yield from self._reader.expect(f"{self._closing}{key}>")
        return children

    def _read_opening(self) -> Reading[str]:
        yield from self._reader.expect(self._opening)
        if (yield from self._reader.peek("/", ">")):
            raise MarkupError
        key = yield from self._reader.text_before(">", "\n", self._opening)
        if not (yield from self._reader.accept(">")):
            raise MarkupError
        return key

    def _read_value(self, key: str, types: Sequence[str] | None, depth: int) -> Reading[str]:
        """`types` is empty for a value of any type, and None for one that the schema does not list."""
        may_be_array, may_be_object = (not types or kind in types for kind in ("array", "object"))
        if (may_be_array or may_be_object) and (yield from self._reader.look_ahead(self._read_opening())):
            if depth == _MAX_DEPTH:
                raise MarkupError
            table = next((kind.removeprefix(MEMBERS) for kind in types or () if kind.startswith(MEMBERS)), _NO_TABLE)
            children = yield from self._read_children(table, depth + 1)
            if may_be_array and all(name == ITEM for name, _ in children):
                return f"[{', '.join(value for _, value in children)}]"
            return values.json_object(dict(children))
        if not (text := (yield from self._read_text(key))):
            return next((empty for kind, empty in _EMPTY.items() if kind in (types or ())), '""')
        return values.typed_value(text, key, {} if types is None else {key: types}, has_python_literals=False)

    def _read_text(self, key: str) -> Reading[str]:
        """Values are not escaped, so the text may quote whole elements of its own name."""
        tags, pieces, depth = (f"{self._opening}{key}>", f"{self._closing}{key}>"), [""], 0
        while tag := (yield from self._reader.copy_until(tags, pieces.append)):
            if (depth := depth + (1 if tag == tags[0] else -1)) < 0:
                return "".join(pieces)
            pieces.append((yield from self._reader.expect(tag)))
        raise MarkupError
