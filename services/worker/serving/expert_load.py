"""How many tokens each expert has been routed over all of a worker's schedulers, and how evenly ranks share them."""

import numpy as np

from trunkline.common.rpc.worker_pb2 import ExpertLoad
from trunkline.worker.engine.messages import Report
from trunkline.worker.execution.rebalancing.planner import balance, initial_placement
from trunkline.worker.serving.engine_client import EngineClient


class ExpertTotals:
    def __init__(self, client: EngineClient) -> None:
        metadata = client.info.metadata
        self._layers = metadata.expert_layers
        self._tokens = np.zeros((len(self._layers), metadata.experts), np.int64)
        self._groups = client.info.settings.ep_size
        self._measured: dict[int, dict[int, float]] = {}  # With rebalancing: the latest balance, by layer and replica.
        self.moved_experts = 0
        client.subscribe(Report, self._on_report)

    def describe(self) -> ExpertLoad:
        return ExpertLoad(layers=self._layers, experts=self._tokens.shape[1], tokens=self._tokens.ravel().tolist())

    def balance(self) -> dict[int, float]:
        """By layer. Until a rebalancer reports, no expert has moved, so the balance follows from the totals."""
        if self._measured:
            return {layer: sum(replicas.values()) / len(replicas) for layer, replicas in self._measured.items()}
        if self._groups == 1 or not self._layers:
            return {}
        experts = self._tokens.shape[1]
        placement = initial_placement(experts, self._groups, experts // self._groups)
        return {layer: balance(placement, tokens) for layer, tokens in zip(self._layers, self._tokens, strict=True)}

    def _on_report(self, replica: int, report: Report) -> None:
        if report.rebalanced:
            # A pipeline's stages may report their layers in different steps.
            for layer, value in report.rebalanced.balance.items():
                self._measured.setdefault(layer, {})[replica] = value
            self.moved_experts += report.rebalanced.moved_experts
        for group in report.groups:
            if group.expert_tokens is not None:
                self._tokens += group.expert_tokens
