"""The model runners of pipeline stages. Activations are received before a step's graphs, and sent after them.

Only the last stage samples. The others learn each decode's token and drafts from `StepPlan.decode_inputs`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from trunkline.worker.execution.model_runner import ModelRunner
from trunkline.worker.execution.results import PendingStep
from trunkline.worker.execution.sampling.logprobs import PendingLogprobs
from trunkline.worker.execution.sampling.sampler import Sampler
from trunkline.worker.execution.speculative.drafters import NO_DRAFT, Drafter, DraftPositions, Rows
from trunkline.worker.execution.speculative.runner import DraftingRunner
from trunkline.worker.kernels.host_copy import download, staged, upload
from trunkline.worker.layers.batch import Batch, Work
from trunkline.worker.parallel.stage_link import StageLink
from trunkline.worker.step import NewSequence, StepPlan, TokenMasks


def stage_runner(is_last: bool, drafts: bool) -> type["StageRunner"]:
    if is_last:
        return LastDraftingRunner if drafts else StageRunner
    return EarlyDraftingRunner if drafts else EarlyRunner


class NoSampler(Sampler):
    """For a stage before the last. Of the sampler's tables, it keeps only each decode's next input."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._next_input = torch.zeros(slots, 2, dtype=torch.int32, device=device)

    @property
    def next_input(self) -> Tensor:
        return self._next_input

    def write_masks(self, masks: TokenMasks) -> None:
        pass

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor, out: Tensor) -> None:
        out.zero_()


class StageRunner(ModelRunner):
    def __init__(self, link: StageLink, *parts: Any) -> None:
        super().__init__(*parts)
        self._link: StageLink | None = link
        self._rows = 0  # Of the latest step, with its padding.

    def forward(self, plans: list[StepPlan]) -> None:
        super().forward(plans)
        if self._link and self._model.leaving:
            self._link.send(self._model.leaving.message(self._rows))

    def capture(self, decode_sizes: list[int], mixed_sizes: list[int]) -> None:
        with self._unlinked():
            super().capture(decode_sizes, mixed_sizes)

    @contextlib.contextmanager
    def _unlinked(self) -> Iterator[None]:
        """Stages capture their graphs side by side, with zeros for activations."""
        link, self._link = self._link, None
        yield
        self._link = link

    def _write(self, plans: list[StepPlan], size: int) -> None:
        super()._write(plans, size)
        self._receive(size)

    def _receive(self, rows: int) -> None:
        self._rows = rows
        if entering := self._model.entering:
            (self._link.receive if self._link else Tensor.zero_)(entering.message(rows))


class EarlyRunner(StageRunner):
    """A stage before the last. Its results have captures, and zeros for tokens."""

    def _prepare(self, plan: StepPlan) -> None:
        super()._prepare(replace(plan, admissions=[]))
        if inputs := plan.decode_inputs:
            rows = [(slot, each.token, each.position) for slot, each in zip(plan.decode_slots, inputs, strict=True)]
            given = upload(rows, torch.int32, self._device)
            self._sampler.next_input.index_copy_(0, given[:, 0].long(), given[:, 1:])

    def _prompt_logprobs(self, plan: StepPlan, hidden: Tensor) -> list[PendingLogprobs]:
        return []


class GivenDrafts:
    """A `Drafter` that proposes the plan's drafts. The last stage has made them, at the end of an earlier step."""

    def __init__(self, drafts: Tensor, source: Drafter | None) -> None:
        self._drafts, self.source = drafts, source

    def admit(self, admissions: list[NewSequence]) -> None:
        if self.source:
            self.source.admit(admissions)

    def propose(self, inputs: DraftPositions) -> Tensor:
        return self._drafts[: inputs.slots.shape[1]].T

    def observe(self, batch: Batch, following: Tensor, sampled: Rows, latest: Rows) -> None:
        if self.source:
            self.source.observe(batch, following, sampled, latest)


