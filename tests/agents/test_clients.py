"""Tool loops in the shapes that real clients send. Each prompt must extend the last one and the model's reply to it."""

from tests.agents.replies import ask
from tests.agents.scripted_worker import PAGE_SIZE

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
ANSWER = "All read.\n</think>\n\nFinished."


def call(name, key="text"):
    function = f"<function={name}>\n<parameter={key}>\nnotes\n</parameter>\n</function>"
    return f"I need {name}.\n</think>\n\nLooking.\n\n<tool_call>\n{function}\n</tool_call>"


def assert_the_cache_was_used(model, replies, cached_counts):
    prompts = model.prompts()[-len(replies) :]
    for earlier, reply, prompt, cached in zip(prompts, replies, prompts[1:], cached_counts[1:], strict=False):
        assert model.decode(prompt).startswith(model.decode(earlier) + reply)
        assert cached > len(earlier) + len(model.encode(reply)) - PAGE_SIZE
    assert len(cached_counts) == len(replies)


def typed_message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": content}


def test_codex(qwen, stream):
    read = {"type": "function", "name": "read", "strict": False, "parameters": TEXT}
    tools = [
        read,
        {
            "type": "custom",
            "name": "edit",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {"type": "namespace", "name": "helpers", "description": "Other agents.", "tools": [read]},
        {"type": "tool_search", "execution": "client", "parameters": TEXT},
        {"type": "web_search", "external_web_access": False},
    ]
    found = [{"type": "namespace", "name": "plans", "description": "Plans.", "tools": [read | {"defer_loading": True}]}]
    options = {
        "tools": tools,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "thread",
        "client_metadata": {"turn": "1"},
    }
    items = [typed_message("developer", "You edit code."), typed_message("developer", "Skills.", "Permissions.")]
    items += [typed_message("user", "The folder."), typed_message("user", "Read my notes.")]
    replies = [
        call("read"),
        call("edit", "input"),
        call("helpers.read"),
        call("tool_search"),
        call("plans.read"),
        ANSWER,
    ]
    qwen.will_say(*replies)
    calls, cached = [], []
    while items[-1].get("role") != "assistant":
        response = ask(qwen, "/v1/responses", stream, input=items, **options)
        cached.append(response["usage"]["input_tokens_details"]["cached_tokens"])
        items += response["output"]
        if (last := items[-1])["type"] != "message":
            calls.append((last["type"], last.get("namespace"), last.get("name")))
            is_search = last["type"] == "tool_search_call"
            result = {"type": "tool_search_output", "tools": found} if is_search else {"type": f"{last['type']}_output"}
            items.append(result | {"call_id": last["call_id"], "output": "Ok."})
    assert calls == [
        ("function_call", None, "read"),
        ("custom_tool_call", None, "edit"),
        ("function_call", "helpers", "read"),
        ("tool_search_call", None, None),
        ("function_call", "plans", "read"),
    ]
    assert_the_cache_was_used(qwen, replies, cached)


def test_claude_code(qwen, stream):
    breakpoint = {"cache_control": {"type": "ephemeral"}}
    tools = [{"name": name, "input_schema": TEXT} for name in ("Read", "Find")]
    tools.append({"name": "Placeholder", "input_schema": TEXT, "defer_loading": True})
    options = {
        "max_tokens": 32_000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "someone"},
    }
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "A reminder."}, {"type": "text", "text": "Read it."}]},
        {"role": "system", "content": [{"type": "text", "text": "The environment.", **breakpoint}]},
    ]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}}
    results = {"Read": [image], "Find": [{"type": "tool_reference", "tool_name": "Plan"}], "Plan": "Planned."}
    replies, cached = [*map(call, results), ANSWER], []
    qwen.will_say(*replies)
    for turn, name in enumerate([*results, None]):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: turn={turn};"}
        system = [billing, {"type": "text", "text": "You edit code.", **breakpoint}]
        reply = ask(qwen, "/v1/messages", stream, system=system, messages=messages, tools=tools, **options)
        cached.append(reply["usage"]["cache_read_input_tokens"])
        last = reply["content"][-1]
        assert (last.get("name"), reply["stop_reason"]) == (name, "tool_use" if name else "end_turn")
        result = {"type": "tool_result", "tool_use_id": last.get("id"), "content": results.get(name), **breakpoint}
        messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
        if name == "Find":  # It sends a deferred tool only once it has been found.
            tools.append({"name": "Plan", "input_schema": TEXT, "defer_loading": True})
            messages.append({"role": "system", "content": "A file has changed."})
    assert_the_cache_was_used(qwen, replies, cached)


def test_vercels_ai_sdk(qwen, stream):
    """It sends calls back whole, and text and reasoning only as references."""
    items = [{"role": "system", "content": "You read."}, typed_message("user", "Read twice.")]
    tools = [{"type": "function", "name": "read", "parameters": TEXT}]
    replies, cached = [call("read"), call("read"), ANSWER], []
    qwen.will_say(*replies)
    for _ in replies:
        response = ask(qwen, "/v1/responses", stream, input=items, tools=tools, tool_choice="auto")
        cached.append(response["usage"]["input_tokens_details"]["cached_tokens"])
        for item in response["output"]:
            if item["type"] == "function_call":
                items.append({key: item[key] for key in ("type", "call_id", "name", "arguments")})
                items.append({"type": "function_call_output", "call_id": item["call_id"], "output": '{"ok":true}'})
            else:
                items.append({"type": "item_reference", "id": item["id"]})
    assert response["output"][-1]["content"][0]["text"] == "Finished."
    assert_the_cache_was_used(qwen, replies, cached)


def test_litellm(qwen, stream):
    """It sends our messages back as they came."""
    messages = [{"role": "user", "content": "Read twice."}]
    options = {"tools": [{"type": "function", "function": {"name": "read", "parameters": TEXT}}]}
    replies, cached = [call("read"), call("read"), ANSWER], []
    qwen.will_say(*replies)
    for _ in replies:
        reply = ask(
            qwen, "/v1/chat/completions", stream, messages=messages, stream_options={"include_usage": True}, **options
        )
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        messages.append(message := reply["choices"][0]["message"])
        messages += [
            {"role": "tool", "tool_call_id": each["id"], "content": "Ok."} for each in message["tool_calls"] or ()
        ]
    assert message["content"] == "Finished."
    assert_the_cache_was_used(qwen, replies, cached)
