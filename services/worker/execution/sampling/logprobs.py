"""Logprobs, for the positions that ask for them."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.execution.sampling import deterministic as deterministic_sampling
from trunkline.worker.kernels.host_copy import download, upload
from trunkline.worker.step import LogprobArrays, LogprobSettings

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI's API gives.


class LogitRows(NamedTuple):
    """Consecutive rows of logits that belong to one slot."""

    slot: int
    rows: int
    settings: LogprobSettings


class PendingLogprobs:
    """Queues the work on the device. `collect` is valid once the step has ended."""

    def __init__(self, logits: Tensor, targets: Tensor, spans: list[LogitRows], deterministic: bool) -> None:
        self._spans = spans
        logprobs = deterministic_sampling.log_softmax(logits) if deterministic else logits.log_softmax(-1)
        self._support = download(_finite_bits(logits)) if any(span.settings.with_support for span in spans) else None
        if any(span.settings.as_sampled for span in spans):
            logprobs.masked_fill_(logprobs.isneginf(), _IMPOSSIBLE)
        vocab_size = logprobs.shape[1]
        count = min(max(span.settings.top_count for span in spans), vocab_size)
        top, top_ids = deterministic_sampling.topk(logprobs, count) if deterministic else logprobs.topk(count)
        places, first = [np.empty(0, np.int64)], 0
        for span in spans:
            if probe_ids := span.settings.probe_ids:
                places.append(np.add.outer(np.arange(first, first + span.rows) * vocab_size, probe_ids).ravel())
            first += span.rows
        probed = logprobs.view(-1)[upload(np.concatenate(places), torch.int64, logits.device)]
        chosen = logprobs.gather(1, targets.long().clamp(min=0)[:, None])[:, 0]
        self._arrays = [download(tensor) for tensor in (chosen, top_ids.int(), top, probed)]

    def collect(self) -> list[tuple[int, LogprobArrays]]:
        chosen, top_ids, top, probed = (tensor.numpy() for tensor in self._arrays)
        arrays, row, place = [], 0, 0
        for slot, count, settings in self._spans:
            rows, best, width = slice(row, row + count), slice(settings.top_count), len(settings.probe_ids)
            probes = probed[place : place + count * width].reshape(count, width)
            part = LogprobArrays(chosen[rows], top_ids[rows, best], top[rows, best], probes)
            if self._support is not None and settings.with_support:
                part = dataclasses.replace(part, support=self._support.numpy()[rows])
            arrays.append((slot, part))
            row, place = row + count, place + count * width
        return arrays


def _finite_bits(logits: Tensor) -> Tensor:
    """A bitmask has a fixed size. A list of ids would make the host wait for the device."""
    bits = functional.pad(logits.isfinite().to(torch.uint8), (0, -logits.shape[1] % 8)).unflatten(1, (-1, 8))
    return (bits << torch.arange(8, dtype=torch.uint8, device=logits.device)).sum(2, dtype=torch.uint8)


def by_slot(pending: list[PendingLogprobs]) -> dict[int, LogprobArrays]:
    parts: dict[int, list[LogprobArrays]] = {}
    for arrays in pending:
        for slot, part in arrays.collect():
            parts.setdefault(slot, []).append(part)
    return {
        slot: LogprobArrays(*map(np.concatenate, zip(*(vars(part).values() for part in span), strict=True)))
        for slot, span in parts.items()
    }
