"""Logprobs, for the positions that ask for them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.worker.execution.sampling import deterministic as deterministic_sampling
from trunkline.worker.kernels.host_copy import download, upload
from trunkline.worker.step import LogprobSettings, Scores

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI's API gives.


class LogitRows(NamedTuple):
    """Consecutive rows of logits that belong to one slot."""

    slot: int
    rows: int
    settings: LogprobSettings


class PendingScores:
    """Queues the work on the device. `collect` is valid once the step has ended."""

    def __init__(self, logits: Tensor, targets: Tensor, runs: list[LogitRows], deterministic: bool) -> None:
        self._runs = runs
        logprobs = deterministic_sampling.log_softmax(logits) if deterministic else logits.log_softmax(-1)
        if any(run.settings.as_sampled for run in runs):
            logprobs.masked_fill_(logprobs.isneginf(), _IMPOSSIBLE)
        vocabulary = logprobs.shape[1]
        count = min(max(run.settings.top_count for run in runs), vocabulary)
        top, top_ids = deterministic_sampling.topk(logprobs, count) if deterministic else logprobs.topk(count)
        places, first = [np.empty(0, np.int64)], 0
        for run in runs:
            if probe_ids := run.settings.probe_ids:
                places.append(np.add.outer(np.arange(first, first + run.rows) * vocabulary, probe_ids).ravel())
            first += run.rows
        probed = logprobs.view(-1)[upload(np.concatenate(places), torch.int64, logits.device)]
        chosen = logprobs.gather(1, targets.long().clamp(min=0)[:, None])[:, 0]
        self._arrays = [download(tensor) for tensor in (chosen, top_ids.int(), top, probed)]

    def collect(self) -> list[tuple[int, Scores]]:
        chosen, top_ids, top, probed = (tensor.numpy() for tensor in self._arrays)
        scores, row, place = [], 0, 0
        for slot, count, settings in self._runs:
            rows, best, width = slice(row, row + count), slice(settings.top_count), len(settings.probe_ids)
            probes = probed[place : place + count * width].reshape(count, width)
            scores.append((slot, Scores(chosen[rows], top_ids[rows, best], top[rows, best], probes)))
            row, place = row + count, place + count * width
        return scores


def scores_by_slot(pending: list[PendingScores]) -> dict[int, Scores]:
    parts: dict[int, list[Scores]] = {}
    for scores in pending:
        for slot, part in scores.collect():
            parts.setdefault(slot, []).append(part)
    return {
        slot: Scores(*(np.concatenate(column) for column in zip(*(vars(part).values() for part in run), strict=True)))
        for slot, run in parts.items()
    }
