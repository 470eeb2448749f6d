"""Finds stop strings and stop patterns in text that arrives in pieces."""

import functools
import time
from collections.abc import Sequence

import regex

from trunkline.common.stop_patterns import compile_stop_pattern

_MAX_SECONDS_PER_STEP = 0.1
_SECONDS_PER_SEARCH = 100e-6
_MAX_TIME_SHARE = 0.8
_CONTEXT_CHARACTERS = 64  # For anchors and word boundaries.
_LONG_CANDIDATE = 256  # Characters. A partial match this long is no longer scanned again for every token.
# Patterns that match the same texts in both directions: no anchors, look-arounds, back-references or atomic parts.
_REVERSIBLE = regex.compile(
    r"(?:\\[\WdDsSwWnrt]|\[\^|\(\?(?::|P<\w+>|[ims]+[:)])|\((?![?*])|(?:[*+?]|\{[\d,]+\})(?!\+)|[^\\(^${*+?])*+"
)

Span = tuple[int, int]  # A match's start and end, relative to the end of the text so far.


class SlowPatternError(Exception):
    pass


class PatternBudget:
    """The compiled patterns of one request, and the CPU time that its samples may still spend on them.

    Each search adds a little to the budget, which keeps the total linear in the output. The budget grows only between
    decode steps, and only up to a share of the time that has passed. So however many samples and patterns a request
    has, it can neither delay one step for long nor make the detokenizer fall behind the worker.
    """

    def __init__(self) -> None:
        self.compile = functools.cache(compile_stop_pattern)
        self.seconds = _MAX_SECONDS_PER_STEP
        self._searches = 0
        self._step_began = time.monotonic()

    def start_step(self, is_replay: bool = False) -> None:
        """A replay after a failover runs at full speed, so its share of the time is not limited."""
        earned, now = self._searches * _SECONDS_PER_SEARCH, time.monotonic()
        if not is_replay:
            earned = min(earned, (now - self._step_began) * _MAX_TIME_SHARE)
        if self.seconds > 0:
            self.seconds = min(self.seconds + earned, _MAX_SECONDS_PER_STEP)
        self._searches, self._step_began = 0, now

    def charge(self, seconds: float, searches: int) -> None:
        self._searches += searches
        # One long pause may be the garbage collector's, so it alone does not end a request.
        self.seconds -= min(seconds, _MAX_SECONDS_PER_STEP / 2)


class StopMatcher:
    """Holds back text while it could be the start of a stop. The stop that ends first wins, then the longer."""

    def __init__(
        self, strings: Sequence[str], patterns: Sequence[str], keep_stop: bool, budget: PatternBudget | None
    ) -> None:
        """`budget` is needed only with patterns."""
        self._strings = tuple(strings)
        self._initials = frozenset(string[:1] for string in self._strings)
        self._string_candidate = ""  # The longest end of the text that begins a stop string.
        self._patterns = tuple(map(budget.compile, patterns)) if budget else ()
        self._searches: list[_PatternSearch] = []  # Made at the first token: most samples of a large request wait.
        self._keep_stop = keep_stop
        self._budget = budget
        self._held: list[str] = []
        self._held_length = 0
        self.matched: str | None = None

    @property
    def held(self) -> str:
        return "".join(self._held)

    def push(self, text: str) -> str:
        """The text that is now safe to send. Sets `matched` if it is the last."""
        if not (self._held_length or self._patterns) and self._initials.isdisjoint(text):
            return text
        self._held.append(text)
        self._held_length += len(text)
        spans = self._find_strings(text)
        keep = len(self._string_candidate)
        if self._patterns:
            spans += self._find_patterns(text)
            keep = max(keep, *(search.candidate_length for search in self._searches))
        if keep >= self._held_length and not spans:
            return ""
        held = self.held
        if spans:
            start, end = (max(len(held) + each, 0) for each in min(spans, key=lambda span: span[::-1]))
            self.matched, self._held = held[start:end], []
            return held[: end if self._keep_stop else start]
        self._held, self._held_length = [held[-keep:]] if keep else [], keep
        return held[: len(held) - keep]

    def _find_strings(self, text: str) -> list[Span]:
        window, self._string_candidate = self._string_candidate + text, ""
        for start, letter in enumerate(window):
            if letter in self._initials:
                tail = window[start:]
                if any(stop.startswith(tail) for stop in self._strings):
                    self._string_candidate = tail
                    break
        starts = ((window.find(stop) - len(window), len(stop)) for stop in self._strings if stop in window)
        return [(start, start + length) for start, length in starts]

    def _find_patterns(self, text: str) -> list[Span]:
        budget = self._budget
        assert budget
        if budget.seconds <= 0:
            raise SlowPatternError
        began, timeout = time.thread_time(), budget.seconds / len(self._patterns)
        self._searches = self._searches or [_PatternSearch(pattern, budget) for pattern in self._patterns]
        try:
            spans = [span for search in self._searches if (span := search.push(text, timeout))]
        except TimeoutError:
            budget.seconds = 0
            raise SlowPatternError from None
        budget.charge(time.thread_time() - began, len(self._searches))
        return spans


class _PatternSearch:
    """One pattern in one sample. A match may have any length.

    The regex engine cannot resume a partial match, so each search starts again where the candidate began. For a long
    candidate that would be quadratic. It is therefore searched only when the latest characters could end a match,
    and each time that it has grown by an eighth, to learn if it has failed.
    """

    __slots__ = ("_compile", "_looks_behind", "_next_search", "_pieces", "_recent", "_regex", "candidate_length")

    def __init__(self, compiled: regex.Pattern[str], budget: PatternBudget) -> None:
        self._regex, pattern = compiled, compiled.pattern
        self._compile = budget.compile
        self._looks_behind = "(?<=" in pattern or "(?<!" in pattern  # Perhaps over any distance.
        self._pieces: list[str] = []  # The context, and then the candidate.
        self._recent = ""
        self._next_search = 0  # The candidate's length at which it is searched in any case.
        self.candidate_length = 0

    def push(self, text: str, timeout: float) -> Span | None:
        self._pieces.append(text)
        self.candidate_length += len(text)
        if self.candidate_length < self._next_search and not self._may_end_in(text, timeout):
            return None
        window = "".join(self._pieces)
        match = self._regex.search(window, len(window) - self.candidate_length, partial=True, timeout=timeout)
        if match and not match.partial:
            return match.start() - len(window), match.end() - len(window)
        length = self.candidate_length = len(window) - match.start() if match else 0
        self._pieces = [window if self._looks_behind else window[-length - _CONTEXT_CHARACTERS :]]
        self._next_search = 0
        if length > _LONG_CANDIDATE and _REVERSIBLE.fullmatch(self._regex.pattern):
            self._recent, self._next_search = window[-_LONG_CANDIDATE:], length + length // 8
        return None

    def _may_end_in(self, text: str, timeout: float) -> bool:
        """Matches backwards from each new character, which usually fails at once."""
        recent = self._recent = self._recent[-_LONG_CANDIDATE:] + text
        match = self._compile(self._regex.pattern, regex.REVERSE).match
        ends = range(len(recent) - len(text) + 1, len(recent) + 1)
        return any(match(recent, 0, end, partial=True, timeout=timeout / len(text)) for end in ends)
