"""Runs on each rank of `ranks.on_ranks`."""

from unittest import mock

import torch

from tests.support.engines import Engine
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.execution import loader
from trunkline.worker.execution.resolve import DeviceTraits
from trunkline.worker.quantization import fp8


def fp8_draft_logits(seat, first, second, hidden):
    """A draft's logits and the model's, where the device has FP8: from `first`, and after an update to `second`."""

    def logits():
        states, out = torch.from_numpy(hidden), torch.empty(len(hidden), head.size)
        return head.draft_logits(states).numpy(), head.logits(states, out).numpy()

    traits = mock.patch.object(loader, "traits_of", lambda _: DeviceTraits("cpu", capability=(9, 0)))
    with traits, mock.patch.object(fp8, "_QUANTIZED_ROWS", 48):
        executor = Engine(first, seat, speculative_algorithm="NEXTN")._executor
        head, reloader = executor._model.embed_head, Reloader(executor.weights, executor.meta_weights)
        before = logits()
        reloader.stage_checkpoint(list_tensors(second))
        reloader.commit()
        return before, logits()
