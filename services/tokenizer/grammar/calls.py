"""Derives the grammar that forces tool calls from the declaration of a call format."""

from typing import Any

from llguidance import regex_to_lark

from trunkline.common.call_formats import (
    ARGUMENTS,
    ID,
    ITEM,
    KEY,
    NAME,
    VALUE,
    CallFormat,
    Grouping,
    split_slots,
    tags_of,
)
from trunkline.tokenizer.grammar import schemas
from trunkline.tokenizer.grammar.lark import Lark, literal, one_of
from trunkline.tokenizer.grammar.parameter_types import ANY, TypeResolver, own_types
from trunkline.tokenizer.grammar.schemas import Schema, as_dict, as_list
from trunkline.tokenizer.grammar.spec import Enforcement, Function, GrammarSpec

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_KEY = r"/[\w.\-]+/"
_ANY_ID = "/[0-9]{1,6}/"
_NON_STRING_KEYWORDS = {"properties", "required", "items", "prefixItems", "minimum", "maximum"}
# Nested elements can enforce these keywords, down to this depth.
_MAX_NESTING = 4
_ELEMENT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_ELEMENT_KEYWORDS |= {"allOf", "anyOf", "oneOf", "$ref", "$defs", "title", "description", "default", "examples"}
_PYTHON_LITERALS = {"null": ("None",), "boolean": ("True", "False")}


def forced_calls(lark: Lark, format: CallFormat, spec: GrammarSpec) -> str:
    kind = _NestedGrammar if format.element_marker else _QuotedGrammar if format.quote else _FunctionGrammar
    call = lark.rule(one_of(kind(lark, format, each, spec.enforcement).call() for each in spec.functions))
    brackets = ("[", "]") if format.grouping == Grouping.LIST else ("", "")
    opener, closer = lark.markup(format.opener + brackets[0]), lark.markup(brackets[1] + format.closer)
    if format.grouping == Grouping.EACH:
        call, opener, closer = f"{opener} {call} {closer}", "", ""
    if not (spec.single_call or format.grouping == Grouping.SINGLE):
        call = f"{call} ({lark.markup(format.separator)} {call})*"
    lead = f"{literal(format.leading_space)}?" if format.leading_space else ""
    return f"{lead} {opener} {call} {closer}"


