"""JSON schemas as llguidance should see them."""

from collections.abc import Iterator
from typing import Any

from trunkline.common.grammars import GrammarError

Schema = dict[str, Any]

# Models that may write any amount of white space sometimes write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMBINERS = {"anyOf", "oneOf", "$ref"}
_OPENERS = {"additionalProperties", "patternProperties", "minProperties"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def prepared(schema: Any, is_strict: bool) -> Schema:
    """Unless it is strict, keywords that cannot be enforced are passed over."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise GrammarError("a schema must be a JSON object")
    return schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}}


def close_objects(schema: Any) -> None:
    """Keeps objects to the properties that they list, unless they ask for more. What then matches, matched before."""
    nodes = list(_nodes(schema))
    if any("allOf" in node or ("properties" in node and node.keys() & _COMBINERS) for node in nodes):
        return  # An object's properties may be listed in several places.
    for node in nodes:
        properties, required = _mapping(node.get("properties")), _list(node.get("required"))
        if properties and not node.keys() & _OPENERS and all(key in list(properties) for key in required):
            node["additionalProperties"] = False


def parameters_of(schema: Schema) -> dict[str, Any]:
    return _mapping(resolved(schema, schema).get("properties"))


def resolved(node: Any, root: Schema) -> Schema:
    """The node, or the definition that it refers to."""
    node = _mapping(node)
    if not isinstance(reference := node.get("$ref"), str):
        return node
    for key in reference.split("/")[1:]:
        root = _mapping(root.get(key))
    return root


def types_of(node: Any, root: Schema) -> list[str]:
    """The JSON types that a parameter declares, directly or in one level of alternatives."""
    node = resolved(node, root)
    types: set[str] = set()
    for option in [node, *(each for key in ("anyOf", "oneOf", "allOf") for each in _list(node.get(key)))]:
        option = resolved(option, root)
        declared = option.get("type")
        types.update(kind for kind in _list(declared) or [declared] if isinstance(kind, str))
        values = _list(option.get("enum")) + ([option["const"]] if "const" in option else [])
        types.update(_JSON_TYPES.get(type(value), "null") for value in values)
    return sorted(types)


def _nodes(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        children = [node.get("items"), node.get("additionalProperties")]
        children += [child for key in ("anyOf", "oneOf", "prefixItems") for child in _list(node.get(key))]
        children += [
            child for key in ("properties", "$defs", "definitions") for child in _mapping(node.get(key)).values()
        ]
        for child in children:
            yield from _nodes(child)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
