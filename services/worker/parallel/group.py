"""A set of ranks, and torch.distributed's collectives over it."""

import itertools
import zlib
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from trunkline.worker.layout import RankInfo

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def new_group(world_ranks: list[int], device: torch.device, timeout: float) -> dist.ProcessGroup:
    """Every rank of the replica must call it, member or not."""
    return dist.new_group(world_ranks, timedelta(seconds=timeout), "nccl" if device.type == "cuda" else "gloo")


class CommGroup:
    def __init__(self, rank_info: RankInfo, partition: Iterable[range], device: torch.device, timeout: float) -> None:
        """All ranks must pass the same partition of a stage's ranks. This object is the part that has this rank."""
        self.rank, self.size = 0, 1
        self.handle: dist.ProcessGroup | None = None
        layout = rank_info.layout
        for first, part in itertools.product(range(0, layout.ranks, layout.tp), partition):
            ranks = [first + rank for rank in part]
            if len(ranks) == 1:
                return
            handle = new_group(ranks, device, timeout)
            if rank_info.world_rank in ranks:
                self.rank, self.size, self.handle = ranks.index(rank_info.world_rank), len(ranks), handle
        self.all_reduce(torch.zeros(1, device=device))  # NCCL connects on first use.

    def own_rows(self, rows: Tensor) -> Tensor:
        count = len(rows) // self.size
        return rows[self.rank * count : (self.rank + 1) * count]

    def all_reduce(self, x: Tensor) -> None:
        dist.all_reduce(x, group=self.handle)

    def all_gather(self, rows: Tensor) -> None:
        """Fills in the other ranks' rows."""
        _all_gather(rows, self.own_rows(rows), group=self.handle)

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's rows, one rank after another, in a new tensor. They travel as bytes, so any dtype will do."""
        rows = own.new_empty(self.size * len(own), *own.shape[1:])
        self.own_rows(rows).copy_(own)
        if rows.numel():
            self.all_gather(rows.view(-1).view(torch.uint8))
        return rows

    def reduce_scatter(self, rows: Tensor, out: Tensor) -> None:
        _reduce_scatter(out, rows, group=self.handle)

    def add_ranks(self, by_rank: Tensor, out: Tensor) -> None:
        """Sums the terms that this rank has received, one from each."""
        torch.sum(by_rank, 0, out=out)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`sent` and `received` count the rows for, and from, each rank."""
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows, received, sent, group=self.handle)
        return out


class OrderedGroup(CommGroup):
    """Its sums add the ranks in order, in float32, and round once. The libraries' order depends on a value's place.

    With two ranks there is only one order, so the libraries are used.
    """

    def all_reduce(self, x: Tensor) -> None:
        if self.size <= 2:
            return super().all_reduce(x)
        values = functional.pad(x.flatten(), (0, -x.numel() % self.size))
        self.reduce_scatter(values, self.own_rows(values))
        self.all_gather(values)
        x.copy_(values[: x.numel()].view_as(x))

    def reduce_scatter(self, rows: Tensor, out: Tensor) -> None:
        if self.size <= 2:
            return super().reduce_scatter(rows, out)
        counts = [len(out)] * self.size
        self.add_ranks(self.all_to_all(rows, counts, counts).unflatten(0, (self.size, -1)), out)

    def add_ranks(self, by_rank: Tensor, out: Tensor) -> None:
        total = by_rank[0].to(torch.float32, copy=True)
        for term in by_rank[1:]:
            total += term
        out.copy_(total)


def min_over_ranks(value: float) -> float:
    """Over the whole replica, on the CPU. Ranks use it for decisions that they must all make alike."""
    if not dist.is_initialized():
        return value
    values = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return values.item()


def all_ranks_agree(condition: bool) -> bool:
    return bool(min_over_ranks(condition))


def same_on_all_ranks(text: str) -> bool:
    checksum = zlib.crc32(text.encode())
    return all_ranks_agree(min_over_ranks(checksum) == checksum)
