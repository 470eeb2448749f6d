"""The JSON types of a tool's parameters, which a parser needs where the markup writes values without quotes.

This runs in the tokenizer's own process for every request with tools, so it is linear in the size of the schema.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from trunkline.common.call_formats import CALL_FORMATS, ITEM, JSON_TYPES, MEMBERS, OTHER_KEYS, STRING_CONSTANT
from trunkline.tokenizer.grammar.schemas import Schema, as_dict, as_list, referenced

ANY = frozenset(JSON_TYPES.values())
_TYPE_NAMES = {
    **{name: {name} for name in ANY},
    **{kind.__name__: {name} for kind, name in JSON_TYPES.items()},  # Hand-written schemas often have Python's names.
    **{name: {"number", "integer"} for name in ("number", "float")},
}
_MAX_DEPTH = 100
_MAX_CONSTANTS = 16  # For each parameter. Many parameters may refer to one long enum.
_MAX_VISITS = 20_000  # Of schemas, for nested members. Any that are left out take no type from the schema.


def parameter_types(schema: Schema, call_format: str) -> dict[str, list[str]]:
    """One function's entry in `Markup.parameter_types_json`."""
    if not (format := CALL_FORMATS[call_format]).parameter:
        return {}
    resolver = TypeResolver(schema)
    types = resolver.of_nested_parameters() if format.element_marker else resolver.of_parameters()
    return {key: [] if kinds == ANY else sorted(kinds) for key, kinds in types.items()}


class TypeResolver:
    """Its sets hold names of types, and those strings of an enum that could be mistaken for another type."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._known: dict[int, frozenset[str]] = {}
        self._visits = 0

    def of_parameters(self) -> dict[str, frozenset[str]]:
        return self._of_members(self._members([self._root]))

    def of_nested_parameters(self) -> dict[str, frozenset[str]]:
        """Also the members of objects and arrays, each in a table that its parent names, since a schema may recur."""
        types: dict[str, frozenset[str]] = {}
        tables: dict[tuple[int, ...], str] = {}
        pending = deque([("", [self._root])])
        while pending and self._visits < _MAX_VISITS:
            table, parents = pending.popleft()
            for key, kinds in self._of_members(declared := self._members(parents)).items():
                types[table + key] = kinds
                if key in declared and kinds & {"object", "array"}:
                    if (identity := tuple(map(id, declared[key]))) not in tables:
                        tables[identity] = f"{len(tables)}\n"  # No element's name has a line break.
                        pending.append((tables[identity], declared[key]))
                    types[table + key] |= {MEMBERS + tables[identity]}
        return types

    def _members(self, parents: list[Any]) -> dict[str, list[Any]]:
        """The schemas of a value's properties and items, by key."""
        declared: dict[str, list[Any]] = {}
        for node in self._object_schemas(parents):
            for schema in (node.get("items"), *as_list(node.get("items")), *as_list(node.get("prefixItems"))):
                if isinstance(schema, dict):
                    declared.setdefault(ITEM, []).append(schema)
            for key, schema in as_dict(node.get("properties")).items():
                declared.setdefault(key, []).append(schema)
            for schema in (node.get("additionalProperties"), *as_dict(node.get("patternProperties")).values()):
                if schema is True or isinstance(schema, dict):
                    declared.setdefault(OTHER_KEYS, []).append(schema)
        self._visits += sum(map(len, declared.values()))
        return declared

    def _of_members(self, declared: dict[str, list[Any]]) -> dict[str, frozenset[str]]:
        # A second declaration that names no type only adds a description or a constraint to the first.
        types = {key: [kinds for kinds in map(self.of, nodes) if kinds != ANY] for key, nodes in declared.items()}
        return {key: _union(sets) if sets else ANY for key, sets in types.items()} or {OTHER_KEYS: ANY}

    def of(self, node: Any, depth: int = 0) -> frozenset[str]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return frozenset() if node is False else ANY
        if id(node) not in self._known:
            self._known[id(node)] = frozenset()  # A cycle of references adds no type.
            sets = [own_types(node)]
            sets += [self.of(part, depth + 1) for part in (referenced(node, self._root), *as_list(node.get("allOf")))]
            for key in ("anyOf", "oneOf"):
                if options := as_list(node.get(key)):
                    sets.append(_union([self.of(option, depth + 1) for option in options]))
            kinds = ANY.intersection(*sets) | ({"null"} if node.get("nullable") is True else set())
            self._known[id(node)] = kinds | (_union(sets) - ANY)
        return self._known[id(node)]

    def _object_schemas(self, roots: list[Any]) -> Iterator[Schema]:
        """These, and every schema that they apply to the same value."""
        pending = [*roots]
        seen = set()
        while pending:
            self._visits += 1
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += (referenced(node, self._root), node.get("then"), node.get("else"))
                pending += (part for key in ("allOf", "anyOf", "oneOf") for part in as_list(node.get(key)))


def own_types(node: Schema) -> frozenset[str]:
    """What `type`, `enum` and `const` allow, without regard to references and combinators."""
    names = as_list(node.get("type")) or [node.get("type")]
    kinds = frozenset(kind for name in names for kind in _TYPE_NAMES.get(str(name).lower(), ANY) if name) or ANY
    if not (values := [node["const"]] if "const" in node else as_list(node.get("enum"))):
        return kinds
    constants = {STRING_CONSTANT + value for value in values if isinstance(value, str) and _resembles_literal(value)}
    return (kinds & {JSON_TYPES[type(value)] for value in values} or kinds) | constants


def _resembles_literal(text: str) -> bool:
    return text.lower() in ("true", "false", "null", "none") or (len(text) < 32 and text.lstrip("-")[:1].isdigit())


def _union(sets: list[frozenset[str]]) -> frozenset[str]:
    union = frozenset().union(*sets)
    return (union & ANY).union(sorted(union - ANY)[:_MAX_CONSTANTS])
