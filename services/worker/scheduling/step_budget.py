"""How much of the prompts a step takes. It is limited in tokens, in prompt logprobs and in time."""

import math
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Collection

from trunkline.common.settings import Settings
from trunkline.worker.scheduling.cost_model import CostModel, StepSize
from trunkline.worker.scheduling.sequence import Sequence

# Chunks are cut at about this many prompt logprobs, since computing and copying them delays the step's other tokens.
_LOGPROB_VALUES_PER_STEP = 1 << 19
_DEFAULT_SECONDS = 0.1
_PLANNED_FRACTION = 0.92  # Of the time limit. The rest is for errors of prediction, and for delivering the tokens.
# So that a slow machine still prefills efficiently, the default limit leaves time for this many tokens at the start of
# a prompt, and leaves the chunks half of the step.
_EFFICIENT_CPU_CHUNK, _EFFICIENT_GPU_CHUNK = 128, 2048
_MIN_CHUNK = 16
_ROUND_CHUNK = 512  # Multiples of this fill a GPU's last wave of attention tiles, and the size of a CUDA graph.
_TOWER_FLOPS_PER_TOKEN = 6e9  # A first guess, from a model with 3B active parameters. The cost model corrects it.
SHORT_FRACTION = 1 / 4  # A prompt is short beside another if it has at most this fraction of its tokens to compute.


class StepTimer:
    """Measures a replica's steps. Its attention groups share one, since each step lasts as long as the slowest group's.

    Call `launched` after planning a step and before running it, and `retired` when it has ended.
    """

    def __init__(self, settings: Settings) -> None:
        self._is_default = settings.max_step_ms is None
        self._limit = _DEFAULT_SECONDS if settings.max_step_ms is None else settings.max_step_ms / 1000 or math.inf
        self._efficient_chunk = _EFFICIENT_CPU_CHUNK if settings.device == "cpu" else _EFFICIENT_GPU_CHUNK
        self.cost_model = CostModel(self._limit if self._limit < math.inf else _DEFAULT_SECONDS)
        self.running: list[Collection[Sequence]] = []  # By attention group.
        # The largest group's size in the step being planned. None if that step has no chunks.
        self.planned: StepSize | None = None
        # Each step's size, its launch time, and the number of steps in flight at its launch.
        self._in_flight: deque[tuple[StepSize | None, float, int]] = deque()
        self._stages = settings.pp_size
        self._last_end = -math.inf

    def max_seconds(self, decodes: StepSize) -> float:
        """How long a step with these decodes may be planned to take."""
        limit, cost = self._limit * _PLANNED_FRACTION, self.cost_model.seconds
        if not self._is_default:
            return limit
        return max(limit, 2 * cost(decodes), cost(decodes.with_chunk(0, self._efficient_chunk)))

    def launched(self) -> None:
        self._in_flight.append((self.planned, time.perf_counter(), len(self._in_flight) + 1))
        self.planned = None

    def retired(self) -> None:
        size, launched_at, depth = self._in_flight.popleft()
        start, self._last_end = max(launched_at, self._last_end), time.perf_counter()
        seconds = self._last_end - start
        if self._stages > 1:  # Its time in all stages. With more steps in flight than stages, it has also waited.
            seconds = (self._last_end - launched_at) * min(1, self._stages / depth)
        if size and seconds > 0:
            self.cost_model.add(size, seconds)


