"""What a layer sees of a step."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.attention import Span
from trunkline.worker.kernels.ops.mla import EntryBuffer
from trunkline.worker.kernels.ops.shared_prefixes import PrefixJobs


class PagedTensor(NamedTuple):
    """One layer's part of the KV cache, with its page table."""

    pages: Tensor
    pool: int
    page_table: Tensor  # [slots, pages per sequence]
    page_tokens: int
    buffer: EntryBuffer | None = None  # Set if the pages are in host memory.


class Selection(NamedTuple):
    """The KV cache entries that an indexer picked for each token, and the position that it picked them for."""

    entries: Tensor
    positions: Tensor


Work = Callable[["Batch"], None]


class ContextTokens(NamedTuple):
    """Under context parallelism: the tokens of all shards, one shard after another."""

    batch: "Batch"  # Only its slots, positions and state are of use.
    gather: Callable[[Tensor], Tensor]


@dataclass
class Batch:
    """A step's tokens: its decodes, then its prefill spans, then any padding."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    # These two cover the tokens that the MoE sees, which may be gathered from all attention groups.
    route_modes: Tensor
    routes: Tensor  # [layers, tokens, top_k]. Expert layers write their choices here.
    decodes: int
    spans: list[Span]
    state: Mapping[str, PagedTensor]
    graph_break: Callable[[Work], None] | None = None
    # By capture: the tokens whose rows are wanted, and a buffer of [layers, those tokens, values per layer].
    captures: Mapping[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # With drafts, the decodes are [1 + drafts, sequences] tokens: every sequence's last token, then the drafts.
    drafts: int = 0
    # Recurrent layers append functions that advance their state by each sequence's number of accepted tokens.
    commits: list[Callable[[Tensor], None]] = field(default_factory=list)
    selection: Selection | None = None  # The latest indexer's, for the layers that have none.
    reuses_selection: bool = False  # `selection` comes from an earlier step, and no indexer runs.
    prefixes: PrefixJobs | None = None  # Set if the decodes share prefixes that are worth reading once.
    context: ContextTokens | None = None  # Set if these tokens are one rank's shard of a step.
    _memo: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def gathered(self) -> "Batch":
        """The tokens whose KV cache entries this rank must write: under context parallelism, those of all shards."""
        return self.context.batch if self.context else self

    @property
    def may_have_chunks(self) -> bool:
        """A graph for mixed steps is captured without spans."""
        return bool(self.spans or self.graph_break)

    def gather(self, rows: Tensor) -> Tensor:
        """From a row for each of this batch's tokens to a row for each of `gathered`."""
        return self.context.gather(rows) if self.context else rows

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Computes a value for the first layer that asks, and shares it with the rest."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def capture(self, name: str, layer: int, values: Tensor) -> None:
        """`layer` is from `Builder.declare_capture`. `values` has a row for each token, in the capture's dtype."""
        if name in self.captures:
            tokens, rows = self.captures[name]
            torch.index_select(values, 0, tokens, out=rows[layer])

    def run_eagerly(self, work: Work) -> None:
        """Runs work that depends on how the tokens divide into sequences.

        A CUDA graph for mixed steps knows only the token count. It breaks here, and each replay calls `work` with that
        step's batch. So `work` may touch only weights, state and `Builder.buffer`s.
        """
        if self.graph_break:
            self.graph_break(work)
        else:
            work(self)
