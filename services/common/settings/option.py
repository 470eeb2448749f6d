"""One definition gives a setting its flag, its TRUNKLINE_* variable and its line in the docs."""

from dataclasses import dataclass, field
from typing import Any

SERVICES = ("router", "tokenizer", "detokenizer", "worker")


@dataclass(frozen=True)
class Option:
    help: str
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    is_size: bool = False  # Takes the suffixes k, M, G, T and Ki, Mi, Gi, Ti.
    is_json_object: bool = False  # Kept as JSON text.
    is_list: bool = False  # Takes several values, and is a tuple of strings.
    secret: bool = False
    is_key: bool = False  # It is sent in a header, so it must be printable ASCII.
    other_variables: tuple[str, ...] = ()  # Read when no TRUNKLINE_* variable is set.
    services: tuple[str, ...] = ()  # Those that read it, if not the ones that read the rest of its group.


def option(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that is also a flag: `page_size` becomes `--page-size` and TRUNKLINE_PAGE_SIZE."""
    return field(default=default, repr=not details.get("secret"), metadata={"option": Option(help, **details)})
