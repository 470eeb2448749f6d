"""Checked types for the flags of commands that are not services."""

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any


def _flag_type(parse: Callable[[str], Any], is_valid: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if is_valid(value := parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}")

    return checked


count_or_zero = _flag_type(int, lambda count: count >= 0, "a whole number")
positive_count = _flag_type(int, lambda count: count >= 1, "at least 1 and a whole number")
positive_rate = _flag_type(float, lambda rate: 0 < rate < math.inf, "a number above 0")
json_object = _flag_type(json.loads, lambda value: isinstance(value, dict), "a JSON object")
