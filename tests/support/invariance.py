"""The promise of --enable-deterministic-inference for an engine in this process, or on every rank of `on_ranks`."""

import numpy as np

from tests.support import speculation
from tests.support.engines import Engine
from tests.support.pipelines import PipelinedEngine

FLAGS = speculation.FLAGS | {"enable_deterministic_inference": True, "chunked_prefill_size": 30}
COUNT = 8
_SAMPLING = speculation.SAMPLINGS[1]


def prompt_of(length):
    return np.random.default_rng(length).integers(3, 259, length).tolist()


def ask(engine, prompt, neighbours=(), count=COUNT, scored=True, **options):
    """The prompt comes last, so it is the first to be preempted."""
    prompts = [*neighbours, prompt]
    indexed = [0] * len(prompts) * (scored and engine._executor.settings.enable_return_indexer_topk)
    samplings = [_SAMPLING] * len(prompts)
    *_, answer = engine.generate(
        prompts, count, score_prompts=scored, indexer_starts=indexed, samplings=samplings, **options
    )
    return answer


def _in_every_way(engine, seat, length):
    """Each attention group has other neighbours. In a pipeline, their number decides which group gets the prompt."""
    prompt, random = prompt_of(length), np.random.default_rng(seat.attention_group)
    neighbours = [random.integers(3, 259, size + 3 * seat.attention_group).tolist() for size in (7, 2, 1)]
    answers = {"alone": ask(engine, prompt)}
    answers["cached"] = ask(engine, prompt, scored=False)
    answers["in a batch"] = ask(engine, prompt, neighbours)
    answers["preempted"] = ask(engine, prompt, neighbours[1:], count=2 * COUNT, scored=False, preempt_every=3)
    answers["rescored"] = ask(engine, answers["alone"].tokens, count=1)
    return answers


def in_every_way(seat, models):
    """For each folder, its flags and a length: the answers to one prompt, by how it ran."""
    results = []
    for folder, flags, length in models:
        if seat.layout.pp == 1:
            results.append(_in_every_way(Engine(folder, seat, **FLAGS | flags), seat, length))
        else:
            engine = PipelinedEngine(folder, seat, **FLAGS | flags)
            results.append(engine.run(lambda engine=engine, length=length: _in_every_way(engine, seat, length)))
    return results


def assert_same_bits(got, wanted, way=""):
    """`got` may go on for longer, and lack the prompt's logprobs and the indexer's choices."""
    extra = len(got.tokens) - len(wanted.tokens)
    logprobs = got.logprobs[: len(got.logprobs) - extra]
    assert got.tokens[: len(wanted.tokens)] == wanted.tokens, way
    assert logprobs and logprobs == wanted.logprobs[-len(logprobs) :], way
    assert got.routes[: len(wanted.routes)] == wanted.routes, way
    assert got.indexer_topk[: len(wanted.indexer_topk)] in (b"", wanted.indexer_topk), way


def assert_same_in_every_way(answers, wanted):
    assert answers["cached"].cached_tokens and answers["preempted"].preemptions
    for way in ("in a batch", "rescored"):
        assert len(answers[way].logprobs) == len(answers[way].tokens) - 1
        assert len(answers[way].indexer_topk) >= len(wanted.indexer_topk)
    for way, answer in answers.items():
        assert_same_bits(answer, wanted, way)


def plain_and_drafted(seat, folder, algorithm, flags, length):
    """The answer without speculation, and the answer beside others when most drafts are right."""
    prompt, neighbours = prompt_of(length), [prompt_of(5 + seat.attention_group)]
    engine = Engine(folder, seat, **FLAGS | flags)
    plain, neighbour = ask(engine, prompt, count=2 * COUNT), ask(engine, neighbours[0], count=2 * COUNT)
    engine = Engine(folder, seat, speculative_algorithm=algorithm, **FLAGS | flags)
    speculation.Cheat(engine, [plain.tokens, neighbour.tokens]).is_wrong = lambda position: position % 5 == 0
    engine.draft_counts = [3, 1, 3, 2]
    return plain, ask(engine, prompt, neighbours, count=2 * COUNT)
