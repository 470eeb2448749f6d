"""How many tokens each expert has been routed, over all of a worker's schedulers."""

import numpy as np

from trunkline.common.rpc.worker_pb2 import ExpertLoad
from trunkline.worker.engine.messages import Report
from trunkline.worker.serving.engine_client import EngineClient


class ExpertTotals:
    def __init__(self, client: EngineClient) -> None:
        metadata = client.info.metadata
        self._layers = metadata.expert_layers
        self._tokens = np.zeros((len(self._layers), metadata.experts), np.int64)
        client.subscribe(Report, self._on_report)

    def describe(self) -> ExpertLoad:
        return ExpertLoad(layers=self._layers, experts=self._tokens.shape[1], tokens=self._tokens.ravel().tolist())

    def _on_report(self, replica: int, report: Report) -> None:
        for group in report.groups:
            if group.expert_tokens is not None:
                self._tokens += group.expert_tokens
