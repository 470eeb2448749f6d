"""Starting, failing to start, and stopping `trunkline serve`, and the benchmarks against it."""

import json
import shlex
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import READY_LINE, TRUNKLINE, eventually, launched, serving

PROCESSES = 5  # Router, tokenizer, detokenizer, worker, and the worker's rank.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def bare_model(checkpoint, tmp_path_factory):
    """Flags that serve a folder with nothing but config.json."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "config.json").write_bytes((checkpoint / "config.json").read_bytes())
    return [str(folder), "--load-format", "dummy", "--skip-tokenizer-init", "--device", "cpu"]


def descendants(server):
    launcher = psutil.Process(server.process.pid)
    eventually(lambda: len(launcher.children(recursive=True)) >= PROCESSES)
    return launcher.children(recursive=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def complaint_of(server):
    """The one line of a server that gave up, apart from the log of its normal progress."""
    assert server.process.wait(120) == 1
    [line] = [line for line in server.log.splitlines() if " INFO " not in line]
    assert line.startswith("trunkline: error: ")
    return line


def run_example(server):
    """Sends what the ready line's curl command would."""
    eventually(lambda: "curl" in server.log)
    command = shlex.split(server.log.partition(READY_LINE)[2].splitlines()[1])
    name, value = command[command.index("-H") + 1].split(": ")
    return server.http.post(command[1], headers={name: value}, content=command[command.index("-d") + 1]).json()


@pytest.mark.parametrize(
    ("number", "when_ready"),
    [
        (signal.SIGINT, False),
        pytest.param(signal.SIGTERM, False, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, False, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.slow),
        (signal.SIGKILL, True),
    ],
)
def test_a_signal_leaves_no_process(bare_model, number, when_ready):
    with launched(*bare_model) as server:
        if when_ready:
            server.wait_until_ready()
        processes = descendants(server)
        server.process.send_signal(number)
        assert server.process.wait(60) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: not any(map(is_alive, processes)))
        assert (READY_LINE in server.log) == when_ready
        assert "Traceback" not in server.log


def test_the_example_works_and_a_dead_child_is_started_again(checkpoint):
    # In 16 bits, prefill and decode round apart, so a request that goes on elsewhere may part at a near-tie.
    flags = ("--device", "cpu", "--dtype", "float32", "--served-model-name", "it's 模型")
    with serving(checkpoint, *flags, env={"OMP_NUM_THREADS": "1"}) as server:
        assert run_example(server)["choices"][0]["message"]["role"] == "assistant"
        body = {"text": "Hi", "sampling_params": {"max_new_tokens": 300, "temperature": 0, "ignore_eos": True}}
        undisturbed, chunks = server.generate(**body), server.stream("/generate", **body)
        members = [each for each in descendants(server) if {"tokenizer", "detokenizer", "worker"} & {*each.cmdline()}]
        next(chunks)
        for process in members:
            process.kill()
        *_, last = chunks
        assert (last["text"], last["output_ids"]) == (undisturbed["text"], undisturbed["output_ids"])
        assert last["meta_info"]["worker_id"] != undisturbed["meta_info"]["worker_id"]
        assert "The detokenizer was ended by signal 9" in server.log

        chunks = server.stream("/generate", **body)
        next(chunks)
        server.process.terminate()
        *_, last = chunks
        assert last["output_ids"] == undisturbed["output_ids"], "SIGTERM drains"
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


def test_a_missing_model(tmp_path):
    with launched(tmp_path / "absent") as server:
        assert "absent' does not exist" in complaint_of(server)
    with launched(tmp_path) as server:
        assert "has no config.json" in complaint_of(server)


def test_a_taken_port(bare_model):
    with socket.create_server(("127.0.0.1", 0)) as taken, launched(*bare_model, port=taken.getsockname()[1]) as server:
        assert f"port {server.port}: Address already in use" in complaint_of(server)


@pytest.mark.slow
def test_an_unsupported_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "architectures": ["BertModel"]}))
    with launched(tmp_path, "--skip-tokenizer-init") as server:
        assert "bert" in complaint_of(server).lower()


def test_several_failing_children_give_one_line(bare_model):
    with launched(bare_model[0]) as server:  # The tokenizer, the detokenizer and the worker all miss their files.
        assert bare_model[0] in complaint_of(server)


@pytest.mark.slow
def test_too_little_memory(bare_model):
    with launched(
        *bare_model, "--json-model-override-args", json.dumps({"vocab_size": 2**30, "hidden_size": 2**16})
    ) as server:
        assert "memory" in complaint_of(server)


def bench(server, model, command):
    flags = f"--url {server.url} --model {model} --bandwidth 0.01 --tflops 0.1 --input-len 32 --output-len 48"
    printed = subprocess.check_output([*TRUNKLINE, "bench", *command.split(), *flags.split()], text=True)
    assert "Distinct experts (uniform)" in printed
    document = json.loads(printed.splitlines()[-1])
    assert document["server"]["device_name"]
    return document["results"]


def test_the_benchmarks_measure_a_real_server(bare_model):
    with serving(*bare_model, env={"OMP_NUM_THREADS": "1"}) as server:
        assert run_example(server)["output_ids"]

        one, eight = bench(server, bare_model[0], "batch --batch-size 1 8")
        assert one["median"]["mean_decode_batch"] == 1
        assert one["median"]["distinct_experts"] == one["median"]["uniform_distinct_experts"] == pytest.approx(4)
        assert 4 < eight["median"]["distinct_experts"] <= 16
        assert eight["median"]["total_seconds"] > 0
        assert eight["floor"]["decode_tokens_per_second"] > one["floor"]["decode_tokens_per_second"]

        [result] = bench(server, bare_model[0], "serving --num-prompts 8 --max-concurrency 4")
        assert 1 <= result["median"]["mean_decode_batch"] <= 4
        assert result["median"]["requests_per_second"] > 0

        short = "--warmup-output-len 0"
        [result] = bench(server, bare_model[0], f"agent --conversations 3 --opening-len 64 --turns 1 {short}")
        assert result["median"]["cached_percent"] == pytest.approx(100 * 96 / (64 + 48 + 32))  # Whole pages.
        [result] = bench(server, bare_model[0], f"stall --batch-size 2 --long-len 200 {short}")
        assert result["median"]["longest_gap_ms"] >= result["median"]["median_gap_ms"] > 0

        processes = descendants(server)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        eventually(lambda: not any(map(is_alive, processes)))
