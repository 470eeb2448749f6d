"""Drafters, which propose the next tokens. They keep their state on the device, and never synchronise with it."""

import dataclasses
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trunkline.worker.execution.kv_cache import KVCache
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.moe import EXPERT_ID_DTYPE, PADDING, RUN_TOP_K
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder, Limits
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.models.draft_models.dflash import DFlash
from trunkline.worker.models.draft_models.eagle3 import Eagle3
from trunkline.worker.step import NewSequence

NO_DRAFT = -1
_NGRAM_WINDOW_TOKENS = 16384
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 8

Rows = Tensor | slice  # Of a batch. A slice launches no kernel.


class DraftPositions(NamedTuple):
    """[1 + drafts, sequences]. A token that does not run has the padding slot, and position 0."""

    slots: Tensor
    positions: Tensor

    def only(self, wanted: Tensor, padding_slot: Tensor) -> "DraftPositions":
        return DraftPositions(torch.where(wanted, self.slots, padding_slot), self.positions * wanted)


class Drafter(Protocol):
    def admit(self, admissions: list[NewSequence]) -> None: ...

    def propose(self, inputs: DraftPositions) -> Tensor:
        """[drafts, sequences] tokens that follow the first position. A sequence has them all, or all are NO_DRAFT."""

    def observe(self, batch: Batch, following: Tensor, sampled: Rows, latest: Rows) -> None:
        """Called after every step. `following` is the token after each of the batch's.

        `sampled` are the rows that sampled a token, and `latest` the last of those for each sequence.
        """


def make_drafter(model: Decoder, cache: KVCache, last_tokens: Tensor) -> Drafter:
    """The sampler keeps each slot's latest token in `last_tokens`."""
    if isinstance(model.draft_model, DFlash):
        return BlockDrafter(model.draft_model, cache, last_tokens)
    if isinstance(model.draft_model, Eagle3):
        return Eagle3Drafter(model.draft_model, cache, model.builder.limits)
    if model.draft_head:
        return MtpDrafter(model, cache, last_tokens)
    return NgramDrafter(model.builder.limits, model.builder.device)


class RouteModes:
    """Tells the routers which tokens are padding, where only the device knows their slots."""

    def __init__(self, builder: Builder) -> None:
        self._by_slot = upload([RUN_TOP_K] * builder.limits.sequences + [PADDING], torch.int8, builder.device)
        self._communicator = builder.communicator

    def __call__(self, slots: Tensor) -> Tensor:
        modes = self._by_slot.index_select(0, slots)
        return self._communicator.for_experts(modes) if self._communicator.routes_all_groups else modes


