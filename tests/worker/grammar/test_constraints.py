"""Grammars inside the engine's loop, with steps in flight."""

import asyncio
import re
import string

import pytest
from llguidance import grammar_from
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.simulated_executor import MODELS, POISON, undisturbed
from tests.worker.serving.callers import gather, sequence
from tests.worker.serving.threaded_worker import answers_to, worker
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, FINISH_KIND_STOP, WorkerInput
from trunkline.common.token_ids import pack_ids
from trunkline.worker.grammar import manager, matcher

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


def constrained(handle, pattern=PATTERN, min_new_tokens=0, max_new_tokens=70, **fields):
    sampling = {"seed": handle, "stop_token_ids": [EOS], "min_new_tokens": min_new_tokens}
    return sequence(handle, (1, 2, 3), max_new_tokens, sampling, grammar=grammar_from("regex", pattern), **fields)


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


def test_a_slow_grammar_delays_only_its_own_request(flags):
    ambiguous = grammar_from("gbnf", "root ::= root root | [a-z]")
    sampling = {"stop_token_ids": [EOS], "min_new_tokens": 1000}
    slow = [sequence(h, [h], 1000, sampling, grammar=ambiguous, request_key=5) for h in range(2, 8)]

    async def scenario():
        async with worker(**flags) as stub:
            call, messages = stub.Lane(), []
            ordinary = constrained(1, "[a-f]{399}", max_new_tokens=400)
            await call.write(WorkerInput(submit=[sequence(0, max_new_tokens=400), ordinary, *slow]))
            finished = set()
            while not finished >= {0, 1}:
                messages.append(await call.read())
                finished |= {update.handle for update in messages[-1].updates if update.HasField("finish")}
            return gather(messages)

    answers = asyncio.run(scenario())
    assert answers.pop(0).tokens == undisturbed([1, 2, 3], 403)[3:] and re.fullmatch("[a-f]{399}", text(answers.pop(1)))
    assert all(0 < len(answer.tokens) < 200 and set(answer.tokens) <= set(range(1, 27)) for answer in answers.values())


@pytest.mark.parametrize("fault", ["DEADLINE_SECONDS", "_MAX_DEBT_SECONDS"])
def test_masks_that_come_late_change_no_output(flags, monkeypatch, fault):
    work = [constrained(handle, request_key=1 + handle % 2, logprobs={}) for handle in range(6)]
    on_time = answers_to(*work, **flags)
    monkeypatch.setattr(manager if fault == "DEADLINE_SECONDS" else matcher, fault, 0)
    monkeypatch.setattr(manager, "_FREE_WAIT_SECONDS", -1)
    for handle, late in answers_to(*work, states=MODELS["everything"], **flags).items():
        assert (late.tokens, late.logprobs) == (on_time[handle].tokens, on_time[handle].logprobs)
