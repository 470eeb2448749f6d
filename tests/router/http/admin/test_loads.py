from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import eventually
from trunkline import __version__


def test_the_loads_follow_a_running_request(server):
    eventually(server.is_idle)
    stream = server.stream(
        "/generate", input_ids=[5] * 100, sampling_params={"max_new_tokens": 3900, "ignore_eos": True}
    )
    next(stream)
    [load], [legacy] = server.http.get("/v1/loads").json()["loads"], server.http.get("/get_load").json()
    text = server.http.get("/v1/loads", params={"format": "prometheus"}).text
    stream.close()
    assert (load["dp_rank"], load["num_running_reqs"], load["num_waiting_reqs"]) == (0, 1, 0)
    assert load["num_total_tokens"] == load["num_used_tokens"] >= 100
    assert (
        load["max_total_num_tokens"]
        == load["memory"]["token_capacity"]
        == server.engine()["memory_usage"]["token_capacity"]
    )
    assert (legacy["num_reqs"], legacy["num_pending_tokens"]) == (1, 0) and legacy["num_tokens"] >= 100
    gauges = {family.name: family.samples[0].value for family in text_string_to_metric_families(text)}
    assert gauges["sglang_num_running_reqs"] == 1 and gauges["sglang_memory_weight_gb"] > 0
    eventually(lambda: server.http.get("/get_load").json()[0]["num_tokens"] == 0)


def test_the_query_selects_sections_ranks_and_models(server):
    def ask(**query):
        return server.http.get("/v1/loads", params=query)

    assert "memory" not in ask(include="core").json()["loads"][0]
    assert {"memory", "queues"} & ask(include="core, memory").json()["loads"][0].keys() == {"memory"}
    assert [len(ask(dp_rank=rank, model="tiny").json()["loads"]) for rank in (0, 1)] == [1, 0]
    assert (ask(include="everything").status_code, ask(model="absent").status_code) == (400, 404)


def test_version_and_ping(server):
    assert server.http.get("/version").json() == {"version": __version__}
    assert server.http.get("/ping").status_code == 200
