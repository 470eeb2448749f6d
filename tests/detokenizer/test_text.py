"""Text and stops, against the tokenizers library and against a search of the whole text."""

import contextlib
import itertools
import random
import re
from types import SimpleNamespace

import pytest
import regex
from tokenizers import Tokenizer, decoders, models

from trunkline.common.model_files import locate
from trunkline.common.stop_patterns import compile_stop_pattern
from trunkline.detokenizer import stops
from trunkline.detokenizer.stops import PatternBudget, SlowPatternError, StopMatcher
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
        matcher._budget.start_step(is_replay=True)
        sent, start = sent + matcher.push(text[start:end]), end
    return sent + matcher.held, matcher.matched


@pytest.mark.parametrize("as_patterns", [False, True])
@pytest.mark.parametrize("keep_stop", [False, True])
def test_any_cut_finds_the_stop_that_ends_first(as_patterns, keep_stop):
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices("ab中", k=30))
        strings = ["".join(rng.choices("ab中", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 3))]
        expected = text, None
        if matches := [match for stop in strings if (match := re.search(stop, text))]:
            first = min(matches, key=lambda match: (match.end(), match.start()))
            expected = text[: first.end() if keep_stop else first.start()], first[0]
        matcher = StopMatcher(*(([], strings) if as_patterns else (strings, [])), keep_stop, PatternBudget())
        assert stream_through(matcher, text, rng) == expected


def test_an_explosive_pattern_runs_out_of_time():
    with pytest.raises(SlowPatternError):
        stream_through(StopMatcher([], [r"(a|aa)+(?!a)\d"], False, PatternBudget()), "a" * 60 + "!", random.Random(0))


@pytest.mark.parametrize(
    "pattern",
    [
        *("(?s)<a>.*</a>", r"<a>[\s\S]*?</a>", "(?i)<A>[^<]{1500,}</A>", "(?s)<(a)>.*</\\1>", r"(?s)<a>.*</a\b"),
        *("(?s)<a>(?=.*</a>)", "(?s)(?<=<a>.*)</a>", "(?s)^.*</a>"),
    ],
)
def test_a_match_of_any_length_is_found(pattern):
    text = "Before. <a>" + "some words\n" * 200 + "</a> After."
    match = regex.search(pattern, text)
    matcher = StopMatcher(["never"], [pattern], False, PatternBudget())
    assert stream_through(matcher, text, random.Random(0)) == (text[: match.start()], match[0])


def test_long_candidates_stop_at_the_token_where_a_search_of_the_whole_text_first_matches(monkeypatch):
    monkeypatch.setattr(stops, "_LONG_CANDIDATE", 3)
    rng, atoms = random.Random(0), ["a", "b", "c", ".*", "[ab]*?", "(?:ab|b)+", "[^c]{9,}", "a?", "(b|ca)", "[ab]*+"]
    for _ in range(1500):
        pattern = "c" + "".join(rng.choices(atoms, k=rng.randint(1, 4))) + rng.choice(["c", "cc", "ca", "c$", r"c\b"])
        tokens = ["".join(rng.choices("abc\n", [30, 30, 2, 1], k=rng.randint(1, 3))) for _ in range(60)]
        matcher, text, sent = StopMatcher([], [pattern], False, PatternBudget()), "", ""
        for token in tokens:
            text, sent = text + token, sent + matcher.push(token)
            if match := regex.search(pattern, text):
                assert (sent, matcher.matched) == (text[: match.start()], match[0]), pattern
                break
            assert (sent + matcher.held, matcher.matched) == (text, None), pattern


def test_a_long_candidate_is_scanned_a_bounded_number_of_times():
    scanned = []

    class CountingPattern:
        pattern = "(?s)<a>.*</a>"

        def search(self, text, start, **options):
            scanned.append(len(text) - start)
            return regex.compile(self.pattern).search(text, start, **options)

    budget = PatternBudget()
    budget.compile = lambda pattern, *flags: regex.compile(pattern, *flags) if flags else CountingPattern()
    text = "<a>" + "a <b>bold</b> word\n" * 5000 + "</a>"
    matcher = StopMatcher([], [CountingPattern.pattern], False, budget)
    assert stream_through(matcher, text, random.Random(0)) == ("", text)
    assert sum(scanned) < 12 * len(text)


@pytest.mark.parametrize(
    ("samples", "step_seconds", "is_refused"),
    [(1500, 1, False), (3000, 1, True), (500, 0.04, False), (500, 0.025, True)],
)
def test_a_request_may_take_neither_one_long_step_nor_all_of_the_time(monkeypatch, samples, step_seconds, is_refused):
    """On these clocks, a search takes 50 microseconds."""
    clocks = {"thread_time": itertools.count(0, 50e-6).__next__, "monotonic": itertools.count(0, step_seconds).__next__}
    monkeypatch.setattr(stops, "time", SimpleNamespace(**clocks))
    budget = PatternBudget()
    matchers = [StopMatcher([], ["x+y"], False, budget) for _ in range(samples)]
    with pytest.raises(SlowPatternError) if is_refused else contextlib.nullcontext():
        for _ in range(30):
            budget.start_step()
            assert [matcher.push("a") for matcher in matchers] == ["a"] * samples


@pytest.mark.parametrize("pattern", [r"(?fi)[\w\d]{19000}", r"(?iV1)\w", "[abcdefghijk]{19000}", r"\X{19000}"])
def test_patterns_that_compile_to_many_megabytes_are_refused(pattern):
    with pytest.raises(ValueError, match=r"too large|not supported"):
        compile_stop_pattern(pattern)
