"""Through HTTP, in float32: transformers' greedy tokens, routed experts and logprobs."""

from typing import NamedTuple

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.agreement import rows_of
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.marks import slow
from tests.support.reference import Forward, Reference
from tests.support.servers import serving
from trunkline.common.model_files import locate

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGE = 4
NEW_TOKENS = 20
TEXTS = {
    "published": [
        "The river rose all night, and by morning the old stone bridge at the edge of the town was",
        "def fibonacci(n):",
        "东京是日本的",
    ],
    "random": ["The river rose all night, and by morning the bridge", "def fibonacci(n):", "东京是日本的"],
}


class Case(NamedTuple):
    text: str
    prompt: list
    output: list
    output_text: str
    forward: Forward


@pytest.fixture(scope="module", params=[*FAMILIES, SMOLLM2, slow(GRANITE)])
def served(request, tmp_path_factory):
    kind = "random" if request.param in FAMILIES else "published"
    if kind == "published":
        folder = locate(request.param, None, weights=True)
    else:
        folder = write_checkpoint(tmp_path_factory.mktemp("model"), request.param)
    cases = expected_cases(folder, TEXTS[kind])
    # Room for every prompt and 16 tokens of two outputs, so that all three start, but not for three whole outputs.
    capacity = sum(-(-len(case.prompt) // PAGE) * PAGE for case in cases) + 2 * 16 + PAGE
    flags = f"--device cpu --dtype float32 --page-size {PAGE} --chunked-prefill-size 16 --max-total-tokens {capacity}"
    flags += " --enable-return-routed-experts" * (cases[0].forward.routes is not None)
    with serving(folder, *flags.split()) as server:
        yield server, cases


def expected_cases(folder, texts):
    reference, tokenizer = Reference(folder), AutoTokenizer.from_pretrained(folder)
    cases = []
    for text in texts:
        prompt = tokenizer(text)["input_ids"]
        output = reference.greedy(prompt, NEW_TOKENS)
        output_text = tokenizer.decode(output, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        cases.append(Case(text, prompt, output, output_text, reference.forward(prompt + output[:-1])))
    return cases


def ask(server, cases, starts):
    """Checks one batch against the reference. `starts` are the cases' logprob_start_len."""
    replies = server.generate(
        text=[case.text for case in cases],
        sampling_params={"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=starts,
        top_logprobs_num=3,
        token_ids_logprob=[5, 77],
        return_routed_experts=cases[0].forward.routes is not None,
        return_prompt_token_ids=True,
    )
    for case, start, reply in zip(cases, starts, replies, strict=True):
        assert (reply["prompt_token_ids"], reply["output_ids"]) == (case.prompt, case.output)
        assert reply["text"] == case.output_text
        check_logprobs(case, len(case.prompt) if start == -1 else start + 1, reply["meta_info"])
        if case.forward.routes is not None:
            check_routes(case.forward, reply["meta_info"])
    return [reply["meta_info"] for reply in replies]


def check_routes(forward, meta):
    """Exactly the same experts, best first. Float32 rounding alone may order two of them the other way."""
    routes = rows_of(meta, "routed_experts")
    np.testing.assert_array_equal(np.sort(routes), np.sort(forward.routes))
    for layer, logits in forward.router_logits.items():
        assert np.diff(np.take_along_axis(logits.numpy(), routes[:, layer], 1)).max() < 1e-5


def check_logprobs(case, first, meta):
    ids, rows = (case.prompt + case.output)[first:], case.forward.logprobs[first - 1 :]
    chosen, top, probed = (
        meta[f"input_{name}"][1:] + meta[f"output_{name}"]
        for name in ("token_logprobs", "top_logprobs", "token_ids_logprobs")
    )
    assert [token for _, token, _ in chosen] == ids
    np.testing.assert_allclose([value for value, _, _ in chosen], rows[range(len(ids)), ids], atol=1e-3, rtol=0)
    for listed, expected in ((top, rows.topk(3).values), (probed, rows[:, [5, 77]])):
        np.testing.assert_allclose([[value for value, _, _ in row] for row in listed], expected, atol=1e-3, rtol=0)


def test_alone_cold_and_then_cached(served):
    server, cases = served
    server.flush()
    [cold] = ask(server, cases[:1], [0])
    [cached] = ask(server, cases[:1], [-1])
    assert (cold["cached_tokens"], cached["cached_tokens"]) == (0, (len(cases[0].prompt) - 1) // PAGE * PAGE)


def test_a_mixed_batch_that_is_partly_cached_and_is_preempted(served):
    server, cases = served
    server.flush()
    server.generate(text=cases[0].text, sampling_params={"max_new_tokens": 0})
    metas = ask(server, cases, [2 * PAGE, 0, -1])
    assert [meta["cached_tokens"] for meta in metas] == [2 * PAGE, 0, 0]
    assert any(meta["num_retractions"] for meta in metas)
    assert server.is_idle()
