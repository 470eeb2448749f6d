"""Finds stop strings and stop patterns in text that arrives in pieces, at a cost that does not grow with it."""

import time
from collections.abc import Sequence

from trunkline.common.stop_patterns import compile_stop_pattern

# A pattern's match may be this long, and it may look this far behind its start.
MAX_PATTERN_MATCH = 1024
_PATTERN_CONTEXT = 64

_BURST_SECONDS = 0.05
_SECONDS_PER_SEARCH = 100e-6


class SlowPatternError(Exception):
    pass


class Allowance:
    """The CPU time that one request's patterns may still use. Each search earns a little, up to a small burst."""

    def __init__(self) -> None:
        self.seconds = _BURST_SECONDS

    def charge(self, seconds: float) -> None:
        self.seconds = min(self.seconds + _SECONDS_PER_SEARCH - seconds, _BURST_SECONDS)


class StopMatcher:
    """Holds back text while it could be the start of a stop. The stop that ends first wins, then the longer."""

    def __init__(self, strings: Sequence[str], patterns: Sequence[str], keep_stop: bool, allowance: Allowance) -> None:
        self._strings = tuple(strings)
        self._initials = frozenset(string[:1] for string in strings)
        self._patterns = tuple(patterns)
        self._keep_stop = keep_stop
        self._allowance = allowance
        self._context = ""
        self.held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """The text that is now safe to send. Sets `matched` if it is the last."""
        if not (self.held or self._patterns) and self._initials.isdisjoint(text):
            return text
        window = self.held + text
        spans = [(start, start + len(stop)) for stop in self._strings if (start := window.find(stop)) >= 0]
        safe = self._start_of_unfinished_string(window)
        for pattern in self._patterns:
            start, end = self._search(pattern, window)
            if end is not None:
                spans.append((start, end))
            safe = min(safe, max(start, len(window) - MAX_PATTERN_MATCH))
        if spans:
            start, end = min(spans, key=lambda span: span[::-1])
            self.matched, self.held = window[start:end], ""
            return window[: end if self._keep_stop else start]
        released, self.held = window[:safe], window[safe:]
        self._context = (self._context + released)[-_PATTERN_CONTEXT:]
        return released

    def _start_of_unfinished_string(self, window: str) -> int:
        for start, letter in enumerate(window):
            if letter in self._initials:
                tail = window[start:]
                if any(stop.startswith(tail) for stop in self._strings):
                    return start
        return len(window)

    def _search(self, pattern: str, window: str) -> tuple[int, int | None]:
        """A match's start and end, or with no end, the first place where one may yet start."""
        compiled = compile_stop_pattern(pattern)
        if self._allowance.seconds <= 0:
            raise SlowPatternError
        offset = len(self._context)
        began = time.thread_time()
        try:
            match = compiled.search(self._context + window, offset, partial=True, timeout=self._allowance.seconds)
        except TimeoutError:
            self._allowance.seconds = 0
            raise SlowPatternError from None
        self._allowance.charge(time.thread_time() - began)
        if match is None:
            return len(window), None
        return max(match.start() - offset, 0), None if match.partial else max(match.end() - offset, 0)
