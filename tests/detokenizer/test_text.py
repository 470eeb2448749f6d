"""Text and stops, against the tokenizers library and against a search of the whole text."""

import random
import re

import pytest
from tokenizers import Tokenizer, decoders, models

from trunkline.common.model_files import locate
from trunkline.detokenizer.stops import Allowance, SlowPatternError, StopMatcher
from trunkline.detokenizer.vocabulary import TextDecoder, Vocabulary


def decode(vocabulary, ids, skip_special_tokens=True, **options):
    decoder = TextDecoder(vocabulary, skip_special_tokens, **options)
    return "".join(map(decoder.push, ids)) + decoder.flush()


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
@pytest.mark.parametrize("skip", [True, False])
def test_any_ids_decode_as_the_tokenizer_decodes_them(model, skip):
    tokenizer = Tokenizer.from_file(str(locate(model, None, weights=False) / "tokenizer.json"))
    vocabulary, rng = Vocabulary(tokenizer), random.Random(0)
    pieces = tokenizer.encode("東京 🙂‍↔️ naïve\n\t").ids
    for _ in range(200):
        # Low ids are special tokens and lone bytes, and the highest lie past the vocabulary.
        choices = (rng.randrange(300), rng.randrange(tokenizer.get_vocab_size() + 50), rng.choice(pieces))
        ids = [*pieces[: rng.randrange(len(pieces))], *rng.choices(choices, k=4), *pieces]
        assert decode(vocabulary, ids, skip, starts_reply=True) == tokenizer.decode(ids, skip_special_tokens=skip)


def test_sentencepiece_tokens_keep_their_spaces_and_join_their_bytes():
    tokens = ["▁Hello", "▁", "<0xE4>", "<0xB8>", "<0xAD>", "!"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert decode(Vocabulary(tokenizer), range(6)) == " Hello 中!"
    tokenizer.add_special_tokens(["<s>"])
    for ids in ([0, 0], [1, 0], [6, 0, 0], [2, 3, 4, 0]):  # A reply is a text of its own.
        assert decode(Vocabulary(tokenizer), ids, starts_reply=True) == tokenizer.decode(ids)


def stream_through(matcher, text, rng):
    sent, start = "", 0
    while start < len(text) and matcher.matched is None:
        end = start + rng.randint(1, 4)
        sent, start = sent + matcher.push(text[start:end]), end
    return sent + matcher.held, matcher.matched


@pytest.mark.parametrize("as_patterns", [False, True])
@pytest.mark.parametrize("keep_stop", [False, True])
def test_any_cut_finds_the_stop_that_ends_first(as_patterns, keep_stop):
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices("ab中", k=30))
        stops = ["".join(rng.choices("ab中", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 3))]
        expected = text, None
        if matches := [match for stop in stops if (match := re.search(stop, text))]:
            first = min(matches, key=lambda match: (match.end(), match.start()))
            expected = text[: first.end() if keep_stop else first.start()], first[0]
        matcher = StopMatcher(*(([], stops) if as_patterns else (stops, [])), keep_stop, Allowance())
        assert stream_through(matcher, text, rng) == expected


def test_an_explosive_pattern_runs_out_of_time():
    with pytest.raises(SlowPatternError):
        stream_through(StopMatcher([], [r"(a|aa)+(?!a)\d"], False, Allowance()), "a" * 60 + "!", random.Random(0))
