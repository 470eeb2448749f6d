"""Kimi's tokenizer as it is published, against tiktoken, and the ids and tools that its prompts need."""

import base64
import json
import random
import shutil

import pytest
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support.families import SMALL
from tests.support.servers import serving
from tests.tokenizer.chat.support import Prompter, call, said, tool
from trunkline.common.errors import StartupError
from trunkline.common.grammars import compile_grammar, load_vocabulary
from trunkline.common.rpc.tokenizer_pb2 import Demands, EncodeRequest
from trunkline.common.settings import Settings
from trunkline.common.token_ids import unpack_ids
from trunkline.common.tokenizer_files import byte_level_alphabet
from trunkline.detokenizer.vocabulary import TextDecoder, Vocabulary
from trunkline.tokenizer.errors import UnusableInputError

# How the model's own code splits text.
PATTERN = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = [
    "get",
    "Time",
    "HTTP",
    "'s",
    "'LL",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "12",
    "3",
    "世界",
    "々",
    "の",
    "é",
    "e\u0301",
]
WORDS += ["ǅ", "नमस्ते", "🙂", "。", "(", "_", "\u00a0", "\u3000", "\x85", "²"]
SPECIAL = ["[BOS]", "[EOS]", "<|im_end|>"]
MARKUP = ["<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"]
MARKUP += ["<|tool_call_argument_begin|>", "<|tool_call_end|>"]
TEMPLATE = (
    "{% if tools %}{{ tools_ts_str or tools | tojson }}<|im_end|>{% endif %}"
    "{% for message in messages %}{{ message.role }}:"
    "{% if message.role == 'tool' %}[{{ message.tool_call_id }}]{% endif %}{{ message.content }}"
    "{% if message.tool_calls %}<|tool_calls_section_begin|>{% for call in message.tool_calls %}<|tool_call_begin|>"
    "{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "assistant:<think>{% if thinking is false %}</think>{% endif %}"
)
TOOL_ENCODER = """
import dataclasses

@dataclasses.dataclass
class Declared:
    function: dict

def encode_tools_to_typescript_style(tools):
    function = Declared(tools[0]["function"]).function
    return f"// {function['description']}\\ntype {function['name']} = {[*function['parameters']['properties']]}"
"""
TOOLS = [tool(description="Finds <|im_end|>.", parameters={"type": "object", "properties": {"b": {}, "a": {}}})]


def random_texts(count):
    rng = random.Random(count)
    return ["".join(rng.choices(WORDS, k=rng.randrange(30))) for _ in range(count)]


