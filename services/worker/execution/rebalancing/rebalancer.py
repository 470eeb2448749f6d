"""Rebalances one rank's experts between steps, a layer at a time.

Every rank runs the same steps and sums the same counts, so all make the same plans without being told. Weights and
tables change in place, in the order of the device's stream, so CUDA graphs and the steps in flight stay valid.
"""

import logging
from collections import deque

import numpy as np
import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.worker.execution.rebalancing import planner
from trunkline.worker.kernels.host_copy import download, record_downloads, upload
from trunkline.worker.layers.moe.expert_map import ExpertMap
from trunkline.worker.models.decoder import Decoder
from trunkline.worker.parallel.group import CommGroup
from trunkline.worker.step import Rebalanced

log = logging.getLogger(__name__)

_KEPT_LOAD = 0.5  # The load of earlier periods decays by this factor in each period.
_BUFFER_BYTES = 128 << 20  # For the rows that a rank sends at once, and as much for those that it receives.


class _Layer:
    def __init__(self, expert_map: ExpertMap, groups: int) -> None:
        self.map, experts = expert_map, len(expert_map.counts)
        self.initial = planner.initial_placement(experts, groups, expert_map.local_slots)
        self.placement = self.planned = self.initial  # The two differ only after `use_checkpoint_order`.
        self.load = np.zeros(experts)
        tensors = expert_map.weights()
        if not all(tensor.shape[:1] == (expert_map.local_slots,) and tensor.is_contiguous() for tensor in tensors):
            raise StartupError(
                "--enable-eplb: this experts kernel shares scales among a rank's experts, so they cannot move; "
                "use --moe-runner-backend triton"
            )
        self.rows = [tensor.view(len(tensor), -1).view(torch.uint8) for tensor in tensors]


class Rebalancer:
    def __init__(self, maps: list[ExpertMap], layers: list[int], ranks: CommGroup, groups: int, period: int) -> None:
        """`layers` has the index of each map's layer, but for a draft head's, which come last."""
        self._layers, self._indices = [_Layer(each, groups) for each in maps], layers
        self._ranks, self._group_size, self._period = ranks, ranks.size // groups, period
        self._device = maps[0].counts.device
        self._steps = self._moved = 0
        self._is_serving = False
        self._counts: Tensor | None = None  # On their way to the host.
        self._counted: torch.cuda.Event | None = None
        self._to_plan: deque[_Layer] = deque()
        self._to_restore: deque[_Layer] = deque()
        self._report: Rebalanced | None = None
        # NCCL connects each pair of ranks on first use, which takes time and memory.
        ranks.all_to_all(torch.zeros(ranks.size, device=self._device), [1] * ranks.size, [1] * ranks.size)

    def start(self) -> None:
        """Called after the warm-up. It discards the warm-up's counts, which say nothing about the load."""
        self._reset_counts()
        self._is_serving = True

    def before_step(self) -> None:
        if not self._is_serving:
            return
        self._steps += 1
        if self._counts is not None:
            self._read_counts(self._counts)
        elif self._to_plan:
            layer = self._to_plan.popleft()
            layer.planned = planner.plan(layer.planned, layer.load)
            self._move(layer, layer.planned)
        elif self._steps > self._period:
            self._collect_counts()
        elif self._to_restore:
            layer = self._to_restore.popleft()
            self._move(layer, layer.planned)

    def use_checkpoint_order(self) -> None:
        """Moves the experts back until steps run again, so that the weights can be updated or compared."""
        for layer in self._layers:
            self._move(layer, layer.initial)
            for rows in layer.rows:
                rows[len(layer.load) // len(layer.initial) :].zero_()  # The redundant slots.
        self._to_restore = deque(self._layers)

    def take_report(self) -> Rebalanced | None:
        report, self._report = self._report, None
        return report

    def _reset_counts(self) -> None:
        for layer in self._layers:
            layer.map.counts.zero_()

    def _collect_counts(self) -> None:
        counts = torch.stack([layer.map.counts for layer in self._layers])
        self._reset_counts()
        self._ranks.all_reduce(counts)  # Ranks that route the same tokens count them again, which changes no ratio.
        self._counts, self._steps = download(counts), 1
        self._counted = record_downloads(self._device)

    def _read_counts(self, counts: Tensor) -> None:
        """Called one step after the copy of the counts began, so that the host need not wait for the device."""
        if self._counted:
            self._counted.synchronize()
        balances = []
        for layer, tokens in zip(self._layers, counts.numpy(), strict=True):
            layer.load = _KEPT_LOAD * layer.load + tokens
            balances.append(planner.balance(layer.placement, tokens))
        self._report = Rebalanced(dict(zip(self._indices, balances, strict=False)), self._moved)
        log.debug("The experts' balance was %.3f after %d moves", np.mean(balances), self._moved)
        self._counts, self._to_plan, self._moved = None, deque(self._layers), 0

    def _move(self, layer: _Layer, target: np.ndarray) -> None:
        if np.array_equal(target, layer.placement):
            return
        if moves := planner.moves(layer.placement, target):
            self._copy_experts(layer.rows, np.array(moves))
        layer.map.place(target.ravel())
        layer.placement = target
        self._moved += len(moves)

    def _copy_experts(self, tensors: list[Tensor], moves: np.ndarray) -> None:
        """Where ranks split an expert, each exchanges its shard with the ranks at its place in the other groups."""
        group, shard = divmod(self._ranks.rank, self._group_size)
        slots, counts = [], []
        for own, peer in ((0, 2), (2, 0)):  # What this rank sends, then what it receives.
            rows = moves[moves[:, own] == group]
            rows = rows[rows[:, peer].argsort(kind="stable")]
            slots.append(upload(rows[:, own + 1], torch.int64, self._device))
            counts.append(np.bincount(rows[:, peer] * self._group_size + shard, minlength=self._ranks.size).tolist())
        most = max(np.bincount(moves[:, column]).max() for column in (0, 2))
        for tensor in tensors:
            # A range of bytes is read from all sources before it is written, so experts can trade places.
            for columns in tensor.split(int(_BUFFER_BYTES // most), dim=1):
                columns[slots[1]] = self._ranks.all_to_all(columns[slots[0]], *counts)


def make_rebalancer(model: Decoder, settings: Settings) -> Rebalancer | None:
    if not settings.enable_eplb:
        return None
    communicator = model.builder.communicator
    ranks, groups = communicator.all_ranks(), communicator.rank_info.layout.ep
    layers = model.expert_layers + (model.draft_head.expert_layers if model.draft_head else [])
    if not (maps := [moe.expert_map for moe in layers if moe.expert_map]):
        return None
    indices = [moe.layer for moe in model.expert_layers]
    return Rebalancer(maps, indices, ranks, groups, settings.eplb_rebalance_num_iterations)
