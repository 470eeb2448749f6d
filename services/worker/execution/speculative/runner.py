"""The model runner for speculative decoding.

A speculative step decodes 1 + drafts positions at once: each sequence's last token, then its drafts. They are then
sampled in turn, and a draft is accepted only if it equals the token sampled before it. So the output is that of plain
steps. KV cache entries of rejected drafts lie past the sequence's end, and are overwritten before anything reads them.

A step with prompt chunks drafts too. It runs as any mixed step does, with every draft position as one more decode.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from trunkline.worker.execution.graphs import Graph, GraphPool, bucket_of
from trunkline.worker.execution.inputs import token_count
from trunkline.worker.execution.model_runner import ModelRunner, Unsampled, sampled_rows
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.execution.sampling.logprobs import PendingLogprobs
from trunkline.worker.execution.speculative import drafters
from trunkline.worker.execution.speculative.drafters import NO_DRAFT, DraftPositions, RouteModes
from trunkline.worker.kernels.host_copy import staged, upload
from trunkline.worker.kernels.ops.moe import PADDING
from trunkline.worker.layers.batch import Batch, Work
from trunkline.worker.layers.lora import LoraScope
from trunkline.worker.layers.side_stream import side_by_side
from trunkline.worker.step import Drafts, StepPlan, TokenMasks

_REJECTED = -2  # Replaces a draft that its grammar forbids. No sampled token equals it.


class _Graphs(NamedTuple):
    verify: Graph
    accept: Graph
    batch: Batch
    outcomes: Tensor


class _Unverified(NamedTuple):
    plan: StepPlan
    batch: Batch
    graphs: _Graphs | None
    is_mixed: bool = False  # If so, `ModelRunner._step` has the plan with a decode for each draft position.


class _Proposal(NamedTuple):
    """A speculative step's decodes: each sequence's last token, then each one's first draft, and so on."""

    slots: Tensor
    token_ids: Tensor
    positions: Tensor


