import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.router.in_process import admit
from trunkline.common.rpc.detokenizer_pb2 import SampleUpdate
from trunkline.common.rpc.worker_pb2 import Logprobs
from trunkline.router.http.api.native.score import ScoreDialect

LABELS = [70, 5, 200]


@pytest.fixture(scope="module")
def next_logprobs(server):
    folder = server.http.get("/model_info").json()["model_path"]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
    )

    @torch.no_grad()
    def compute(prompt):
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)

    return compute


def test_scores_of_texts_are_transformers_probabilities(server, next_logprobs):
    items = ["Paris", "東京", ""]
    reply = server.post(
        "/v1/score", query="Is it a city? ", items=items, label_token_ids=LABELS, return_token_logprobs=True
    )
    expected = torch.stack([next_logprobs(f"Is it a city? {item}")[LABELS] for item in items])
    np.testing.assert_allclose(reply["token_logprobs"], expected, atol=1e-4)
    np.testing.assert_allclose(reply["scores"], expected.exp(), rtol=1e-4)
    assert (reply["object"], reply["model"], reply["usage"]["completion_tokens"]) == ("scoring", "tiny", 0)


def test_ids_with_the_item_first_labels_of_their_own_and_a_softmax(server, next_logprobs):
    items, labels = [[9, 10], [11]], [LABELS, [7, 8]]
    options = {"item_first": True, "apply_softmax": True, "temperature": 0.5}
    reply = server.post("/v1/score", query=[20, 21], items=items, label_token_ids=labels, **options)
    for scores, item, own in zip(reply["scores"], items, labels, strict=True):
        np.testing.assert_allclose(scores, (next_logprobs([*item, 20, 21])[own] / 0.5).softmax(-1), atol=1e-4)
    assert reply["usage"]["prompt_tokens"] == 7


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"label_token_ids": None}, "label_token_ids must hold"),
        ({"label_token_ids": [5, 5]}, "none twice"),
        ({"label_token_ids": [10**6]}, "vocabulary"),
        ({"label_token_ids": [[5], [6]]}, "one item for each"),
        ({"items": []}, "items must hold"),
        ({"items": [[5]]}, "query"),
        ({"query": [5]}, "query"),
        ({"query": "", "items": ""}, "empty"),
        ({"query": "x" * 4000, "items": ["y"] * 4000}, "repeated for each item"),
        ({"temperature": 2}, "needs apply_softmax"),
        ({"stream": True}, "stream"),
    ],
)
def test_a_bad_request_names_its_fault(server, change, cause):
    response = server.http.post("/v1/score", json={"query": "a", "items": "b", "label_token_ids": LABELS} | change)
    assert response.status_code == 400 and cause in response.json()["message"]


def test_scores_from_several_weights_name_each_items():
    samples, reply = admit(b'{"query": [5], "items": [[6], [7]], "label_token_ids": [8]}', ScoreDialect)
    for sample, name in zip(samples, ("old", "new"), strict=True):
        logprobs = Logprobs(start=2, chosen=[-1.0], probed=[-1.0])
        sample.record(SampleUpdate(weights={"version": name}, logprobs=[logprobs]))
        sample.output_ids.append(9)
    assert reply.whole()["metadata"] == {"weight_version": "old", "item_weight_versions": ["old", "new"]}
