"""Through HTTP, on CPUs: every layout gives the tokens and routed experts of one rank, and its logprobs within 1e-3."""

import contextlib
import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.marks import slow
from tests.support.servers import eventually, free_port, launched, serving

FLAGS = ["--device", "cpu", "--dtype", "float32", "--enable-return-routed-experts", "--admin-api-key", "key"]
# Prompts span chunks, and the longer sequences do not fit side by side.
TIGHT = ["--page-size", "4", "--chunked-prefill-size", "32", "--max-total-tokens", "128"]
LENGTHS = [(1, 3), (70, 12), (5, 70), (33, 1), (9, 70), (17, 70), (3, 70)]
REQUESTS = [
    {
        "input_ids": random.Random(seed).choices(range(VOCAB_SIZE), k=length),
        "sampling_params": {"max_new_tokens": count, "ignore_eos": True, "temperature": 0},
        "return_logprob": True,
        "logprob_start_len": 0,
        "return_routed_experts": True,
    }
    for seed, (length, count) in enumerate(LENGTHS)
]
PATTERN = "[a-f]{4}-[0-9]{4}"
REQUESTS.append(REQUESTS[4] | {"sampling_params": {"regex": PATTERN, "temperature": 1, "sampling_seed": 7}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def expected(server):
    """The shared server has the same checkpoint, on one rank."""
    return [server.generate(**request) for request in REQUESTS]


def logprobs(answer):
    meta = answer["meta_info"]
    return [logprob for logprob, *_ in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]]


def check(answer, truth):
    assert answer["output_ids"] == truth["output_ids"]
    assert answer["meta_info"]["routed_experts"] == truth["meta_info"]["routed_experts"]
    assert logprobs(answer) == pytest.approx(logprobs(truth), abs=1e-3)


def check_alone_and_together(server, expected):
    for index in (0, 1):  # With several schedulers, each takes one while the others are idle.
        check(server.generate(**REQUESTS[index]), expected[index])
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        answers = list(pool.map(lambda request: server.generate(**request), REQUESTS))
    for answer, truth in zip(answers, expected, strict=True):
        check(answer, truth)
    states = server.http.get("/server_info").json()["internal_states"]
    assert all(state["decode_steps"] for state in states)
    assert any(state["preemptions"] for state in states)
    return states


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --ep 2 --dp 2 --enable-dp-attention --enable-dp-lm-head",
        slow("--tp 2"),
        slow("--tp 4"),
        slow("--tp 2 --ep 2"),
        slow("--tp 4 --ep 2"),
        slow("--tp 4 --ep 2 --attn-dp-size 2"),
        slow("--tp 2 --attn-dp-size 2 --moe-a2a-backend all_to_all"),
        slow("--tp 2 --dp 2"),
    ],
)
def test_a_layout_agrees_with_one_rank(folder, expected, flags, tmp_path):
    with serving(folder, *FLAGS, *TIGHT, *flags.split()) as server:
        states = check_alone_and_together(server, expected)
        info = server.http.get("/server_info").json()
        assert len(states) == info["dp_size"] * info["attn_dp_size"]
        assert len(info["ranks"]) == info["dp_size"] * info["tp_size"] > 1

        server.http.headers["Authorization"] = "Bearer key"
        server.http.post("/start_profile", json={"output_dir": str(tmp_path)}).raise_for_status()
        for dp_rank in range(len(states)):
            answer = server.generate(**REQUESTS[0], routed_dp_rank=dp_rank)
            assert answer["meta_info"].get("dp_rank") == (dp_rank if len(states) > 1 else None)
        server.http.post("/stop_profile").raise_for_status()
        traces = [json.loads(gzip.decompress(file.read_bytes())) for file in tmp_path.iterdir()]
        assert len(traces) == len(info["ranks"]) and all(trace["traceEvents"] for trace in traces)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_two_nodes_agree_with_one_rank_and_end_together(folder, expected):
    flags = [folder, *FLAGS, *TIGHT, "--tp", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    with launched(*flags) as first, launched(*flags, "--node-rank", 1, port=first.port) as second:
        first.wait_until_ready()
        check_alone_and_together(first, expected)
        assert [rank["node"] for rank in first.http.get("/server_info").json()["ranks"]] == [0, 1]

        mine, theirs = (psutil.Process(node.process.pid).children(recursive=True) for node in (first, second))
        [rank] = [process for process in theirs if "trunkline.worker.engine" in process.cmdline()]
        rank.kill()
        assert first.process.wait(60) == second.process.wait(60) == 1
        assert "Rank 1 on node 1 is gone" in first.log and "Rank 1 was ended by signal 9" in second.log
        eventually(lambda: all(map(is_gone, mine + theirs)))


@pytest.mark.slow
def test_a_size_that_does_not_divide_the_model_is_one_error(folder):
    with launched(folder, *FLAGS, "--tp", 3) as server:
        assert server.process.wait(120) == 1
        assert "Traceback" not in server.log and "1, 2, 4" in server.log.splitlines()[-1]
