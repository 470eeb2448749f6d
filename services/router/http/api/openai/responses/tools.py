"""The tools of the Responses API. Models know only functions, so every kind of tool is presented as one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from trunkline.router.http.api.constraints import read_call
from trunkline.router.http.api.tools import Tool, ToolCatalog, ToolFields, Tools, read_tool, read_tool_name, unwrap
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

SEARCH = "tool_search"

# OpenAI's servers run these. Clients offer them by default, so they are left out instead of refused.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "programmatic_tool", "clock")


class CallTarget(NamedTuple):
    """The client's tool that a function stands for."""

    kind: str  # function, custom or tool_search.
    name: str
    namespace: str = ""

    @property
    def function_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name

    def call_fields(self, arguments: str) -> dict[str, Any]:
        """The fields of the output item for a call. The arguments are a JSON object, or empty until they are known."""
        if self.kind == SEARCH:
            return {"type": "tool_search_call", "execution": "client", "arguments": msgspec.Raw(arguments or "{}")}
        names = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.kind == "custom":
            return {"type": "custom_tool_call", **names, "input": arguments and _custom_input(arguments)}
        return {"type": "function_call", **names, "arguments": arguments}


class ResponseTools:
    def __init__(self, tools: Field) -> None:
        self.targets: dict[str, CallTarget] = {}  # By function name.
        self._catalog = ToolCatalog()
        functions = list(self._functions(tools))
        can_search = any(target.kind == SEARCH for target in self.targets.values())
        for function, is_deferred in functions:
            self._catalog.declare(function, is_deferred=is_deferred and can_search)

    def add(self, tools: Field) -> str:
        """Adds tools in the middle of the conversation. Returns the text that defines them for the model."""
        texts = []
        for function, _ in self._functions(tools):
            self._catalog.redeclare(function)
            texts.append(self._catalog.load(function["function"]["name"]))
        return "".join(texts)

    def choose(self, fields: ToolFields) -> Tools:
        return self._catalog.choose_as_openai(fields, self._chosen_names)

    def _chosen_names(self, tool: Field) -> list[Field]:
        """A tool in a namespace may be chosen by its own name, if no other tool has that name."""
        if _is_hosted(tool):
            return []
        if tool["type"].value == "namespace":
            members = [name for name, target in self.targets.items() if target.namespace == tool["name"].value]
            return [Field(name, tool.name) for name in members] or [tool["name"]]
        name = _target(tool).function_name
        matches = [key for key, target in self.targets.items() if target.name == name]
        return [Field(matches[0] if len(matches) == 1 and name not in self.targets else name, f"{tool.name}.name")]

    def _functions(self, tools: Field, namespace: str = "", note: str = "") -> Iterator[tuple[Tool, bool]]:
        """Yields each tool as a function, and whether it is deferred. `note` goes into the first description."""
        for tool in tools.items(limits.TOOLS):
            if tool["type"].value == "namespace" and not namespace:
                name, about = read_tool_name(tool["name"]), tool["description"].text("")
                yield from self._functions(tool["tools"], name, about and f"About the {name} tools: {about}")
            elif not _is_hosted(tool):
                target = _target(tool)._replace(namespace=namespace)
                self.targets[target.function_name] = target
                yield _function(tool, target, note), tool["defer_loading"].boolean()
                note = ""


def read_call_item(item: Field) -> dict[str, Any]:
    """An earlier call, in the form in which the model wrote it."""
    kind, arguments = item["type"].value, item["arguments"]
    if kind == "custom_tool_call":
        arguments = Field({"input": item["input"].required_text()}, item["input"].name)
    name = SEARCH if kind == "tool_search_call" else item["name"].required_text()
    target = CallTarget(kind, name, item["namespace"].text(""))
    return read_call(item["call_id"], Field(target.function_name, item["name"].name), arguments)


def _is_hosted(tool: Field) -> bool:
    kind = tool["type"].text("")
    return kind.startswith(_HOSTED) or (kind == SEARCH and tool["execution"].value != "client")


def _target(tool: Field) -> CallTarget:
    kind = tool["type"].supported("function", "function", "custom", SEARCH)
    name = SEARCH if kind == SEARCH else read_tool_name(unwrap(tool, kind)["name"])
    return CallTarget(kind, name, tool["namespace"].text(""))


def _function(tool: Field, target: CallTarget, note: str) -> Tool:
    tool = unwrap(tool, target.kind)
    fields = {**tool.mapping(), "name": target.function_name}
    if target.kind == "custom":
        fields["parameters"] = {"type": "object", "properties": {"input": _input_schema(tool)}, "required": ["input"]}
    if (output := tool["output_schema"]).is_set:
        note = f"{note}\n\nThe schema of its result: {output.as_json().decode()}".lstrip()
    return read_tool(Field(fields, tool.name), note=note)


def _input_schema(tool: Field) -> dict[str, str]:
    """A custom tool takes free text, which becomes the function's only argument."""
    format, description = tool["format"], "The tool's whole input, as plain text."
    if format["type"].choice("text", "text", "grammar") == "text":
        return {"type": "string", "description": description}
    syntax, grammar = format["syntax"].choice("lark", "lark", "regex"), format["definition"].required_text()
    schema = {"type": "string", "description": f"{description} It must match this {syntax} grammar:\n{grammar}"}
    return schema | ({"pattern": f"^(?:{grammar})$"} if syntax == "regex" else {})


def _custom_input(arguments: str) -> str:
    """If the model did not write exactly one string, the tool gets all that it wrote, and can report the mistake."""
    try:
        (text,) = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return arguments
    return text
