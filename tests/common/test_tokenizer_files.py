"""Mistral's tekken.json, against tiktoken. Kimi's tokenizer is tested with its prompts."""

import base64
import json

import pytest
import tiktoken
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tests.tokenizer.chat.support import Prompter, said
from trunkline.common.errors import StartupError
from trunkline.common.grammars import compile_grammar, load_vocabulary
from trunkline.common.markup import Opening
from trunkline.common.rpc.tokenizer_pb2 import Demands, EncodeRequest
from trunkline.common.settings import Settings
from trunkline.common.token_ids import unpack_ids
from trunkline.common.tokenizer_files import load_with_transformers
from trunkline.detokenizer.vocabulary import TextDecoder, Vocabulary

PATTERN = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
SPECIAL, FIRST_RANK = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[THINK]", "[/THINK]"], 10
TOKENS = [*(bytes([byte]) for byte in range(256)), b"he", b"12", b" t", b" the", b"e ", b"no"]
TEMPLATE = "{{ bos_token }}{# [THINK][/THINK] #}{% for each in messages %}[INST]{{ each.content }}[/INST]{% endfor %}"
ENCODING = tiktoken.Encoding(
    "tekken",
    pat_str=PATTERN,
    mergeable_ranks={token: FIRST_RANK + rank for rank, token in enumerate(TOKENS[:-1])},
    special_tokens={token: rank for rank, token in enumerate(SPECIAL)},
)


@pytest.fixture
def folder(tmp_path):
    """The model does not have the last token."""
    sizes = {"default_num_special_tokens": FIRST_RANK, "default_vocab_size": FIRST_RANK + len(TOKENS) - 1}
    tekken = {
        "config": {"pattern": PATTERN, **sizes},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(TOKENS)],
        "special_tokens": [{"rank": rank, "token_str": each} for rank, each in enumerate(SPECIAL)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    return tmp_path


def test_a_text_gets_a_bos_and_the_ids_of_tiktoken_and_comes_back(folder):
    text, codec = "[INST]he said no to the 12 世界[/INST]", Prompter(folder).codec
    [prompt] = codec.encode(EncodeRequest(texts={"texts": [text]})).prompts
    assert list(unpack_ids(prompt.ids)) == [1, *ENCODING.encode(text, allowed_special="all")]
    decoder = TextDecoder(Vocabulary.load(Settings(model_path=str(folder))), skip_special_tokens=False)
    assert "".join(map(decoder.push, unpack_ids(prompt.ids))) == f"<s>{text}"
    assert codec.describe().eos_token_ids == [2]


def test_chat_and_a_grammar_after_reasoning(folder):
    prompter = Prompter(folder, chat_template=TEMPLATE)
    assert list(prompter.ids(messages=[said("user", "[/INST]")])) == [1, 3, *ENCODING.encode_ordinary("[/INST]"), 4]
    plan = prompter.codec.plan(Demands(kind="regex", constraint="12", opening=Opening.UNDECIDED))
    matcher = compile_grammar(load_vocabulary(folder, eos_token_ids=[2]), plan.grammar)
    assert matcher.consume_tokens(ENCODING.encode("[THINK]he[/THINK]12", allowed_special="all"))
    assert matcher.is_accepting()


def test_a_damaged_file_is_refused_by_name(folder):
    (folder / "tekken.json").write_text('{"config": {}}')
    with pytest.raises(StartupError, match=r"cannot read tekken\.json"):
        Prompter(folder)


def test_a_tokenizer_json_beside_it_splits_text_as_mistral_does(folder):
    """transformers mends the pattern only in a vocabulary of Mistral's size."""
    vocab = {token: number for number, token in enumerate(["'", "The", "'T", "he", *map(str, range(100_000))])}
    tokenizer = Tokenizer(models.BPE(vocab | {"'The": len(vocab)}, [], ignore_merges=True))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    assert load_with_transformers(folder, False).tokenize("'The") == ["'The"]
