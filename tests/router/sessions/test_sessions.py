import time

import pytest

GREEDY = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}


def open_session(server, **fields):
    return server.post("/open_session", capacity_of_str_len=1000, **fields)


def turn(server, session, ids, **params):
    """A turn's id, whole prompt and output."""
    reply = server.generate(
        input_ids=ids, sampling_params=GREEDY, session_params={"id": session, **params}, return_prompt_token_ids=True
    )
    return reply["meta_info"]["id"], reply["prompt_token_ids"], reply["output_ids"]


def refusal(server, session, body=None, **params):
    body = {"input_ids": [5], "session_params": {"id": session, **params}, **(body or {})}
    response = server.http.post("/generate", json=body)
    assert response.status_code == 400
    return response.text


def test_turns_continue_branch_and_cut(server):
    session = open_session(server)
    first, prompt, output = turn(server, session, [5, 6, 7])
    second, prompt_2, output_2 = turn(server, session, [8], rid=first)
    assert (prompt, prompt_2) == ([5, 6, 7], [5, 6, 7, *output, 8])
    assert output_2 == server.generate(input_ids=prompt_2, sampling_params=GREEDY)["output_ids"]
    assert turn(server, session, [], rid=second)[1] == prompt_2 + output_2
    assert turn(server, session, [9])[1] == [9]
    assert turn(server, session, [9], rid=second, drop_previous_output=True)[1] == [*prompt_2, 9]
    assert turn(server, session, [9], rid=first, offset=-18)[1] == [5, 6, 7, *output[:2], 9]
    cut, prompt_3, output_3 = turn(server, session, [9], rid=second, offset=2)
    assert prompt_3 == [5, 6, 9] and turn(server, session, [4], rid=cut)[1] == [*prompt_3, *output_3, 4]


def test_a_streaming_session_continues_its_last_turn_one_at_a_time(server):
    session = open_session(server, streaming=True)
    _, prompt, output = turn(server, session, [5])
    endless = {"max_new_tokens": 4000, "ignore_eos": True}
    chunks = server.stream("/generate", text="a", rid="long", sampling_params=endless, session_params={"id": session})
    assert next(chunks)["meta_info"]["cached_tokens"] == 16
    assert "another request" in refusal(server, session)
    server.http.post("/abort_request", json={"rid": "long"})
    list(chunks)
    assert turn(server, session, [6], offset=-1)[1] == [*prompt, *output[:-1], 6]
    assert "offset" in refusal(server, session, offset=1)
    assert "drop_previous_output" in refusal(server, session, drop_previous_output=True)
    assert "n of 1" in refusal(server, session, {"sampling_params": {"n": 2}})


def test_refusals(server):
    session = open_session(server, session_id="mine 会话")
    first, _, _ = turn(server, session, [5])
    assert server.http.post("/open_session", json={"session_id": session}).status_code == 400
    assert "session_params.rid" in refusal(server, session, rid="unknown")
    assert "session_params.replace" in refusal(server, session, replace=True)
    assert "earlier turn" in refusal(server, session, {"rid": first})
    assert "is empty" in refusal(server, session, {"input_ids": []})
    assert "context length" in refusal(server, session, {"input_ids": [5] * 4090}, rid=first)
    assert server.http.post("/close_session", json={"session_id": session}).content == b""
    assert "no open session" in refusal(server, session)


@pytest.mark.parametrize("timeout", [0, -1, "soon", 1e300])
def test_a_bad_timeout(server, timeout):
    assert "timeout is not valid" in server.http.post("/open_session", json={"timeout": timeout}).text


def test_an_idle_session_is_closed(server):
    session = open_session(server, timeout=0.1)
    time.sleep(0.3)
    assert "no open session" in refusal(server, session)
