"""What a logprob means, and the example in the docs."""

import re
import subprocess
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.support.servers import TRUNKLINE, free_port
from tests.support.updates import PREFIX, logprobs_of, rollout

IMPOSSIBLE = -9999


@pytest.mark.parametrize(
    ("sampling", "processors"),
    [
        ({"temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
        ({"temperature": 0}, [transformers.TopKLogitsWarper(1)]),
        (
            {"temperature": 1.5, "top_k": 30, "top_p": 0.7, "repetition_penalty": 1.8, "min_new_tokens": 9},
            [
                transformers.RepetitionPenaltyLogitsProcessor(1.8),
                transformers.MinNewTokensLengthLogitsProcessor(len(PREFIX) + 6, 9, 2),
                transformers.TemperatureLogitsWarper(1.5),
                transformers.TopKLogitsWarper(30),
                transformers.TopPLogitsWarper(0.7),
            ],
        ),
        (
            {"min_p": 0.1, "logit_bias": {"7": 4.0}},
            [transformers.SequenceBiasLogitsProcessor([[[7], 4.0]]), transformers.MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_logprobs_are_raw_unless_asked_for_as_sampled(server, new, sampling, processors):
    request = rollout(0, 16, **sampling) | {"token_ids_logprob": [*range(259)], "logprob_start_len": 0}
    raw, sampled = server.generate(**request), server.generate(**request, logprobs_mode="sampled")
    assert raw["output_ids"] == sampled["output_ids"]
    ids, first = torch.tensor([request["input_ids"] + raw["output_ids"]]), len(request["input_ids"])
    with torch.inference_mode():
        logits = new.reference.model(ids).logits
        processed = [
            transformers.LogitsProcessorList(processors)(ids[:, :at], logits[:, at - 1])
            for at in range(first, first + 16)
        ]
    for answer, expected in ((raw, logits[0, first - 1 : -1]), (sampled, torch.cat(processed))):
        expected = expected.log_softmax(-1).clamp(min=IMPOSSIBLE)
        table = [[entry[0] for entry in row] for row in answer["meta_info"]["output_token_ids_logprobs"]]
        np.testing.assert_allclose(table, expected, atol=1e-3)
        np.testing.assert_allclose(logprobs_of(answer), expected[range(16), raw["output_ids"]], atol=1e-3)
        scored = [entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]]
        np.testing.assert_allclose(scored, logits[0].log_softmax(-1)[range(first - 1), ids[0, 1:first]], atol=1e-3)


def test_chat_gives_token_ids_and_the_distribution_that_a_grammar_leaves(server):
    messages, extras = [{"role": "user", "content": "hi"}], {"return_token_ids": True, "logprobs_mode": "sampled"}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        [choice] = client.chat.completions.create(
            model="tiny", messages=messages, logprobs=True, top_logprobs=3, extra_body=extras | {"regex": "[ab]{3}"}
        ).choices
    assert choice.prompt_token_ids == server.post("/tokenize", messages=messages)["tokens"]
    assert server.post("/detokenize", tokens=choice.token_ids[:3])["text"] == choice.message.content
    for entry in choice.logprobs.content[:3]:
        *allowed, banned = entry.top_logprobs
        assert {each.token for each in allowed} == {"a", "b"} and banned.logprob == IMPOSSIBLE
        assert sum(np.exp(each.logprob) for each in allowed) == pytest.approx(1)


def test_the_example_in_the_docs_replays_a_rollout(server, new):
    example = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/rollouts.md").read_text(), re.S)[0]
    settings, code = example.split("\nreply = ", 1)
    exec(settings, names := {})
    exec(f"reply = {code}", names := names | {"URL": server.url, "MODEL": new.folder})
    assert names["error"] < 1e-3 and len(names["served"]) == 32
    names["routes"][:] = names["routes"].flip(0)  # The hooks decide: other routes give other logprobs.
    assert (names["replay"]() - names["served"]).abs().max() > 0.01


def test_deterministic_inference_refuses_a_flag_by_name(new):
    command = [*TRUNKLINE, "serve", new.folder, "--port", str(free_port()), "--enable-deterministic-inference"]
    result = subprocess.run([*command, "--kernels", '{"linear": "torch"}'], capture_output=True, text=True, timeout=120)
    [line] = result.stderr.splitlines()
    assert result.returncode and "--enable-deterministic-inference cannot be promised" in line