class StageDraftingRunner(StageRunner, DraftingRunner):
    _drafter: GivenDrafts

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        # For each decode: where its pages end, then its drafts.
        self._given = self._tokens.new_zeros(self._limits.drafting_sequences, 1 + self._limits.drafts)
        self._drafter = GivenDrafts(self._given[:, 1:], None if self._model.leaving else self._drafter)

    def capture_drafting(self, sizes: list[int]) -> None:
        with self._unlinked():
            super().capture_drafting(sizes)

    def _write_wanted(self, plan: StepPlan, size: int) -> None:
        super()._write_wanted(plan, size)
        none = [NO_DRAFT] * self._limits.drafts
        rows = [[each.pages_end, *each.drafts, *none[len(each.drafts) :]] for each in plan.decode_inputs]
        rows += [[0, *none]] * (size - len(rows))
        self._given[:size].copy_(staged(rows, torch.int32, self._device), non_blocking=True)
        self._receive(size * (1 + self._limits.drafts))


class LastDraftingRunner(StageDraftingRunner):
    """Drafts for the next step at the end of a speculative step, since the first stage needs them as input."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._next_drafts = self._given.new_zeros(len(self._given), self._limits.drafts)
        self._draft_offsets = torch.arange(1 + self._limits.drafts, dtype=torch.int32, device=self._device)[:, None]

    def _accept(self, batch: Batch, on_host: Callable[[Work], None]) -> Tensor:
        outcomes = super()._accept(batch, on_host)
        size, offsets = outcomes.shape[-1], self._draft_offsets
        slots = self._wanted[:size, 0, 0]
        inputs = DraftPositions(slots.repeat(len(offsets), 1), self._sampler.next_input[slots, 1] + offsets)
        has_page = inputs.positions < self._given[:size, 0]
        assert self._drafter.source
        drafts = self._drafter.source.propose(inputs.only(has_page, self._padding))
        self._next_drafts[:size] = drafts.masked_fill(~has_page[1:], NO_DRAFT).T
        return outcomes

    def _download(self, plan: StepPlan, *others: Any, **options: Any) -> PendingStep:
        drafts = download(self._next_drafts[: len(plan.decode_slots)]) if self._drafting else None
        pending = super()._download(plan, *others, **options)
        pending.next_drafts = drafts
        return pending


class EarlyDraftingRunner(EarlyRunner, StageDraftingRunner):
    """Updates recurrent state at a sequence's next decode, which tells this stage how many drafts were accepted."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        slots, self._recurrent = self._padding_slot + 1, self._model.builder.recurrent_drafts
        updates = self._recurrent.updates if self._recurrent else ()
        self._kept = [(each, each.new_zeros(len(each), slots, *each.shape[2:])) for each in updates]  # By slot.
        self._uncommitted: dict[int, int] = {}  # By slot: the position at which its speculative step began.
        if self._recurrent:  # Warms up the commit kernel, which is in no CUDA graph.
            self._commit(*(upload([value], torch.int64, self._device) for value in (self._padding_slot, 0)))

    def _prepare(self, plan: StepPlan) -> None:
        """The commits come first, since the plan's page copies may snapshot the states."""
        for admission in plan.admissions:
            self._uncommitted.pop(admission.slot, None)
        due = [(slot, at - self._uncommitted.pop(slot)) for slot, at in _positions(plan) if slot in self._uncommitted]
        for first in range(0, len(due), most := self._limits.drafting_sequences):
            slots, counts = zip(*due[first : first + most], strict=True)
            self._commit(upload(slots, torch.int64, self._device), upload(counts, torch.int64, self._device))
        super()._prepare(plan)

    def _commit(self, slots: Tensor, counts: Tensor) -> None:
        assert self._recurrent
        for updates, by_slot in self._kept:
            updates[:, : len(slots)] = by_slot[:, slots]
        self._recurrent.commit(self._cache.state, slots, counts)

    def _write_wanted(self, plan: StepPlan, size: int) -> None:
        super()._write_wanted(plan, size)
        if self._recurrent:
            self._uncommitted.update(_positions(plan))

    def _accept(self, batch: Batch, on_host: Callable[[Work], None]) -> Tensor:
        """It reports every draft as accepted. The engine drops the captures of those that were not."""
        batch.commits.clear()
        slots = batch.slots.view(1 + batch.drafts, -1)
        for updates, by_slot in self._kept:
            by_slot[:, slots[0].long()] = updates[:, : slots.shape[1]]
        return (slots != self._padding_slot).repeat(2, 1, 1)


def _positions(plan: StepPlan) -> Iterator[tuple[int, int]]:
    """Each decode's slot and position. A step for warming up has none."""
    return zip(plan.decode_slots, (each.position for each in plan.decode_inputs), strict=False)
