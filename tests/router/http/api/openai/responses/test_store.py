"""Stored responses, through two routers that share a real Redis, and through one without Redis."""

import time

import pytest

from tests.agents.scripted_model import scripted_model
from tests.support.clients import openai_client
from tests.support.servers import eventually
from trunkline.router.errors import RequestError
from trunkline.router.http.api.openai.responses.store import StoredItems
from trunkline.router.requests import limits

openai = pytest.importorskip("openai")

BUDGET = ("--max-stored-responses-mib", "1")
KEYS = "trunkline:1:response:*"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted_model(tmp_path_factory.mktemp("stored"), "qwen3_5_think", *BUDGET) as model:
        model.fleet.start("router", *BUDGET).wait_for(*model.fleet.services[1:4])
        yield model


@pytest.fixture(scope="module")
def fleet(model):
    return model.fleet


@pytest.fixture(scope="module")
def routers(fleet):
    first, second = fleet.alive("router")[:2]
    with openai_client(first) as one, openai_client(second) as other:
        yield one.responses, other.responses


def create(responses, text, **options):
    return responses.create(model="m", input=text, **options)


def reference(item):
    return {"type": "item_reference", "id": item.id}


def test_a_conversation_goes_on_through_any_router(routers, model):
    one, other = routers
    model.will_say("Hm.\n</think>\n\n<tool_call>\n<function=clock>\n</function>\n</tool_call>", "Ah.</think>Noon.")
    first = create(one, "Time?", instructions="Old rules.", tools=[{"type": "function", "name": "clock"}])
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "12:00"}
    with other.stream(model="m", previous_response_id=first.id, input=[result]) as stream:
        second = stream.get_final_response()
    assert (second.output_text, second.previous_response_id, second.store) == ("Noon.", first.id, True)
    assert "Hm." in model.last_prompt() and "Old rules." not in model.last_prompt()

    def prompt(responses, **options):
        responses.create(model="m", instructions="New rules.", **options)
        return model.last_prompt()

    opening, question = {"role": "user", "content": "Time?"}, {"role": "user", "content": "So?"}
    expected = prompt(one, input=[opening, *first.output, result, *one.retrieve(second.id).output, question])
    assert all(text in expected for text in ("Time?", "<function=clock>", "12:00", "Noon.", "So?"))
    untyped = [{"id": item.id} for item in second.output]
    assert prompt(other, input=[opening, *map(reference, first.output), result, *untyped, question]) == expected
    one.delete(first.id)  # Later responses do not depend on it.
    assert prompt(one, previous_response_id=second.id, input="So?") == expected


def test_a_response_is_read_and_deleted_through_any_router(routers, fleet):
    one, other = routers
    response = create(one, "Secret, 世界", metadata={"k": "v"})
    assert other.retrieve(response.id) == response
    other.delete(response.id)
    assert not fleet.redis.client.keys(f"*{response.id}*")
    for use in (one.retrieve, one.delete, lambda _: one.create(model="m", input=[reference(response.output[0])])):
        with pytest.raises(openai.NotFoundError):
            use(response.id)
    with pytest.raises(openai.BadRequestError) as caught:
        create(one, "Hi", previous_response_id=response.id)
    assert caught.value.code == "previous_response_not_found"


@pytest.mark.parametrize("options", [{"store": False}, {"extra_body": {"rid": "a" * 32}}])
def test_nothing_is_kept_with_store_false_or_under_an_id_that_the_client_chose(routers, fleet, options):
    before = set(fleet.redis.client.keys(KEYS))
    assert create(routers[0], "Hi", **options).store is False
    assert set(fleet.redis.client.keys(KEYS)) == before


def test_a_stored_response_gets_a_random_id_whatever_the_rid(routers):
    ids = {create(routers[0], "Hi", store=True, extra_body={"rid": "mine"}).id for _ in range(2)}
    assert len(ids) == 2 and all(len(id) == 32 and routers[1].retrieve(id).id == id for id in ids)


