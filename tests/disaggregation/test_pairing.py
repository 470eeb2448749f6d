"""When state moves and when it does not, and what happens around a transfer that stands still."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.disaggregation.pairs import THRESHOLD, WITH_SECRET, assert_same, prompt_of, request, running_pair
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.servers import eventually
from trunkline.common.rpc.member_pb2 import GetLeaseRequest
from trunkline.common.rpc.member_pb2_grpc import MemberStub
from trunkline.common.rpc.rollouts_pb2 import WeightsTag
from trunkline.common.rpc.transfer_pb2 import PieceRequest, Prefix, PullInput, Span
from trunkline.common.rpc.transfer_pb2_grpc import TransferStub
from trunkline.common.token_ids import pack_ids

KV = "model.layers.0.self_attn.kv"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def shared_pair(checkpoint):
    with running_pair(checkpoint, "--enable-memory-saver", "--enable-memory-saver") as pair:
        yield pair


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    shared_pair.gate.is_open.set()
    shared_pair.assert_no_leak()


def transfers_for(pair, body):
    before, answer = pair.counts(), pair.router.generate(**body)
    return (pair.counts() - before).tolist(), answer


def computed_alone(pair, body):
    """Logprobs from the first token on leave nothing to take from a cache, or from another worker."""
    counts, answer = transfers_for(pair, body | {"logprob_start_len": 0})
    assert counts == [0, 0] and len(answer["meta_info"]["input_token_logprobs"]) == len(body["input_ids"])
    answer["meta_info"]["input_token_logprobs"] = []
    return answer


def assert_as_alone(pair, answer, body):
    answer["meta_info"]["input_token_logprobs"] = []
    assert_same(answer, computed_alone(pair, body))


@contextlib.contextmanager
def caught(pair, body):
    """The answer to come, while the request's transfer stands still halfway."""
    pair.gate.shut()
    with ThreadPoolExecutor() as pool:
        try:
            answer = pool.submit(pair.router.generate, **body)
            assert pair.gate.has_caught.wait(60)
            yield answer
        finally:
            pair.gate.is_open.set()


def test_only_more_uncached_tokens_than_the_threshold_are_worth_a_transfer(pair):
    assert transfers_for(pair, request(prompt_of(THRESHOLD, 1)))[0] == [0, 0]
    tokens, size = (pair.metric(f"trunkline:transferred_{unit}_total") for unit in ("tokens", "bytes"))
    prompt = prompt_of(THRESHOLD + 1)
    assert transfers_for(pair, request(prompt))[0] == [1, 0]
    assert pair.metric("trunkline:transferred_tokens_total") - tokens == 96
    # 3 layers of 2 heads of 32 float32 keys and values, and of 4 experts.
    assert pair.metric("trunkline:transferred_bytes_total") - size == 96 * 3 * (2 * 32 * 4 * 2 + 4)
    counts, answer = transfers_for(pair, request(prompt + prompt_of(THRESHOLD - 5, 2)))
    assert counts == [0, 0] and answer["meta_info"]["cached_tokens"] == 96
    assert transfers_for(pair, request(prompt) | {"cache_salt": "another tenant"})[0] == [1, 0]
    assert pair.metric("sglang:kv_transfer_latency_ms_count") == pair.counts()[0]


def test_the_samples_of_a_prompt_share_a_transfer(pair):
    counts, answers = transfers_for(pair, request(prompt_of(200), n=3, temperature=1))
    assert counts == [1, 0] and [answer["meta_info"]["cached_tokens"] for answer in answers] == [0, 192, 192]


def test_pieces_are_bounded_and_prompts_that_do_not_fit_together_take_turns(pair):
    bodies, before = [request(prompt_of(2500, seed), 4) for seed in range(3)], pair.counts()
    steps = pair.decode_worker_steps()
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda body: pair.router.generate(**body), bodies))
    assert (pair.counts() - before).tolist() == [3, 0] and pair.decode_worker_steps() - steps == 3 * 4
    assert 2**20 < max(size for _, size in pair.gate.pieces) < 2**21 + 100
    assert_as_alone(pair, answers[-1], bodies[-1])


def test_others_decode_while_a_transfer_stands_still_and_an_abort_ends_it(pair):
    before = pair.counts()
    with caught(pair, request(prompt_of(300)) | {"rid": "stuck"}) as answer:
        assert len(pair.router.generate(**request(prompt_of(20)))["output_ids"]) == 12
        assert pair.metric("sglang:num_decode_transfer_queue_reqs") == 1
        assert pair.metric("sglang:num_prefill_inflight_queue_reqs") == 1
        pair.router.http.post("/abort_request", json={"rid": "stuck"}).raise_for_status()
        assert answer.result()["meta_info"]["finish_reason"]["type"] == "abort"
        pair.assert_no_leak()
    assert (pair.counts() == before).all()


def test_state_from_before_a_weight_update_is_dropped(pair, checkpoint, tmp_path):
    body, before = request(prompt_of(300)), pair.counts()
    with caught(pair, body) as answer:
        other = write_checkpoint(tmp_path, "qwen3_moe", seed=1)
        assert pair.router.post("/update_weights_from_disk", model_path=str(other))["success"]
    assert_as_alone(pair, answer.result(), body)
    assert (pair.counts() - before).tolist() == [0, 1] and "the weights changed" in pair.decode.log
    counts, answer = transfers_for(pair, body := request(prompt_of(300, 1)))
    assert counts == [1, 0]
    assert_as_alone(pair, answer, body)
    assert pair.router.post("/update_weights_from_disk", model_path=str(checkpoint))["success"]


