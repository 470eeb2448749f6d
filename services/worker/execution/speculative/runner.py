"""The model runner for speculative decoding.

A speculative step decodes 1 + drafts positions at once: each sequence's last token, then its drafts. They are then
sampled in turn, and a draft is accepted only if it equals the token sampled before it. So the output is that of plain
steps. KV cache entries of rejected drafts lie past the sequence's end, and are overwritten before anything reads them.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.worker.execution.graphs import Graph, GraphPool, bucket_of
from trunkline.worker.execution.model_runner import ModelRunner, sampled_rows
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.execution.sampling.logprobs import PendingLogprobs
from trunkline.worker.execution.speculative import drafters
from trunkline.worker.execution.speculative.drafters import NO_DRAFT, DraftPositions, route_modes
from trunkline.worker.kernels.host_copy import staged, upload
from trunkline.worker.layers.batch import Batch, Work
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


class DraftingRunner(ModelRunner):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        limits = self._limits
        self._drafter = drafters.make_drafter(self._model, self._cache)
        self._draft_offsets = torch.arange(1 + limits.drafts, dtype=torch.int32, device=self._device)[:, None]
        self._wanted = self._tokens.new_zeros(limits.drafting_sequences, 2)  # Each sequence's slot and draft count.
        self._wanted_written: list[tuple[int, int]] = []
        self._drafting_graphs: dict[int, _Graphs] = {}
        self._drafting: _Unverified | None = None
        self._masks: TokenMasks | None = None
        self._pending_logprobs: list[PendingLogprobs] = []

    def forward(self, plans: list[StepPlan]) -> None:
        plan, sequences = plans[self._group], max(len(each.decode_slots) for each in plans)
        self._drafter.admit(plan.admissions)
        fits = sequences <= self._limits.drafting_sequences and not any(each.chunks for each in plans)
        if not (fits and any(each.drafts for each in plans)):
            self._drafting = None
            super().forward(plans)
            return
        self._prepare(plan)
        self._prefixes.follow(plans)
        size = bucket_of(sorted(self._drafting_graphs), sequences) or sequences
        self._write_wanted(plan, size)
        offsets = range(1 + self._limits.drafts)
        for name, buffer in self._captures.items():
            buffer.write([offset * size + row for row in plan.captured_tokens.get(name, ()) for offset in offsets])
        if graphs := self._drafting_graphs.get(size):
            graphs.verify.replay(graphs.batch)
        self._drafting = _Unverified(plan, graphs.batch if graphs else self._verify(size), graphs)

    def drafts(self) -> Drafts:
        if not self._drafting:
            return {}
        batch, drafts = self._drafting.batch, defaultdict(list)
        rows = torch.stack([batch.slots, batch.token_ids], dim=1)[batch.decodes // (1 + batch.drafts) :]
        for slot, token in rows.tolist():
            drafts[slot].append(token)
        return {slot: tokens for slot, tokens in drafts.items() if slot != self._padding_slot}

    def sample(self, masks: TokenMasks | None) -> PendingStep:
        if not self._drafting:
            pending = super().sample(masks)
            self._observe_plain_step()
            return pending
        plan, batch, graphs = self._drafting
        if masks:
            self._sampler.write_masks(masks)
        self._masks, self._pending_logprobs = masks, []
        if graphs:
            graphs.accept.replay(batch)
        outcomes = graphs.outcomes if graphs else self._accept(batch, lambda work: work(batch))
        return self._download(plan, batch, batch.decodes, batch.decodes, (self._pending_logprobs, []), outcomes)

    def capture_drafting(self, sizes: list[int]) -> None:
        pool, graphs = GraphPool(), {}
        with pool.capturing():
            for size in reversed(sizes):
                self.forward([StepPlan(decode_slots=[self._padding_slot] * size, drafts=[0] * size)] * self._groups)
                self.sample(None)
                with (verify := Graph(pool)):
                    batch = self._verify(size)
                with (accept := Graph(pool)):
                    outcomes = self._accept(batch, accept.cut)
                graphs[size] = _Graphs(verify, accept, batch, outcomes)
        self._drafting_graphs = graphs

    def _write_wanted(self, plan: StepPlan, size: int) -> None:
        wanted = [*itertools.zip_longest(plan.decode_slots, plan.drafts, fillvalue=0)]
        wanted += [(self._padding_slot, 0)] * (size - len(wanted))
        if wanted != self._wanted_written:
            self._wanted[:size].copy_(staged(wanted, torch.int32, self._device), non_blocking=True)
            self._wanted_written = wanted

    def _verify(self, size: int) -> Batch:
        """Proposes drafts, and computes the logits of every draft position."""
        padding, numbers = self._padding_slot, self._draft_offsets
        slots, counts = self._wanted[:size].T
        last_tokens, positions = self._sampler.next_input[slots].T
        inputs = DraftPositions(slots.repeat(len(numbers), 1), positions + numbers)
        inputs = inputs.only((numbers <= counts) & (slots != padding), padding)
        tokens = torch.cat([last_tokens[None], self._drafter.propose(inputs)])
        slots, positions = (each.flatten() for each in inputs.only(tokens != NO_DRAFT, padding))
        modes, routes = route_modes(slots, padding, self._communicator), self._routes.read(len(slots))[1]
        batch = Batch(tokens.flatten().clamp(min=0), positions, slots, modes, routes, len(slots), [], self._cache.state)
        batch.drafts = self._limits.drafts
        batch.captures = {name: buffer.read(len(slots)) for name, buffer in self._captures.items()}
        self._model.embed_head.logits(self._model(batch), self._logits[: len(slots)])
        return batch

    def _accept(self, batch: Batch, on_host: Callable[[Work], None]) -> Tensor:
        """Returns, by draft position and sequence, whether a token ran and whether it was accepted."""
        padding, size = self._padding_slot, batch.decodes // (1 + batch.drafts)
        tried = DraftPositions(batch.slots.view(-1, size), batch.positions.view(-1, size))
        sampled, accepted = self._tokens[: batch.decodes].view(-1, size), tried.slots != padding
        for number, logits in enumerate(self._logits[: batch.decodes].split(size)):
            if number:
                accepted[number] &= accepted[number - 1] & (
                    sampled[number - 1] == batch.token_ids.view(-1, size)[number]
                )
            slots = tried.slots[number].masked_fill(~accepted[number], padding)
            self._sampler(logits, slots, tried.positions[number], sampled[number])
            on_host(functools.partial(self._end_position, number, size))
        kept, counts = tried.only(accepted, padding), accepted.sum(0)
        while batch.commits:
            batch.commits.pop()(counts)
        rows = torch.arange(batch.decodes, device=self._device)
        latest = (counts - 1).clamp(min=0) * size + rows[:size]
        known = dataclasses.replace(batch, slots=kept.slots.flatten(), positions=kept.positions.flatten())
        self._drafter.observe(known, sampled.flatten().clamp(min=0), rows, latest)
        return torch.stack([tried.slots != padding, accepted])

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

    def _observe_plain_step(self) -> None:
        plan, batch = self._step.plan, self._step.batch
        following = batch.token_ids.roll(-1)
        if plan.chunks:
            ends = [*itertools.accumulate((len(c.token_ids) for c in plan.chunks), initial=len(plan.decode_slots) - 1)]
            places, tokens = upload([ends[1:], [chunk.next_token for chunk in plan.chunks]], torch.int32, self._device)
            following[places] = tokens
        rows = upload(sampled_rows(plan), torch.int64, self._device)
        following[rows] = self._tokens[: len(rows)].clamp(min=0)
        self._drafter.observe(batch, following, rows, rows)
