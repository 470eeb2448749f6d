"""A request's tools: which are listed in the prompt, and which the model may call."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from trunkline.router.http.declarations import Fields, JsonList, TextOrObject
from trunkline.router.http.fields import Field, show
from trunkline.router.requests import limits

Tool = dict[str, Any]  # In Chat Completions' form, which chat templates take.

_NOT_IN_NAMES = frozenset('<>"\\')  # They would end the markup around a name.


class ToolFields(Fields, kw_only=True):
    tools: JsonList
    tool_choice: TextOrObject
    parallel_tool_calls: bool = True


@dataclass(frozen=True, kw_only=True)
class Tools:
    offered: list[Tool] = field(default_factory=list)  # The template lists these.
    allowed: list[Tool] = field(default_factory=list)  # The parser and the grammar accept calls of these.
    note: str = ""  # A system message for the end of the conversation.
    is_required: bool = False
    required_name: str = ""
    is_parallel: bool = True


class ToolCatalog:
    """Tracks a request's tools while its conversation is read.

    Templates list tools at the start of the prompt, where any change discards the whole cached prefix. So a deferred
    tool is defined in the message that loads it, and a tool that may no longer be called stays in the list.
    """

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._listed: dict[str, Tool] = {}
        self._defined: set[str] = set()  # The model has seen their definitions.
        self._removed: set[str] = set()

    def declare(self, tool: Tool, *, is_deferred: bool = False) -> None:
        name = tool["function"]["name"]
        if name in self._tools:
            Field(None, "tools").refuse(f"holds the same name twice: {show(name)}")
        limits.check_total("tools", len(self._tools) + 1, limits.TOOLS)
        self._tools[name] = tool
        if not is_deferred:
            self._listed[name] = tool
            self._defined.add(name)

    def redeclare(self, tool: Tool) -> None:
        """Adds or replaces a tool whose definition comes in the middle of the conversation."""
        name = tool["function"]["name"]
        if self._tools.get(name) != tool:
            self._tools.pop(name, None)
            self._defined.discard(name)
            self.declare(tool, is_deferred=True)

    def load(self, name: str) -> str:
        """Lets the model call a tool. Returns the text that tells it so."""
        if name not in self._tools:  # The client has dropped it since that turn.
            return self.remove(name)
        self._removed.discard(name)
        if name in self._defined:
            return f"You can call the tool {name}.\n"
        self._defined.add(name)
        return f"You can now call this tool: {Field(self._tools[name]['function'], 'tools').as_json().decode()}\n"

    def remove(self, name: str) -> str:
        """Stops the model from calling a tool. Returns the text that tells it so."""
        self._removed.add(name)
        return f"The tool {name} is no longer available.\n"

    def choose_as_openai(self, fields: ToolFields, read_names: Callable[[Field], list[Field]]) -> Tools:
        """`read_names` gives the function names that one tool in `tool_choice` stands for."""
        choice, is_parallel = fields.tool_choice, fields.parallel_tool_calls
        if not isinstance(choice.value, dict):
            return self.choose(choice.choice("auto", "none", "auto", "required"), choice, is_parallel)
        if choice["type"].value != "allowed_tools":
            if len(names := read_names(choice)) != 1:
                choice["type"].refuse(f"is {show(choice['type'].value)}, which is not supported: force one function")
            return self.choose("named", names[0], is_parallel)
        choice = unwrap(choice, "allowed_tools")
        names = [name for tool in choice["tools"].items(limits.TOOLS) for name in read_names(tool)]
        return self.choose(choice["mode"].choice("auto", "auto", "required"), choice, is_parallel, names)

    def choose(self, mode: str, name: Field, is_parallel: bool, only: Collection[Field] | None = None) -> Tools:
        """`mode` is none, auto, required, or named, for the tool `name`. `only` holds the names in `allowed_tools`."""
        usable = {key: tool for key, tool in self._tools.items() if key not in self._removed}
        chosen = [name] if mode == "named" else only
        for each in chosen or ():
            if each.required_text() not in usable:
                each.out_of_range("the name of one of the tools")
        listed = dict(self._listed) or dict(usable)  # With no tools listed, a template omits how to call them.
        listed |= {each.value: usable[each.value] for each in chosen or () if each.value not in self._defined}
        names = self._defined | listed.keys() if only is None else {each.value for each in only}
        allowed = {key: tool for key, tool in usable.items() if key in names}
        if mode == "required" and not allowed:
            Field(None, "tool_choice").refuse("requires a call, but there are no tools")
        if mode == "none" or not allowed:
            return Tools()
        # No grammar runs under auto, so only the prompt can keep the model from the other tools.
        is_restricted = mode == "auto" and only is not None and not listed.keys() <= names
        return Tools(
            offered=list(listed.values()),
            allowed=list(allowed.values()),
            note=f"In this turn, call no tools other than: {', '.join(allowed)}." if is_restricted else "",
            is_required=mode != "auto",
            required_name=name.value if mode == "named" else "",
            is_parallel=is_parallel and mode != "named",
        )


def read_tool(function: Field, schema_key: str = "parameters", note: str = "") -> Tool:
    """`note` is added to the description."""
    callers = function["allowed_callers"]
    if callers.is_set and "direct" not in [caller.value for caller in callers.items(limits.TOOLS)]:
        callers.refuse("is not supported without 'direct': this server does not run code that calls tools")
    description = function["description"].text(None)
    definition = {
        "name": read_tool_name(function["name"]),
        "description": "\n\n".join(filter(None, (description, note))) or description,
        "parameters": function[schema_key].mapping() if function[schema_key].is_set else None,
        "strict": function["strict"].boolean() or None,
    }
    return {"type": "function", "function": {key: value for key, value in definition.items() if value is not None}}


def read_tool_name(field: Field) -> str:
    name = field.required_text(limits.LABEL_CHARACTERS)
    if name.split() != [name] or not _NOT_IN_NAMES.isdisjoint(name):
        field.out_of_range("a name without spaces, quotes, backslashes or angle brackets")
    return name


def unwrap(item: Field, key: str) -> Field:
    """Chat nests an object's fields under the name of its type, and the Responses API does not. Both are accepted."""
    return item[key] if item[key].is_set else item


def read_chat_tools(fields: ToolFields) -> Tools:
    def function(item: Field) -> Field:
        return unwrap(item, item["type"].supported("function", "function"))

    catalog = ToolCatalog()
    for tool in fields.tools.items(limits.TOOLS):
        catalog.declare(read_tool(function(tool)))
    return catalog.choose_as_openai(fields, lambda tool: [function(tool)["name"]])
