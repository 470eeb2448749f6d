"""Translates the body of a Messages request into a `Chat`."""

import re
from collections.abc import Iterator
from typing import ClassVar

from trunkline.router.http.api.blocks import decode_reasoning
from trunkline.router.http.api.constraints import read_call, read_format
from trunkline.router.http.api.conversation import (
    Chat,
    Message,
    content_fields,
    omitted_note,
    read_part,
    read_parts,
    read_role,
)
from trunkline.router.http.api.images import Part, is_image
from trunkline.router.http.api.tools import Tool, ToolCatalog, read_tool
from trunkline.router.http.declarations import Fields, JsonList, JsonObject, TextOrList
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "named"}
# Claude Code starts its system prompt with this line. It differs between requests, so it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)


class PromptFields(Fields, kw_only=True):
    UNSUPPORTED: ClassVar = {
        "mcp_servers": "MCP servers",
        "container": "containers",
        "compaction": "compaction",
        "thread": "stored threads",
    }

    messages: JsonList
    system: TextOrList
    tools: JsonList
    tool_choice: JsonObject
    output_config: JsonObject
    output_format: JsonObject
    context_management: JsonObject


def read_chat(body: Field) -> Chat:
    _refuse_unsupported(body)
    fields = PromptFields.read(body)
    catalog, config = ToolCatalog(), fields.output_config
    for tool in fields.tools.items(limits.TOOLS):
        catalog.declare(_read_tool(tool), is_deferred=tool["defer_loading"].boolean())

    sources, effort = fields.messages.items(limits.MESSAGES), config["effort"]
    last_user = max((index for index, source in enumerate(sources) if source["role"].value == "user"), default=0)
    messages: list[Message] = []
    for index, source in enumerate(sources):
        role = read_role(source["role"], "user", "assistant")
        if role != "system":
            messages += _read_turn(role, source["content"], catalog)
            continue
        if source["output_config"]["effort"].is_set:
            effort = source["output_config"]["effort"]
        is_temporary = source["clear_at"].choice("never", "never", "next_user_message") != "never"
        parts = [_read_system_block(block, catalog) for block in source["content"].one_or_more(limits.MESSAGES)]
        if any(parts) and not (is_temporary and index < last_user):
            messages.append({"role": role, **content_fields(parts)})
    if messages and (system := _read_system(fields.system)):
        messages.insert(0, {"role": "system", **content_fields(system)})

    choice = fields.tool_choice
    mode = _MODES[choice["type"].choice("auto", *_MODES)]
    name = choice["name"].required_text() if mode == "named" else ""
    return Chat(
        messages=messages,
        tools=catalog.choose(mode, Field(name, "tool_choice.name"), not choice["disable_parallel_tool_use"].boolean()),
        format=read_format(config["format"] if config["format"].is_set else fields.output_format),
        effort=effort.text(_effort_for(body["thinking"]["budget_tokens"]), limits.LABEL_CHARACTERS),
        default_thinking="disabled",  # Clients that did not ask for thinking expect the first block to be text.
        keeps_reasoning=bool(fields.context_management["edits"].value),  # No other edit is accepted.
        continues=not (messages and "tool_calls" in messages[-1]),  # Continuing its text would cut its calls off.
    )


def _refuse_unsupported(body: Field) -> None:
    body["output_config"].refuse_features({"task_budget": "token budgets for a whole task"})
    body["resumption"]["type"].supported("disabled", "disabled")
    for edit in body["context_management"]["edits"].items(limits.TOOLS):
        keep = edit["keep"].value
        if not (edit["type"].text("").startswith("clear_thinking") and keep in ("all", {"type": "all"})):
            edit.refuse("is not supported: this server does not edit the context; only keeping all thinking is taken")


def _effort_for(budget: Field) -> str | None:
    """Anthropic treats a thinking budget as a target, not a limit. The nearest thing here is an effort level."""
    if (tokens := budget.integer(None, 0)) is None:
        return None
    return "low" if tokens < 4096 else "medium" if tokens < 16_384 else "high"


def _read_tool(tool: Field) -> Tool:
    tool["type"].supported("custom", "custom")
    examples = tool["input_examples"]
    note = f"Examples of its input: {examples.as_json().decode()}" if examples.items(limits.TOOLS) else ""
    return read_tool(tool, "input_schema", note)


def _read_system(system: Field) -> list[str]:
    parts = read_parts(system) if system.is_set else []
    return [text for part in parts if (text := _BILLING_LINE.sub("", part))]


def _read_system_block(block: Field, catalog: ToolCatalog) -> str:
    kind = block["type"].text("text") if isinstance(block.value, dict) else "text"
    if kind not in ("tool_addition", "tool_removal"):
        return read_part(block)
    tool = block["tool"]
    name = tool["name"]
    if tool["type"].supported("", "tool_reference", "tool_definition") == "tool_definition":
        catalog.redeclare(_read_tool(tool["definition"]))
        name = tool["definition"]["name"]
    return catalog.load(name.required_text()) if kind == "tool_addition" else catalog.remove(name.required_text())


def _read_turn(role: str, content: Field, catalog: ToolCatalog) -> Iterator[Message]:
    """Splits one message, since templates take each tool result as a separate message."""
    if not content.is_list:
        yield {"role": role, "content": content.required_text()}
        return
    texts: list[Part] = []
    thoughts, calls = [], []
    for block in content.items(limits.MESSAGES):
        match block["type"].text("text"):
            case "tool_result":
                result = content_fields(_read_result(block, catalog))
                yield {"role": "tool", "tool_call_id": block["tool_use_id"].text(""), **result}
            case "tool_use":
                calls.append(read_call(block["id"], block["name"], block["input"]))
            case "thinking" | "redacted_thinking":
                thoughts.append(block["thinking"].text("") or decode_reasoning(block["signature"]))
            case _:
                texts.append(_read_block(block, catalog))
    extras = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    if texts or thoughts or calls:
        parts = [text for text in texts if text or role != "user"]  # DeepSeek's encoder skips a user's empty blocks.
        yield {"role": role, **content_fields(parts), **{key: value for key, value in extras.items() if value}}


def _read_result(result: Field, catalog: ToolCatalog) -> list[Part]:
    blocks = result["content"].one_or_more(limits.MESSAGES)
    parts = [omitted_note(block) or _read_block(block, catalog) for block in blocks]
    if result["is_error"].boolean():
        first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        parts.insert(0, f"[The tool failed] {first}")
    return parts


def _read_block(block: Field, catalog: ToolCatalog) -> Part:
    match block["type"].value if isinstance(block.value, dict) else "text":
        case "tool_reference":
            return catalog.load(block["tool_name"].required_text())
        case "document":
            source = block["source"]
            is_plain = source["type"].supported("", "text", "content") == "text"
            return _document(block, read_parts(source["data" if is_plain else "content"]), "title", "context")
        case "search_result":
            return _document(block, read_parts(block["content"]), "title", "source")
    return block if is_image(block) else read_part(block)


def _document(block: Field, parts: list[str], *labels: str) -> str:
    """Parts are joined with nothing between them, so a document needs delimiters of its own."""
    block["citations"].refuse_features({"enabled": "citations"})
    lines = [f"{label}: {text}" for label in labels if (text := block[label].text(""))]
    return "\n".join(["<document>", *lines, *parts, "</document>\n"])
