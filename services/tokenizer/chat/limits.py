"""Limits on rendering. The router limits a request's size, but a template can amplify it, or take quadratic time."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jinja2

from trunkline.tokenizer.errors import UnusableInputError

PROMPT_BYTES = 16 * 2**20
CPU_SECONDS = 10
JSON_CONTAINERS = 2**20  # The router counts them for each call's arguments, but not for all calls together.
_STEPS_PER_CLOCK_CHECK = 1024
_DICT_ATTRIBUTES = frozenset(dir(dict))


class RenderLimitError(UnusableInputError):
    def __init__(self, limit: str) -> None:
        super().__init__(f"rendering messages and tools as a prompt takes more than the limit of {limit}")


class _Budget:
    def __init__(self, fraction: float) -> None:
        self.json_bytes = self.steps = 0
        self.prompt_bytes = PROMPT_BYTES * fraction
        self._deadline = time.thread_time() + CPU_SECONDS * fraction

    def step(self) -> None:
        self.steps += 1
        if self.steps % _STEPS_PER_CLOCK_CHECK == 0 and time.thread_time() > self._deadline:
            raise RenderLimitError(f"{CPU_SECONDS} s of CPU time")


_UNLIMITED = _Budget(math.inf)
_budget = ContextVar("budget", default=_UNLIMITED)


@contextmanager
def render_budget(fraction: float = 1) -> Iterator[None]:
    """Rendering inside this block shares that fraction of the limits on size and time. Outside it, there are none."""
    token = _budget.set(_Budget(fraction))
    try:
        yield
    finally:
        _budget.reset(token)


def check_prompt_size(size: int) -> None:
    if size > _budget.get().prompt_bytes:
        raise RenderLimitError(f"{PROMPT_BYTES} bytes")


def prompt_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def load_messages(messages_json: bytes) -> list[dict[str, Any]]:
    messages = json.loads(messages_json, parse_int=_integer)
    if messages_json.count(b"[") + messages_json.count(b"{") > JSON_CONTAINERS:  # These may be inside strings.
        containers = [messages]
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            containers += (item for item in items if isinstance(item, list | dict))
            if len(containers) > JSON_CONTAINERS:
                raise RenderLimitError(f"{JSON_CONTAINERS} lists and objects")
    return messages


def _integer(digits: str) -> int | str:
    """A model that repeats itself can write more digits into a call than Python converts. They stay text."""
    return int(digits) if len(digits) <= sys.int_info.default_max_str_digits else digits


def enforce_limits(source: str) -> None:
    """Adds checks to transformers' cached compilation of a template, which `apply_chat_template` then uses."""
    from transformers.utils.chat_template_utils import _compile_jinja_template  # Only after torch has been hidden.

    template: Any = _compile_jinja_template(source)
    environment = template.environment
    if environment.filters["tojson"] is _tojson:
        return
    render = template.root_render_func
    template.root_render_func = lambda context: _limited_output(render(context))
    environment.filters["tojson"] = _tojson
    environment.getattr = _timed_lookup(environment, environment.getattr)
    environment.getitem = _timed_lookup(environment, environment.getitem)


def _limited_output(pieces: Iterable[str]) -> Iterator[str]:
    size = 0
    for piece in pieces:
        size += prompt_size(piece)
        check_prompt_size(size)
        yield piece


def _timed_lookup(environment: jinja2.Environment, lookup: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Every loop over a conversation looks up fields, so this is where a slow template can be stopped."""

    def timed(value: Any, key: Any) -> Any:
        _budget.get().step()
        if type(value) is dict and type(key) is str and key not in _DICT_ATTRIBUTES:  # Jinja's way is slower.
            return value[key] if key in value else environment.undefined(obj=value, name=key)
        return lookup(value, key)

    return timed


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """transformers' filter, with a limit. Indenting a deeply nested schema can make it hundreds of times larger."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None:
        return encoder.encode(value)
    budget, pieces = _budget.get(), []
    for piece in encoder.iterencode(value):
        budget.step()
        budget.json_bytes += prompt_size(piece)
        check_prompt_size(budget.json_bytes)
        pieces.append(piece)
    return "".join(pieces)
