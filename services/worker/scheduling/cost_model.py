"""Predicts how long a step with prompt tokens takes, from the measured times of earlier ones."""

import operator
from typing import NamedTuple

import numpy as np


class StepSize(NamedTuple):
    """The counts in which a step's time is about linear."""

    steps: float = 1  # The fixed cost: launching kernels and reading the weights.
    tokens: float = 0
    attention_pairs: float = 0  # Query-key pairs of the chunks.
    context_tokens: float = 0  # Read from the KV cache.
    prompt_logprobs: float = 0
    tower_work: float = 0  # The vision tower's FLOPs, in units that cost about as much as a token.

    def with_chunk(self, start: int, tokens: int, has_logprobs: bool = False) -> "StepSize":
        chunk = 0, tokens, tokens * (start + tokens / 2), start, tokens * has_logprobs, 0
        return StepSize(*map(operator.add, self, chunk))

    def at_least(self, other: "StepSize") -> "StepSize":
        return StepSize(*map(max, self, other))


# Until steps of varied sizes have been measured, the costs relative to a token's are taken to be these.
_PRIOR = np.log(StepSize(64, 1, 1 / 4096, 1 / 256, 1 / 4, 1))
_PRIOR_WEIGHT = 0.001 * np.array(StepSize(0.3, 0, 1, 2, 1, 0.3))
_RATIOS = np.eye(len(_PRIOR)) - np.eye(len(_PRIOR))[1]
_PENALTY = _RATIOS.T @ np.diag(_PRIOR_WEIGHT) @ _RATIOS

_SAMPLES_PER_SIZE = 3
_DECAY, _MIN_RECENCY = 0.9, 0.02  # Recent steps weigh most, but old ones are kept for rare sizes.
_TOLERANCE = 0.05  # Huber's threshold on the relative error, so that a delayed step does not distort the fit.
_MAX_ITERATIONS = 12


class CostModel:
    """A robust least-squares fit of relative errors. It solves for the costs' logarithms, so each stays positive."""

    def __init__(self, target_seconds: float) -> None:
        """The fit is most accurate for steps that take about `target_seconds` or more."""
        self._target = target_seconds
        self._samples: dict[tuple[int, ...], list[tuple[float, ...]]] = {}  # By order of size: number, time and size.
        self._count = 0
        self._costs: list[float] = [0.0] * len(_PRIOR)

    def seconds(self, size: StepSize) -> float:
        """0 until a step has been measured."""
        return sum(map(operator.mul, self._costs, size))

    def add(self, size: StepSize, seconds: float) -> None:
        key = int(size.tokens).bit_length(), int(size.attention_pairs).bit_length() // 2, size.tower_work > size.tokens
        samples = self._samples.setdefault(key, [])
        if len(samples) == _SAMPLES_PER_SIZE and max(seconds, self.seconds(size)) < self._target / 8:
            return  # The sample would hardly change the fit, and refitting is slow relative to so short a step.
        self._count += 1
        samples[:] = [*samples[1 - _SAMPLES_PER_SIZE :], (self._count, seconds, *size)]
        if self._count == 1:
            self._costs = (np.exp(_PRIOR) * seconds / (np.exp(_PRIOR) @ size)).tolist()
        else:
            self._fit()

    def _fit(self) -> None:
        table = np.array([sample for samples in self._samples.values() for sample in samples])
        ages, seconds, sizes = self._count - table[:, 0], table[:, 1], table[:, 2:]
        recency, log_costs = np.maximum(_DECAY**ages, _MIN_RECENCY), np.log(self._costs)
        for _ in range(_MAX_ITERATIONS):  # Gauss-Newton, with Huber's weights.
            parts = sizes * np.exp(log_costs)
            predicted = parts.sum(1)
            errors, shares = np.log(seconds / predicted), parts / predicted[:, None]
            relevance = np.clip(np.minimum(seconds, predicted) / self._target, 0.1, 1)
            weighted = shares.T * (recency * relevance / np.maximum(1, np.abs(errors) / _TOLERANCE))
            change = np.linalg.solve(weighted @ shares + _PENALTY, weighted @ errors + _PENALTY @ (_PRIOR - log_costs))
            log_costs += change / max(1, largest := np.abs(change).max())
            if largest < 0.01:
                break
        self._costs = np.exp(log_costs).tolist()