class NgramDrafter:
    """Finds the longest earlier n-gram that ends as the sequence does, and proposes what followed it."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._size = size = max(min(limits.context_length, _NGRAM_WINDOW_TOKENS), 2)
        self._rings = torch.zeros(limits.sequences + 1, size, dtype=torch.int32, device=device)
        self._ages = torch.arange(size + _LONGEST_MATCH, device=device)
        self._ahead = torch.arange(limits.drafts, device=device)

    def admit(self, admissions: list[NewSequence]) -> None:
        for admission in admissions:
            known = admission.token_ids[-self._size :]
            places = (self._ages[: len(known)] + len(admission.token_ids) - len(known)) % self._size
            self._rings[admission.slot, places] = upload(known, torch.int32, self._rings.device)

    def propose(self, inputs: DraftPositions) -> Tensor:
        size, ages, positions = self._size, self._ages, inputs.positions[0, :, None]
        by_age = self._rings[inputs.slots[0, :, None], (positions - ages) % size]
        by_age.masked_fill_((ages > positions) | (ages >= size), NO_DRAFT)
        ngrams = by_age[:, 1:].unfold(1, _LONGEST_MATCH, 1)  # N-gram r ends r + 1 tokens back.
        agrees = (ngrams == by_age[:, None, :_LONGEST_MATCH]) & (ngrams != NO_DRAFT)
        length, nearest = agrees.cumprod(-1, dtype=torch.int8).sum(-1, dtype=torch.int8).max(1, keepdim=True)
        # A match that ends close by continues into its own drafts.
        drafts = by_age.gather(1, nearest - self._ahead[: len(inputs.slots) - 1] % (nearest + 1))
        return drafts.masked_fill_(length < _SHORTEST_MATCH, NO_DRAFT).T

    def observe(self, batch: Batch, following: Tensor, sampled: Rows, latest: Rows) -> None:
        self._rings[batch.slots[sampled], (batch.positions[sampled] + 1) % self._size] = following[sampled]


class MtpDrafter:
    """After a step it only fills the head's KV cache, so that a step without drafts pays little for the head.

    The first draft thus starts with a whole pass at the position before the last token.
    """

    def __init__(self, model: Decoder, cache: KVCache, last_tokens: Tensor) -> None:
        assert model.draft_head
        self._head, self._embed_head, self._cache = model.draft_head, model.embed_head, cache
        self._last_tokens, self._modes = last_tokens, RouteModes(model.builder)
        states, limits = self._head.target_states, model.builder.limits
        self._states = states.new_zeros(limits.sequences + 1, *states.shape[1:])  # At each slot's latest position.
        self._top_k = model.top_k

    def admit(self, admissions: list[NewSequence]) -> None:
        pass

    def propose(self, inputs: DraftPositions) -> Tensor:
        tokens, states = (each.index_select(0, inputs.slots[0]) for each in (self._last_tokens, self._states))
        passes = _aligned(inputs.slots[:-1]), _aligned((inputs.positions[:-1] - 1).clamp(min=0))
        drafts, selection = [], None
        for slots, positions in zip(*passes, strict=True):
            modes = self._modes(slots)
            routes = slots.new_empty(1, len(modes), self._top_k, dtype=EXPERT_ID_DTYPE)  # For the head's one layer.
            batch = Batch(tokens, positions, slots, modes, routes, len(slots), [], self._cache.state)
            batch.selection, batch.reuses_selection = selection, selection is not None
            hidden, states = self._head(states, batch)
            tokens = self._embed_head.draft_logits(hidden).argmax(1).int()
            drafts.append(tokens)
            selection = batch.selection if self._head.reuses_selection else None
        return torch.stack(drafts)

    def observe(self, batch: Batch, following: Tensor, sampled: Rows, latest: Rows) -> None:
        self._head.store(dataclasses.replace(batch, token_ids=following, captures={}, selection=None))
        self._states.index_copy_(0, batch.slots[latest].long(), self._head.target_states[latest])


class Eagle3Drafter:
    """Runs the draft model over every step's tokens, to fill its cache, and then on its own drafts."""

    def __init__(self, model: Eagle3, cache: KVCache, limits: Limits) -> None:
        self._model, self._cache = model, cache
        # Its two outputs at each slot's latest position.
        self._latest = model.target_states.new_zeros(2, limits.sequences + 1, model.spec.model.hidden_size)

    def admit(self, admissions: list[NewSequence]) -> None:
        pass

    def propose(self, inputs: DraftPositions) -> Tensor:
        hidden, states = (each[inputs.slots[0]] for each in self._latest)
        drafts = [self._model.best(hidden)]
        for slots, positions in zip(*(_aligned(each[:-2]) for each in inputs), strict=True):
            hidden, states = self._model(states, _dense_batch(drafts[-1], positions, slots, self._cache))
            drafts.append(self._model.best(hidden))
        return torch.stack(drafts)

    def observe(self, batch: Batch, following: Tensor, sampled: Rows, latest: Rows) -> None:
        own = _dense_batch(following, batch.positions, batch.slots, self._cache)
        own.decodes, own.spans = batch.decodes, batch.spans
        outputs = self._model(self._model.first_states(len(following)), own)
        for by_slot, by_token in zip(self._latest, outputs, strict=True):
            by_slot[batch.slots[latest]] = by_token[latest]


class BlockDrafter:
    """Drafts all tokens in one pass. A sequence that may try fewer has a shorter block."""

    def __init__(self, model: DFlash, cache: KVCache, last_tokens: Tensor) -> None:
        self._model, self._cache, self._last_tokens = model, cache, last_tokens

    def admit(self, admissions: list[NewSequence]) -> None:
        pass

    def propose(self, inputs: DraftPositions) -> Tensor:
        tokens, sequences = torch.full_like(inputs.slots, self._model.spec.mask_token_id), inputs.slots.shape[1]
        tokens[0] = self._last_tokens[inputs.slots[0]]
        batch = _dense_batch(tokens.flatten(), inputs.positions.flatten(), inputs.slots.flatten(), self._cache)
        batch.drafts = len(tokens) - 1
        return self._model.best(self._model(batch)[sequences:]).view(-1, sequences)

    def observe(self, batch: Batch, following: Tensor, sampled: Rows, latest: Rows) -> None:
        self._model.store_context(_dense_batch(following, batch.positions, batch.slots, self._cache))


def _aligned(rows: Tensor) -> Tensor:
    """A copy whose rows are aligned alike, since Triton compiles again for a pointer that is aligned differently."""
    count, size = rows.shape
    return rows.new_empty(count, -(-size // 16) * 16)[:, :size].copy_(rows)


def _dense_batch(token_ids: Tensor, positions: Tensor, slots: Tensor, cache: KVCache) -> Batch:
    no_routes = slots[:0]
    return Batch(token_ids, positions, slots, no_routes, no_routes, len(slots), [], cache.state)
