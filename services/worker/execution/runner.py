"""Runs one step: eagerly, or by replaying graphs."""

import bisect
import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.worker.execution.cache import DeviceCache
from trunkline.worker.execution.graphs import Graph, GraphPool
from trunkline.worker.execution.inputs import StepInputs, spans_of, token_count
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.execution.sampler import Sampler
from trunkline.worker.execution.scoring import PendingScores, Run
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE
from trunkline.worker.kernels.transfer import download, upload
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Limits
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.state import PagedState, Pool
from trunkline.worker.step import Chunk, LogprobSettings, StepPlan


class _DecodeGraphs(NamedTuple):
    """Two graphs, so that work which only sampling needs can overlap the forward pass."""

    forward: Graph
    sample: Graph
    batch: Batch


class _MixedGraph(NamedTuple):
    forward: Graph
    batch: Batch
    hidden: Tensor


def _bucket(sizes: list[int], tokens: int) -> int | None:
    return sizes[bisect.bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else None


class Runner:
    def __init__(
        self, model: Decoder, sampler: Sampler, pools: list[Pool], limits: Limits, routes_entry: PagedState | None
    ) -> None:
        self._device = device = sampler.next_input.device
        self._model, self._sampler, self._routes_entry = model, sampler, routes_entry
        self._padding_slot = limits.sequences
        self._cache = DeviceCache(pools, limits.sequences + 1, limits.context_length, device)
        self._inputs = StepInputs(limits.step_tokens, self._padding_slot, sampler.next_input)
        self._logits = torch.empty(limits.logit_rows, model.vocabulary.size, device=device)
        self._tokens = torch.zeros(limits.sequences, dtype=torch.int32, device=device)
        self._expert_layers = [moe.layer for moe in model.expert_layers]
        top_k = max((moe.shape.top_k for moe in model.expert_layers), default=0)
        rows = -(-limits.step_tokens // 8) * 8  # Keeps every layer's part aligned alike.
        self._routes = torch.zeros(model.layer_count, rows, top_k, dtype=EXPERT_ID_DTYPE, device=device)
        self._logprobs: dict[int, LogprobSettings] = {}
        self._decode_graphs: dict[int, _DecodeGraphs] = {}
        self._mixed_graphs: dict[int, _MixedGraph] = {}
        self._decode_sizes: list[int] = []
        self._mixed_sizes: list[int] = []

    def submit(self, plan: StepPlan) -> PendingStep:
        for admission in plan.admissions:
            self._logprobs.pop(admission.slot, None)
            if admission.logprobs:
                self._logprobs[admission.slot] = admission.logprobs
        self._sampler.admit(plan.admissions)
        self._cache.write_page_tables(plan.page_writes)
        self._cache.copy_pages(plan.page_copies)

        tokens, chunk_scores = token_count(plan), []
        if not plan.chunks and (size := _bucket(self._decode_sizes, tokens)):
            self._inputs.write(plan, size)
            graphs = self._decode_graphs[size]
            graphs.forward.replay(graphs.batch)
            graphs.sample.replay(graphs.batch)
        else:
            batch, hidden = self._forward(plan, tokens)
            chunk_scores = self._score_chunks(plan, hidden)
            self._sample(plan, batch, hidden)

        sampled = plan.decode_slots + [chunk.slot for chunk in plan.chunks if chunk.samples]
        counted_layers = [] if plan.chunks else self._expert_layers
        pending = PendingStep(
            tokens=download(self._tokens[: len(sampled)]),
            sample_scores=self._score_samples(sampled),
            chunk_scores=chunk_scores,
            routes=download(self._routes[:, :tokens].contiguous()) if self._routes_entry or counted_layers else None,
            routes_entry=self._routes_entry,
            counted_layers=counted_layers,
        )
        if self._device.type == "cuda":
            pending.ended = torch.cuda.current_stream().record_event()
        return pending

    def capture(self, decode_sizes: list[int], mixed_sizes: list[int]) -> None:
        """Largest first, so that the smaller graphs fit in its memory. Each runs once eagerly, to load its kernels."""
        pool = GraphPool()
        with pool.capturing():
            for size in reversed(mixed_sizes):
                self._forward(StepPlan(chunks=[Chunk(self._padding_slot, 0, [0], samples=False)]), size)
                with (graph := Graph(pool)):
                    batch = self._batch(StepPlan(), size)
                    hidden = self._model(dataclasses.replace(batch, graph_break=graph.cut))
                self._mixed_graphs[size] = _MixedGraph(graph, batch, hidden)
            for size in reversed(decode_sizes):
                plan = StepPlan(decode_slots=[self._padding_slot] * size)
                self._sampler.next_input[self._padding_slot] = 0
                self._sample(plan, *self._forward(plan, size))
                with (forward := Graph(pool)):
                    batch = self._batch(plan, size)
                    logits = self._model.vocabulary.logits(self._model(batch), self._logits[:size])
                with (sample := Graph(pool)):
                    self._sampler(logits, batch.slots, batch.positions, self._tokens[:size])
                self._decode_graphs[size] = _DecodeGraphs(forward, sample, batch)
        self._decode_sizes, self._mixed_sizes = decode_sizes, mixed_sizes

    def _batch(self, plan: StepPlan, size: int) -> Batch:
        columns = self._inputs.read(size)
        return Batch(*columns, len(plan.decode_slots), spans_of(plan), self._cache.state, self._routes[:, :size])

    def _forward(self, plan: StepPlan, tokens: int) -> tuple[Batch, Tensor]:
        size = _bucket(self._mixed_sizes, tokens)
        self._inputs.write(plan, size or tokens)
        if size is None:
            batch = self._batch(plan, tokens)
            return batch, self._model(batch)
        graph, captured, hidden = self._mixed_graphs[size]
        batch = dataclasses.replace(captured, decodes=len(plan.decode_slots), spans=spans_of(plan))
        graph.replay(batch)
        return batch, hidden

    def _sample(self, plan: StepPlan, batch: Batch, hidden: Tensor) -> None:
        rows, end = list(range(batch.decodes)), batch.decodes
        for chunk in plan.chunks:
            end += len(chunk.token_ids)
            if chunk.samples:
                rows.append(end - 1)
        if rows:
            index = upload(rows, torch.int64, self._device)
            logits = self._model.vocabulary.logits(hidden[index], self._logits[: len(rows)])
            self._sampler(logits, batch.slots[index], batch.positions[index], self._tokens[: len(rows)])

    def _score_samples(self, slots: list[int]) -> list[PendingScores]:
        rows = [row for row, slot in enumerate(slots) if slot in self._logprobs]
        if not rows:
            return []
        index = upload(rows, torch.int64, self._device)
        runs = [Run(slots[row], 1, self._logprobs[slots[row]]) for row in rows]
        return [PendingScores(self._logits[index], self._tokens[index], runs)]

    def _score_chunks(self, plan: StepPlan, hidden: Tensor) -> list[PendingScores]:
        """In slices, because a whole chunk's logits would take gigabytes."""
        scores, first = [], len(plan.decode_slots)
        for chunk in plan.chunks:
            for done in range(0, len(chunk.score_ids), len(self._logits)):
                targets = upload(chunk.score_ids[done : done + len(self._logits)], torch.int64, self._device)
                rows = hidden[first + chunk.score_offset + done :][: len(targets)]
                logits = self._model.vocabulary.logits(rows, self._logits[: len(targets)])
                scores.append(PendingScores(logits, targets, [Run(chunk.slot, len(rows), self._logprobs[chunk.slot])]))
            first += len(chunk.token_ids)
        return scores
