"""Each request field is declared once, in a msgspec struct, which gives its parsing, its range and its OpenAPI."""

import functools
import re
from typing import Annotated, Any, ClassVar, NoReturn, Self, get_args

import msgspec
from msgspec import Meta

from trunkline.router.errors import MalformedError, RequestError
from trunkline.router.http.fields import Features, Field
from trunkline.router.requests import limits

Schema = dict[str, Any]

_PROBLEM = re.compile(r"(.*?)(?: - at `\$\.((\w+)[^`]*)`)?", re.DOTALL)  # msgspec's message, and the path in it.
_declared = functools.cache(msgspec.structs.fields)


def json_types(*names: str) -> Meta:
    """Annotates a `Field`: a value with a reader of its own, because it has several forms or depends on the model."""
    return Meta(extra_json_schema={"type": list(names)})


JsonObject = Annotated[Field, json_types("object")]
JsonList = Annotated[Field, json_types("array")]
JsonText = Annotated[Field, json_types("string")]
TextOrList = Annotated[Field, json_types("string", "array")]
TextOrObject = Annotated[Field, json_types("string", "object")]
Label = Annotated[str, Meta(max_length=limits.LABEL_CHARACTERS)]
PER_PROMPT = Meta(max_length=limits.SAMPLES)


class Fields(msgspec.Struct, kw_only=True):
    """A group of fields in one JSON object. A route reads one or more groups from its body.

    A null is the same as a missing key. As in SGLang and vLLM, `16.0` and `"16"` are integers, and 1 is true.
    """

    UNSUPPORTED: ClassVar[Features] = {}  # Keys to refuse.

    given: JsonObject  # The object that was read.

    @classmethod
    def read(cls, given: Field) -> Self:
        given.refuse_features(cls.UNSUPPORTED)
        sent, (typed_keys, field_keys) = given.mapping(), _keys(cls)
        typed = {key: sent[key] for key in typed_keys if sent.get(key) is not None}
        try:
            fields = msgspec.convert(
                typed | {key: given[key] for key in field_keys} | {"given": given}, cls, strict=False
            )
            msgspec.json.encode(typed)  # Raises for half of a surrogate pair, which protobuf cannot carry.
        except msgspec.ValidationError as error:
            _refuse(cls, given, str(error))
        except UnicodeError:
            for key in typed:
                given[key].as_json()  # Names the field.
            raise
        return fields

    def field(self, name: str) -> Field:
        """The value as the client sent it, for an error that names it."""
        return self.given[self.__struct_encode_fields__[self.__struct_fields__.index(name)]]

    def per_prompt(self, name: str, count: int) -> list[Any]:
        """Expands a field that holds one value for all prompts, or a list with one for each."""
        if not isinstance(value := getattr(self, name), list):
            return [value] * count
        self.field(name).check_batch_size(count)
        default = next(each.default for each in _declared(type(self)) if each.name == name)
        return [default if item is None else item for item in value]


def schema(*groups: type[Fields]) -> Schema:
    """The JSON schema of an object that holds these groups."""
    components = msgspec.json.schema_components(groups, schema_hook=lambda _: {})[1].values()
    properties = {key: value for each in components for key, value in each["properties"].items() if key != "given"}
    return {
        "type": "object",
        "properties": {key: {"anyOf": [value, {"type": "null"}]} for key, value in properties.items()},
    }


def object_of(*groups: type[Fields]) -> Meta:
    """Annotates a `Field` that holds these groups."""
    return Meta(extra_json_schema=schema(*groups))


@functools.cache
def _keys(group: type[Fields]) -> tuple[dict[str, Any], list[str]]:
    """The keys that msgspec checks, with their types, and the keys that are passed on as a `Field`."""
    types = {each.encode_name: each.type for each in _declared(group) if each.name != "given"}
    field_keys = [key for key, kind in types.items() if Field in get_args(kind)]
    return {key: kind for key, kind in types.items() if key not in field_keys}, field_keys


def _refuse(group: type[Fields], given: Field, message: str) -> NoReturn:
    problem, path, key = _PROBLEM.fullmatch(message).groups()  # type: ignore[union-attr]
    if problem.startswith("Invalid enum value"):  # That message would repeat the client's text, however long.
        given[key].out_of_range(f"one of {', '.join(get_args(_keys(group)[0][key]))}")
    name = given[path].name if path else given.name or "the body"
    kind = MalformedError if ", got " in problem or not path else RequestError
    raise kind(f"{name} is not valid: {problem[0].lower()}{problem[1:].replace('`', '')}") from None
