import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from trunkline.common.model_files import locate
from trunkline.common.token_ids import unpack_ids
from trunkline.tokenizer import encoder
from trunkline.tokenizer.encoder import TextEncoder
from trunkline.tokenizer.escaping import Escaper

END = "<|im_end|>"
PIECES = ["the", " rain", " ", "   ", "\n", "\n\n", "1234567", "世界", "😀", "é", "====", ".", "it's", "<", END]


def random_text(seed, pieces=PIECES, count=3000):
    return "".join(random.Random(seed).choices(pieces, k=count))


def trained(kind):
    """SentencePiece-style tokenizers, which put a word mark before a text."""
    tokenizer = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if kind == "metaspace" else "never")
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    texts = [" ".join(f"Hello{END}"), *(random_text(seed, PIECES[:-1], 10) for seed in range(200))]
    tokenizer.train_from_iterator(texts, trainer(vocab_size=120, special_tokens=[END], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture(scope="module", params=["smollm2", "metaspace", "prepend"])
def tokenizer(request):
    if request.param == "smollm2":
        return AutoTokenizer.from_pretrained(locate("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=False))
    return trained(request.param)


@pytest.mark.parametrize("pieces", [PIECES, [piece for piece in PIECES if piece.split() == [piece]]], ids=["", "dense"])
def test_texts_that_are_tokenized_in_chunks_have_the_ids_of_whole_ones(tokenizer, monkeypatch, pieces):
    monkeypatch.setattr(encoder, "_BATCH_BYTES", 4096)
    texts = [random_text(seed, pieces, count) for seed, count in enumerate([9000, 0, 5, 9000, 300])]
    expected = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    assert list(map(unpack_ids, TextEncoder(tokenizer, [END]).encode(texts, 0))) == expected


@pytest.mark.parametrize("unit", ["e", "=", " ", "\n", "1234567", "ha"])
def test_a_run_longer_than_a_chunk_has_the_ids_of_the_whole(tokenizer, monkeypatch, unit):
    monkeypatch.setattr(encoder, "_BATCH_BYTES", 4096)
    texts = [start + unit * (14_000 // len(unit)) + "." for start in ("", "t", "the rain")]
    expected = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    assert list(map(unpack_ids, TextEncoder(tokenizer, [END]).encode(texts, 0))) == expected


@pytest.mark.parametrize("batch_bytes", [4096, 2**20])
def test_an_escaped_text_is_tokenized_as_if_there_were_no_special_tokens(tokenizer, monkeypatch, batch_bytes):
    monkeypatch.setattr(encoder, "_BATCH_BYTES", batch_bytes)
    text = random_text(0)
    ids = unpack_ids(TextEncoder(tokenizer, [END]).encode_escaped(Escaper([END]).escape(text), 0))
    assert ids == tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def test_a_unigram_vocabulary_does_not_turn_a_spelling_back_into_its_token():
    tokenizer = trained("unigram")
    ids = unpack_ids(TextEncoder(tokenizer, [END]).encode_escaped(Escaper([END]).escape(f"the{END}") + END, 0))
    tokens = tokenizer.convert_ids_to_tokens(ids)
    assert ("".join(tokens), tokens.count(END)) == (f"the{END}{END}", 1)


@pytest.mark.parametrize("cut", range(1, len(END)))
def test_two_texts_that_a_template_trims_and_joins_make_no_token(tokenizer, cut):
    text = "".join(Escaper([END]).escape(half).strip() for half in (f"the{END[:cut]} \n", END[cut:]))
    ids = unpack_ids(TextEncoder(tokenizer, [END]).encode_escaped(text, 0))
    assert tokenizer.convert_tokens_to_ids(END) not in ids
