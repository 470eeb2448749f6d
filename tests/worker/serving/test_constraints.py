"""Grammars inside the engine's loop, with steps in flight."""

import re
import string

import pytest
from llguidance import grammar_from
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.simulated_executor import POISON, undisturbed
from tests.worker.serving.callers import sequence
from tests.worker.serving.threaded_worker import answers_to
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, FINISH_KIND_STOP
from trunkline.common.token_ids import pack_ids

pytestmark = pytest.mark.timeout(60)
EOS, PIECES = 0, ["<eos>", *string.ascii_lowercase, *string.digits, "-"]
PATTERN = r"([a-f]{2}-[0-9]{3}){6,9}"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert len(PIECES) < POISON
    return {"model_path": str(folder), "skip_tokenizer_init": False}


def constrained(handle, pattern=PATTERN, min_new_tokens=0, **fields):
    sampling = {"seed": handle, "stop_token_ids": [EOS], "min_new_tokens": min_new_tokens}
    return sequence(handle, max_new_tokens=70, sampling=sampling, grammar=grammar_from("regex", pattern), **fields)


def text(answer):
    assert answer.finish.kind == FINISH_KIND_STOP
    return "".join(PIECES[token] for token in answer.tokens[:-1])


@pytest.mark.parametrize("layout", [{}, {"tp_size": 4, "attn_dp_size": 2}, {"disable_overlap_schedule": True}])
def test_outputs_follow_their_grammars_through_preemption_and_beside_free_ones(flags, layout):
    work = [*map(constrained, range(8)), sequence(8, max_new_tokens=60)]
    roomy = answers_to(*work, **flags)
    tight = answers_to(*work, max_total_tokens=100, chunked_prefill_size=9, **flags, **layout)
    assert sum(answer.finish.preemptions for answer in tight.values()) > 0
    assert tight[8].tokens == undisturbed([1, 2, 3], 63)[3:]
    for handle in range(8):
        assert re.fullmatch(PATTERN, text(tight[handle])) and tight[handle].tokens == roomy[handle].tokens


def test_a_resumed_sequence_goes_on_where_its_grammar_was(flags):
    whole = answers_to(constrained(1), **flags)[1].tokens
    assert answers_to(constrained(1, output_ids=pack_ids(whole[:10])), **flags)[1].tokens == whole[10:]


def test_min_new_tokens_gives_way_when_the_grammar_has_ended(flags):
    answers = answers_to(constrained(1, "a{1,50}", 40), constrained(2, "a{1,5}", 40), **flags)
    assert len(text(answers[1])) >= 40 and text(answers[2]) == "aaaaa"


def test_a_fault_or_an_abort_ends_its_sequence_alone(flags):
    off_the_path = constrained(2, output_ids=pack_ids([PIECES.index("z")]))
    unspellable = constrained(3, "[ab]{3}[A-Z]")
    answers = answers_to(
        constrained(1, "(a"), off_the_path, unspellable, constrained(4), constrained(5), abort=[4], **flags
    )
    assert [answers[handle].finish.kind for handle in (1, 2, 3, 4)] == [FINISH_KIND_ABORT] * 4
    assert [answers[handle].finish.status_code for handle in (1, 2, 3, 4)] == [400, 400, 400, 0]
    assert "unclosed group" in answers[1].finish.message and len(answers[3].tokens) == 3
    assert re.fullmatch(PATTERN, text(answers[5]))
