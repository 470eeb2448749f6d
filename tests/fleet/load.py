"""32 streams that between them use all that a failover must carry over."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from tests.support.servers import eventually

STREAMS = 32


def request(index, new_tokens):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": index % 2, "sampling_seed": index}
    if index % 3 == 0:
        sampling |= {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2}
    return {
        "text": f"Stream {index} says 你好" + "!" * index,
        "sampling_params": sampling,
        "return_logprob": index % 4 < 2,
        "logprob_start_len": 0 if index % 8 < 4 else -1,
        "top_logprobs_num": 2,
        "return_routed_experts": index % 5 < 2,
    }


@dataclass
class Stream:
    chunks: list = field(default_factory=list)
    arrivals: list = field(default_factory=list)

    def read(self, router, body):
        for chunk in router.stream("/generate", **body):
            self.chunks.append(chunk)
            self.arrivals.append(time.monotonic())

    def joined(self, key):
        """The router must run with --incremental-streaming-output."""
        return [item for chunk in self.chunks for item in (chunk | chunk["meta_info"]).get(key, ())]

    @property
    def workers(self):
        return list(dict.fromkeys(chunk["meta_info"]["worker_id"] for chunk in self.chunks))

    @property
    def longest_pause(self):
        return max(np.diff(self.arrivals))

    def assert_equals(self, other):
        ours, theirs = self.chunks[-1]["meta_info"], other.chunks[-1]["meta_info"]
        for key in ("finish_reason", "prompt_tokens", "completion_tokens", "routed_experts", "routed_experts_shape"):
            assert ours.get(key) == theirs.get(key), key
        for key in ("output_ids", "text"):
            assert self.joined(key) == other.joined(key), key
        for key in (f"{side}_{kind}_logprobs" for side in ("input", "output") for kind in ("token", "top")):
            ours, theirs = (_numbers(stream.joined(key)) for stream in (self, other))
            np.testing.assert_allclose(ours, theirs, atol=1e-4, err_msg=key)


def _numbers(nested):
    return [number for item in nested or () for number in (_numbers(item) if isinstance(item, list) else [item or 0])]


def run(router, bodies, disturb=lambda: None):
    """Calls `disturb` when every stream is under way."""
    streams = [Stream() for _ in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        readers = [pool.submit(stream.read, router, body) for stream, body in zip(streams, bodies, strict=True)]
        eventually(lambda: all(len(stream.chunks) > 3 for stream in streams) or any(each.done() for each in readers))
        disturb()
        for reader in readers:
            reader.result()
    return streams


def with_stop_strings(bodies, streams):
    """Gives some of the requests a long stop string, which is being matched for most of their time."""
    bodies = json.loads(json.dumps(bodies))
    for body, stream in list(zip(bodies, streams, strict=True))[::7]:
        body["sampling_params"]["stop"] = "".join(stream.joined("text"))[8:-8]
    return bodies