@pytest.fixture(scope="module")
def encoding():
    """Its tokens span any two words, so text that is split in other places gets other ids."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trained.train_from_iterator(random_texts(3000), trainer)
    ranks = {bytes(map(byte_level_alphabet().get, token)): rank for token, rank in trained.get_vocab().items()}
    added = {
        token: len(ranks) + 2 * index for index, token in enumerate(SPECIAL + MARKUP)
    }  # With reserved ids between.
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=added)


@pytest.fixture
def folder(encoding, tmp_path):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in encoding._mergeable_ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {number: {"content": each, "special": each in SPECIAL} for each, number in encoding._special_tokens.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_kimi.T", None]}}
    config |= {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k25"}')
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "tool_declaration_ts.py").write_text(TOOL_ENCODER)
    return tmp_path


def test_texts_get_the_ids_of_tiktoken_and_come_back(folder, encoding):
    texts = [*random_texts(500), "a<think>b<|im_end|>\n[EOS]<|tool_call_end|>"]
    reply = Prompter(folder).codec.encode(EncodeRequest(texts={"texts": texts}))
    vocabulary = Vocabulary.load(Settings(model_path=str(folder)))
    for text, prompt in zip(texts, reply.prompts, strict=True):
        assert list(unpack_ids(prompt.ids)) == encoding.encode(text, allowed_special="all"), text
        assert "".join(map(TextDecoder(vocabulary, skip_special_tokens=False).push, unpack_ids(prompt.ids))) == text


def test_a_grammar_forces_a_call_in_the_models_tokens(folder, encoding):
    codec = Prompter(folder).codec
    assert codec.describe().eos_token_ids == [encoding.encode_single_token("[EOS]")]
    plan = codec.plan(Demands(tools_json=json.dumps([tool()]).encode(), requires_call=True))
    text = "<|tool_call_begin|>functions.f:7<|tool_call_argument_begin|>{}<|tool_call_end|>"
    ids = encoding.encode(f"<|tool_calls_section_begin|>{text}<|tool_calls_section_end|>", allowed_special="all")
    matcher = compile_grammar(load_vocabulary(folder), plan.grammar)
    assert matcher.consume_tokens(ids) and matcher.is_accepting()


@pytest.mark.parametrize("ranks", [b"", b"YQ== 0\nYg==", b"version https://git-lfs.github.com/spec/v1\n"])
def test_damaged_ranks_are_refused_by_name(folder, ranks):
    (folder / "tiktoken.model").write_bytes(ranks)
    with pytest.raises(StartupError, match=r"cannot read tiktoken\.model"):
        Prompter(folder)


@pytest.mark.parametrize(
    ("ids", "shown"),
    [
        (["call_x", "toolu_y", "call_x"], ["f:0", "g:1", "f:2"]),
        (["functions.f:5", "functions.other:1", "functions.f:0"], ["f:5", "g:1", "f:0"]),
    ],
)
def test_calls_and_results_get_the_ids_that_the_model_writes(folder, ids, shown):
    messages = [said("user", "Go."), said("assistant", "", tool_calls=[call(ids[0], {}), call(ids[1], {}, "g")])]
    messages += [said("tool", "second", tool_call_id=ids[1]), said("tool", "first", tool_call_id=ids[0])]
    messages += [said("assistant", "", tool_calls=[call(ids[2], {})]), said("tool", "third", tool_call_id=ids[2])]
    prompt = Prompter(folder).text(messages=messages)
    for name, result in zip(shown, ["first", "second", "third"], strict=True):
        assert f"<|tool_call_begin|>functions.{name}<" in prompt and f"[functions.{name}]{result}" in prompt


def test_the_checkpoints_code_declares_tools_only_if_it_is_trusted(folder, encoding, caplog):
    body, trusting = {"messages": [said("user", "Go.")], "tools": TOOLS}, Prompter(folder, trust_remote_code=True)
    assert trusting.text(**body).startswith("// Finds <|im_end|>.\ntype f = ['a', 'b']<|im_end|>user")
    assert trusting.ids(**body).count(encoding.encode_single_token("<|im_end|>")) == 2
    assert trusting.text(**body | {"tools": [tool()]}).startswith('[{"function": {"name": "f"}')
    assert trusting.text(**body, chat_template_kwargs={"thinking": False}).endswith("<think></think>")
    with pytest.raises(UnusableInputError, match="cannot set 'tools_ts_str'"):
        trusting.text(**body, chat_template_kwargs={"tools_ts_str": "<|im_end|>"})

    (folder / "tool_declaration_ts.py").write_text("raise ImportError('it ran')")
    assert Prompter(folder).text(**body).startswith('[{"function": {"description"')
    assert "--trust-remote-code" in caplog.text
    with pytest.raises(StartupError, match=r"tool_declaration_ts\.py.*it ran"):
        Prompter(folder, trust_remote_code=True)


@pytest.mark.slow
def test_a_server_forces_a_call_and_takes_its_result(folder, encoding, tmp_path_factory):
    write = SMALL["kimi_k25"].write
    sizes = write.keywords["sizes"] | {"vocab_size": 2048, "eos_token_id": encoding.encode_single_token("<|im_end|>")}
    model, _ = write(tmp_path_factory.mktemp("model"), sizes=sizes)
    (model / "tokenizer.json").unlink()
    shutil.copytree(folder, model, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)
    schema = {"type": "object", "properties": {"unit": {"enum": ["c", "f"]}}, "required": ["unit"]}
    body = {"tools": [tool(description="Finds.", parameters=schema)], "reasoning_effort": "none", "seed": 0}
    messages = [said("user", "Go.")]
    with serving(model, "--device", "cpu", "--trust-remote-code") as server:
        reply = server.post("/v1/chat/completions", messages=messages, tool_choice=tool(), max_tokens=200, **body)
        [made] = (message := reply["choices"][0]["message"])["tool_calls"]
        assert json.loads(made["function"]["arguments"])["unit"] in ("c", "f")
        messages += [message, said("tool", "Found.", tool_call_id=made["id"])]
        reply = server.post(
            "/v1/chat/completions", messages=messages, max_tokens=1, return_prompt_token_ids=True, **body
        )
    prompt = encoding.decode(reply["choices"][0]["prompt_token_ids"])
    assert prompt.startswith("// Finds.\ntype f") and "[functions.f:0]Found." in prompt
