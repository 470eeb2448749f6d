"""--enable-deterministic-inference on a CPU, through HTTP."""

import pytest

from tests.disaggregation.pairs import prompt_of, request, running_pair
from tests.support.agreement import SCORED, routes_of
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.fleets import running_fleet
from tests.support.pictures import as_base64, picture
from tests.support.reference import Reference
from tests.support.same_bits import FLAG, Probe
from tests.support.servers import eventually, serving
from tests.support.vision import write_vision_model

FLAGS = ["--device", "cpu", "--dtype", "float32", "--enable-return-routed-experts", "--page-size", 4]
FLAGS += ["--max-running-requests", 128, "--max-total-tokens", 2400]
PROMPT, OUTPUT = 50, 24  # So short that, without the flag, neighbours change which product the prompt takes.
COMPARED = "output_token_logprobs", "output_top_logprobs", "routed_experts"
SLOT = "<|vision_start|><|image_pad|><|vision_end|>"


def probe_of(server):
    return Probe(server, VOCAB_SIZE, PROMPT, OUTPUT, routes=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def probe(folder):
    with serving(folder, FLAG, *FLAGS) as server:
        yield probe_of(server)


@pytest.mark.parametrize("size", [2, 33])
def test_in_a_batch(probe, size):
    probe.check_in_a_batch(size)


def test_in_a_batch_that_stays_full(probe):
    probe.check_in_a_full_batch(33)


def test_cached(probe):
    probe.check_cached()


def test_preempted(probe):
    probe.check_preempted(neighbours=4, length=568)


def test_rescored(probe):
    probe.check_rescored()


@pytest.mark.slow
def test_logprobs_of_the_distribution_that_was_sampled(probe):
    sampled = Probe(probe.server, VOCAB_SIZE, PROMPT, OUTPUT, routes=False, logprobs_mode="sampled")
    assert sampled.alone["meta_info"]["output_token_logprobs"] != probe.alone["meta_info"]["output_token_logprobs"]
    sampled.check_in_a_batch(9)


def test_the_bits_are_close_to_those_of_transformers(folder, probe):
    meta, ids = probe.alone["meta_info"], probe.prompt + probe.alone["output_ids"]
    expected = Reference(folder).forward(ids[:-1], routes_of(meta)).logprobs[range(len(ids) - 1), ids[1:]]
    scores = [score for score, *_ in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]]
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.slow
def test_another_server_with_other_chunks_and_pages(folder, probe):
    with serving(folder, FLAG, *FLAGS, "--chunked-prefill-size", 7, "--page-size", 3) as server:
        probe.check(probe_of(server).alone)


@pytest.mark.slow
def test_images_on_a_hybrid_that_drafts(tmp_path):
    """Chunks cut the images. They come from the tower, from the encoder cache, and with a prefix hit."""
    text, images = f"Compare {SLOT} with {SLOT}, please.", [as_base64(picture(200, 130, seed)) for seed in range(3)]
    sampling = {"temperature": 0.3, "repetition_penalty": 1.1, "sampling_seed": 7, "max_new_tokens": 12}
    flags = "--speculative-algorithm", "NEXTN", "--speculative-disable-backoff", "--chunked-prefill-size", 20
    with serving(write_vision_model(tmp_path), FLAG, *FLAGS, "--max-running-requests", 4, *flags) as server:

        def ask(*others, **fields):
            texts, data = zip(*others, (text, images[:2]), strict=True)
            fields |= {"sampling_params": sampling | {"ignore_eos": True}, "return_routed_experts": True, **SCORED}
            meta = server.generate(text=texts, image_data=data, **fields)[-1]["meta_info"]
            return meta["cached_tokens"], [meta[kind] for kind in COMPARED]

        _, alone = ask()
        cached_tokens, cached = ask()
        assert cached_tokens and cached == alone
        assert ask(logprob_start_len=0) == (0, alone)
        server.flush()
        assert ask((f"{SLOT}{SLOT}?", images[:0:-1]), ("No image", None)) == (0, alone)


@pytest.mark.slow
def test_the_same_bits_after_the_worker_dies(folder):
    sampling = {"temperature": 0.9, "frequency_penalty": 0.2, "ignore_eos": True, "max_new_tokens": 200}
    body = {"input_ids": [*range(3, PROMPT)], "sampling_params": sampling | {"sampling_seed": 7}}
    body |= {"return_routed_experts": True, **SCORED}
    with running_fleet(folder, FLAG, *FLAGS) as fleet:
        router, workers = fleet.start("router"), set()
        fleet.join(router, "tokenizer", "detokenizer", "worker", "worker")
        undisturbed = router.generate(**body)
        for chunk in router.stream("/generate", **body):
            workers.add(chunk["meta_info"]["worker_id"])
            if len(fleet.alive("worker")) == 2:
                max(fleet.alive("worker"), key=lambda worker: router.entry(worker)["in_flight"]).kill()
    assert len(workers) == 2 and chunk["output_ids"] == undisturbed["output_ids"]
    for field in COMPARED:
        assert chunk["meta_info"][field] == undisturbed["meta_info"][field], field


@pytest.mark.slow
def test_without_the_flag_the_bits_differ(folder):
    with serving(folder, *FLAGS) as server:
        probe = probe_of(server)
        for check in (probe.check_rescored, lambda: probe.check_in_a_batch(33)):
            with pytest.raises(AssertionError):
                check()


@pytest.mark.slow
def test_disaggregation_changes_no_bit(tmp_path):
    """The KV cache of a prefill worker without the flag is not used."""
    with running_pair(write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=2), FLAG, FLAG) as pair:

        def answer():
            pair.router.flush()
            meta = pair.router.generate(**request(prompt_of(120), temperature=0.9, sampling_seed=5))["meta_info"]
            return meta["output_token_logprobs"], meta["routed_experts"]

        transferred = answer()
        assert pair.counts().tolist() == [1, 0]
        other = pair.start("prefill")
        pair.router.wait_for(other)
        pair.prefill.kill()
        eventually(lambda: answer() == transferred and "would have other bits" in pair.decode.log)
        assert answer() == transferred and pair.counts()[0] <= 1
