"""Real workers pull prefixes from each other's caches, and their answers match transformers in float32."""

import base64
import contextlib
import json
import re
import signal
import time

import grpc
import numpy as np
import pytest

from tests.disaggregation.pairs import SECRET, WITH_SECRET, prompt_of, request
from tests.support.conformance import assert_agrees, assert_indexers_agree
from tests.support.families import SMALL
from tests.support.fleets import running_fleet
from tests.support.reference import Reference
from tests.support.servers import eventually
from trunkline.common.fleet.store import prefixes_key
from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.common.rpc.transfer_pb2 import Prefix, PullInput
from trunkline.common.rpc.transfer_pb2_grpc import TransferStub
from trunkline.common.rpc.worker_pb2 import DescribeWorkerRequest
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub
from trunkline.common.token_ids import pack_ids

pytestmark = pytest.mark.slow

_COMMON = "--grpc-secret", SECRET, "--skip-tokenizer-init"
_FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --max-running-requests 4 --peer-cache always"
_PUBLISH_SECONDS = 1  # For a worker to publish its prefixes, and the router to read them.


class Peers:
    """Two workers that take requests in turn."""

    def __init__(self, fleet, reference, flags):
        self.fleet, self.reference = fleet, reference
        self.workers = [fleet.start("worker", *_COMMON, *each.split()) for each in flags]
        self.router = fleet.start("router", *_COMMON, "--load-balance-method", "round_robin")
        self.router.wait_for(*self.workers, fleet.start("detokenizer", *_COMMON))

    def ask(self, prompt, **fields):
        """Returns the worker that answered, and its hits by tier."""
        answer = self.router.generate(**request(prompt, 5), **fields)
        meta = answer["meta_info"]
        logprobs = [logprob for logprob, *_ in meta["output_token_logprobs"]]
        routes = np.frombuffer(base64.b64decode(meta["routed_experts"]), "<i4")
        assert_agrees(self.reference, prompt + answer["output_ids"], logprobs, routes)
        if fields.get("return_indexer_topk"):
            rows, start = base64.b64decode(meta["indexer_topk"]), fields.get("indexer_topk_start_len", 0)
            assert_indexers_agree(self.reference, prompt + answer["output_ids"], rows, start)
        ids = {self.router.entry(worker).get("id"): worker for worker in self.workers}
        return ids[meta["worker_id"]], meta["cached_tokens_details"]

    def cache(self, prompt, **fields):
        worker, details = self.ask(prompt, **fields)
        time.sleep(_PUBLISH_SECONDS)
        return worker, details

    def assert_no_leak(self):
        self.router.flush()
        engines = self.router.http.get("/server_info").json()["internal_states"]
        assert all(pool["free"] == pool["total"] for engine in engines for pool in engine["pools"])


@contextlib.contextmanager
def running_peers(folder, family, *flags):
    published, wide = SMALL[family].write(folder)
    with running_fleet(published, *_FLAGS.split()) as fleet:
        yield Peers(fleet, Reference(wide), flags)


def from_peer(tokens, device=0):
    return {"device": device, "host": 0, "storage": tokens, "storage_backend": "peer"}


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss", "deepseek_v4"])
def test_a_conversation_that_alternates_between_one_rank_and_two(tmp_path, family):
    indexer = " --enable-return-indexer-topk" * (family == "deepseek_v4")
    with running_peers(tmp_path, family, f"--tp-size 1{indexer}", f"--tp-size 2{indexer}") as peers:
        turns = [peers.cache(prompt_of(length)) for length in (257, 513, 769, 780)]

        assert [details for _, details in turns] == [None, from_peer(256), from_peer(256, 256), from_peer(256, 512)]
        metrics = peers.router.http.get("/metrics").text
        by_tier = dict(re.findall(r'cached_tokens_by_tier_total{.*tier="(\w+)"} (\d+)', metrics))
        assert by_tier == {"device": "768", "host": "0", "storage": "0", "peer": "768"}
        assert sum(map(int, re.findall(r"\ntrunkline:transfers_total{.*} (\d+)", metrics))) == 3
        assert turns[0][0] is turns[2][0] is not turns[1][0]
        for seed, start, expected in [(3, 256, from_peer(256)), (4, 0, None)] if indexer else []:  # Rows stay behind.
            peers.cache(prompt_of(257, seed))
            assert (
                peers.ask(prompt_of(300, seed), return_indexer_topk=True, indexer_topk_start_len=start)[1] == expected
            )
        peers.assert_no_leak()


