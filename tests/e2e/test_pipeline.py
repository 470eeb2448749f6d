"""Through HTTP, on CPUs: a pipeline gives one rank's tokens and captures, and its logprobs within 1e-3."""

import contextlib
import functools
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.e2e.test_parallel import PATTERN, check, is_gone
from tests.fleet import load
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.families import SMALL
from tests.support.fleets import running_fleet
from tests.support.servers import eventually, free_port, launched, serving

FLAGS = ["--device", "cpu", "--dtype", "float32", "--enable-return-routed-experts"]
# Prompts span chunks, and the first three sequences outgrow the cache together. V4's pages have 128 tokens.
TIGHT = ["--page-size", "4", "--chunked-prefill-size", "48", "--max-total-tokens", "384"]
LENGTHS = [(110, 24), (112, 24), (114, 24), (33, 1), (1, 3), (200, 3)]
INDEXED = ("deepseek_v32", "deepseek_v4")
# The other families' servers start a tokenizer, which a grammar needs.
INDEXED_FLAGS = ["--enable-return-indexer-topk", "--skip-tokenizer-init"]


def requests_for(family):
    fields = {"return_logprob": True, "return_routed_experts": True, "return_indexer_topk": family in INDEXED}
    requests = [
        {
            "input_ids": random.Random(seed).choices(range(3, VOCAB_SIZE), k=length),
            "sampling_params": {"max_new_tokens": count, "ignore_eos": True, "temperature": 1, "sampling_seed": seed},
            "logprob_start_len": 0,
            **fields,
        }
        for seed, (length, count) in enumerate(LENGTHS)
    ]
    constrained = requests[3] | {"sampling_params": {"regex": PATTERN, "temperature": 1, "sampling_seed": 7}}
    return requests if family in INDEXED else [*requests, constrained]


@functools.cache  # Other modules use it too.
def _on_one_rank(root, family):
    (folder := root / f"one-rank-{family}").mkdir()
    if family == "qwen3_moe":
        folder = write_checkpoint(folder, family, num_hidden_layers=3)
    else:
        folder, _ = SMALL[family].write(folder)
    flags = [folder, *FLAGS, *INDEXED_FLAGS * (family in INDEXED)]
    with serving(*flags, "--speculative-algorithm", "NONE") as server, ThreadPoolExecutor() as pool:
        return flags, [*pool.map(lambda request: server.generate(**request), requests_for(family))]


@pytest.fixture
def on_one_rank(tmp_path_factory):
    """Gives a family's flags, and one rank's answers."""
    return functools.partial(_on_one_rank, tmp_path_factory.getbasetemp())


def check_together(server, family, expected):
    requests = requests_for(family)
    batch = {key: [request[key] for request in requests[:3]] for key in ("input_ids", "sampling_params")}
    answers = server.generate(**requests[0] | batch)
    assert server.engine()["preemptions"]
    with ThreadPoolExecutor() as pool:
        answers += pool.map(lambda request: server.generate(**request), requests[3:])
    for answer, truth in zip(answers, expected, strict=True):
        check(answer, truth)
        assert answer["meta_info"].get("indexer_topk") == truth["meta_info"].get("indexer_topk")
    eventually(server.is_idle)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v32", "deepseek_v4", "qwen3_next"])
@pytest.mark.parametrize(("stages", "tp", "nodes"), [(2, 1, 1), (3, 1, 1), (2, 2, 2)], ids=["PP2", "PP3", "two nodes"])
def test_a_pipeline_agrees_with_one_rank(on_one_rank, family, stages, tp, nodes):
    flags, expected = on_one_rank(family)
    flags = [*flags, *TIGHT, "--pp-size", stages, "--tp", tp]
    if nodes > 1:
        flags += ["--nnodes", nodes, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    with contextlib.ExitStack() as stack:
        others = [stack.enter_context(launched(*flags, "--node-rank", node)) for node in range(1, nodes)]
        server = stack.enter_context(serving(*flags))
        check_together(server, family, expected)
        places = [(rank["stage"], rank["node"]) for rank in server.http.get("/server_info").json()["ranks"]]
        assert places == [(stage, stage * nodes // stages) for stage in range(stages) for _ in range(tp)]
        assert not any("Traceback" in each.log for each in (server, *others))


@pytest.mark.slow
def test_grammars_hold_with_drafts(on_one_rank):
    flags, expected = on_one_rank("qwen3_next")
    drafting = ["--speculative-algorithm", "NEXTN", "--speculative-disable-backoff"]
    with serving(*flags, *drafting, "--pp-size", 2) as server:
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda request: server.generate(**request), requests_for("qwen3_next")))
        answers.append(server.generate(**requests_for("qwen3_next")[-1]))
    for answer, truth in zip(answers, [*expected, expected[-1]], strict=True):
        check(answer, truth)
    assert answers[-1]["meta_info"]["spec_num_proposed_drafts"]


@pytest.mark.slow
def test_a_killed_stage_leaves_no_process_and_its_requests_fail_over(tmp_path):
    with running_fleet(write_checkpoint(tmp_path, "qwen3_moe"), "--enable-return-routed-experts") as fleet:
        router = fleet.start("router", "--incremental-streaming-output")
        piped = fleet.start("worker", "--pp-size", 2)
        router.wait_for(piped, *fleet.join(router, "tokenizer", "detokenizer", "worker"))
        bodies = [load.request(index, 100) for index in range(8)]
        undisturbed, ranks = load.run(router, bodies), psutil.Process(piped.process.pid).children(recursive=True)

        def kill():
            assert router.entry(piped)["in_flight"]
            [each for each in ranks if "trunkline.worker.engine" in each.cmdline()][1].kill()

        for stream, expected in zip(load.run(router, bodies, kill), undisturbed, strict=True):
            stream.assert_equals(expected)
        assert piped.process.wait(60) == 1 and "Rank 1 was ended by signal 9" in piped.log
        eventually(lambda: all(map(is_gone, ranks)))
