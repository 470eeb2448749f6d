import json
import random
import re
import time
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from llguidance import grammar_from
from tokenizers import Tokenizer

from tests.support.checkpoints import EOS_TOKEN_ID as EOS
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from trunkline.common.grammars import GrammarError
from trunkline.worker.grammar import manager, parser
from trunkline.worker.grammar.manager import GrammarManager, MaskRequest
from trunkline.worker.step import SamplingParams

PADDED_SIZE = 320
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "marks": {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 120}, "maxItems": 3},
    },
    "required": ["name", "marks"],
    "additionalProperties": False,
}
PATTERN = r"(日本|[a-c]{2,4})-[0-9]{1,3}"


@pytest.fixture(autouse=True)
def no_mask_is_late(monkeypatch):
    monkeypatch.setattr(manager, "DEADLINE_SECONDS", 60)
    monkeypatch.setattr(manager, "_FREE_WAIT_SECONDS", 60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def grammars(folder):
    return load(folder)


def load(folder, skip_tokenizer_init=False):
    settings = SimpleNamespace(
        model_path=str(folder), tokenizer_path=None, revision=None, skip_tokenizer_init=skip_tokenizer_init
    )
    return GrammarManager.load(settings, PADDED_SIZE, [])


def start(grammars, grammar, output_ids=(), min_new_tokens=0):
    sampling = SamplingParams(min_new_tokens=min_new_tokens, stop_token_ids=(EOS,))
    matcher, is_pending = grammars.start(0, grammar, output_ids, sampling)
    while is_pending and matcher not in grammars.ready:
        time.sleep(0.001)
    grammars.deliver()
    if matcher.error:
        raise matcher.error
    return matcher


def allowed(grammars, *matchers):
    requests = [MaskRequest(matcher) for matcher in matchers]
    grammars.fill(requests)
    masks = (np.frombuffer(b"".join(request.masks), np.uint8) for request in requests)
    return [np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist() for mask in masks]


@pytest.mark.parametrize("seed", range(10))
def test_random_walks_in_one_batch_obey_their_grammars_and_replay_gives_the_same_masks(grammars, tokenizer, seed):
    rng = random.Random(seed)
    texts = [grammar_from("json_schema", json.dumps(SCHEMA)), grammar_from("regex", PATTERN)] * 2
    matchers, outputs = [start(grammars, text) for text in texts], [[] for _ in texts]
    while any(EOS not in output for output in outputs):
        for text, matcher, output, ids in zip(texts, matchers, outputs, allowed(grammars, *matchers), strict=True):
            assert allowed(grammars, start(grammars, text, output)) == [ids]
            assert max(ids) < VOCAB_SIZE
            assert EOS not in output or ids == [EOS]
            output.append(rng.choice(ids))
            matcher.advance(output[-1])
    for output in outputs[::2]:
        jsonschema.validate(json.loads(tokenizer.decode(output)), SCHEMA)
    for output in outputs[1::2]:
        assert re.fullmatch(PATTERN, tokenizer.decode(output))


def test_min_new_tokens_holds_until_the_grammar_has_nothing_else(grammars, tokenizer):
    a, grammar = tokenizer.token_to_id("a"), grammar_from("regex", "a{1,3}")
    assert allowed(grammars, start(grammars, grammar, [a], 2), start(grammars, grammar, [a, a], 2)) == [[a], [EOS, a]]
    assert allowed(grammars, start(grammars, grammar, [a, a, a], 9)) == [[EOS]]


def test_a_failed_matcher_is_reported_and_disturbs_no_other_row(grammars, tokenizer):
    good, bad = (start(grammars, grammar_from("regex", "[ab]c")) for _ in range(2))
    bad.advance(tokenizer.token_to_id("z"))
    assert [len(ids) for ids in allowed(grammars, bad, good)] == [0, 2]
    assert "cannot be followed" in str(bad.error)
    assert good.error is None


def test_a_bad_grammar_or_log_fails_its_matcher(grammars, tokenizer):
    with pytest.raises(GrammarError, match="unclosed group"):
        start(grammars, grammar_from("regex", "(a"))
    with pytest.raises(GrammarError, match="cannot be followed"):
        start(grammars, grammar_from("regex", "a"), [tokenizer.token_to_id("b")])


def test_without_a_tokenizer_grammars_fail_with_the_cause(folder, tmp_path):
    with pytest.raises(GrammarError, match="--skip-tokenizer-init"):
        start(load(folder, skip_tokenizer_init=True), "start: /a/")
    with pytest.raises(GrammarError, match=r"tokenizer\.json"):
        start(load(tmp_path), "start: /a/")


def test_one_late_step_does_not_slow_a_grammar_for_later_requests(folder, tokenizer, monkeypatch):
    grammars, grammar, a = load(folder), grammar_from("regex", "a+"), tokenizer.token_to_id("a")
    late = start(grammars, grammar)
    late.advance(a)
    with monkeypatch.context() as patch:
        patch.setattr(grammars._mask_threads, "run", lambda jobs, seconds: None)
        assert allowed(grammars, late) == [[]]
    while late not in grammars.ready:
        time.sleep(0.001)
    later = start(grammars, grammar)
    later.advance(a)
    monkeypatch.setattr(parser, "_this_thread", None)  # Only the slower way to consume a token needs it.
    assert a in allowed(grammars, later)[0]
