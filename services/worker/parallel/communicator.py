"""All collectives between a replica's ranks. Layers write into its buffers, and a join reduces and gathers them."""

import enum
import functools
import json
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common.settings import Settings
from trunkline.worker.kernels.ops.dense import AddNorm
from trunkline.worker.layout import RankInfo
from trunkline.worker.parallel import autotune
from trunkline.worker.parallel.all_to_all import selection
from trunkline.worker.parallel.all_to_all.base import AllToAll, Routing, RunExperts
from trunkline.worker.parallel.group import CommGroup, OrderedGroup
from trunkline.worker.parallel.reducers import Reducer
from trunkline.worker.parallel.symmetric import Allocator

log = logging.getLogger(__name__)


class Placement(enum.Enum):
    """Whose tokens a tensor's rows are. In a step, every attention group is padded to the same number.

    Under context parallelism, each token shard of an attention group counts as a group of its own.
    """

    OWN = enum.auto()  # This attention group's.
    ALL = enum.auto()  # Every group's, one after another.


class Partial(NamedTuple):
    """This rank's partial sum, before the all-reduce. Only a join can read the total."""

    values: Tensor
    placement: Placement


class Communicator:
    def __init__(self, rank_info: RankInfo, device: torch.device, timeout: float, *, ordered: bool = False) -> None:
        """`timeout` is how many seconds a collective waits for the slowest rank, which may still be loading.

        If `ordered`, the order of a sum depends neither on the token's place in the step nor on its attention group.
        """
        self.rank_info, layout = rank_info, rank_info.layout
        tp, attn_tp = layout.tp, layout.attn_tp
        self._device, self._timeout, self._is_ordered = device, timeout, ordered
        group = OrderedGroup if ordered else CommGroup
        self._attention = group(
            rank_info, (range(first, first + attn_tp) for first in range(0, tp, attn_tp)), device, timeout
        )
        self._dp_peers = group(rank_info, (range(first, tp, attn_tp) for first in range(attn_tp)), device, timeout)
        self._all_to_all = group(rank_info, [range(tp)], device, timeout) if layout.all_to_all and tp > 1 else None
        self.context, self.entry_holders = self._context_groups(timeout)
        self._reducers: dict[int, Reducer] = {}  # By the most tokens that each is for.
        self._all_to_alls: dict[int, AllToAll] = {}  # The same, of the tokens that one rank sends.
        self._routings: set[Routing] = set()
        self.expert_placement = Placement.ALL if attn_tp < tp and not self._all_to_all else Placement.OWN
        # Whether a step comes with the routes of all attention groups. A token shard gathers them itself.
        self.routes_all_groups = self.expert_placement is Placement.ALL and layout.attn_cp == 1
        self.choices: dict[str, str] = {}

    def declare_routing(self, routing: Routing) -> Routing:
        """Every MoE layer calls this, so that `open` can size and check the all-to-all."""
        self._routings.add(routing)
        return routing

    def open(self, settings: Settings, norm: AddNorm, tokens: int, graph_tokens: int, logits: tuple[int, int]) -> None:
        """Allocates buffers for a group's `tokens` and a rank's `logits`, and chooses the collectives' kernels."""
        tokens, graph_tokens = (-(-count // self.context.size) for count in (tokens, graph_tokens))
        self._norm = norm
        attention, peers = self._attention, self._dp_peers
        memory = Allocator(self._device, settings.enable_symm_mem)
        if attention.size > 1:
            baseline = Reducer(attention, norm, memory.zeros([attention, peers], tokens, norm.dim, dtype=norm.dtype))
            requested = _requested_reducer(settings)
            reducers = autotune.candidates(baseline, settings, requested)
            chosen = autotune.choose(reducers, requested)
            self._reducers = {most: reducers[name] for most, name in chosen.items()}
            self.choices["all_reduce"] = _by_size(chosen)
            self._logits = memory.zeros([attention], attention.size * logits[0], logits[1], dtype=torch.float32)
        if self.expert_placement is Placement.ALL:
            self._gathered, self._to_scatter = memory.zeros([peers], 2, peers.size * tokens, norm.dim, dtype=norm.dtype)
        if self._all_to_all:
            capacities = self._capacity(tokens), self._capacity(min(graph_tokens, tokens))
            dim = max((each.latent_dim for each in self._routings), default=0) or norm.dim
            library = AllToAll(self._all_to_all, dim, norm.dtype, self._device, *capacities)
            selected = selection.select(library, sorted(self._routings), settings)
            self._all_to_alls = {most: each for most, (_, each) in selected.items()}
            self.choices["all_to_all"] = _by_size({most: name for most, (name, _) in selected.items()})
        if attention.size * peers.size > 1:
            self.choices["symmetric_memory"] = memory.kind
            log.info("Collectives: %s", "; ".join(f"{key}={value}" for key, value in self.choices.items()))
            if settings.enable_symm_mem and memory.kind == "none":
                log.warning("--enable-symm-mem: this machine has no symmetric memory, so plain memory is used")

    def all_ranks(self) -> CommGroup:
        """A group of all the ranks that share the experts. Every rank must call this, since it may make the group."""
        everyone = [range(self.rank_info.layout.tp)]
        existing = (group for group in (self._attention, self._dp_peers) if group.size == len(everyone[0]))
        return (
            self._all_to_all or next(existing, None) or CommGroup(self.rank_info, everyone, self._device, self._timeout)
        )

    @property
    def failure(self) -> Tensor | None:
        """Set once a kernel has given up waiting for a peer."""
        reducing = next((each.failure for each in self._reducers.values() if each.failure is not None), None)
        sending = next((each.failure for each in self._all_to_alls.values() if each.failure is not None), None)
        if reducing is not None and sending is not None:
            return reducing | sending
        return sending if reducing is None else reducing

    def output(self, rows: int, placement: Placement = Placement.OWN) -> Partial:
        """Where a sublayer must write its result."""
        if placement is Placement.ALL:
            return Partial(self._to_scatter[:rows], placement)
        if self._reducers:
            return Partial(self._reducer(rows).buffer[:rows], placement)
        return Partial(torch.empty(rows, self._norm.dim, dtype=self._norm.dtype, device=self._device), placement)

    def own_rows(self, rows: Tensor, placement: Placement) -> Tensor:
        return self._dp_peers.own_rows(rows) if placement is Placement.ALL else rows

    def join(self, output: Partial, scale: float, residual: Tensor, weight: Tensor, placement: Placement) -> Tensor:
        """Adds the scaled sum to this group's residual, in place, and returns its norm at the given placement."""
        x, reducer, out = self._start_join(output, placement)
        if reducer:
            reducer(scale, residual, weight, self.own_rows(out, placement))
        else:
            self._norm(x, scale, residual, weight, self.own_rows(out, placement))
        return self._gather(out, placement)

    def join_by(self, rule: Callable[[Tensor, Tensor], object], output: Partial, placement: Placement) -> Tensor:
        """For other residual rules. `rule` takes the sum for this group's tokens, and writes their next input."""
        x, reducer, out = self._start_join(output, placement)
        rule(reducer.total(len(x)) if reducer else x, self.own_rows(out, placement))
        return self._gather(out, placement)

    def mean_over_heads(self, values: Tensor) -> Tensor:
        """Averages a statistic of each rank's heads over the attention group, in place."""
        if self._attention.size > 1:
            self._attention.all_reduce(values.div_(self._attention.size))
        return values

    def for_experts(self, own: Tensor) -> Tensor:
        """Gathers a value for each of this group's tokens to `expert_placement`."""
        return own if self.expert_placement is Placement.OWN else self._dp_peers.gather(own)

    @property
    def dispatches(self) -> bool:
        return self._all_to_all is not None

    def dispatch(self, routing: Routing, x: Tensor, ids: Tensor, weights: Tensor) -> Callable[[RunExperts], Partial]:
        """Starts the tokens at `expert_placement` on their way to their experts, and returns the combine.

        That takes the function which applies this rank's experts. Other work may run between the two calls.
        """
        if self._all_to_all is None:
            return functools.partial(self._run_in_place, routing, x, ids, weights)
        # The ranks of an attention group have the same tokens, so each sends a part.
        capacity = self._capacity(len(x))
        part = slice(self._attention.rank * capacity, (self._attention.rank + 1) * capacity)
        all_to_all = next(each for most, each in self._all_to_alls.items() if capacity <= most)
        combine_part = all_to_all.dispatch(routing, x[part], ids[part], weights[part], capacity)

        def combine(run: RunExperts) -> Partial:
            out = self._expert_output(routing, x)
            if self._attention.size > 1:
                out.values.zero_()
            combine_part(run, out.values[part])
            return out

        return combine

    def for_shared_expert(self, routed: Partial) -> Partial:
        """The routed experts' partial sum, in a form to whose own rows a rank may add its part of a shared expert.

        Which rank holds a token's terms depends on its attention group, or on which rank sent it. Ordered sums must
        not, so the terms are first brought together.
        """
        if self._is_ordered and routed.placement is Placement.ALL:
            return Partial(self._scatter(routed), Placement.OWN)
        if self._is_ordered and self._all_to_all and self._attention.size > 1:
            self._attention.all_reduce(routed.values)
            if self._attention.rank:
                routed.values.zero_()
        return routed

    def logit_shard(self, out: Tensor) -> Tensor:
        """Where this rank writes its columns of the logits `out`."""
        group = self._attention
        return out if group.size == 1 else group.own_rows(self._logits[: group.size * len(out)])

    def gather_logits(self, out: Tensor) -> None:
        if (ranks := self._attention.size) > 1:
            shards = self._logits[: ranks * len(out)]
            self._attention.all_gather(shards)
            for columns, shard in zip(out.split(shards.shape[1], dim=1), shards.split(len(out)), strict=False):
                columns.copy_(shard[:, : columns.shape[1]])

    def _run_in_place(self, routing: Routing, x: Tensor, ids: Tensor, weights: Tensor, run: RunExperts) -> Partial:
        out = self._expert_output(routing, x)
        run(x, ids, weights, out.values)
        return out

    def _expert_output(self, routing: Routing, x: Tensor) -> Partial:
        """A latent sum has yet to be projected into the sublayer's `output`."""
        if routing.latent_dim:
            return Partial(torch.empty_like(x), self.expert_placement)
        return self.output(len(x), self.expert_placement)

    def _capacity(self, tokens: int) -> int:
        return -(-tokens // self._attention.size)

    def _context_groups(self, timeout: float) -> tuple[CommGroup, CommGroup]:
        """The ranks with the same heads for other token shards, and those with the other KV cache entries."""
        layout, device = self.rank_info.layout, self._device
        ranks, context, holders = range(layout.tp), self._dp_peers, self._attention
        if layout.attn_dp > 1:
            groups = (ranks[first : first + layout.group_ranks] for first in ranks[:: layout.group_ranks])
            parts = (group[first :: layout.attn_tp] for group in groups for first in range(layout.attn_tp))
            context = CommGroup(self.rank_info, parts, device, timeout)
        if layout.dcp != layout.attn_tp:
            parts = (ranks[first : first + layout.dcp] for first in ranks[:: layout.dcp])
            holders = context if layout.dcp > layout.attn_tp == 1 else CommGroup(self.rank_info, parts, device, timeout)
        return context, holders

    def _start_join(self, output: Partial, placement: Placement) -> tuple[Tensor, Reducer | None, Tensor]:
        """This rank's partial sum for its group's tokens, the reducer for it, and a buffer for the result."""
        x = self._scatter(output) if output.placement is Placement.ALL else output.values
        tokens = len(x)
        reducer = self._reducer(tokens) if self._reducers else None
        assert not reducer or x.data_ptr() == reducer.buffer.data_ptr(), "a sublayer's result left its buffer"
        out = self._gathered[: self._dp_peers.size * tokens] if placement is Placement.ALL else torch.empty_like(x)
        return x, reducer, out

    def _scatter(self, output: Partial) -> Tensor:
        """Sums over the attention groups. Returns this rank's partial sum for its group's tokens."""
        own = self._dp_peers.own_rows(output.values)
        x = self.output(len(own)).values if self._reducers else own
        self._dp_peers.reduce_scatter(output.values, x)
        return x

    def _gather(self, rows: Tensor, placement: Placement) -> Tensor:
        if placement is Placement.ALL:
            self._dp_peers.all_gather(rows)
        return rows

    def _reducer(self, tokens: int) -> Reducer:
        return next(reducer for most, reducer in self._reducers.items() if tokens <= most)


def _by_size(names: dict[int, str]) -> str:
    return ", ".join(f"{name} up to {most} tokens" for most, name in names.items())


def _requested_reducer(settings: Settings) -> str | None:
    fusion = not settings.enforce_disable_flashinfer_allreduce_fusion
    trtllm = fusion and settings.flashinfer_allreduce_fusion_backend == "trtllm"
    return json.loads(settings.kernels).get("all_reduce", "flashinfer" if trtllm else None)
