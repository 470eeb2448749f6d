"""The promise of --enable-deterministic-inference, through HTTP: one request, asked in many ways."""

import random
from concurrent.futures import ThreadPoolExecutor, wait

from tests.support.agreement import SCORED
from tests.support.servers import eventually

FLAG = "--enable-deterministic-inference"
_KINDS = ("token_logprobs", "top_logprobs", "token_ids_logprobs")


class Probe:
    def __init__(self, server, vocabulary, length, count, *, routes, **fields):
        self.server, self._vocabulary, self._random = server, vocabulary, random.Random(0)
        self.prompt, self._count = self._tokens(length), count
        self._fields = {**SCORED, "token_ids_logprob": [5, 77], "return_routed_experts": routes, **fields}
        server.flush()
        self.alone = self._ask([])

    def check_in_every_way(self, sizes, neighbours, length):
        for size in sizes:
            self.check_in_a_batch(size)
        self.check_cached()
        self.check_preempted(neighbours, length)
        self.check_rescored()

    def check_in_a_batch(self, size):
        self.server.flush()
        self.check(self._ask([self._tokens(self._random.randint(1, 6)) for _ in range(size - 1)]))

    def check_in_a_full_batch(self, size):
        """Repeats until the worker is seen to run them all at once. The cache must hold two outputs for each."""

        def ran_together():
            self.server.flush()
            running = []
            with ThreadPoolExecutor(1) as pool:
                answer = pool.submit(self._ask, [self._tokens(3) for _ in range(size - 1)], their_count=2 * self._count)
                while not wait([answer], timeout=0.005).done:
                    running.append(self.server.engine()["running"])
            self.check(answer.result())
            return size in running

        eventually(ran_together)

    def check_cached(self):
        self.server.flush()
        for shared in (len(self.prompt) // 2, len(self.prompt)):
            self.server.generate(input_ids=self.prompt[:shared], sampling_params={"max_new_tokens": 1})
            answer = self._ask([], start=-1)
            assert answer["meta_info"]["cached_tokens"] > 0
            self.check(answer, scores_prompt=False)

    def check_preempted(self, neighbours, length):
        """The neighbours must fit in the cache with the probe at first, and outgrow it.

        Repeats until the probe is preempted, since on a busy machine they may fill the cache before it is admitted.
        """

        def was_preempted():
            self.server.flush()
            answer = self._ask([self._tokens(length) for _ in range(neighbours)], their_count=self._count)
            self.check(answer)
            return answer["meta_info"]["num_retractions"] > 0

        eventually(was_preempted)

    def check_rescored(self):
        self.server.flush()
        ids, decoded = self.prompt + self.alone["output_ids"], self.alone["meta_info"]
        fields = {"sampling_params": {"max_new_tokens": 0}, "logprob_start_len": 0, **self._fields}
        scored = self.server.generate(input_ids=ids, **fields)["meta_info"]
        for kind in _KINDS:
            assert scored[f"input_{kind}"] == decoded[f"input_{kind}"] + decoded[f"output_{kind}"]
        assert scored.get("routed_experts") == decoded.get("routed_experts")

    def _ask(self, others, start=0, their_count=None):
        """The probe comes last, so it is the first to be preempted. The others end at different steps."""
        sampling = {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.2, "ignore_eos": True}
        counts = [*(their_count or self._random.randint(4, self._count) for _ in others), self._count]
        *_, answer = self.server.generate(
            input_ids=[*others, self.prompt],
            sampling_params=[{**sampling, "max_new_tokens": count, "sampling_seed": 7} for count in counts],
            logprob_start_len=start,
            **self._fields,
        )
        return answer

    def check(self, answer, scores_prompt=True):
        assert answer["output_ids"] == self.alone["output_ids"]
        got, wanted = answer["meta_info"], self.alone["meta_info"]
        for field in [f"{side}_{kind}" for side in ["output", *["input"] * scores_prompt] for kind in _KINDS]:
            assert got[field] == wanted[field], field
        assert got.get("routed_experts") == wanted.get("routed_experts")

    def _tokens(self, count):
        return self._random.choices(range(self._vocabulary), k=count)
