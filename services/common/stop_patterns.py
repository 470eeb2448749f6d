"""Compiles users' stop patterns. The router does so to refuse bad ones, and the detokenizer to match them."""

import functools
import math

import regex

_MAX_EXPANDED_SIZE = 20_000
_VERBOSE_FLAG = regex.compile(r"\(\?[a-zA-Z0-9]*x")
_GROUP_REPEAT = regex.compile(r"[)}](?:\+|\{(\d+))")
_COUNTED_REPEAT = regex.compile(r"(?<![)}])\{(\d+)")


@functools.lru_cache(maxsize=256)
def compile_stop_pattern(pattern: str) -> regex.Pattern[str]:
    """Raises ValueError, with the reason, for a pattern that is invalid or too dear to compile."""
    if _VERBOSE_FLAG.search(pattern):  # Its free spacing would hide repeats from the estimate below.
        raise ValueError("the verbose flag is not supported")
    if _expanded_size(pattern) > _MAX_EXPANDED_SIZE:
        raise ValueError("its repeat counts are too large")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except Exception as error:  # The parser lets errors of several kinds through.
        raise ValueError(str(error)) from error


def _expanded_size(pattern: str) -> int:
    """An upper bound on the compiled size: the compiler unrolls each repeat's minimum, and has no time limit."""
    copies = math.prod(int(count or 1) + 1 for count in _GROUP_REPEAT.findall(pattern))
    return copies * (len(pattern) + sum(map(int, _COUNTED_REPEAT.findall(pattern))))
