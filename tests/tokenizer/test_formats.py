import json

import pytest

from tests.tokenizer.chat.support import Prompter, said, write_tokenizer
from trunkline.common.markup import Opening
from trunkline.tokenizer.formats import Formats


@pytest.mark.parametrize(
    ("model_type", "template", "expected"),
    [
        ("qwen3_moe", "<think></think><tool_call>", ("qwen3", "qwen")),
        ("qwen3_next", "<tool_call>\n<function= <parameter=", ("", "qwen3_coder")),
        ("granitemoe", "respond with <|tool_call|>", ("", "granite")),
        ("deepseek_v3", "<｜Assistant｜></think>", ("deepseek-v3", "")),
        ("deepseek_v3", "<｜Assistant｜><｜tool▁sep｜>```json", ("deepseek-v3", "deepseekv3")),
        ("deepseek_v3", "<｜Assistant｜><｜tool▁sep｜>", ("deepseek-v3", "deepseekv31")),
        ("llama", '<|start_header_id|> {"name": NAME, "parameters": VALUES}', ("", "llama3")),
        ("llama", "<|start_header_id|>", ("", "")),
        ("glm4_moe", "</think><tool_call></arg_key>\n<arg_value>", ("qwen3", "glm45")),
        ("glm4_moe", "</think><tool_call></arg_key><arg_value>", ("qwen3", "glm47")),
        ("kimi_k25", "<think></think><|tool_calls_section_begin|>", ("qwen3", "kimi_k2")),
        ("minimax_m2", '</think><minimax:tool_call><parameter name="k">', ("qwen3", "minimax_m2")),
        ("minimax_m3_vl", "]<]minimax[>[ <tool_call> </mm:think>", ("minimax_m3", "minimax_m3")),
        ("muse_spark", '<|start|>assistant to=self<|message|><atem:invoke name="', ("muse", "muse")),
        ("gemma4", "<|channel>thought<channel|><|tool_call>call:<tool_call|>", ("gemma4", "gemma4")),
        ("mistral", "[TOOL_CALLS][", ("", "mistral")),
        ("mistral", "[TOOL_CALLS] [ARGS]", ("", "mistral_v13")),
        ("mistral", "[TOOL_CALLS] [ARGS] [THINK][/THINK]", ("mistral", "mistral_v13")),
        ("deepseek_v32", "", ("deepseek-v3", "deepseekv32")),
        ("deepseek_v4", "", ("deepseek-v4", "deepseekv4")),
        ("gpt_oss", "", ("gpt-oss", "gpt-oss")),
        ("llama", "<|im_start|>", ("", "")),
    ],
)
def test_parsers_are_chosen_from_the_model_unless_a_flag_says_otherwise(tmp_path, model_type, template, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert Formats.choose("auto", "auto", tmp_path, template) == Formats(*expected)
    assert Formats.choose("none", "hermes", tmp_path, template) == Formats("", "hermes")


def test_the_flag_mistral_stands_for_both_of_its_formats(tmp_path):
    assert Formats.choose("auto", "mistral", tmp_path, "[TOOL_CALLS] [ARGS]").calls == "mistral_v13"


@pytest.mark.parametrize(
    ("reasoning", "prompt_end", "starts_turn", "continued_text", "expected"),
    [
        ("qwen3", "assistant\n", True, "", Opening.UNDECIDED),
        ("qwen3", "assistant\n<think>\n", True, "", Opening.REASONING),
        ("qwen3", "<think>\n\n</think>\n\n", True, "", Opening.ANSWER),
        ("deepseek-r1", "assistant\n", True, "", Opening.REASONING),
        ("deepseek-r1", "Once upon", False, "", Opening.ANSWER),
        ("qwen3", "Q: why? <think>", False, "", Opening.REASONING),
        ("qwen3", "so far", False, "<think>so far", Opening.REASONING),
        ("qwen3", "so far", False, "<think>a</think>so far", Opening.ANSWER),
        ("gpt-oss", "<|start|>assistant", False, "", Opening.UNDECIDED),
        ("gpt-oss", "<|message|>so far", False, "so far", Opening.ANSWER),
        ("mistral", "so far", False, "[THINK]so far", Opening.REASONING),
        ("muse", "<|eot|><|start|>assistant", False, "", Opening.UNDECIDED),
        ("gemma4", "<|turn>model\n<|channel>thought\n<channel|>", True, "", Opening.ANSWER),
        ("gemma4", "<|turn>model\n<|channel>thought\n", True, "", Opening.REASONING),
        ("mistral", "<think>", True, "", Opening.UNDECIDED),
        ("", "<think>", True, "", Opening.ANSWER),
    ],
)
def test_where_a_prompt_leaves_the_model(reasoning, prompt_end, starts_turn, continued_text, expected):
    assert (
        Formats(reasoning, "").opening(prompt_end, starts_turn=starts_turn, continued_text=continued_text) == expected
    )


def test_a_request_sets_minimax_m3s_thinking_mode(tmp_path):
    template = "{{ messages[-1].content }}"
    template += "{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode, '') }}"
    prompter = Prompter(write_tokenizer(tmp_path, template))
    for fields, opening in (
        ({}, Opening.UNDECIDED),
        ({"reasoning_effort": "none"}, Opening.ANSWER),
        ({"thinking": {"type": "enabled"}}, Opening.REASONING),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"thinking_mode": "adaptive"}}, Opening.UNDECIDED),
    ):
        prompt = prompter.text(messages=[said("user", "Hi")], **fields)
        assert Formats("minimax_m3", "").opening(prompt, starts_turn=True) == opening


def test_a_request_turns_muses_reasoning_off(tmp_path):
    prompter = Prompter(
        write_tokenizer(tmp_path, "{{ messages[-1].content }}{{ '' if disable_reasoning else ' self' }}")
    )
    for fields, prompt in (
        ({}, "Hi self"),
        ({"reasoning_effort": "low"}, "Hi self"),
        ({"reasoning_effort": "none"}, "Hi"),
    ):
        assert prompter.text(messages=[said("user", "Hi")], **fields) == prompt
