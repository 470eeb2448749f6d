"""A field of OpenAI's, SGLang's or vLLM's that would change the result is honoured, or refused by name."""

import pytest

from tests.router.parrot import CONTEXT_LENGTH
from tests.router.scripted import asking
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import serving

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {"/generate": {"text": "Hi"}, COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": asking("Hi")}}


def prompt_ids(server, path, **body):
    reply = server.post(path, max_tokens=1, return_prompt_token_ids=True, **body)
    return reply.get("choices", [reply])[0]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("path", "key", "neutral", "active"),
    [
        (CHAT, "custom_params", {}, {"thinking_budget": 5}),
        (CHAT, "thinking_token_budget", -1, 0),
        (CHAT, "include_reasoning", True, False),
        (CHAT, "verbosity", "medium", "low"),
        (CHAT, "function_call", "auto", {"name": "f"}),
        (CHAT, "echo", False, True),
        (CHAT, "watermark", {"enabled": False}, {"key": "k"}),
        (CHAT, "structured_outputs", {"whitespace_pattern": None}, {"whitespace_pattern": " *"}),
        (COMPLETIONS, "prompt_logprobs", None, 0),
        (COMPLETIONS, "truncation_side", "left", "right"),
        (COMPLETIONS, "truncate_prompt_tokens", None, 0),
        ("/generate", "lora_path", [None], ["adapter"]),
        ("/generate", "max_thinking_tokens", None, 0),
        ("/generate", "sampling_params", {"beam_width": 1, "custom_params": {}}, {"beam_width": 2}),
        ("/generate", "sampling_params", {"top_k": 0}, {"custom_params": {"a": 1}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_a_neutral_value_passes(scripted, path, key, neutral, active):
    scripted.post(path, **BODIES[path], **{key: neutral})
    response = scripted.http.post(path, json=BODIES[path] | {key: active})
    assert response.status_code == 400 and key in response.text


def test_an_adapter_is_refused_and_version_tags_pass(scripted):
    served = scripted.http.get("/v1/models").json()["data"][0]["id"]
    for name in (served, "qwen3:30b", "vendor.model-v1:0", f"{served}:latest", f"{served}:30b-a3b"):
        assert scripted.post(CHAT, **BODIES[CHAT], model=name)["model"] == name
    for name in (f"{served}:sql", "base:sql"):
        response = scripted.http.post(CHAT, json=BODIES[CHAT] | {"model": name})
        assert response.status_code == 400 and "adapter 'sql'" in response.text


@pytest.mark.parametrize(
    ("path", "body"), [*BODIES.items(), (COMPLETIONS, {"prompt": [5, 6, 7]}), (CHAT, {"input_ids": [5, 6, 7]})]
)
def test_a_truncated_prompt_keeps_its_end(scripted, path, body):
    whole = prompt_ids(scripted, path, **body)
    for count in (1, len(whole), 10**12):
        assert prompt_ids(scripted, path, **body, truncate_prompt_tokens=count) == whole[-count:]


def test_truncating_to_fit_leaves_room_for_the_output(scripted):
    text = "a" * CONTEXT_LENGTH + "<say>b</say>"
    reply = scripted.post(COMPLETIONS, prompt=text, truncate_prompt_tokens=-1, max_tokens=9, echo=True)
    assert reply["usage"]["prompt_tokens"] == CONTEXT_LENGTH - 9
    assert reply["choices"][0]["text"] == "a" * (CONTEXT_LENGTH - 12) + "bb"


def test_the_generation_prompt_can_be_left_out(scripted):
    for options, end in [({}, "assistant: "), ({"add_generation_prompt": False}, "<|im_end|>\n")]:
        ids = prompt_ids(scripted, CHAT, **BODIES[CHAT], **options)
        assert scripted.post("/detokenize", tokens=ids, skip_special_tokens=False)["text"].endswith(end)
        assert scripted.post("/tokenize", **BODIES[CHAT], **options)["tokens"] == ids


@pytest.mark.parametrize(
    "options", [{"reasoning": {"enabled": True}}, {"reasoning": {"effort": "low"}}, {"thinking": {"effort": "low"}}]
)
def test_other_ways_to_ask_for_thinking(scripted, options):
    expected = prompt_ids(scripted, CHAT, **BODIES[CHAT], reasoning_effort="low")
    assert (
        prompt_ids(scripted, CHAT, **BODIES[CHAT], **options) == expected != prompt_ids(scripted, CHAT, **BODIES[CHAT])
    )


def test_top_k_0_is_off(server):
    def output(top_k):
        return server.generate(text="a", sampling_params={"top_k": top_k, "sampling_seed": 1, "max_new_tokens": 8})

    assert output(0)["output_ids"] == output(-1)["output_ids"] != output(1)["output_ids"]


def test_logprobs_can_name_tokens_by_id(server):
    options = {"logprobs": 0, "return_tokens_as_token_ids": True, "return_token_ids": True}
    [choice] = server.post(COMPLETIONS, prompt="a", max_tokens=3, **options)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


@pytest.mark.slow
def test_special_tokens_and_documents_reach_the_prompt_as_in_transformers(tmp_path):
    from tokenizers import Tokenizer, processors
    from transformers import AutoTokenizer

    folder = write_checkpoint(tmp_path, "llama")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = backend.id_to_token(0)
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    backend.save(str(folder / "tokenizer.json"))
    template = "{% for each in documents or [] %}{{ each.text }};{% endfor %}"
    template += "{% for m in messages %}{{ m.content }}{% endfor %}"
    reference, chat = AutoTokenizer.from_pretrained(folder), {"messages": [{"role": "user", "content": "Hi"}]}
    with serving(folder, "--device", "cpu", "--chat-template", template) as server:
        for adds in (None, True, False):
            as_text, as_chat = (
                reference.encode("Hi", add_special_tokens=each) for each in (adds is not False, bool(adds))
            )
            assert prompt_ids(server, COMPLETIONS, prompt="Hi", add_special_tokens=adds) == as_text
            assert prompt_ids(server, CHAT, **chat, add_special_tokens=adds) == as_chat
            assert server.post("/tokenize", **chat, add_special_tokens=adds)["tokens"] == as_chat
        assert (
            prompt_ids(server, COMPLETIONS, prompt="Hi", truncate_prompt_tokens=2)
            == reference.encode("i")
            != reference.encode("i", add_special_tokens=False)
        )
        expected = reference.encode("Doc;Hi", add_special_tokens=False)
        assert prompt_ids(server, CHAT, **chat, documents=[{"text": "Doc"}]) == expected