def test_releasing_the_caches_memory_ends_a_transfer(pair):
    body, before = request(prompt_of(300)), pair.counts()
    with caught(pair, body) as answer:
        pair.router.http.post("/release_memory_occupation", json={"tags": ["kv_cache"]}).raise_for_status()
        pair.gate.is_open.set()
        eventually(lambda: (pair.counts() - before).tolist() == [0, 1])
        pair.router.http.post("/resume_memory_occupation", json={"tags": ["kv_cache"]}).raise_for_status()
    assert_as_alone(pair, answer.result(), body)


@pytest.mark.parametrize(
    ("prefix", "rank", "span", "cause"),
    [
        ({"worker_id": "another"}, 0, {}, "another worker"),
        ({"weights": WeightsTag(id="other")}, 0, {}, "other weights"),
        ({"token_ids": pack_ids([VOCAB_SIZE] * 32)}, 0, {}, "outside the vocabulary"),
        ({"token_ids": pack_ids([5] * 33)}, 0, {}, "--page-size"),
        ({"token_ids": b""}, 0, {}, "empty"),
        ({}, 1, {}, "layout's ranks"),
        ({}, 0, {"entry": "weights"}, "its entries"),
        ({}, 0, {"first_page": 1}, "pages"),
        ({}, 0, {"pages": 0}, "pages"),
        ({}, 0, {"pages": 2**31}, "too large"),
        ({}, 0, {"first_share": 1}, "shares"),
    ],
)
def test_a_prefill_worker_refuses_what_it_does_not_hold(pair, prefix, rank, span, cause):
    lease = MemberStub(pair.gate.channel).GetLease(GetLeaseRequest(), metadata=WITH_SECRET)
    tag = WeightsTag(id=lease.worker.rollout.state.weights.id, version=lease.worker.model.weight_version)
    prefix = Prefix(**{"worker_id": lease.id, "weights": tag, "token_ids": pack_ids([5] * 32)} | prefix)
    piece = PieceRequest(rank=rank, spans=[Span(**{"entry": KV, "pages": 2, "shares": 2} | span)])
    inputs = [PullInput(prefix=prefix), PullInput(piece=piece)]
    with pytest.raises(grpc.RpcError) as refusal:
        list(TransferStub(pair.gate.channel).Pull(iter(inputs), metadata=WITH_SECRET))
    assert cause in refusal.value.details()


def test_a_pull_needs_the_secret(pair):
    with pytest.raises(grpc.RpcError) as refusal:
        list(TransferStub(pair.gate.channel).Pull(iter([PullInput()])))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "cause"),
    [
        ("--kv-cache-dtype bf16", "differs in dtype"),
        ("--page-size 8", "page_tokens"),
        ("--page-size 128", "--page-size"),
    ],
)
def test_workers_that_keep_state_differently_say_so(checkpoint, prefill, cause):
    with running_pair(checkpoint, prefill) as pair:
        counts, answer = transfers_for(pair, body := request(prompt_of(300)))
        assert counts == [0, 1] and cause in pair.decode.log
        assert_as_alone(pair, answer, body)
        pair.assert_no_leak()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["grpc", "nixl"])
def test_a_frozen_prefill_worker_is_given_up_and_used_again_once_it_thaws(checkpoint, transport):
    with running_pair(checkpoint, "", "--disaggregation-timeout 8", transport) as pair:
        with caught(pair, body := request(prompt_of(300))) as answer:
            pair.prefill.signal(signal.SIGSTOP)
        answer = answer.result()
        pair.prefill.signal(signal.SIGCONT)
        assert pair.counts().tolist() == [0, 1]
        assert_as_alone(pair, answer, body)
        pair.router.wait_for(pair.prefill)
        counts, answer = transfers_for(pair, body := request(prompt_of(300, 1)))
        assert counts == [1, 0]
        assert_as_alone(pair, answer, body)
        pair.assert_no_leak()


@pytest.mark.slow
def test_more_transfers_than_nixl_has_slots_for_wait_for_room(checkpoint):
    with running_pair(checkpoint, "", "--max-total-tokens 512", "nixl") as pair:
        bodies = [request(prompt_of(300, seed)) | {"priority": seed} for seed in range(12)]
        with ThreadPoolExecutor(12) as pool:
            answers = list(pool.map(lambda body: pair.router.generate(**body), bodies))
        assert pair.counts().tolist() == [12, 0]
        for answer, body in zip(answers, bodies, strict=True):
            assert_as_alone(pair, answer, body)
        pair.assert_no_leak()


@pytest.mark.slow
def test_prefill_workers_share_the_load_and_keep_their_prefixes_for_any_decode_worker(checkpoint):
    with running_pair(checkpoint) as pair:
        router = pair.router
        router.wait_for(pair.start("prefill"), other := pair.start("decode"))
        bodies = [request(prompt_of(400, seed)) for seed in range(6)]
        batch = bodies[0] | {"input_ids": [body["input_ids"] for body in bodies]}
        counts, answers = transfers_for(pair, batch)
        assert counts == [6, 0]

        def indexed():
            members = router.members().values()
            return [each["indexed_pages"] for each in members if each.get("disaggregation_mode") == "prefill"]

        eventually(lambda: indexed() == [3 * 24] * 2)
        gone = router.entry(other)["id"]
        other.kill()
        eventually(lambda: router.entry(other).get("state") != "serving")
        for body, answer in zip(bodies, answers, strict=True):
            if answer["meta_info"]["worker_id"] == gone:
                counts, again = transfers_for(pair, body)
                assert counts == [1, 0] and again["meta_info"]["cached_tokens"] == 368
                assert_same(again, answer)
        assert gone in {answer["meta_info"]["worker_id"] for answer in answers}