@pytest.mark.parametrize("id", [None, 7, "", "msg_x_0", "msg_{}_2", "msg_{}_" + "9" * 5000, "{}:output"])
def test_a_bad_reference_is_named(routers, id):
    id = id.format(create(routers[0], "Hi").id) if isinstance(id, str) else id
    with pytest.raises(openai.NotFoundError, match=r"input\[1\]\.id names"):
        routers[0].create(model="m", input=[{"role": "user", "content": "Hi"}, {"type": "item_reference", "id": id}])


def test_a_newer_format_is_refused_and_left_alone(routers, fleet):
    response = create(routers[0], "Hi")
    key = KEYS.replace("*", response.id)
    assert fleet.redis.client.hget(key, "version") == b"1"
    fleet.redis.client.hset(key, "version", 3)
    with pytest.raises(openai.ConflictError, match="newer format"):
        routers[1].retrieve(response.id)
    assert fleet.redis.client.hget(key, "response")


def test_the_budget_evicts_unused_responses_and_never_sessions(routers, fleet):
    one, other = routers
    fleet.services[0].post("/open_session", session_id="kept")
    unused, used = create(one, "Unused"), create(one, "Used")
    for _ in range(12):
        create(other, "Hi", metadata={"padding": "x" * 100_000})
        one.create(model="m", input=[reference(used.output[0]), {"role": "user", "content": "So?"}], store=False)
    with pytest.raises(openai.NotFoundError):
        one.retrieve(unused.id)
    client = fleet.redis.client
    assert 2**19 < sum(len(value) for key in client.keys(KEYS) for value in client.hvals(key)) <= 2**20
    fleet.services[0].generate(text="Hi", session_params={"id": "kept"})

    too_large = {"metadata": {"padding": "x" * 200_000}}
    assert create(one, "Hi", **too_large).store is False
    with pytest.raises(openai.BadRequestError, match="--max-stored-responses-mib"):
        create(one, "Hi", store=True, **too_large)


def test_a_response_expires(routers, fleet):
    brief = fleet.start("router", "--stored-response-timeout", "0.5")
    brief.wait_for(*fleet.services[1:4])
    started, name = time.monotonic(), brief.post("/v1/responses", input="Hi")["id"]
    eventually(lambda: not fleet.redis.client.keys(f"*{name}*"), 10)
    assert time.monotonic() - started >= 0.5
    assert brief.http.get(f"/v1/responses/{name}").status_code == 404


def test_without_redis_only_a_request_that_needs_storage_fails(routers, fleet, model):
    model.will_say("</think>Hi")
    fleet.redis.stop()
    try:
        response = create(routers[0], "Hi")
        assert (response.output_text, response.store) == ("Hi", False)
        with pytest.raises(openai.InternalServerError, match="Redis does not answer"):
            create(routers[0], "Hi", store=True)
        assert list(create(routers[0], "Hi", store=True, stream=True))[-1].type == "response.failed"
    finally:
        fleet.redis.start()


def test_a_single_server_stores_in_memory(server):
    options = {"max_output_tokens": 1, "logit_bias": {"70": 100}}
    first = server.post("/v1/responses", input="One", **options)
    second = server.post("/v1/responses", input="Two", previous_response_id=first["id"], **options)
    whole = [{"role": "user", "content": "One"}, *first["output"], {"role": "user", "content": "Two"}]
    assert second["usage"]["input_tokens"] == server.post("/v1/responses/input_tokens", input=whole)["input_tokens"]
    assert server.http.get(f"/v1/responses/{first['id']}").json() == first


def test_a_conversation_cannot_outgrow_the_limits_of_a_body_turn_by_turn():
    item = b'{"role":"user","content":"Hi","extra":[%b[]]}' % (b"[]," * (limits.JSON_NODES // 2))
    stored = StoredItems({b"input": b"[%b,%b]" % (item, item), b"response": b'{"output":[]}'}, {}, {})
    with pytest.raises(RequestError, match=f"previous_response_id has more than the limit of {limits.JSON_NODES}"):
        stored.resolve([])
