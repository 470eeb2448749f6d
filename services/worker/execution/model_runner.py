"""Runs one step: eagerly, or by replaying CUDA graphs."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common.captures import ROUTED_EXPERTS, CaptureSpec
from trunkline.worker.execution.captures import CaptureBuffer, Routes
from trunkline.worker.execution.graphs import Graph, GraphPool, bucket_of
from trunkline.worker.execution.inputs import StepInputs, spans_of, token_count
from trunkline.worker.execution.kv_cache import KVCache
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.execution.sampling.logprobs import LogitRows, PendingLogprobs
from trunkline.worker.execution.sampling.sampler import Sampler
from trunkline.worker.execution.shared_prefixes import StepPrefixes
from trunkline.worker.kernels.host_copy import download, record_downloads, upload
from trunkline.worker.kernels.ops.entry_buffer import SELECTED
from trunkline.worker.kernels.ops.shared_prefixes import PrefixJobs
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Limits
from trunkline.worker.layers.lora import LoraScope
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.parallel.communicator import Communicator
from trunkline.worker.step import Chunk, LogprobSettings, StepPlan, TokenMasks


class _DecodeGraphs(NamedTuple):
    """Two graphs, so that work which only sampling needs can overlap the forward pass."""

    forward: Graph
    sample: Graph
    batch: Batch


class _MixedGraph(NamedTuple):
    forward: Graph
    batch: Batch
    hidden: Tensor


class Unsampled(NamedTuple):
    """A step whose forward pass is queued, and which has not sampled yet."""

    plan: StepPlan
    batch: Batch
    sampling: _DecodeGraphs | tuple[Tensor, Tensor]  # Graphs, or the slots and positions of the rows of logits.
    prompt_logprobs: list[PendingLogprobs]


def sampled_rows(plan: StepPlan) -> list[int]:
    rows, end = list(range(len(plan.decode_slots))), len(plan.decode_slots)
    for chunk in plan.chunks:
        end += len(chunk.token_ids)
        if chunk.samples:
            rows.append(end - 1)
    return rows


class ModelRunner:
    """`plans` has a plan for each attention group. All are padded to one size, so that their collectives match."""

    def __init__(
        self,
        model: Decoder,
        sampler: Sampler,
        captures: dict[str, CaptureSpec],
        cache: KVCache,
        limits: Limits,
        communicator: Communicator,
    ) -> None:
        self._device = device = sampler.next_input.device
        self._model, self._sampler, self._cache, self._limits = model, sampler, cache, limits
        self._communicator, self._padding_slot = communicator, limits.sequences
        self._group, self._groups = communicator.rank_info.attention_group, communicator.rank_info.layout.attn_dp
        routed_groups = range(self._groups) if communicator.routes_all_groups else range(self._group, self._group + 1)
        self._routes = Routes(model, captures.get(ROUTED_EXPERTS), routed_groups, self._group, limits.step_tokens)
        self._experts = max((moe.spec.experts for moe in model.expert_layers), default=0)
        self._captures = {
            name: CaptureBuffer(spec, limits, device) for name, spec in captures.items() if name != ROUTED_EXPERTS
        }
        self._inputs = StepInputs(limits.step_tokens, self._padding_slot, sampler.next_input)
        self._logits = torch.empty(limits.logit_rows, model.embed_head.size, device=device)
        self._tokens = torch.zeros(limits.logit_rows, dtype=torch.int32, device=device)
        self._logprobs: dict[int, LogprobSettings] = {}
        self._prefixes = StepPrefixes(model.builder, cache)
        self._shared: PrefixJobs | None = None  # The prefixes that the step's decodes share.
        # Steps that share prefixes have graphs of their own, so the others launch nothing more.
        self._decode_graphs: dict[tuple[int, PrefixJobs | None, LoraScope], _DecodeGraphs] = {}
        self._mixed_graphs: dict[tuple[int, LoraScope], _MixedGraph] = {}
        self._lora = model.builder.lora
        self._decode_sizes: list[int] = []
        self._mixed_sizes: list[int] = []

    def forward(self, plans: list[StepPlan]) -> None:
        self._prepare(plans[self._group])
        self._shared = self._prefixes.follow(plans)
        self._forward(plans)

    def _forward(self, plans: list[StepPlan]) -> None:
        # A step in which only the vision tower has work runs one token of padding.
        plan, tokens = plans[self._group], max(1, *map(token_count, plans))
        if not any(other.chunks for other in plans) and (size := bucket_of(self._decode_sizes, tokens)):
            self._write(plans, size)
            graphs = self._decode_graphs[size, self._shared, self._lora.scope]
            graphs.forward.replay(graphs.batch)
            self._step = Unsampled(plan, graphs.batch, graphs, [])
        else:
            batch, hidden = self._run_model(plans, tokens)
            prompt_logprobs = self._prompt_logprobs(plan, hidden)
            self._step = Unsampled(plan, batch, self._sampled_logits(plan, batch, hidden), prompt_logprobs)

    def sample(self, masks: TokenMasks | None) -> PendingStep:
        plan, batch, sampling, prompt_logprobs = self._step
        sampled = plan.decode_slots + [chunk.slot for chunk in plan.chunks if chunk.samples]
        if masks:
            self._sampler.write_masks(masks)
        if isinstance(sampling, _DecodeGraphs):
            sampling.sample.replay(sampling.batch)
        else:
            self._sample_eagerly(*sampling)
        logprobs = self._sample_logprobs(sampled), prompt_logprobs
        return self._download(plan, batch, token_count(plan), len(sampled), logprobs)

    def capture(self, decode_sizes: list[int], mixed_sizes: list[int]) -> None:
        """Largest first, so that the smaller graphs fit in its memory. Each runs once eagerly, to load its kernels."""
        pool, groups = GraphPool(), self._groups
        norm = self._model.add_norm
        results = torch.empty(max(mixed_sizes, default=0), norm.dim, dtype=norm.dtype, device=self._device)
        with pool.capturing():
            for size in self._lora.in_each_scope(reversed(mixed_sizes)):
                self._run_model([StepPlan(chunks=[Chunk(self._padding_slot, 0, [0], samples=False)])] * groups, size)
                torch.cuda.empty_cache()  # The pool may need what the eager run took.
                with (graph := Graph(pool)):
                    batch = self._batch(StepPlan(), size)
                    # Copied, or each graph would keep an output tensor of its own.
                    hidden = results[:size].copy_(self._model(dataclasses.replace(batch, graph_break=graph.cut)))
                self._mixed_graphs[size, self._lora.scope] = _MixedGraph(graph, batch, hidden)
            for size in self._lora.in_each_scope(reversed(decode_sizes)):
                for shared in [self._prefixes.jobs, None] if self._prefixes.jobs and size > 1 else [None]:
                    self._shared = shared
                    self._decode_graphs[size, shared, self._lora.scope] = self._capture_decode(pool, size)
        self._decode_sizes, self._mixed_sizes = decode_sizes, mixed_sizes

    def _capture_decode(self, pool: GraphPool, size: int) -> _DecodeGraphs:
        plan = StepPlan(decode_slots=[self._padding_slot] * size)
        self._sampler.next_input[self._padding_slot] = 0
        self._forward([plan] * self._groups)
        self.sample(None)
        with (forward := Graph(pool)):
            batch = self._batch(plan, size)
            logits = self._model.embed_head.logits(self._model(batch), self._logits[:size])
        with (sample := Graph(pool)):
            self._sample_decodes(logits, batch)
        # A copy has no memo, so the next graph can reuse the memory of attention's partial outputs.
        return _DecodeGraphs(forward, sample, dataclasses.replace(batch))

    def _sample_decodes(self, logits: Tensor, batch: Batch) -> None:
        """The second graph of a step that only decodes."""
        self._sampler(logits, batch.slots, batch.positions, self._tokens[: len(logits)])

    def _sample_eagerly(self, slots: Tensor, positions: Tensor) -> None:
        if rows := len(slots):
            self._sampler(self._logits[:rows], slots, positions, self._tokens[:rows])

    def _prepare(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._logprobs.pop(admission.slot, None)
            if admission.logprobs:
                self._logprobs[admission.slot] = admission.logprobs
        self._sampler.admit(plan.admissions)
        self._cache.write_page_tables(plan.page_writes)
        self._cache.copy_pages(plan.page_copies)

    def _download(
        self,
        plan: StepPlan,
        batch: Batch,
        tokens: int,
        samples: int,
        logprobs: tuple[list[PendingLogprobs], list[PendingLogprobs]],
        draft_outcomes: Tensor | None = None,
    ) -> PendingStep:
        routes, failure = self._routes, self._communicator.failure
        counted_layers = routes.layers if plan.decode_slots and not plan.chunks else []
        return PendingStep(
            download(self._tokens[:samples]),
            *logprobs,
            routes=routes.download(len(batch.slots), tokens) if routes.spec or counted_layers else None,
            routes_spec=routes.spec,
            counted_layers=counted_layers,
            experts=self._experts,
            captured={name: buffer.download(tokens) for name, buffer in self._captures.items()},
            captured_tokens=plan.captured_tokens,
            draft_outcomes=None if draft_outcomes is None else download(draft_outcomes),
            lost_peer=None if failure is None else download(failure),
            buffer_counts=download(buffer.counters[SELECTED:]) if (buffer := self._cache.buffer) else None,
            ended=record_downloads(self._device),
        )

    def _write(self, plans: list[StepPlan], size: int) -> None:
        plan = plans[self._group]
        self._inputs.write(plan, size)
        for name, buffer in self._captures.items():
            buffer.write(plan.captured_tokens.get(name, []))
        self._routes.write(plans, size)

    def _batch(self, plan: StepPlan, size: int) -> Batch:
        columns = (*self._inputs.read(size), *self._routes.read(size))
        captures = {name: buffer.read(size) for name, buffer in self._captures.items()}
        decodes, state = len(plan.decode_slots), self._cache.state
        return Batch(*columns, decodes, spans_of(plan), state, captures=captures, prefixes=self._shared)

    def _run_model(self, plans: list[StepPlan], tokens: int, drafts: int = 0) -> tuple[Batch, Tensor]:
        plan, size = plans[self._group], bucket_of(self._mixed_sizes, tokens)
        self._write(plans, size or tokens)
        if size is None:
            batch = self._batch(plan, tokens)
            batch.drafts = drafts
            return batch, self._model(batch)
        graph, captured, hidden = self._mixed_graphs[size, self._lora.scope]
        batch = dataclasses.replace(
            captured, decodes=len(plan.decode_slots), spans=spans_of(plan), drafts=drafts, prefixes=self._shared
        )
        graph.replay(batch)
        return batch, hidden

    def _sampled_logits(self, plan: StepPlan, batch: Batch, hidden: Tensor) -> tuple[Tensor, Tensor]:
        rows = sampled_rows(plan)
        index = upload(rows, torch.int64, self._device)
        if rows:
            self._model.embed_head.logits(hidden[index], self._logits[: len(rows)])
        return batch.slots[index], batch.positions[index]

    def _sample_logprobs(self, slots: list[int], first_row: int = 0) -> list[PendingLogprobs]:
        rows = [row for row, slot in enumerate(slots) if slot in self._logprobs]
        if not rows:
            return []
        index = upload([first_row + row for row in rows], torch.int64, self._device)
        spans = [LogitRows(slots[row], 1, self._logprobs[slots[row]]) for row in rows]
        logits, tokens = self._logits[index], self._tokens[index]
        if as_sampled := {row: span.slot for row, span in enumerate(spans) if span.settings.as_sampled}:
            self._sampler.process_logits(logits, tokens, as_sampled, self._limits.deterministic)
        return [PendingLogprobs(logits, tokens, spans, self._limits.deterministic)]

    def _prompt_logprobs(self, plan: StepPlan, hidden: Tensor) -> list[PendingLogprobs]:
        """Prompt logprobs. They are computed in slices, because a whole chunk's logits would take gigabytes."""
        logprobs, first = [], len(plan.decode_slots)
        for chunk in plan.chunks:
            for done in range(0, len(chunk.logprob_ids), len(self._logits)):
                targets = upload(chunk.logprob_ids[done : done + len(self._logits)], torch.int64, self._device)
                rows = hidden[first + chunk.logprob_offset + done :][: len(targets)]
                logits = self._model.embed_head.logits(rows, self._logits[: len(targets)])
                span = LogitRows(chunk.slot, len(rows), self._logprobs[chunk.slot].for_prompt())
                logprobs.append(PendingLogprobs(logits, targets, [span], self._limits.deterministic))
            first += len(chunk.token_ids)
        return logprobs
