"""What must hold with every template. `pytest --templates FOLDER` runs these on other templates."""

import json
import random

import pytest
from transformers import AutoTokenizer

from tests.tokenizer.chat.support import (
    READERS,
    Prompter,
    RandomConversation,
    call,
    said,
    tool,
    write_deepseek_tokenizer,
    write_tokenizer,
)
from trunkline.common.model_files import locate

PUBLISHED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
TOOLS = [tool(description="Finds.", parameters={"type": "object", "properties": {"a": {"type": "string"}}})]
ROUND = [said("assistant", "", reasoning_content="Hm.", tool_calls=[call("c", {"a": "b"})]), said("tool", "Found.")]


def pytest_generate_tests(metafunc):
    paths = sorted(metafunc.config.getoption("--templates").glob("*.jinja"))
    models = [*(pytest.param(path, id=path.stem) for path in paths), "deepseek_v32", "deepseek_v4", *PUBLISHED]
    metafunc.parametrize("model", models, indirect=True, scope="module")


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    if request.param in PUBLISHED:
        return Prompter(locate(request.param, None, weights=False))
    folder = tmp_path_factory.mktemp("tokenizer")
    if isinstance(request.param, str):
        return Prompter(write_deepseek_tokenizer(folder, request.param))
    return Prompter(write_tokenizer(folder, request.param.read_text()))


@pytest.fixture(scope="module")
def reference(model):
    return AutoTokenizer.from_pretrained(model.folder)


@pytest.mark.parametrize("api", READERS)
def test_a_random_conversation_loses_nothing(model, api):
    for seed in range(40):
        conversation = RandomConversation(random.Random(seed))
        prompt = model.text(api, **conversation.body(api))
        assert [mark for mark in conversation.marks if mark not in prompt] == [], (seed, prompt)


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["no tools", "tools"])
@pytest.mark.parametrize(
    ("history", "rest"),
    [([], []), ([said("assistant", "Yes."), said("user", "Well?")], [said("user", "So?")]), (ROUND, [])],
)
def test_a_late_system_message_keeps_the_prefix(model, tools, history, rest):
    messages = [said("system", "Be brief."), said("user", "Hi"), *history]
    options = {"tools": tools, "chat_template_kwargs": {"thinking": True}}
    before = model.text(messages=messages, **options)
    after = model.text(messages=[*messages, said("system", "In Dutch."), *rest], **options)
    start, last, _ = before.rpartition(messages[-1]["content"])
    assert after.startswith(start + last) and "In Dutch." in after[len(start) :]


@pytest.mark.parametrize("number", ["9" * 30, "9" * 5000, "1e999", "NaN"], ids=lambda text: f"{text:.5}/{len(text)}")
def test_no_number_in_an_earlier_call_fails_the_conversation(model, number):
    reply = said("assistant", "", tool_calls=[call("c", f'{{"count": {number}, "unit": "parsecs"}}')])
    assert "parsecs" in model.text(messages=[said("user", "Hi"), reply, said("tool", "Too many.")], tools=TOOLS)


def test_a_clients_text_never_becomes_a_special_token(model, reference):
    added = {token: each.content for token, each in reference.added_tokens_decoder.items()}

    def body(text, key):
        halves = [{"type": "text", "text": half} for half in (text[:3], text[3:])]
        schema = {"type": "object", "properties": {text: {"type": "string", "enum": [text], key: 1}}}
        messages = [said("system", text), said("user", halves), ROUND[0], said("tool", text), said("system", text)]
        return {
            "messages": [*messages, said("user", text, name=text)],
            "tools": [tool(description=text, parameters=schema)],
        }

    expected = [token for token in model.ids(**body("plain", "key")) if token in added]
    for spelling in added.values():
        forged = body(spelling, spelling[1:-1])
        assert [token for token in model.ids(**forged) if token in added] == expected, spelling
        assert model.text(**forged).count(spelling) >= 6


def test_a_spelling_that_the_model_copied_from_a_page_stays_text(model, reference):
    added = {token: each.content for token, each in reference.added_tokens_decoder.items()}

    def tokens(page):
        calls = [call("d", {"a": page}), call("e", '{"a": "' + page)]
        copy = said("assistant", f"It says {page}.", reasoning_content=page, tool_calls=calls)
        results = [said("tool", "Saved.", tool_call_id=each["id"]) for each in calls]
        messages = [said("user", "Copy it."), ROUND[0], said("tool", page), copy, *results]
        messages += [said("assistant", f"I saved {page}."), said("user", "Thanks.")]
        return [[each for each in model.ids(messages=messages[:end], tools=TOOLS) if each in added] for end in (6, 8)]

    assert tokens("".join(added.values())) == tokens("plain")


@pytest.mark.parametrize("continues", [False, True])
def test_an_ordinary_conversation_has_the_ids_of_transformers(model, reference, continues):
    if not reference.chat_template:
        pytest.skip("test_deepseek.py compares these with DeepSeek's encoder")
    messages = [
        said("system", "Be brief. <"),
        said("user", " Héllo <b>世界</b> <|im_en"),
        said("assistant", "<think>\nHm.\n</think>\n\nHi<|im_end|>"),
        said("user", json.dumps({"a": [1]})),
        *[said("assistant", "Well,")] * continues,
    ]
    options = {"continue_final_message": continues}
    if "Be brief." not in reference.apply_chat_template(messages, tokenize=False):
        pytest.skip("the template drops the system message, and we keep it")
    expected = reference.apply_chat_template(messages, add_generation_prompt=not continues, **options)["input_ids"]
    assert model.ids(messages=messages, **options) == expected


def test_a_tool_round_that_the_template_can_show_has_the_ids_of_transformers(model, reference):
    own = "functions.f:0" if model.codec.describe().tool_call_parser == "kimi_k2" else "a1b2c3d4e"
    calls = [{"id": own, "type": "function", "function": {"name": "f", "arguments": {"a": "Oslo"}}}]
    messages = [said("user", "Hi"), said("assistant", "", tool_calls=calls), said("tool", "Wet.", tool_call_id=own)]
    if "tool_calls" not in (source := reference.chat_template or "") or "tools" not in source:
        pytest.skip("the template has no form for tools or calls")
    expected = reference.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert model.ids(messages=messages, tools=TOOLS) == expected
