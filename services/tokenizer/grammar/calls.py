"""Grammars that force tool calls, each in the markup that its model was trained on."""

from collections.abc import Callable, Sequence
from typing import Any

from llguidance import regex_to_lark

from trunkline.common import markup
from trunkline.tokenizer.grammar import schemas
from trunkline.tokenizer.grammar.lark import Lark, literal, one_of
from trunkline.tokenizer.grammar.order import Function, Order

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def forced_calls(lark: Lark, order: Order) -> str:
    def calls(write: Callable[[Function], str], before: str = "", after: str = "", separator: str = "") -> str:
        call = f"{lark.markup(before)} {one_of(map(write, order.functions))} {lark.markup(after)}"
        return call if order.single_call else f"{call} ({lark.markup(separator)} {call})*"

    for function in order.functions:
        schemas.close_objects(function.parameters)
    name = order.call_format
    if name == markup.HARMONY:  # A call's end token ends the output, so there is never a second.
        return one_of(_harmony_call(lark, function) for function in order.functions)
    if tags := markup.DSML.get(name):
        invokes = calls(lambda function: _dsml_call(lark, function, tags), tags.invoke, f"{tags.end_invoke}\n")
        return " ".join([r'"\n\n"?', lark.markup(f"{tags.calls}\n"), invokes, lark.markup(tags.end_calls)])
    if name == "qwen3_coder":
        before, after = f"{markup.CALL}\n{markup.FUNCTION}", f"{markup.END_FUNCTION}\n{markup.END_CALL}"
        return calls(lambda function: _coder_call(lark, function), before, after, "\n")
    if name in ("granite", markup.JSON_CALLS):
        opener = markup.GRANITE_CALLS if name == "granite" else ""
        return f'{lark.markup(opener + "[")} {calls(lambda function: _json_call(lark, function), separator=", ")} "]"'
    return calls(lambda function: _json_call(lark, function), f"{markup.CALL}\n", f"\n{markup.END_CALL}", "\n")


def _arguments(lark: Lark, function: Function) -> str:
    is_empty = function.parameters.get("properties", {}) == {} and not (
        function.parameters.keys() - {"type", "properties", "required", "title", "description"}
    )
    schema = _NO_ARGUMENTS if is_empty else function.parameters | {"type": "object"}
    return lark.embed(json_schema=schemas.prepared(schema, function.strict))


def _json_call(lark: Lark, function: Function) -> str:
    head = f'{{"name": {literal(function.name)}, "arguments": '
    return f'{literal(head)} {_arguments(lark, function)} "}}"'


def _harmony_call(lark: Lark, function: Function) -> str:
    recipient = literal(f"commentary to=functions.{function.name} ")
    header = [lark.markup(markup.CHANNEL), recipient, lark.markup(f"{markup.CONSTRAIN}json{markup.MESSAGE}")]
    return " ".join([*header, _arguments(lark, function)])


def _coder_call(lark: Lark, function: Function) -> str:
    ends = (markup.END_PARAMETER, markup.PARAMETER, markup.END_FUNCTION)

    def parameter(key: str, schema: Any) -> str:
        head = literal(f"{markup.PARAMETER}{key}>\n")
        return f"{head} " + one_of(value for _, value in _values(lark, function, schema, f"\n{ends[0]}\n", ends))

    return literal(f"{function.name}>\n") + _parameters(function, parameter)


def _dsml_call(lark: Lark, function: Function, tags: markup.Dsml) -> str:
    ends = (tags.end_parameter, tags.parameter, tags.end_invoke)

    def parameter(key: str, schema: Any) -> str:
        return f"{lark.markup(tags.parameter)} " + one_of(
            literal(f'{key}" string="{str(is_text).lower()}">') + f" {value}"
            for is_text, value in _values(lark, function, schema, f"{ends[0]}\n", ends)
        )

    return literal(f'{function.name}">\n') + _parameters(function, parameter)


def _parameters(function: Function, write: Callable[[str, Any], str]) -> str:
    required = schemas.resolved(function.parameters, function.parameters).get("required") or ()
    parameters = schemas.parameters_of(function.parameters).items()
    return "".join(f" ({write(key, schema)}){'' if key in required else '?'}" for key, schema in parameters)


def _values(lark: Lark, function: Function, schema: Any, end: str, ends: Sequence[str]) -> list[tuple[bool, str]]:
    """The forms of a parameter's value and its `end`, and for each whether it is bare text and not JSON."""
    root = function.parameters
    types = schemas.types_of(schema, root) or ["string"]
    forms = []
    if "string" in types:
        node = schemas.resolved(schema, root)
        options = [schemas.resolved(each, root) for each in node.get("anyOf") or node.get("oneOf") or [node]]
        texts = [option for option in options if "string" in (schemas.types_of(option, root) or types)]
        forms += [(True, lark.text_then(end, ends, _text_conditions(option))) for option in texts]
    if others := [kind for kind in types if kind != "string"]:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        whole = schemas.prepared({"allOf": [schema, {"type": others}], **definitions}, function.strict)
        forms.append((False, f"{lark.embed(json_schema=whole)} {lark.markup(end)}"))
    return forms


def _text_conditions(schema: schemas.Schema) -> list[str]:
    conditions = []
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        conditions.append(one_of(literal(value) for value in values if isinstance(value, str)))
    if schema.keys() & {"minLength", "maxLength"}:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{most}}}/")
    if pattern := schema.get("pattern"):
        before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (pattern[0] == "^", pattern[-1] == "$"))
        conditions.append(f"/{before}({regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
    return conditions
