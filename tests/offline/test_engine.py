"""The offline API, against transformers and against the server's own replies."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import write_checkpoint
from tests.support.reference import Reference
from tests.support.servers import eventually
from trunkline import Engine, EngineError

FLAGS = {"device": "cpu", "dtype": "float32", "max_total_tokens": "8Ki", "max_running_requests": 4}
GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
ENDLESS = GREEDY | {"max_new_tokens": 4000}
PROMPT = [5, 9, 40, 77, 12]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, enable_return_routed_experts=True, enable_deterministic_inference=True, **FLAGS) as engine:
        yield engine


def greedy_tokens(folder, output):
    """What transformers predicts at each position of `output`."""
    return Reference(folder).forward(PROMPT + output[:-1]).logprobs[len(PROMPT) - 1 :].argmax(-1).tolist()


def running(engine):
    state = engine.get_server_info()["internal_states"][0]
    return state["running"] + state["waiting"]


def descendants():
    return set(psutil.Process().children(recursive=True))


def stable_part(reply):
    meta = {key: value for key, value in reply["meta_info"].items() if "logprob" in key or "routed" in key}
    return reply["text"], reply["output_ids"], meta


def test_tokens_are_those_of_transformers(engine, model):
    output = engine.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"]
    assert len(output) == 6 and output == greedy_tokens(model, output)


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("scored_ids", [[7, 8, 9], [[7], [8, 9], [10]]])
def test_a_batch_gives_what_the_server_gives_for_it_whole(engine, n, scored_ids):
    fields = {
        "text": ["one", "two two", "three"],
        "sampling_params": [{"max_new_tokens": count, "sampling_seed": count, "n": n} for count in (2, 5, 3)],
        "return_logprob": [True, False, True],
        "top_logprobs_num": 2,
        "token_ids_logprob": scored_ids,
        "return_routed_experts": True,
        "rid": "batch",
    }
    whole, split = engine.post("/generate", **fields), engine.generate(**fields)
    assert len(whole) == 3 * n and [*map(stable_part, split)] == [*map(stable_part, whole)]
    if n == 1:
        assert [reply["meta_info"]["id"] for reply in split] == ["batch_0", "batch_1", "batch_2"]


def test_a_batch_larger_than_the_window_keeps_its_order_and_shows_progress(engine, capsys):
    prompts = [[3] * (1 + index % 7) for index in range(50)]
    replies = engine.generate(input_ids=prompts, sampling_params={"max_new_tokens": 1})
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [*map(len, prompts)]
    assert "50/50" in capsys.readouterr().err
    engine.generate(["a", "b"], GREEDY, use_tqdm=False)
    assert not capsys.readouterr().err and engine.generate([]) == []


@pytest.mark.parametrize("convert", [np.array, torch.tensor, tuple, lambda rows: [np.array(row) for row in rows]])
def test_arrays_are_taken_as_lists(engine, convert):
    wanted = engine.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"]
    replies = engine.generate(input_ids=convert([PROMPT, PROMPT]), sampling_params=GREEDY | {"top_k": np.int64(3)})
    assert [reply["output_ids"] for reply in replies] == [wanted, wanted]


def test_calls_work_inside_an_event_loop_as_in_a_notebook(engine):
    async def cell():
        blocking = engine.generate("hello", GREEDY)
        awaited = await asyncio.gather(*(engine.async_generate("hello", GREEDY) for _ in range(20)))
        chunks = [chunk async for chunk in await engine.async_generate("hello", GREEDY, stream=True)]
        return [blocking, *awaited, chunks[-1], [*engine.generate("hello", GREEDY, stream=True)][-1]]

    first, *others = (reply["output_ids"] for reply in asyncio.run(cell()))
    assert len(first) == 6 and others == [first] * 22


def test_chat_applies_the_template(engine):
    messages, fields = [{"role": "user", "content": "hi"}], {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
    wanted = engine.generate("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n", GREEDY)["text"]
    replies = [engine.chat(messages, **fields), *engine.chat([messages, messages], **fields)]
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == [wanted] * 3
    chunks = engine.chat(messages, stream=True, **fields)
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == wanted


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "a", "sampling_params": {"temperature": -1}}, "temperature"),
        ({"text": "a", "sampling_params": {"temperatur": 1}}, "temperatur"),
        ({"text": "a", "sampling_params": {"top_p": float("nan")}}, "JSON|top_p"),
        ({"text": ["a", "b"], "sampling_params": [GREEDY]}, "1 values for 2 prompts"),
        ({"input_ids": [[1], [2], [999]], "sampling_params": ENDLESS}, "prompt 2: .*input_ids"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing_running(engine, fields, cause):
    with pytest.raises(EngineError, match=cause) as refusal:
        engine.generate(**fields)
    assert refusal.value.status == 400
    engine.flush_cache(timeout=5)


def test_a_refused_stream_raises(engine):
    with pytest.raises(EngineError, match="temperature"):
        next(engine.generate("a", {"temperature": -1}, stream=True))


def test_dropping_a_stream_or_pressing_ctrl_c_aborts_the_requests(engine, ctrl_c_raises):
    def decoded():
        eventually(lambda: not running(engine))
        return engine.get_server_info()["internal_states"][0]["decode_tokens"]

    before = decoded()
    next(engine.generate("a", ENDLESS, stream=True))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate(["a", "b"], ENDLESS)
    assert decoded() - before < ENDLESS["max_new_tokens"] - 1


def test_a_control_call_does_not_wait_behind_paused_requests(engine):
    engine.post("/pause_generation", mode="in_place")
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(engine.generate, ["a"] * 30, GREEDY)
        time.sleep(0.3)
        assert not replies.done()
        engine.post("/continue_generation")
        assert len(replies.result()) == 30


def test_weights_are_updated_from_tensors_and_from_disk(engine, model, tmp_path):
    other = write_checkpoint(tmp_path, "qwen3_moe", seed=1)
    engine.update_weights_from_tensor(load_file(other / "model.safetensors").items(), weight_version="7")
    changed = engine.generate(input_ids=PROMPT, sampling_params=GREEDY)
    with pytest.raises(EngineError, match="no_such_tensor"):
        engine.update_weights_from_tensor({"no_such_tensor": torch.ones(2)})
    engine.update_weights_from_disk(model)
    restored = engine.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"]
    assert changed["meta_info"]["weight_version"] == "7"
    assert greedy_tokens(other, changed["output_ids"]) == changed["output_ids"] != restored
    assert greedy_tokens(model, restored) == restored


@pytest.mark.parametrize(
    ("flags", "kind", "cause"),
    [
        ({"tp_sise": 2}, TypeError, "did you mean 'tp_size'"),
        ({"model": "other"}, TypeError, "model_path is given twice"),
        ({"page_size": 0}, EngineError, "--page-size must be at least 1"),
        ({"tp_size": 3, "ep_size": 2}, EngineError, "--ep-size"),
    ],
)
def test_flags_are_checked_as_on_the_command_line(model, flags, kind, cause):
    with pytest.raises(kind, match=cause):
        Engine(model, **flags)


def test_a_failed_start_raises_the_workers_error_and_leaves_no_process(tmp_path):
    folder = write_checkpoint(tmp_path, "llama")
    (folder / "model.safetensors").write_bytes(b"damaged")
    before = descendants()
    with pytest.raises(EngineError, match=r"model\.safetensors"):
        Engine(folder, skip_tokenizer_init=True, **FLAGS)
    assert descendants() <= before


def test_no_tcp_port_is_opened_and_shutting_down_ends_the_calls_in_flight(model):
    before = descendants()
    engine = Engine(model, skip_tokenizer_init=True, **FLAGS)
    services = descendants() - before
    assert len(services) >= 4 and not [each for service in services for each in service.net_connections("inet")]
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.generate, input_ids=[PROMPT] * 20, sampling_params=ENDLESS)
        eventually(lambda: running(engine))
        engine.shutdown()
        for call in (reply.result, engine.get_server_info):
            with pytest.raises(EngineError, match="shut down"):
                call()
    assert descendants() <= before


@pytest.mark.slow
def test_a_dropped_engine_ends_with_its_last_stream(model):
    before = descendants()
    chunks = Engine(model, **FLAGS).generate("a", GREEDY, stream=True)
    gc.collect()
    assert len([*chunks][-1]["output_ids"]) == 6
    del chunks
    gc.collect()
    assert descendants() <= before


def test_a_script_needs_no_main_guard_and_no_shutdown(model, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import sys, trunkline\n"
        "assert not {'asyncio', 'aiohttp', 'grpc'} & sys.modules.keys()\n"
        f"engine = trunkline.Engine(model={str(model)!r}, skip_tokenizer_init=True, log_level='error', **{FLAGS})\n"
        f"print(len(engine.generate(input_ids={PROMPT}, sampling_params={GREEDY})['output_ids']))\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "6\n", "")