class DraftingRunner(ModelRunner):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        limits = self._limits
        self._drafter = drafters.make_drafter(self._model, self._cache, self._sampler.next_input[:, 0])
        self._route_modes = RouteModes(self._model.builder)
        # For each draft position of each sequence: its slot, whether it may run, and if so its offset.
        self._wanted = self._tokens.new_zeros(limits.drafting_sequences, 1 + limits.drafts, 3)
        self._padding = self._tokens.new_full((), self._padding_slot)
        self._wanted_written: list[tuple[int, int]] = []
        self._drafting_graphs: dict[tuple[int, int, LoraScope], _Graphs] = {}  # The numbers: sequences and drafts.
        self._drafting_sizes: list[int] = []
        self._drafts_beside_chunks = self._communicator.rank_info.layout.pp == 1
        self._proposal: _Proposal | None = None  # For the mixed step that is being written.
        self._drafting: _Unverified | None = None
        self._masks: TokenMasks | None = None
        self._pending_logprobs: list[PendingLogprobs] = []

    def forward(self, plans: list[StepPlan]) -> None:
        plan, sequences = plans[self._group], max(len(each.decode_slots) for each in plans)
        self._drafter.admit(plan.admissions)
        is_mixed = any(each.chunks for each in plans)
        fits = sequences <= self._limits.drafting_sequences and (self._drafts_beside_chunks or not is_mixed)
        if not (fits and any(each.drafts for each in plans)):
            self._drafting = None
            super().forward(plans)
            return
        self._prepare(plan)
        self._prefixes.follow(plans)
        size = bucket_of(self._drafting_sizes, sequences) or sequences
        most = max(count for each in plans for count in each.drafts)
        count = next(count for count in self._limits.draft_counts if count >= most)
        self._write_wanted(plan, size)
        if is_mixed:
            self._drafting = _Unverified(plan, self._verify_beside_chunks(plans, size, count), None, is_mixed=True)
            return
        captured = _captured_rows(plan, size, self._width(count))
        for name, buffer in self._captures.items():
            buffer.write(captured.get(name, []))
        if graphs := self._drafting_graphs.get((size, count, self._lora.scope)):
            graphs.verify.replay(graphs.batch)
        self._drafting = _Unverified(plan, graphs.batch if graphs else self._verify(size, count), graphs)

    def drafts(self) -> Drafts:
        if not self._drafting:
            return {}
        batch, drafts = self._drafting.batch, defaultdict(list)
        rows = torch.stack([batch.slots, batch.token_ids], dim=1)[batch.decodes // (1 + batch.drafts) : batch.decodes]
        for slot, token in rows.tolist():
            drafts[slot].append(token)
        return {slot: tokens for slot, tokens in drafts.items() if slot != self._padding_slot}

    def sample(self, masks: TokenMasks | None) -> PendingStep:
        if not self._drafting:
            return super().sample(masks)
        plan, batch, graphs, is_mixed = self._drafting
        if masks:
            self._sampler.write_masks(masks)
        self._masks, self._pending_logprobs = masks, []
        samples = batch.decodes + (self._sample_chunks() if is_mixed else 0)
        if graphs:
            graphs.accept.replay(batch)
        outcomes = graphs.outcomes if graphs else self._accept(batch, lambda work: work(batch))
        tokens = token_count(self._step.plan) if is_mixed else batch.decodes
        logprobs = self._pending_logprobs, self._step.prompt_logprobs if is_mixed else []
        return self._download(plan, batch, tokens, samples, logprobs, outcomes)

    def capture_drafting(self, sizes: list[int]) -> None:
        pool, graphs = GraphPool(), {}
        with pool.capturing():
            shapes = itertools.product(reversed(sizes), reversed(self._limits.draft_counts))
            for size, count in self._lora.in_each_scope(shapes):
                self.forward([StepPlan(decode_slots=[self._padding_slot] * size, drafts=[count] * size)] * self._groups)
                self.sample(None)
                with (verify := Graph(pool)):
                    batch = self._verify(size, count)
                with (accept := Graph(pool)):
                    outcomes = self._accept(batch, accept.cut)
                # A copy has no memo, so the next graph can reuse the memory of attention's partial outputs.
                graphs[size, count, self._lora.scope] = _Graphs(verify, accept, dataclasses.replace(batch), outcomes)
        self._drafting_graphs, self._drafting_sizes = graphs, sizes

    def _sample_decodes(self, logits: Tensor, batch: Batch) -> None:
        """The drafter sees the step within the graph, so that a step without drafts launches nothing eagerly."""
        super()._sample_decodes(logits, batch)
        rows = slice(len(logits))
        self._drafter.observe(batch, self._tokens[rows].clamp(min=0), rows, rows)

    def _sample_eagerly(self, slots: Tensor, positions: Tensor) -> None:
        super()._sample_eagerly(slots, positions)
        self._observe(self._step.plan, self._step.batch)

    def _write_wanted(self, plan: StepPlan, size: int) -> None:
        wanted = [*itertools.zip_longest(plan.decode_slots, plan.drafts, fillvalue=0)]
        wanted += [(self._padding_slot, 0)] * (size - len(wanted))
        if wanted != self._wanted_written:
            (slots, counts), offsets = np.array(wanted).T[..., None], np.arange(1 + self._limits.drafts)
            runs = (offsets <= counts) & (slots != self._padding_slot)
            table = np.stack([np.where(runs, slots, self._padding_slot), runs, offsets * runs], axis=-1)
            self._wanted[:size].copy_(staged(table, torch.int32, self._device), non_blocking=True)
            self._wanted_written = wanted

    def _width(self, count: int) -> int:
        """The draft positions of a step. A recurrent layer's kernel takes a fixed number, so the rest are padding."""
        return self._limits.drafts if self._model.builder.recurrent_drafts else count

    def _propose(self, size: int, count: int) -> _Proposal:
        slots, runs, offsets = self._wanted[:size, : 1 + self._width(count)].permute(2, 1, 0).contiguous()
        last_tokens, last_positions = self._sampler.next_input.index_select(0, slots[0]).T
        positions = torch.addcmul(offsets, last_positions, runs)
        drafts = self._drafter.propose(DraftPositions(slots[: 1 + count], positions[: 1 + count]))
        tokens = torch.cat([last_tokens[None], drafts, *[last_tokens[None]] * (len(slots) - 1 - count)])
        slots, positions = (
            each.flatten() for each in DraftPositions(slots, positions).only(tokens != NO_DRAFT, self._padding)
        )
        return _Proposal(slots, tokens.flatten().clamp(min=0), positions)

    def _verify(self, size: int, count: int) -> Batch:
        """Proposes drafts, and computes the logits of every draft position."""
        slots, token_ids, positions = self._propose(size, count)
        modes, routes = self._route_modes(slots), self._routes.read(len(slots))[1]
        batch = Batch(token_ids, positions, slots, modes, routes, len(slots), [], self._cache.state)
        batch.drafts = self._width(count)
        batch.captures = {name: buffer.read(len(slots)) for name, buffer in self._captures.items()}
        self._model.embed_head.logits(self._model(batch), self._logits[: len(slots)])
        return batch

    def _verify_beside_chunks(self, plans: list[StepPlan], size: int, count: int) -> Batch:
        """The same, and the logits of the chunks that sample."""
        self._proposal, self._shared, width = self._propose(size, count), None, self._width(count)
        decodes = [self._padding_slot] * len(self._proposal.slots)
        plans = [
            replace(each, decode_slots=decodes, captured_tokens=_captured_rows(each, size, width)) for each in plans
        ]
        plan = plans[self._group]
        batch, hidden = self._run_model(plans, max(map(token_count, plans)), width)
        prompt_logprobs = self._prompt_logprobs(plan, hidden)
        self._step = Unsampled(plan, batch, self._sampled_logits(plan, batch, hidden), prompt_logprobs)
        return batch

    def _write(self, plans: list[StepPlan], size: int) -> None:
        super()._write(plans, size)
        proposal, self._proposal = self._proposal, None
        if proposal:
            self._inputs.overwrite(size, *proposal)
            self._routes.skip(self._route_modes(self._inputs.slots(size)) == PADDING)

    def _sample_chunks(self) -> int:
        """Returns how many sample. Their logits follow those of the draft positions."""
        plan, batch, sampling, _ = self._step
        if slots := [chunk.slot for chunk in plan.chunks if chunk.samples]:
            rows = slice(batch.decodes, batch.decodes + len(slots))
            # Copies, since Triton compiles again for a pointer that is aligned differently.
            own_slots, positions = (each[rows].clone() for each in cast(tuple[Tensor, Tensor], sampling))
            self._sampler(self._logits[rows], own_slots, positions, self._tokens[rows])
            self._pending_logprobs += self._sample_logprobs(slots, rows.start)
        return len(slots)

    def _accept(self, batch: Batch, on_host: Callable[[Work], None]) -> Tensor:
        """Returns, by draft position and sequence, whether a token ran and whether it was accepted."""
        size = batch.decodes // (1 + batch.drafts)
        slots, positions, drafted, sampled = (
            each[: batch.decodes].view(-1, size)
            for each in (batch.slots, batch.positions, batch.token_ids, self._tokens)
        )
        outcomes = (slots != self._padding).repeat(2, 1, 1)
        ran, accepted = outcomes
        for number, logits in enumerate(self._logits[: batch.decodes].split(size)):
            own = slots[0]
            if number:
                torch.logical_and(accepted[number - 1], sampled[number - 1] == drafted[number], out=accepted[number])
                own = torch.where(accepted[number], slots[number], self._padding)
            self._sampler(logits, own, positions[number], sampled[number])
            on_host(functools.partial(self._end_position, number, size))
        accepted &= ran

        def commit() -> None:
            while batch.commits:
                batch.commits.pop()(accepted.sum(0))

        side_by_side(accepted.flatten(), lambda: self._observe_accepted(batch, accepted), commit)
        return outcomes

    def _observe_accepted(self, batch: Batch, accepted: Tensor) -> None:
        size, verified = accepted.shape[1], slice(batch.decodes)
        kept = DraftPositions(batch.slots[verified], batch.positions[verified]).only(accepted.flatten(), self._padding)
        latest = torch.arange(size, device=self._device).add_(accepted[1:].sum(0), alpha=size)
        known = dataclasses.replace(batch, slots=kept.slots, positions=kept.positions)
        if self._drafting and self._drafting.is_mixed:
            known.slots = torch.cat([known.slots, batch.slots[batch.decodes :]])
            known.positions = torch.cat([known.positions, batch.positions[batch.decodes :]])
            self._observe(self._step.plan, known, latest)
        else:
            self._drafter.observe(known, self._tokens[verified].clamp(min=0), verified, latest)

    def _end_position(self, number: int, size: int, batch: Batch) -> None:
        """Computes a draft position's logprobs while its penalties and masks are in place, and sets the next masks."""
        assert self._drafting
        slots = self._drafting.plan.decode_slots
        self._pending_logprobs += self._sample_logprobs(slots, number * size)
        if not self._masks or number == batch.drafts:
            return
        refused = set(self._masks.slots)
        for masks in self._masks.after_drafts[number : number + 1]:
            self._sampler.write_masks(masks)
            refused -= set(masks.slots)
        rows = [(number + 1) * size + index for index, slot in enumerate(slots) if slot in refused]
        batch.token_ids.index_fill_(0, upload(rows, torch.int64, self._device), _REJECTED)

    def _observe(self, plan: StepPlan, batch: Batch, latest: Tensor | None = None) -> None:
        """Shows the drafter a step that ran from a plan. If it drafted, `latest` is each decode's last accepted row."""
        following = batch.token_ids.roll(-1)
        if plan.chunks:
            ends = [*itertools.accumulate((len(c.token_ids) for c in plan.chunks), initial=len(plan.decode_slots) - 1)]
            places, tokens = upload([ends[1:], [chunk.next_token for chunk in plan.chunks]], torch.int32, self._device)
            following[places] = tokens
        rows = upload(sampled_rows(plan), torch.int64, self._device)
        following[rows] = self._tokens[: len(rows)].clamp(min=0)
        latest = rows if latest is None else torch.cat([latest, rows[batch.decodes :]])
        self._drafter.observe(batch, following, rows, latest)


def _captured_rows(plan: StepPlan, size: int, width: int) -> dict[str, list[int]]:
    """`plan.captured_tokens`, once its decodes are padded to `size` and have `width` draft positions."""
    decodes, verified = len(plan.decode_slots), size * (1 + width)
    return {
        name: [
            row
            for token in tokens
            for row in (range(token, verified, size) if token < decodes else [token - decodes + verified])
        ]
        for name, tokens in plan.captured_tokens.items()
    }
