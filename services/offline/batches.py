"""Splits a batch into one request for each prompt, so that it can be of any size and its progress can be shown."""

from typing import Any

from trunkline.offline.errors import EngineError

Body = dict[str, Any]


def is_nested(value: Any) -> bool:
    """Whether this is a list of lists, rather than one list of token ids or of messages."""
    return isinstance(value, list) and any(isinstance(item, list) for item in value)


def split_prompts(body: Body) -> list[Body] | None:
    """The requests of a `/generate` batch, or None if `body` is sent whole."""
    texts, token_ids = body.get("text"), body.get("input_ids")
    prompts = texts if isinstance(texts, list) else token_ids if is_nested(token_ids) else None
    if prompts is None or body.get("session_params"):  # A session's turn is one request.
        return None
    # As on the server, a list has a value for each prompt. A flat list of token ids to score is for all of them.
    columns = {
        name: value
        for name, value in body.items()
        if isinstance(value, list) and (name != "token_ids_logprob" or is_nested(value))
    }
    for name, column in columns.items():
        if len(column) != len(prompts):
            raise EngineError(f"{name} has {len(column)} values for {len(prompts)} prompts", 400)
    if (rid := body.get("rid")) and isinstance(rid, str):
        columns["rid"] = [f"{rid}_{index}" for index in range(len(prompts))]
    return [body | {name: column[index] for name, column in columns.items()} for index in range(len(prompts))]


def as_lists(value: Any) -> Any:
    """Turns an array, a tensor or a tuple, or a list of them, into lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if not isinstance(value, list | tuple):
        return value
    # Checking only the first item keeps a long list of token ids from being walked in Python.
    return [as_lists(item) for item in value] if value and type(value[0]) is not int else list(value)
