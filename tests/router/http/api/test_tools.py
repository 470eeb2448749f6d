"""`allowed_tools`, on chat and on Responses."""

import pytest

from tests.router.scripted import CALL, TOOLS, asking

BOTH = [*TOOLS, {"type": "function", "function": {"name": "clock"}}]
CALLS = CALL % "Oslo" + '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def on_chat(server, messages, mode, *names):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}} for name in names]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = server.post("/v1/chat/completions", messages=messages, tools=BOTH, tool_choice=choice)
    message = reply["choices"][0]["message"]
    return message["content"], [call["function"]["name"] for call in message["tool_calls"] or ()]


def on_responses(server, messages, mode, *names):
    choice = {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": name} for name in names]}
    output = server.post("/v1/responses", input=messages, tools=BOTH, tool_choice=choice)["output"]
    text = "".join(item["content"][0]["text"] for item in output if item["type"] == "message")
    return text, [item["name"] for item in output if item["type"] == "function_call"]


@pytest.mark.parametrize("ask", [on_chat, on_responses])
def test_only_allowed_tools_are_called_and_the_prompt_keeps_its_start(scripted, ask):
    assert ask(scripted, asking(CALLS), "auto", "weather", "clock")[1] == ["weather", "clock"]
    assert ask(scripted, asking(CALLS), "auto", "clock")[1] == ["clock"]
    assert ask(scripted, asking(CALLS), "required", "weather")[1] == ["weather"]

    hello = [{"role": "user", "content": "Hi"}]
    free, restricted = ask(scripted, hello, "auto", "weather", "clock")[0], ask(scripted, hello, "auto", "clock")[0]
    assert restricted.startswith(free.removesuffix("assistant: ")) and "other than: clock." in restricted
    with pytest.raises(AssertionError, match=r"400.*tools\[0\].*name must be the name of one of the tools"):
        ask(scripted, hello, "auto", "other")
