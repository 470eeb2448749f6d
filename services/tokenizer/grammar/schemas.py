"""Reads JSON schemas, and prepares them for llguidance. A schema is a user's input, so any part may be malformed."""

import functools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from trunkline.common.grammars import GrammarError

Schema = dict[str, Any]

# A model that may write any amount of white space sometimes writes nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMBINATORS = {"anyOf", "oneOf", "$ref"}
_OPEN_OBJECT_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties"}
# Keywords whose values are not schemas. Of two that conflict, the earlier one is kept.
_LEAF_KEYWORDS = (
    *("type", "const", "enum", "required", "minLength", "maxLength", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
)


def prepared(schema: Any, is_strict: bool) -> Schema:
    """Adds llguidance's options. Unless the schema is strict, it ignores the keywords that it does not implement."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise GrammarError("a schema must be a JSON object")
    return schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}}


def close_objects(schema: Any) -> None:
    """Forbids unlisted properties, unless the schema asks for them. Whatever then matches also matches the original."""
    nodes = list(_subschemas(schema))
    if any("allOf" in node or ("properties" in node and node.keys() & _COMBINATORS) for node in nodes):
        return  # An object's properties may be listed in several places.
    for node in nodes:
        properties, required = as_dict(node.get("properties")), as_list(node.get("required"))
        is_open = node.keys() & _OPEN_OBJECT_KEYWORDS
        if properties and not is_open and all(isinstance(key, str) and key in properties for key in required):
            node["additionalProperties"] = False


def drop_unenforceable(schema: Schema) -> None:
    """Removes what llguidance rejects even when lenient, such as a look-ahead or a reference to another file."""
    for node in list(_subschemas(schema)):
        if referenced(node, schema) is None:
            node.pop("$ref", None)
        if not all(_compiles(json.dumps({"pattern": key})) for key in as_dict(node.get("patternProperties"))):
            del node["patternProperties"]
            node["additionalProperties"] = True
        leaves = {key: node[key] for key in _LEAF_KEYWORDS if key in node}
        if _compiles(json.dumps(leaves)):
            continue
        kept: Schema = {}
        for key, value in leaves.items():
            if _compiles(json.dumps(kept | {key: value})):
                kept[key] = value
            else:
                del node[key]


@functools.lru_cache(1024)
def _compiles(schema_json: str) -> bool:
    grammar = {"grammars": [{"json_schema": prepared(json.loads(schema_json), is_strict=False)}]}
    return not LLMatcher.validate_grammar(json.dumps(grammar))


def referenced(node: Schema, root: Schema) -> Any:
    """The target of the node's `$ref`. None if it has none, or if that is no JSON pointer into `root`."""
    reference = node.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
        else:
            target = as_dict(target).get(step.replace("~1", "/").replace("~0", "~"))
    return target


def alternatives(node: Any, root: Schema, ancestors: frozenset[int] = frozenset()) -> list[list[Schema]]:
    """Expands references and combinators: a value must match every schema of one list. May take exponential time."""
    if node is False or id(node) in ancestors:
        return []
    node = as_dict(node)
    groups = [[part] for part in (referenced(node, root), *as_list(node.get("allOf"))) if part is not None]
    groups += [options for key in ("anyOf", "oneOf") if (options := as_list(node.get(key)))]
    result = [[node]]
    for group in groups:
        options = [option for part in group for option in alternatives(part, root, ancestors | {id(node)})]
        result = [before + option for before in result for option in options]
    return result


def standalone(node: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still resolve."""
    if '"$ref"' not in json.dumps(node):
        return node
    root = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    node, root = json.loads(json.dumps([node, root]))  # Copies that share no parts.
    for each in (*_subschemas(node), *_subschemas(root)):
        if isinstance(reference := each.get("$ref"), str) and reference.partition("/")[0] == "#":
            each["$ref"] = "#/$defs/root" + reference[1:]
    return node | {"$defs": {"root": root}}


def _subschemas(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        children = [node.get("items"), node.get("additionalProperties")]
        for key in ("allOf", "anyOf", "oneOf", "prefixItems", "items"):
            children += as_list(node.get(key))
        for key in ("properties", "patternProperties", "$defs", "definitions"):
            children += as_dict(node.get(key)).values()
        for child in children:
            yield from _subschemas(child)


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