def test_salts_guards_a_silent_peer_and_a_draining_one(tmp_path):
    with running_peers(tmp_path, "qwen3_moe", "--dp-size 2", "") as peers:
        holder, _ = peers.cache(prompt := prompt_of(305), cache_salt="a")
        assert peers.ask(prompt, cache_salt="b")[1] is None
        assert_guards(holder, prompt)
        for seed in (1, 2):  # One of these comes from the second replica.
            while peers.cache(prompt := prompt_of(305, seed))[0] is not peers.workers[0]:
                seed += 2
            assert peers.ask(prompt) == (peers.workers[1], from_peer(304))

        holder, _ = peers.cache(prompt := prompt_of(305, 10))
        holder.signal(signal.SIGSTOP)
        other, details = peers.ask(prompt)
        holder.signal(signal.SIGCONT)
        assert details is None and "it was silent" in other.log
        peers.router.wait_for(holder)
        peers.assert_no_leak()

        holder, _ = peers.cache(prompt := prompt_of(305, 11))
        peers.ask([5])
        with peers.router.http.stream("POST", "/generate", json=request([5], 4000) | {"stream": True}) as keeping_busy:
            lines = keeping_busy.iter_lines()
            assert json.loads(next(lines)[6:])["meta_info"]["worker_id"] == peers.router.entry(holder)["id"]
            holder.process.terminate()
            peers.router.wait_for(holder, state="draining")
            other, details = peers.ask(prompt)
        assert other is not holder and details == from_peer(304)


def test_a_pull_from_a_peers_host_tier_and_routing_to_a_disk_that_an_earlier_worker_wrote(tmp_path):
    small = "--max-total-tokens 512 --hicache-ratio 8"
    with_disk = f"{small} --hicache-storage-backend file --hicache-storage-dir {tmp_path / 'disk'}"
    with running_peers(tmp_path, "qwen3_next", with_disk, f"{small} --tp-size 2") as peers:
        prompts = [prompt_of(305, seed) for seed in range(5)]
        holders = [peers.cache(prompt)[0] for prompt in prompts]
        assert peers.ask(prompts[0]) == (holders[1], from_peer(304)) and holders[0] is not holders[1]
        assert peers.ask(prompts[1]) == (holders[0], from_peer(304))

        (old := peers.workers[0]).process.terminate()
        old.process.wait()
        peers.workers[0] = new = peers.fleet.start("worker", *_COMMON, *with_disk.split())
        peers.router = peers.fleet.start("router", *_COMMON)
        peers.router.wait_for(*peers.workers)
        prompt, feed = prompts[2 + holders[2:].index(old)], prefixes_key(peers.router.entry(new)["id"])
        last_page = page_hashes(root_hash(""), pack_ids(prompt), 16)[-1][:8]
        eventually(lambda: any(last_page in each[b"disk_added"] for _, each in peers.fleet.redis.client.xrange(feed)))
        time.sleep(_PUBLISH_SECONDS)
        assert peers.ask(prompt) == (new, {"device": 0, "host": 0, "storage": 304, "storage_backend": "file"})


def assert_guards(worker, prompt):
    with grpc.insecure_channel(worker.address) as channel:
        own = WorkerStub(channel).Describe(DescribeWorkerRequest(), metadata=WITH_SECRET)
        fields = {"worker_id": own.worker_id, "weights": {"version": "default"}, "token_ids": pack_ids(prompt)}
        fields |= {"cache_salt": "1:a", "peer_cache_key": own.peer_cache_key}

        def pull(metadata=WITH_SECRET, **changes):
            return list(
                TransferStub(channel).Pull(iter([PullInput(prefix=Prefix(**fields | changes))]), metadata=metadata)
            )

        assert pull()[-1].HasField("computed")
        for changes, cause in [
            ({"metadata": []}, "UNAUTHENTICATED"),
            ({"peer_cache_key": "another model's"}, "shares no cache"),
            ({"peer_cache_key": ""}, "not a prefill worker"),
            ({"weights": {"id": "updated", "version": "default"}}, "other weights"),
            ({"cache_salt": "1:c"}, "no longer has"),
            ({"token_ids": pack_ids([5])}, "no longer has"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                pull(**changes)