class _FunctionGrammar:
    def __init__(self, lark: Lark, format: CallFormat, function: Function, enforcement: Enforcement) -> None:
        self._lark = lark
        self._format = format
        self._function = function
        self._root = function.parameters
        if not function.strict and enforcement == Enforcement.SUPPORTED_KEYWORDS:
            schemas.drop_unenforceable(self._root)
        elif not function.strict and enforcement == Enforcement.TYPES_ONLY:
            self._root = _types_only(self._root)
        schemas.close_objects(self._root)

    def call(self) -> str:
        lark, name = self._lark, self._function.name
        texts = {NAME: literal(name)[1:-1] if self._format.is_json else name}
        head, tail = self._format.call.split(ARGUMENTS)
        start = f" {_ANY_ID} ".join(lark.markup(part, texts) for part in head.split(ID))
        return f"{start} {self._arguments()} {lark.markup(tail, texts)}"

    def _arguments(self) -> str:
        root = self._root
        is_empty = root.get("properties", {}) == {} and not (
            root.keys() - {"type", "properties", "required", "title", "description"}
        )
        if not self._format.parameter:
            return self._json(_NO_ARGUMENTS if is_empty else root | {"type": "object"})
        return "" if is_empty else one_of(map(self._parameters, schemas.alternatives(root, root)))

    def _json(self, schema: Schema) -> str:
        return self._lark.embed(json_schema=schemas.prepared(schema, self._function.strict))

    def _parameters(self, parts: list[Schema]) -> str:
        """The parameters of an object that matches all of `parts`, in the order in which they are listed."""
        declared: dict[str, list[Any]] = {}
        for part in parts:
            for key, schema in as_dict(part.get("properties")).items():
                declared.setdefault(key, []).append(schema)
        if not declared:
            other = self._parameter(None, [part.get("additionalProperties", True) for part in parts])
            return f"{other}*" if other and any(part.get("additionalProperties") for part in parts) else '""'
        required = {key for part in parts for key in as_list(part.get("required")) if isinstance(key, str)}
        rules = {key: self._parameter(key, nodes) for key, nodes in declared.items()}
        return " ".join(rule + ("" if key in required else "?") for key, rule in rules.items() if rule) or '""'

    def _parameter(self, key: str | None, nodes: list[Any]) -> str:
        """A `key` of None stands for any key. Returns an empty string if no value matches all of `nodes`."""
        lark, format = self._lark, self._format
        head, _, _, _, tail = split_slots(format.parameter)
        closing = tags_of(tail)[0]
        # The parser could take these for the end of the value. All other markup is allowed inside it.
        forbidden = [closing, *(["\n" + tags_of(head)[0]] if tail.startswith("\n") else [])]
        options = schemas.alternatives({"allOf": nodes}, self._root)
        texts = [lark.text_then(tail, forbidden, _text_conditions(each)) for each in options if _is_text(each)]
        others = []
        if kinds := sorted(_types(options) - {"string"}):
            others.append(self._json(schemas.standalone({"allOf": [*nodes, {"type": kinds}]}, self._root)))
        if format.has_python_literals:
            others += map(literal, _python_literals(options))
        forms = [f"{self._key(format.parameter, key)} {one_of(texts)}"] if texts else []
        if others:
            template = format.json_parameter or format.parameter
            forms.append(f"{self._key(template, key)} {one_of(others)} {lark.markup(template.partition(VALUE)[2])}")
        return one_of(forms) if forms else ""

    def _key(self, template: str, key: str | None) -> str:
        if key is not None:
            return self._lark.markup(template.partition(VALUE)[0], {KEY: key})
        head, _, middle, *_ = split_slots(template)
        return f"{self._lark.markup(head)} {self._lark.text_then(middle, matching=[_ANY_KEY])}"


class _NestedGrammar(_FunctionGrammar):
    """An object or array is nested elements, as the model writes them, or JSON where those cannot enforce its schema.

    A closing tag repeats its key, which a grammar can enforce only for keys that are listed.
    """

    _depth = 0

    def _arguments(self) -> str:
        options = schemas.alternatives(self._root, self._root)
        if any(not _has_properties(parts) and any(map(_is_open, parts)) for parts in options):
            return self._json(self._root | {"type": "object"})
        return one_of(map(self._parameters, options))

    def _parameter(self, key: str | None, nodes: list[Any]) -> str:
        if key is None:
            return ""
        lark, marker = self._lark, self._format.element_marker
        options = schemas.alternatives({"allOf": nodes}, self._root)
        opening, closing = (lark.markup(f"{marker}<{slash}{KEY}>", {KEY: key}) for slash in ("", "/"))
        texts = [lark.text_then(marker, [marker], _text_conditions(each)) for each in options if _is_text(each)]
        forms = [f"{text} {literal(f'</{key}>')}" for text in texts]
        kinds = _types(options) - {"string"}
        for kind in sorted(kinds & {"object", "array"}) if self._depth < _MAX_NESTING else ():
            self._depth += 1
            nested = [self._elements(kind, parts) for parts in options if kind in _types([parts])]
            self._depth -= 1
            if all(nested):
                kinds.remove(kind)
                forms.append(f"{one_of(nested)} {closing}")
        if kinds:
            value = self._json(schemas.standalone({"allOf": [*nodes, {"type": sorted(kinds)}]}, self._root))
            forms.append(f"{value} {closing}")
        return lark.rule(f"{opening} {one_of(forms)}") if forms else ""

    def _elements(self, kind: str, parts: list[Schema]) -> str:
        """An empty string if the value has to be JSON."""
        if any(part.keys() - _ELEMENT_KEYWORDS or isinstance(part.get("items"), list) for part in parts):
            return ""
        if kind == "object":
            return self._parameters(parts) if _has_properties(parts) and not any(map(_is_open, parts)) else ""
        items = [part["items"] for part in parts if "items" in part]
        if not items or not (item := self._parameter(ITEM, items)):
            return ""
        least = max(int(part.get("minItems", 0)) for part in parts)
        most = min((int(part["maxItems"]) for part in parts if "maxItems" in part), default="")
        return '""' if most == 0 else f"{item}{{{least},{most}}}"


