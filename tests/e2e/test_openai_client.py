"""The official client, streamed and not."""

import pytest

from tests.support.checkpoints import EOS_TOKEN_ID
from tests.support.clients import openai_client

openai = pytest.importorskip("openai")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client so marks /v1/completions.

MESSAGES = [{"role": "user", "content": "Hello, 世界"}]


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server) as client:
        yield client


def only_bytes_of(server, text):
    """Settings under which the model writes random runs of this text's bytes, each of which is a token."""
    ids = server.generate(text=text, sampling_params={"max_new_tokens": 0}, return_prompt_token_ids=True)
    return {
        "logit_bias": {str(token): 10_000 for token in ids["prompt_token_ids"]},
        "temperature": 100,
        "model": "tiny",
    }


def test_models(client):
    [model] = client.models.list().data
    assert model.id == client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


@pytest.mark.parametrize(
    ("alphabet", "stop", "witness"),
    [("中", None, "中"), ("😟", None, "😟"), ("ab", "abba", "b"), ("中a", ["中a", "a中"], "a")],
)
def test_joined_deltas_equal_the_whole_text(server, client, alphabet, stop, witness):
    options = only_bytes_of(server, alphabet) | {"max_tokens": 24, "seed": 3, "n": 8, "stop": stop}

    whole = client.chat.completions.create(messages=MESSAGES, **options)
    texts, reasons = [""] * 8, [None] * 8
    for chunk in client.chat.completions.create(messages=MESSAGES, stream=True, **options):
        [choice] = chunk.choices
        assert reasons[choice.index] is None
        texts[choice.index] += choice.delta.content or ""
        reasons[choice.index] = choice.finish_reason
    assert texts == [choice.message.content for choice in whole.choices]
    assert reasons == [choice.finish_reason for choice in whole.choices]
    assert len(set(texts)) > 1 and witness in "".join(texts)
    assert ("stop" in reasons) == bool(stop)

    whole = client.completions.create(prompt="Hello", **options)
    texts = [""] * 8
    for chunk in client.completions.create(prompt="Hello", stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]


def test_a_stop_string_cuts_the_unstopped_text(server, client):
    options = only_bytes_of(server, "ab") | {"max_tokens": 100, "seed": 1, "prompt": "Hello"}
    text = client.completions.create(**options).choices[0].text
    stop = text[20:26]
    stopped = client.completions.create(stop=stop, **options)
    assert (stopped.choices[0].text, stopped.choices[0].matched_stop) == (text[: text.index(stop)], stop)
    assert stopped.usage.completion_tokens == text.index(stop) + len(stop)


def test_usage_counts_the_prompt_once_and_reports_cached_tokens(server, client):
    server.flush()
    options = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 5, "extra_body": {"ignore_eos": True}}
    cold = client.chat.completions.create(n=2, **options).usage
    *_, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    prompt_tokens = len("user\nHello, 世界\nassistant\n".encode()) + 3
    assert (cold.prompt_tokens, cold.completion_tokens, cold.total_tokens) == (prompt_tokens, 10, prompt_tokens + 10)
    assert (last.choices, last.usage.completion_tokens) == ([], 5)
    assert [usage.prompt_tokens_details.cached_tokens for usage in (cold, last.usage)] == [
        0,
        (prompt_tokens - 1) // 16 * 16,
    ]


def test_the_end_of_sequence_token_ends_a_reply_and_has_no_text(client):
    reply = client.chat.completions.create(
        model="tiny", messages=MESSAGES, logit_bias={str(EOS_TOKEN_ID): 100}, extra_body={"skip_special_tokens": False}
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")


def test_chat_logprobs_spell_the_text(server, client):
    options = only_bytes_of(server, "中a") | {"messages": MESSAGES, "max_tokens": 30, "seed": 1}
    options |= {"logprobs": True, "top_logprobs": 2}
    [choice] = client.chat.completions.create(**options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    assert all(entry.top_logprobs[0].logprob >= max(entry.logprob, entry.top_logprobs[1].logprob) for entry in entries)
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(stream=True, **options)]
    streamed = [entry.logprob for chunk in chunks if chunk for entry in chunk.content]
    assert streamed == pytest.approx([entry.logprob for entry in entries], abs=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_the_native_route_does(server, client, max_tokens):
    prompts = [[70, 71, 72, 73], [80, 81]]
    reply = client.completions.create(
        model="tiny", prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    )
    native = server.generate(
        input_ids=prompts, sampling_params={"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
    )
    for prompt, choice, expected in zip(prompts, reply.choices, native, strict=True):
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.text_offset) == len(prompt) + max_tokens
        assert choice.text.startswith("".join(scores.tokens[: len(prompt)]))
        expected = [value for value, _, _ in expected["meta_info"]["input_token_logprobs"]]
        assert scores.token_logprobs[: len(prompt)] == pytest.approx(expected, abs=1e-4)
        if max_tokens:
            assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())


def test_an_error_reaches_the_client_with_its_message(client):
    with pytest.raises(openai.BadRequestError, match="top_p is not valid: expected float <= 1"):
        client.chat.completions.create(model="tiny", messages=MESSAGES, top_p=2, stream=True)
