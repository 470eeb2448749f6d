"""A fleet with one prefill and one decode worker, under TLS and a secret, and a gate on the way between the two."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.router.scripted import write_certificate
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.fleets import running_fleet
from tests.support.servers import eventually
from trunkline.common.rpc.transfer_pb2 import PullOutput
from trunkline.common.rpc.worker_pb2 import DescribeWorkerRequest
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub

THRESHOLD, SECRET, ADMIN_KEY = 100, "between-services", "admin"
WITH_SECRET = [("trunkline-secret", SECRET)]
_GATE_HOST = "127.0.0.2"
_FLAGS = "--enable-return-routed-experts --max-total-tokens 4096 --chunked-prefill-size 256 --max-running-requests 8"


class Gate(grpc.GenericRpcHandler):
    """Passes every call on to the prefill worker. While it is shut, a transfer stops before its second piece."""

    def __init__(self, port, certificate, key):
        self.is_open, self.has_caught = threading.Event(), threading.Event()
        self.is_open.set()
        self.pieces = []
        chain, key = Path(certificate).read_bytes(), Path(key).read_bytes()
        options = [("grpc.ssl_target_name_override", "trunkline"), ("grpc.enable_http_proxy", 0)]
        options += [("grpc.max_reconnect_backoff_ms", 200), ("grpc.initial_reconnect_backoff_ms", 100)]
        sizes = [("grpc.max_receive_message_length", -1), ("grpc.http2.max_ping_strikes", 0)]
        credentials = grpc.ssl_channel_credentials(chain, key, chain)
        self.connect = lambda port: grpc.secure_channel(f"127.0.0.1:{port}", credentials, options + sizes)
        self.channel = self.connect(port)
        self._server = grpc.server(ThreadPoolExecutor(64), [self], options=sizes)
        self.address = f"{_GATE_HOST}:{port}"
        self._server.add_secure_port(self.address, grpc.ssl_server_credentials([(key, chain)], chain, True))
        self._server.start()

    def shut(self):
        self.has_caught.clear()
        self.is_open.clear()

    def close(self):
        self.is_open.set()
        self._server.stop(None)
        self.channel.close()

    def service(self, details):
        def relay(requests, context):
            secret = [item for item in details.invocation_metadata if item.key == "trunkline-secret"]
            call, pieces = self.channel.stream_stream(details.method)(_until_lost(requests), metadata=secret), 0
            context.add_callback(call.cancel)
            try:
                for message in call:
                    if details.method.endswith("/Pull") and (output := PullOutput.FromString(message)).HasField(
                        "piece"
                    ):
                        self.pieces.append((output.piece.WhichOneof("kind"), len(message)))
                        if (pieces := pieces + 1) == 2 and not self.is_open.is_set():
                            self.has_caught.set()
                            self.is_open.wait()
                    yield message
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(relay)


def _until_lost(requests):
    with contextlib.suppress(grpc.RpcError):
        yield from requests


class Pair:
    def __init__(self, fleet, prefill_flags, decode_flags):
        certificate, key = write_certificate(fleet.model)
        self.fleet = fleet
        self._common = "--grpc-secret", SECRET, "--grpc-tls-cert", certificate, "--grpc-tls-key", key
        self._common += ("--skip-tokenizer-init",)
        self.prefill = self.start("prefill", "--advertise-host", _GATE_HOST, *prefill_flags)
        self.decode = self.start("decode", *decode_flags)
        self.gate = Gate(self.prefill.port, certificate, key)
        self.prefill.address = self.gate.address
        self.router = fleet.start(
            "router", *self._common, "--disaggregation-threshold", THRESHOLD, "--admin-api-key", ADMIN_KEY
        )
        self.router.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        self.detokenizer = fleet.start("detokenizer", *self._common)

    def start(self, mode, *flags):
        return self.fleet.start("worker", *self._common, "--disaggregation-mode", mode, *flags)

    def metric(self, name):
        families = text_string_to_metric_families(self.router.http.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def counts(self):
        """Of transfers: those completed, and those that failed."""
        return np.array([self.metric(f"trunkline:{kind}transfers_total") for kind in ("", "failed_")])

    def decode_worker_steps(self):
        with self.gate.connect(self.decode.port) as channel:
            description = WorkerStub(channel).Describe(DescribeWorkerRequest(), metadata=WITH_SECRET)
        return sum(engine.steps for engine in description.engines)

    def assert_no_leak(self):
        """With the caches flushed, every page of every worker that is left is free."""
        self.router.flush()

        def is_all_free():
            engines = self.router.http.get("/server_info").json()["internal_states"]
            return all(pool["free"] == pool["total"] for engine in engines for pool in engine["pools"])

        eventually(is_all_free, 10)


@contextlib.contextmanager
def running_pair(model, prefill_flags="", decode_flags="", transport="grpc"):
    flags = [*_FLAGS.split(), "--disaggregation-transfer-backend", transport]
    with pytest.MonkeyPatch.context() as patch:
        if transport == "nixl":
            pytest.importorskip("nixl")
            # Otherwise UCX would take shared memory, and no connection could break.
            patch.setenv("UCX_TLS", "tcp,cuda_copy" if "cuda" in decode_flags else "tcp")
            flags += ["--disaggregation-ib-device", "lo"]
        with running_fleet(model, *flags) as fleet:
            pair = Pair(fleet, prefill_flags.split(), decode_flags.split())
            with contextlib.closing(pair.gate):
                pair.router.wait_for(pair.prefill, pair.decode, pair.detokenizer)
                yield pair


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def request(prompt, count=12, **sampling):
    sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True} | sampling
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "return_routed_experts": True}


def assert_same(answer, expected):
    ours, theirs = answer["meta_info"], expected["meta_info"]
    assert answer["output_ids"] == expected["output_ids"]
    for key in ("routed_experts", "indexer_topk", "prompt_tokens", "completion_tokens"):
        assert ours.get(key) == theirs.get(key), key
    for key in ("input_token_logprobs", "output_token_logprobs"):
        values = ([logprob or 0 for logprob, *_ in meta.get(key, [])] for meta in (ours, theirs))
        np.testing.assert_allclose(*values, atol=1e-4)
