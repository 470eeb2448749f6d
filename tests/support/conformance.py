"""What it means for an engine's answers to match transformers in float32."""

from unittest import mock

import numpy as np

from tests.support.engines import Engine
from tests.support.speculation import FLAGS, SAMPLINGS
from trunkline.common.captures import INDEXER_TOPK, ROUTED_EXPERTS
from trunkline.common.token_ids import pack_ids
from trunkline.worker.execution.rebalancing import rebalancer
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.step import LogprobSettings, RowRange

# Windows slide and indexers discard. The long prompt's decodes complete a second group of 128. Chunks end inside
# groups and pages.
LENGTHS = (253, 2, 139)


def cold_then_cached(seat, models):
    """For each folder and its flags: the answers to fresh prompts, and to the same while sequences are preempted.

    Each attention group has prompts of its own, of other lengths.
    """
    random, results = np.random.default_rng(seat.attention_group), []
    prompts = [random.integers(3, 259, length + 9 * seat.attention_group).tolist() for length in LENGTHS]
    for folder, flags in models:
        engine, indexed = Engine(folder, seat, **FLAGS | flags), [0] * 3 * flags["enable_return_indexer_topk"]
        cold = engine.generate(prompts, 5, score_prompts=True, indexer_starts=indexed)
        results.append((cold, engine.generate(prompts, 9, preempt_every=4)))
    return results


def after_failover(folder, flags, prompt):
    """An answer, and one whose first tokens another worker made. It is sent on as the router sends it, from its log."""
    options = {"samplings": SAMPLINGS[1:], "indexer_starts": [0] * flags["enable_return_indexer_topk"]}
    lost, taking_over = (Engine(folder, **FLAGS | flags) for _ in range(2))
    [answer], [whole] = (lost.generate([prompt], count, **options) for count in (3, 8))
    reported = len(answer.tokens) - 1
    starts = {ROUTED_EXPERTS: answer.routes, INDEXER_TOPK: answer.indexer_topk}
    request = SequenceRequest(
        id=0,
        packed_ids=pack_ids(answer.tokens),
        prompt_length=len(prompt),
        max_new_tokens=8,
        sampling=SAMPLINGS[1],
        logprobs=LogprobSettings(),
        captures={name: reported for name, rows in starts.items() if rows},
        replayed={ROUTED_EXPERTS: RowRange(0, reported, answer.routes)} if answer.routes else {},
    )
    taking_over.scheduler.submit(request)
    return whole, *taking_over._run([answer])


def while_rebalancing(seat, models):
    """As `cold_then_cached`, for each with the number of times that a layer's experts moved."""
    flags = {"enable_eplb": True, "ep_num_redundant_experts": seat.layout.ep, "eplb_rebalance_num_iterations": 2}
    kind, results = rebalancer.Rebalancer, []
    for folder, own_flags in models:
        with (
            mock.patch.object(kind, "_copy_experts", autospec=True, side_effect=kind._copy_experts) as copy,
            mock.patch.object(rebalancer, "_BUFFER_BYTES", 20_000),  # Less than an expert.
        ):
            results.append((*cold_then_cached(seat, [(folder, own_flags | flags)]), copy.call_count))
    return results


def assert_agrees(reference, tokens, logprobs, routes):
    expected = reference.forward(tokens[:-1])
    truth = expected.logprobs[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(logprobs, truth[-len(logprobs) :], atol=1e-3, rtol=0)
    if expected.routes is not None:  # transformers leaves a token's experts in no particular order.
        np.testing.assert_array_equal(np.sort(np.reshape(routes, expected.routes.shape)), np.sort(expected.routes))


def assert_answers_agree(reference, answers):
    for answer in answers:
        assert_agrees(reference, answer.tokens, answer.logprobs, np.frombuffer(answer.routes, np.uint8))


def assert_indexers_agree(reference, tokens, values, start=0):
    np.testing.assert_array_equal(np.frombuffer(values, "<i4"), reference.selections(tokens[:-1])[start:].flatten())


def assert_cold_and_cached_agree(reference, cold, cached):
    assert [len(answer.logprobs) for answer in cold] == [len(answer.tokens) - 1 for answer in cold]
    assert [answer.cached_tokens >= 128 for answer in cached] == [True, False, True]
    assert sum(answer.preemptions for answer in cached) > 0
    assert_answers_agree(reference, cold + cached)
    for answer in cold if reference.has_indexer else []:
        assert_indexers_agree(reference, answer.tokens, answer.indexer_topk)


def assert_drafts_change_nothing(reference, plain, drafted):
    """Takes what `speculation.plain_and_drafted` returns."""
    assert_answers_agree(reference, drafted["some"])
    for answers in drafted.values():
        for got, wanted in zip(answers, plain, strict=True):
            assert (got.tokens, got.routes, got.indexer_topk) == (wanted.tokens, wanted.routes, wanted.indexer_topk)
            np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=1e-4, rtol=0)
    outcomes = {name: {each for answer in answers for each in answer.drafts} for name, answers in drafted.items()}
    assert {each.accepted for each in outcomes["none"]} == {0}
    assert (3, 3) in outcomes["all"] and all(each.proposed == each.accepted for each in outcomes["all"])
    assert any(0 < each.accepted < each.proposed for each in outcomes["some"])
    assert any(answer.preemptions for answer in drafted["some"])
