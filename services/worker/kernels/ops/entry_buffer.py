"""HiSparse: a sparse layer's KV cache is in host memory, and the device has a buffer of recently selected entries.

The buffer is one ring for all layers and sequences. An entry that is fetched gets the next ticket, and ticket t lies in
row t % size. So an entry is in the buffer while its ticket is among the latest `size`, and evicting costs nothing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.mla import (
    NO_ENTRY,
    EntryBuffer,
    PagedEntries,
    buffered,
    random_cache,
    random_choice,
    random_step,
)
from trunkline.worker.kernels.ops.packed_entries import EntryType

# `EntryBuffer.counters`: the latest ticket; two copies of it that kernels keep; and running totals of entries.
LATEST, BEFORE_CLAIMS, BEFORE_COPIES, SELECTED, MISSED = range(5)


def empty_buffer(size: int, like: Tensor, layers: int = 1) -> EntryBuffer:
    """For layers whose pages are `like` these. Its `tickets` have an axis for the layer. Ticket 0 is never valid."""
    tickets = like.new_zeros(layers, *like.shape[:2], dtype=torch.int64)
    counters = like.new_tensor([size, size, size, 0, 0], dtype=torch.int64)
    return EntryBuffer(like.new_zeros(size, like.shape[2]), like.new_zeros(size, dtype=torch.int32), tickets, counters)


@dataclass(frozen=True, kw_only=True)
class FetchEntries(Op):
    name = "fetch_entries"
    graph_safe = False
    largest_trial = 8

    dim: int
    entry_type: EntryType
    top_k: int
    row_tokens: int = 1  # The positions for each of this rank's entries.
    drafts: int = 0  # Entries of a token's latest this many positions may be overwritten, so they are never fetched.

    def __call__(self, chosen: Tensor, slots: Tensor, positions: Tensor, kv: PagedEntries) -> Tensor:
        """Fetches the chosen entries that the buffer lacks, and returns `chosen` with each buffered entry's row.

        An entry that does not fit, or that this very call evicts, stays as it is: attention reads it from the host.
        """
        assert kv.buffer
        rows, _, tickets, counters = kv.buffer
        tickets, size, before = tickets.view(-1), len(rows), int(counters[LATEST])
        is_final = (chosen != NO_ENTRY) & (chosen < (positions[:, None] + 1 - self.drafts) // self.row_tokens)
        pages, offsets = kv.places(slots[:, None], chosen.clamp(min=0))
        places = (pages * kv.pages.shape[1] + offsets).long()
        missing = places[is_final & (tickets[places] <= before - size)].unique()
        latest = before + len(missing)
        tickets[missing] = torch.arange(before + 1, latest + 1, device=self.device)
        rows[tickets[missing[-size:]] % size] = kv.pages.flatten(0, 1)[missing[-size:]]
        own = tickets[places]
        is_buffered, selected = is_final & (own > latest - size), int((chosen != NO_ENTRY).sum())
        counters[: BEFORE_COPIES + 1] = latest
        counters[SELECTED] += selected
        counters[MISSED] += selected - (is_buffered & (own <= before)).sum()
        return torch.where(is_buffered, buffered(own % size).int(), chosen)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        """The same choice twice, and then others. Rows vary with the order of programs, so it returns their values."""
        slots, positions, bound = random_step(random, tokens, 3 * self.top_k * self.row_tokens)
        kv = random_cache(random, bound + 1024, self.dim, self.entry_type)
        buffer = empty_buffer(tokens * self.top_k + 3, kv.pages)
        kv, visible = kv._replace(buffer=buffer), (positions[:, None] + 1) // self.row_tokens
        first, *others = (random_choice(random, visible, self.top_k) for _ in range(4))
        values = [kv.read_chosen(slots[:, None], self(first, slots, positions, kv)) for _ in range(2)]
        counts = buffer.counters[[LATEST, SELECTED, MISSED]]
        values += [kv.read_chosen(slots[:, None], self(chosen, slots, positions, kv)) for chosen in others]
        return counts, *values
