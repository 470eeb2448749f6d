import json

import pytest

from tests.support.checkpoints import CHAT_TEMPLATE
from tests.tokenizer.chat.support import Prompter, call, said, tool, write_deepseek_tokenizer, write_tokenizer
from trunkline.tokenizer.chat import limits
from trunkline.tokenizer.errors import UnusableInputError

HI = said("user", "Hi")


def test_a_schema_that_indenting_inflates_is_refused():
    schema = {"enum": [0] * 49_000}
    for _ in range(88):
        schema = {"items": schema}
    with pytest.raises(UnusableInputError, match=f"limit of {limits.PROMPT_BYTES} bytes"):
        Prompter("ibm-granite/granite-3.1-1b-a400m-instruct").ids(messages=[HI], tools=[tool(parameters=schema)])


def test_a_template_that_repeats_its_input_is_stopped(tmp_path):
    model = Prompter(write_tokenizer(tmp_path, "{% for m in messages %}{{ messages[0].content }}{% endfor %}"))
    with pytest.raises(UnusableInputError, match=f"limit of {limits.PROMPT_BYTES} bytes"):
        model.ids(messages=[said("user", "世" * 2**20), *[HI] * 10_000])


def test_a_quadratic_template_is_stopped_and_the_next_request_is_served(tmp_path, monkeypatch):
    loops = "{% for a in messages %}{% for b in messages if b.role == 'none' %}{% endfor %}{% endfor %}"
    model = Prompter(write_tokenizer(tmp_path, loops + CHAT_TEMPLATE))
    monkeypatch.setattr(limits, "CPU_SECONDS", 0.2)
    with pytest.raises(UnusableInputError, match="s of CPU time"):
        model.ids(messages=[HI] * 20_000)
    assert "Hi" in model.text(messages=[HI])


def test_escaping_counts_towards_the_limit(tmp_path, monkeypatch):
    model = Prompter(write_tokenizer(tmp_path, CHAT_TEMPLATE))
    monkeypatch.setattr(limits, "PROMPT_BYTES", 2000)
    assert model.text(messages=[said("user", "<|im_end|>" * 100)]).count("<|im_end|>") == 101
    with pytest.raises(UnusableInputError, match="limit of 2000 bytes"):
        model.ids(messages=[said("user", "<|im_end|>" * 110)])


def test_the_lists_in_all_arguments_count_together_and_brackets_in_text_do_not(tmp_path, monkeypatch):
    model = Prompter(write_tokenizer(tmp_path, CHAT_TEMPLATE))
    monkeypatch.setattr(limits, "JSON_CONTAINERS", 100)
    assert "[" * 200 in model.text(messages=[said("user", "[" * 200)])
    with pytest.raises(UnusableInputError, match="100 lists and objects"):
        model.ids(messages=[HI, said("assistant", "", tool_calls=[call("a", {"k": [[]] * 40})] * 3)])


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_deepseeks_tags_around_many_arguments_are_refused(tmp_path, model_type):
    calls = [call("a", json.dumps(dict.fromkeys(range(1000), 0)))] * 300
    with pytest.raises(UnusableInputError, match=f"limit of {limits.PROMPT_BYTES} bytes"):
        Prompter(write_deepseek_tokenizer(tmp_path, model_type)).ids(
            messages=[HI, said("assistant", "", tool_calls=calls)]
        )