def _has_properties(parts: list[Schema]) -> bool:
    return any(part.get("properties") for part in parts)


def _is_open(part: Schema) -> bool:
    return bool(part.get("additionalProperties"))


class _QuotedGrammar(_FunctionGrammar):
    """For a format with a `quote`. A parameter that is not a string is forced as JSON, which the parser takes too."""

    def _arguments(self) -> str:
        if not self._root.get("properties"):
            return super()._arguments()
        return f'"{{" {one_of(map(self._members, schemas.alternatives(self._root, self._root)))} "}}"'

    def _members(self, parts: list[Schema]) -> str:
        """Sorted by key, as the chat template writes them."""
        declared = [as_dict(part.get("properties")) for part in parts]
        required = {key for part in parts for key in as_list(part.get("required")) if isinstance(key, str)}
        first = later = '""'  # The members from some key on: without one before them, and with one.
        for key in sorted({key for each in declared for key in each}, key=lambda key: (key.lower(), key), reverse=True):
            if member := self._parameter(key, [each[key] for each in declared if key in each]):
                first = self._lark.rule(f"{member} {later}" + ("" if key in required else f" | {first}"))
                later = self._lark.rule(f'("," {member}){"" if key in required else "?"} {later}')
        return first

    def _parameter(self, key: str | None, nodes: list[Any]) -> str:
        lark, quote = self._lark, self._format.quote
        options = schemas.alternatives({"allOf": nodes}, self._root)
        texts = (lark.text_then(quote, [quote], _text_conditions(each)) for each in options if _is_text(each))
        forms = [f"{lark.markup(quote)} {text}" for text in texts]
        if kinds := sorted(_types(options) - {"string"}):
            forms.append(self._json(schemas.standalone({"allOf": [*nodes, {"type": kinds}]}, self._root)))
        return lark.rule(f"{literal(f'{key}:')} {one_of(forms)}") if forms else ""


def _types_only(schema: Schema) -> Schema:
    types = TypeResolver(schema).of_parameters()
    properties = {key: {"type": sorted(kinds & ANY or ANY)} for key, kinds in types.items() if key}
    required = [key for key in as_list(schema.get("required")) if isinstance(key, str) and key in properties]
    return {"properties": properties, "required": required} if properties else {"additionalProperties": True}


def _types(options: list[list[Schema]]) -> set[str]:
    return {kind for parts in options for kind in ANY.intersection(*map(own_types, parts))}


def _is_text(parts: list[Schema]) -> bool:
    types = [own_types(part) for part in parts]
    if all(kinds == ANY for kinds in types):  # Free text could spell an object that breaks these keywords.
        return not any(part.keys() & _NON_STRING_KEYWORDS for part in parts)
    return all("string" in kinds for kinds in types)


def _python_literals(options: list[list[Schema]]) -> list[str]:
    kinds = _types([parts for parts in options if not any(part.keys() & {"enum", "const"} for part in parts)])
    return [text for kind, texts in _PYTHON_LITERALS.items() if kind in kinds for text in texts]


def _text_conditions(parts: list[Schema]) -> list[str]:
    conditions = []
    for schema in parts:
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            conditions.append(one_of(literal(value) for value in values if isinstance(value, str)))
        if schema.keys() & {"minLength", "maxLength"}:
            most = int(schema["maxLength"]) if "maxLength" in schema else ""
            conditions.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{most}}}/")
        if pattern := schema.get("pattern"):
            before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
            body = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            conditions.append(f"/{before}({body}){after}/")
    return conditions
