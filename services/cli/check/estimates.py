"""Estimates a layout's speed from the bytes that a rank reads, its FLOPs, and what it sends to other ranks.

The shares of peak speed and the time for each layer are fitted to one H200 (docs/performance.md). Those of the links
are assumed, since nothing has been timed across GPUs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trunkline.cli.bench.floors import ModelShape
from trunkline.cli.check.gpus import Gpu
from trunkline.common.models.report import RankSize
from trunkline.common.models.specs import ModelSpec, MoeSpec

LAYER_SECONDS = 21e-6  # Kernel launches and latencies, which do not shrink with the batch or with more ranks.
MEMORY_SHARE = 0.87
# By the bits of a weight: the share of the peak bandwidth at which weights are read, and of the bfloat16 peak FLOP/s.
WEIGHT_SHARES = {16: (MEMORY_SHARE, 0.48), 8: (MEMORY_SHARE, 0.68), 4: (0.6, 0.38)}
ATTENTION_SHARE = 0.4
LINK_SHARE = 0.7
STAGE_BUSY_SHARE = 0.95  # As in the scheduler's simulated pipeline.
LINK_SECONDS, NETWORK_SECONDS = 10e-6, 30e-6  # The latency of one collective.
_ACTIVATION_BYTES = 2


class Load(NamedTuple):
    """Requests in flight over all GPUs, each with this many tokens."""

    concurrency: int
    input_len: int
    output_len: int


class Speed(NamedTuple):
    lone_step_seconds: float  # A decode step for one request alone.
    running: int  # The requests that run at once. The rest of the load waits.
    step_seconds: float
    prefill_tokens_per_second: float
    output_tokens_per_second: float  # With the prompts' time counted.


@dataclass(frozen=True)
class Estimator:
    """One replica. In a pipeline, all stages are taken to be alike."""

    spec: ModelSpec
    shape: ModelShape
    rank: RankSize
    gpu: Gpu

    @property
    def stages(self) -> int:
        return self.rank.pp

    @property
    def _busy_share(self) -> float:
        return STAGE_BUSY_SHARE if self.stages > 1 else 1

    def speed(self, load: Load, replicas: int) -> Speed | None:
        """None if not even one request fits in the KV cache."""
        rank, length = self.rank, load.input_len + load.output_len
        if length > rank.max_sequence_length:
            return None
        room = min(rank.max_running, rank.cache_tokens // length) * rank.attn_dp
        running = min(load.concurrency, room * replicas)
        batch, context = -(-running // replicas), load.input_len + load.output_len / 2
        step = self.decode_seconds(batch, context)
        prefill = self.prefill_tokens_per_second(batch, load.input_len)
        seconds = load.output_len * step + batch * load.input_len / prefill
        lone = self.decode_seconds(1, context)
        return Speed(lone, running, step, prefill * replicas, running * load.output_len / seconds)

    def decode_seconds(self, batch: int, context: float) -> float:
        """From one token of a sequence to its next. The batch is split so that every stage has a part."""
        part = -(-batch // self.stages)
        groups = min(self.rank.attn_dp, part)
        sequences = -(-part // groups)
        return self.stages * self._stage_seconds(sequences, sequences, part, context) / self._busy_share

    def prefill_tokens_per_second(self, prompts: int, length: int) -> float:
        groups = min(self.rank.attn_dp, prompts)
        tokens = min(self.rank.chunk_tokens, -(-prompts // groups) * length)
        tokens = min(tokens, -(-prompts * length // (groups * self.stages))) if self.stages > 1 else tokens
        sequences = -(-tokens // length)
        return groups * tokens * self._busy_share / self._stage_seconds(sequences, tokens, groups * tokens, length / 2)

    def _stage_seconds(self, sequences: int, tokens: int, all_tokens: int, context: float) -> float:
        """`sequences` and `tokens` are the busiest attention group's, and `all_tokens` those of all groups."""
        shape, rank = self.shape, self.rank
        attn_tp = rank.tp // rank.attn_dp // rank.attn_cp
        tokens = -(-tokens // rank.attn_cp)
        sequences = min(sequences, tokens)
        share = attn_tp * self.stages
        dense = self._gemm_seconds(
            rank.dense_bytes,
            (tokens * shape.shared_weights + sequences * shape.head_weights) / share,
            rank.dense_bytes * share / (shape.shared_weights + shape.head_weights),
        )
        cache_bytes = sequences * (shape.cache_bytes(context) * rank.cache_scale / self.stages + 2 * rank.state_bytes)
        attention = max(
            cache_bytes / (MEMORY_SHARE * self.gpu.terabytes_per_second),
            2 * tokens * shape.attention_multiplications(context) / share / (ATTENTION_SHARE * self.gpu.teraflops),
        )
        layers = LAYER_SECONDS * len(self.spec.layers) / self.stages
        return layers + dense + attention / 1e12 + self._expert_seconds(all_tokens) + self._link_seconds(tokens)

    def _expert_seconds(self, tokens: int) -> float:
        """Tokens pick experts at random, and a step waits for the rank that most of them pick."""
        shape, rank = self.shape, self.rank
        if not shape.experts:
            return 0
        local, routes = shape.experts / rank.ep, tokens * shape.experts_per_token
        used = min(_busiest(shape.uniform_distinct_experts(tokens), rank.ep, shape.experts), local, routes)
        weights = shape.expert_weights / (rank.tp // rank.ep) / self.stages
        expert_bytes = rank.expert_bytes / local
        rows = min(_busiest(routes, rank.ep, math.inf), routes)
        return self._gemm_seconds(used * expert_bytes, rows * weights, expert_bytes / weights)

    def _gemm_seconds(self, weight_bytes: float, multiplications: float, bytes_per_weight: float) -> float:
        bits = min(WEIGHT_SHARES, key=lambda bits: abs(math.log(bits / 8 / bytes_per_weight)))
        memory_share, flops_share = WEIGHT_SHARES[bits]
        # Without FP8 tensor cores, weights are dequantised in registers, as 4-bit ones are.
        if bits == 8 and self.gpu.capability < (8, 9):
            flops_share = WEIGHT_SHARES[4][1]
        reading = weight_bytes / (memory_share * self.gpu.terabytes_per_second)
        # Reading and arithmetic overlap only in part, so a GEMM is slower than either where the two are close.
        return math.hypot(reading, 2 * multiplications / (flops_share * self.gpu.teraflops)) / 1e12

    def _link_seconds(self, tokens: int) -> float:
        """With DP attention, every group is padded to `tokens`, and the experts' ranks gather and scatter them all."""
        rank, size = self.rank, tokens * self.spec.hidden_size * _ACTIVATION_BYTES
        groups = rank.attn_dp * rank.attn_cp
        own = self._all_reduce_seconds(size, rank.tp // groups)
        gathered = self._all_reduce_seconds(size * groups, rank.tp, collectives=1 if groups == 1 else 2)
        layers = sum(own + (gathered if isinstance(mlp, MoeSpec) else own) for _, mlp in self.spec.layers)
        return layers / self.stages + self._activation_seconds(tokens)

    def _activation_seconds(self, tokens: int) -> float:
        """To send a step on to the next stage, over the slowest link that the pipeline has."""
        if self.stages == 1:
            return 0
        gpu, size = self.gpu, tokens * self.spec.stage_values * _ACTIVATION_BYTES
        if self.stages * self.rank.tp <= gpu.per_node:
            return LINK_SECONDS + size / (LINK_SHARE * gpu.link_gigabytes_per_second * 1e9)
        return NETWORK_SECONDS + size / (LINK_SHARE * gpu.network_gigabytes_per_second * 1e9)

    def _all_reduce_seconds(self, size: int, ranks: int, collectives: int = 1) -> float:
        """A ring within each node, and then one across the nodes for each GPU's share."""
        if ranks == 1:
            return 0
        gpu, local = self.gpu, min(ranks, self.gpu.per_node)
        nodes = -(-ranks // local)
        within = 2 * (local - 1) / local * size / gpu.link_gigabytes_per_second
        across = 2 * (nodes - 1) / nodes * size / local / gpu.network_gigabytes_per_second
        return collectives * (LINK_SECONDS if nodes == 1 else NETWORK_SECONDS) + (within + across) / LINK_SHARE / 1e9


def _busiest(picks: float, groups: int, choices: float) -> float:
    """The most picks that one of `groups` gets, if they are made at random and without repeats among `choices`."""
    mean = picks / groups
    variance = mean * (1 - 1 / groups) * max(1 - picks / choices, 0)
    return mean + math.sqrt(2 * variance * math.log(groups))
