"""Structured output and forced calls, in the forms that SGLang, vLLM, OpenAI and Anthropic use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec

from trunkline.common.rpc.tokenizer_pb2 import Demands
from trunkline.router.errors import MalformedError
from trunkline.router.http.api.tools import Tools
from trunkline.router.http.body import check_shape
from trunkline.router.http.declarations import Fields, JsonList, JsonText, TextOrObject, object_of
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

_ANY_OBJECT = '{"type": "object"}'
_REGEX_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}


@dataclass(frozen=True)
class Constraint:
    field: str
    kind: str
    text: str
    is_any_object: bool = False  # The client gave no schema.


class GrammarFields(Fields, kw_only=True):
    """SGLang's constraints."""

    json_schema: TextOrObject
    regex: JsonText
    ebnf: JsonText
    structural_tag: TextOrObject


class StructuredOutputs(Fields, kw_only=True):
    UNSUPPORTED: ClassVar = {"whitespace_pattern": "a choice of the whitespace in JSON"}

    json: TextOrObject
    regex: JsonText
    grammar: JsonText
    choice: JsonList
    structural_tag: TextOrObject
    json_object: bool = False


class OpenAIGrammarFields(GrammarFields, kw_only=True):
    """Every route but /generate takes vLLM's constraints too."""

    structured_outputs: Annotated[Field, object_of(StructuredOutputs)]
    guided_json: TextOrObject
    guided_regex: JsonText
    guided_grammar: JsonText
    guided_choice: JsonList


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


def read_constraints(
    fields: GrammarFields, format: Constraint | None = None, tools: Tools | None = None
) -> Demands | None:
    constraints = ([format] if format else []) + list(_constraints(fields))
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
    """An earlier call, with its arguments as an object. Text that is not a JSON object stays text.

    A model can write broken arguments, and refusing them would fail every later turn of the conversation.
    """
    value = _read_arguments(arguments) if isinstance(arguments.value, str) else arguments.mapping()
    return {"id": call_id.text(""), "type": "function", "function": {"name": name.required_text(), "arguments": value}}


def _read_arguments(arguments: Field) -> Any:
    """Validates them without decoding. As Python objects, all of a request's arguments could take gigabytes."""
    if (text := arguments.required_text().strip().encode()) in (b"", b"null"):
        return {}
    try:
        check_shape(text, arguments.name)
        return msgspec.json.decode(text, type=msgspec.Raw) if text.startswith(b"{") else arguments.value
    except (MalformedError, msgspec.DecodeError):
        return arguments.value


def _constraints(fields: Fields) -> Iterator[Constraint]:
    """Each field that is set is a constraint, of the kind that its name says."""
    for name, source in msgspec.structs.asdict(fields).items():
        if name == "structured_outputs":
            yield from _constraints(StructuredOutputs.read(source))
        elif name == "json_object":
            yield from [Constraint(fields.field(name).name, "json_schema", _ANY_OBJECT)] * source
        elif name != "given" and source.value not in (None, ""):
            kind = name.removeprefix("guided_")
            yield _constraint(source, {"json": "json_schema", "grammar": "ebnf"}.get(kind, kind))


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
