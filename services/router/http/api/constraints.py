"""Structured output and forced calls, which each API spells in its own way."""

from dataclasses import dataclass
from typing import Any

import msgspec

from trunkline.common.rpc.tokenizer_pb2 import Demands
from trunkline.router.http.api.tools import Tools
from trunkline.router.http.body import check_shape
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")

_VLLM_GRAMMARS = {"json": "json_schema", "regex": "regex", "grammar": "ebnf", "choice": "choice"}
_ANY_OBJECT = '{"type": "object"}'
_REGEX_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}


@dataclass(frozen=True)
class Constraint:
    field: str
    kind: str
    text: str
    is_any_object: bool = False  # The client gave no schema.


def read_format(format: Field) -> Constraint | None:
    """OpenAI's `response_format`, and its flat forms in the Responses API and in Anthropic's."""
    kind = format["type"].choice("text", "text", "json_object", "json_schema", "structural_tag")
    if kind == "text":
        return None
    if kind == "structural_tag":
        return _constraint(format, kind)
    if kind == "json_object" and not format["schema"].is_set:
        return Constraint(format.name, "json_schema", _ANY_OBJECT, is_any_object=True)
    schema = format["json_schema"]["schema"] if format["json_schema"].is_set else format["schema"]
    if not isinstance(schema.value, dict):
        schema.wrong_type("an object")
    return _constraint(schema, "json_schema")


def read_demands(fields: Field, format: Constraint | None = None, tools: Tools | None = None) -> Demands | None:
    """`fields` may hold one of SGLang's own constraints, or of vLLM's."""
    constraints = [format] if format else []
    outputs = fields["structured_outputs"]
    sources = [(fields[kind], kind) for kind in GRAMMARS] + [(outputs["structural_tag"], "structural_tag")]
    for key, kind in _VLLM_GRAMMARS.items():
        sources += [(outputs[key], kind), (fields[f"guided_{key}"], kind)]
    constraints += [_constraint(source, kind) for source, kind in sources if source.value not in (None, "")]
    if outputs["json_object"].boolean():
        constraints.append(Constraint(outputs["json_object"].name, "json_schema", _ANY_OBJECT))
    names = [each.field for each in constraints] + (["tool_choice"] if tools and tools.is_required else [])
    if len(names) > 1:
        Field(None, names[0]).refuse(f"cannot be used with {names[1]}: an output has one constraint")
    if not (names or (tools and tools.allowed)):
        return None
    demands = Demands()
    for each in constraints:
        demands.field, demands.kind, demands.constraint = each.field, each.kind, each.text
    if tools and tools.allowed:
        demands.field = f"{demands.field} with tools" if constraints else "tools"
        demands.tools_json = _within_limit(Field(tools.allowed, "tools").as_json(), "tools")
        demands.requires_call, demands.required_function = tools.is_required, tools.required_name
        demands.single_call = not tools.is_parallel
    return demands


def read_call(call_id: Field, name: Field, arguments: Field) -> dict[str, Any]:
    """An earlier call, with its arguments as an object. Text that is no JSON object stays text.

    A model can write broken arguments, and refusing them would fail every later turn of the conversation.
    """
    value = _decode_arguments(arguments) if isinstance(arguments.value, str) else arguments.mapping()
    return {"id": call_id.text(""), "type": "function", "function": {"name": name.required_text(), "arguments": value}}


def _decode_arguments(arguments: Field) -> Any:
    text = arguments.required_text().strip().encode() or b"{}"
    check_shape(text, arguments.name)
    try:
        return msgspec.json.decode(text, type=dict | None) or {}
    except msgspec.DecodeError:
        return arguments.value


def _constraint(source: Field, kind: str) -> Constraint:
    if kind == "choice":
        choices = [item.required_text() for item in source.items(limits.CHOICES)] or source.refuse("is empty")
        _within_limit(source.as_json(), source.name)
        return Constraint(source.name, "regex", "|".join(choice.translate(_REGEX_ESCAPES) for choice in choices))
    is_json = kind in ("json_schema", "structural_tag")
    text = source.as_json() if is_json and isinstance(source.value, dict) else source.required_text().encode()
    _within_limit(text, source.name)
    if is_json:
        check_shape(text, source.name)
    return Constraint(source.name, kind, text.decode())


def _within_limit(text: bytes, name: str) -> bytes:
    if len(text) > limits.SCHEMA_BYTES:
        Field(None, name).refuse(f"is larger than the limit of {limits.SCHEMA_BYTES} bytes")
    return text
