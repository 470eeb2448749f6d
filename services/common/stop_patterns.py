"""Compiles users' stop patterns. The router does so to refuse bad ones, and the detokenizer to match them."""

import functools
import math

import regex

MAX_EXPANDED_SIZE = 20_000  # Of all the patterns of one request. A unit takes about 160 bytes when compiled.
# Free spacing would hide repeats from the size estimate, and full case folding makes a set a hundred times larger.
_UNSUPPORTED_FLAG = regex.compile(r"\(\?[a-zA-Z0-9]*(?:[xf]|V1)")
_GROUP_REPEAT = regex.compile(r"[)}](?:\+|\{(\d+))")
_COUNTED_REPEAT = regex.compile(r"([^)}])(?=\{(\d+))")
_COMPOSITE_ESCAPE_SIZE = 16  # Of \X and \R.


@functools.lru_cache(maxsize=32)
def compile_stop_pattern(pattern: str, flags: int = 0) -> regex.Pattern[str]:
    """Raises ValueError, with the reason, for a pattern that is invalid or too expensive to compile."""
    if _UNSUPPORTED_FLAG.search(pattern):
        raise ValueError("the verbose flag and full case folding (x, f and V1) are not supported")
    if expanded_size(pattern) > MAX_EXPANDED_SIZE:
        raise ValueError("its repeat counts are too large")
    try:
        return regex.compile(pattern, flags, cache_pattern=False)
    except Exception as error:  # The parser raises errors of several kinds.
        raise ValueError(str(error)) from error


def expanded_size(pattern: str) -> int:
    """An upper bound on the compiled size. The compiler unrolls each repeat's minimum, and has no time limit."""
    size = len(pattern)
    for repeat in _COUNTED_REPEAT.finditer(pattern):
        if repeat[1] == "]":  # A set may contain brackets, so assume that it began at the first one.
            size += int(repeat[2]) * (repeat.end() - pattern.find("[", 0, repeat.end()))
        else:
            size += int(repeat[2]) * (_COMPOSITE_ESCAPE_SIZE if repeat[1] in "XR" else 1)
    return size * math.prod(int(count or 1) + 1 for count in _GROUP_REPEAT.findall(pattern))
