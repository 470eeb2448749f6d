"""Resolves settings. A flag beats a TRUNKLINE_* variable, which beats the config file, which beats the default."""

import argparse
from collections.abc import Mapping
from typing import Any

from trunkline.common.errors import StartupError
from trunkline.common.settings import GROUPS, READERS, Settings
from trunkline.common.settings.config_file import read_config_file
from trunkline.common.settings.flags import Flag, flags_of

# The flags that most people need, which `--help` lists first.
_COMMON = (
    *("model_path", "served_model_name", "host", "port", "api_key", "tp_size", "dp_size", "context_length"),
    *("mem_fraction_static", "max_running_requests", "quantization", "kv_cache_dtype"),
)


def add_flags(parser: argparse.ArgumentParser, service: str | None = None) -> None:
    """Every flag is accepted. With a `service`, the help lists only those that it reads."""
    common = parser.add_argument_group("Common flags")
    common.add_argument("--config", metavar="FILE", help="A YAML file of settings, with flags as its keys.")
    for title, group in GROUPS.items():
        section = parser.add_argument_group(title)
        for flag in flags_of(group):
            form: dict[str, Any] = {"metavar": flag.placeholder}
            if flag.kind is bool:
                form = {"action": "store_const", "const": "true"}
            is_listed = service is None or service in READERS[flag.field]
            (common if flag.field in _COMMON else section).add_argument(
                *flag.spellings, dest=flag.field, help=_help(flag) if is_listed else argparse.SUPPRESS, **form
            )


def resolve(arguments: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    """`arguments` come from a parser that was set up with `add_flags`."""
    flags = flags_of(Settings)
    given = read_config_file(arguments.config, flags) if arguments.config else {}
    for flag in flags:
        # An empty variable counts as unset: that is what `NAME=${NAME}` leaves in a compose file.
        if variable := next(filter(environment.get, flag.variables), None):
            given[flag.field] = (variable, environment[variable])
        if (text := getattr(arguments, flag.field)) is not None:
            given[flag.field] = (flag.spellings[0], text)
    return Settings(**{flag.field: _value(flag, *given[flag.field]) for flag in flags if flag.field in given})


def _value(flag: Flag, origin: str, text: str) -> Any:
    try:
        return flag.parse(text)
    except ValueError as error:
        raise StartupError(f"{origin} {error}" + ("" if flag.option.secret else f", not {text!r}")) from None


def _help(flag: Flag) -> str:
    text = flag.option.help
    if flag.option.choices:
        text += f" One of {', '.join(flag.option.choices)}."
    if flag.kind is not bool and flag.default not in (None, ""):
        text += f" Default: {flag.default}."
    return text.replace("%", "%%")