class StepBudget:
    """What one attention group's chunks may still add to the step that is being planned."""

    def __init__(self, timer: StepTimer, tokens: int) -> None:
        self._timer, self._cost = timer, timer.cost_model.seconds
        self._max_tokens, self._tokens, self._logprob_values = tokens, 0, 0
        groups = [[each for each in running if each.decode_until] for running in timer.running]
        self._decodes = [sequence for group in groups for sequence in group]
        context = max(sum(sequence.num_scheduled for sequence in group) for group in groups)
        self._size = StepSize(tokens=max(map(len, groups)), context_tokens=context)
        self._other_groups = timer.planned or self._size
        self._least_seconds = self._cost(self._size)
        self._max_seconds = timer.max_seconds(self._size)
        self._is_timed = False
        self.share = 1.0  # Of the step, for the chunks so far and the next one.

    def limit_time(self) -> None:
        """Applies the time limit even if no sequence is decoding."""
        self._is_timed = True

    def tokens_for(self, sequence: Sequence) -> int:
        """The length of its next chunk, which is at least 1."""
        start = sequence.num_scheduled
        most = min(len(sequence.tokens) - start, max(1, self._tokens_left))
        if width := _logprob_width(sequence):
            without_logprobs = max(0, sequence.next_logprob - 1 - start)
            most = min(most, without_logprobs + 1 + max(0, self._logprob_values_left) // width)

        def seconds(tokens: int) -> float:
            return self._seconds(self._size.with_chunk(start, tokens, width > 0))

        if seconds(most) <= self._allowed_seconds or not (self._is_timed or self._interrupts_decodes(sequence)):
            return most
        fitting = bisect_right(range(1, most), self._allowed_seconds, key=seconds)
        unit = min(_ROUND_CHUNK, 1 << max(0, fitting.bit_length() - 2))
        return min(most, max(_MIN_CHUNK, fitting - fitting % unit))

    def take(self, sequence: Sequence, start: int, tokens: int, logprobs: int) -> bool:
        """Counts a chunk, and returns whether there is room for another."""
        self._tokens += tokens
        self._logprob_values += logprobs * _logprob_width(sequence)
        self._size = self._size.with_chunk(start, tokens, logprobs > 0)
        self._timer.planned = self._size.at_least(self._other_groups)
        if self._tokens_left <= 0 or self._logprob_values_left <= 0:
            return False
        has_time = self._seconds(self._size.with_chunk(0, _MIN_CHUNK)) <= self._allowed_seconds
        return has_time or not (self._is_timed or self._interrupts_decodes(sequence))

    def take_tower_tokens(self, most: int, unit: int, token_flops: int) -> int:
        """Counts up to `most` tokens of the tower's blocks, and returns how many: at least one `unit`."""
        work = token_flops / _TOWER_FLOPS_PER_TOKEN
        tokens = min(most, max(1, int(self._tower_work_left / work) // unit) * unit)
        self._size = self._size._replace(tower_work=self._size.tower_work + tokens * work)
        self._timer.planned = self._size.at_least(self._other_groups)
        return tokens

    @property
    def has_tower_time(self) -> bool:
        return self._tower_work_left > 0

    @property
    def _tower_work_left(self) -> float:
        """The tower may do as much as a full chunk, and beside decodes it keeps to the time limit."""
        left = self._max_tokens * self.share - self._size.tower_work
        if self._decodes and (cost := self._cost(StepSize(steps=0, tower_work=1))):
            return min(left, (self._allowed_seconds - self._cost(self._size)) / cost)
        return left

    @property
    def _tokens_left(self) -> int:
        return int(self._max_tokens * self.share) - self._tokens

    @property
    def _logprob_values_left(self) -> int:
        return int(_LOGPROB_VALUES_PER_STEP * self.share) - self._logprob_values

    @property
    def _allowed_seconds(self) -> float:
        return self._least_seconds + (self._max_seconds - self._least_seconds) * self.share

    def _seconds(self, size: StepSize) -> float:
        return self._cost(size.at_least(self._other_groups))

    def _interrupts_decodes(self, prompt: Sequence) -> bool:
        """Whether the time limit applies to this prompt's chunks.

        Prompts of similar length that queued together are exempt from each other: such a batch ends soonest in full
        steps.
        """
        short = SHORT_FRACTION * len(prompt.tokens)
        return any(
            each.prefilled_at <= prompt.arrived_at or each.request.prompt_length <= short for each in self._decodes
        )


def _logprob_width(sequence: Sequence) -> int:
    request = sequence.request
    return (
        request.logprobs.values_per_token if request.logprobs and sequence.next_logprob < request.prompt_length else 0
    )
