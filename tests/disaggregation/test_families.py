"""In float32, with real processes: a pair's output equals that of the one worker that is left when the other dies."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.disaggregation.pairs import assert_same, prompt_of, request, running_pair
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek import write_deepseek
from tests.support.qwen3_next import NEXT, write_hybrid
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

WRITERS = {
    "qwen3_moe": lambda folder: write_checkpoint(folder, "qwen3_moe"),
    "qwen3_next": lambda folder: write_hybrid(folder, NEXT),
    "v4": lambda folder: write_deepseek(folder, "v4", drafter=True)[0],
}
CASES = [
    (family, *sizes, *rest)
    for family, sizes, *rest in itertools.product(WRITERS, [(1, 2), (2, 1)], ["grpc", "nixl"], ["prefill", "decode"])
]


def run_workload(router, **fields):
    """Three long prompts and a short one at once, one that extends a cached prefix, and one with `fields`."""
    first = [request(prompt_of(257)), request(prompt_of(256, 1)), request(prompt_of(40, 2))]
    first.append(request(prompt_of(600, 3), temperature=0.9, sampling_seed=5, frequency_penalty=0.3))
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda body: router.generate(**body), first))
    scored = request(prompt_of(257) + prompt_of(300, 4)) | {"logprob_start_len": 520}
    return [*answers, router.generate(**scored), router.generate(**request(prompt_of(150, 5)), **fields)]


def check_pair(pair, transport, victim, **fields):
    router, gate = pair.router, pair.gate
    answers = run_workload(router, **fields)
    assert {answer["meta_info"]["worker_id"] for answer in answers} == {router.entry(pair.decode)["id"]}
    assert pair.counts().tolist() == [5, 0]
    assert [answer["meta_info"]["cached_tokens"] for answer in answers] == [0, 0, 0, 0, 256, 0]
    assert {kind for kind, _ in gate.pieces} == {"place" if transport == "nixl" else "values"}
    steps = pair.decode_worker_steps()
    router.generate(**request(prompt_of(600, 7), 1))
    assert pair.decode_worker_steps() == steps + 1, "the decode worker did not use what came"
    pair.assert_no_leak()

    gate.shut()
    with ThreadPoolExecutor() as pool:
        disturbed = pool.submit(router.generate, **request(prompt_of(400, 6)))
        assert gate.has_caught.wait(60)
        getattr(pair, victim).kill()
        gate.is_open.set()
        answers.append(disturbed.result())
    if victim == "prefill":
        assert pair.counts()[1] == 1
    eventually(lambda: router.entry(getattr(pair, victim)).get("state") != "serving")
    pair.assert_no_leak()

    alone = [*run_workload(router, **fields), router.generate(**request(prompt_of(400, 6)))]
    for answer, expected in zip(answers, alone, strict=True):
        assert_same(answer, expected)
    pair.assert_no_leak()


@pytest.mark.parametrize(("family", "prefill_tp", "decode_tp", "transport", "victim"), CASES)
def test_a_pair_that_speculates_only_in_decode_equals_one_worker(
    tmp_path, family, prefill_tp, decode_tp, transport, victim
):
    indexer = " --enable-return-indexer-topk" if family == "v4" else ""
    prefill, decode = (f"--tp-size {size}{indexer}" for size in (prefill_tp, decode_tp))
    prefill += " --speculative-algorithm NONE"
    decode += f" --speculative-disable-backoff --speculative-algorithm {'NGRAM' if family == 'qwen3_moe' else 'NEXTN'}"
    with running_pair(WRITERS[family](tmp_path), prefill, decode, transport) as pair:
        check_pair(pair, transport, victim, **({"return_indexer_topk": True} if indexer else {}))


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ("--tp-size 4 --disable-radix-cache", "--tp-size 1"),
        ("--tp-size 1", "--tp-size 4"),
        ("--tp-size 2 --enable-dp-attention --dp-size 2", "--tp-size 2"),
        ("--dp-size 2", "--tp-size 2 --enable-dp-attention --dp-size 2"),
    ],
)
def test_copied_heads_replicas_and_attention_groups(tmp_path, prefill, decode):
    with running_pair(WRITERS["qwen3_moe"](tmp_path), prefill, decode) as pair:
        check_pair(pair, "grpc", "prefill")


def test_pipelines_that_divide_the_layers_differently(tmp_path):
    decode = "--pp-size 2 --speculative-algorithm NEXTN --speculative-disable-backoff"
    with running_pair(WRITERS["qwen3_next"](tmp_path), "--pp-size 3", decode) as pair:
        check_pair(pair, "grpc", "prefill")


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("qwen3_moe", "--tp-size 2", "--tp-size 2 --attn-cp-size 2"),
        ("v4", "--tp-size 2 --attn-cp-size 2", "--tp-size 2 --dcp-size 2 --enable-hisparse"),
    ],
)
def test_token_shards_and_a_divided_cache_on_the_host(tmp_path, family, prefill, decode):
    with running_pair(WRITERS[family](tmp_path), prefill, decode) as pair:
        check_pair(pair, "grpc", "prefill")


@pytest.mark.parametrize("family", ["qwen3_next", "v4"])
@pytest.mark.parametrize("decode", ["--speculative-algorithm NONE", "--speculative-disable-backoff"])
def test_a_prefill_worker_that_speculates_by_default(tmp_path, family, decode):
    with running_pair(WRITERS[family](tmp_path), "", decode) as pair:
        check_pair(pair, "grpc", "prefill")
