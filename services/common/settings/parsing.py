"""Resolves settings. A flag beats a TRUNKLINE_* variable, which beats the config file, which beats the default."""

import argparse
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trunkline.common.errors import StartupError
from trunkline.common.settings import GROUPS, READERS, Settings
from trunkline.common.settings.config_file import read_config_file
from trunkline.common.settings.flags import Flag, Given, flags_of
from trunkline.common.settings.option import Option
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.common.settings.spellings.command_line import CARRIER
from trunkline.common.settings.spellings.names import OWN_FLAGS, find_rule
from trunkline.common.settings.spellings.other_engines import (
    ALL_RANKS_CP,
    EXPERT_PARALLEL,
    MASTER_ADDR,
    MASTER_PORT,
    PREFILL_CP,
)

logger = logging.getLogger(__name__)

_VLLM_LAYOUT = (
    Flag(EXPERT_PARALLEL, bool, False, Option("")),
    Flag(PREFILL_CP, int, 1, Option("", minimum=1)),
    Flag(ALL_RANKS_CP, bool, False, Option("")),
    Flag(MASTER_ADDR, str, None, Option("")),
    Flag(MASTER_PORT, int, 29501, Option("", minimum=1, maximum=65535)),
)
# The flags that most people need, which `--help` lists first.
_COMMON = (
    *("model_path", "served_model_name", "host", "port", "api_key", "tp_size", "dp_size", "context_length"),
    *("mem_fraction_static", "max_running_requests", "quantization", "kv_cache_dtype"),
)


class Resolution(NamedTuple):
    settings: Settings
    flagged: list[str]  # The settings that flags gave, as opposed to variables or the config file.
    passed_over: list[str]

    def log_passed_over(self) -> None:
        if self.passed_over:
            logger.warning("Passed over, as not needed here: %s", ", ".join(dict.fromkeys(self.passed_over)))


class _Text(NamedTuple):
    origin: str
    text: str
    is_per_group: bool


class _Record(argparse.Action):
    """Keeps the flags in their order, since several spellings may give one setting."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        name, text = str(option)[2:], "true" if self.nargs == 0 else values
        if self.nargs == "+":
            text = json.dumps(values, ensure_ascii=False)
        if option == CARRIER:
            name, _, text = text.partition("=")
            if not find_rule(name):
                parser.error(f"unknown flag {CARRIER}")
        else:
            setattr(namespace, self.dest, text)
        namespace.flags = [*namespace.flags, Given(name, text, f"--{name}")]


def add_flags(parser: argparse.ArgumentParser, service: str | None = None) -> None:
    """Every flag is accepted. With a `service`, the help lists only those that it reads."""
    common = parser.add_argument_group("Common flags")
    common.add_argument("--config", metavar="FILE", help="A YAML file of settings, with flags as its keys.")
    common.add_argument(CARRIER, dest="flags", default=[], action=_Record, help=argparse.SUPPRESS)
    for title, group in GROUPS.items():
        section = parser.add_argument_group(title)
        for flag in flags_of(group):
            form: dict[str, Any] = {"nargs": 0} if flag.kind is bool else {"metavar": flag.placeholder}
            if flag.option.is_list:
                form = {"nargs": "+", "metavar": "TEXT"}
            is_listed = service is None or service in READERS[flag.field]
            (common if flag.field in _COMMON else section).add_argument(
                *flag.spellings, action=_Record, help=_help(flag) if is_listed else argparse.SUPPRESS, **form
            )


def resolve(arguments: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    """`arguments` come from a parser that was set up with `add_flags`."""
    return resolve_flags(arguments.flags, arguments.config, environment).settings


def resolve_flags(flags: Sequence[Given], config: str | None, environment: Mapping[str, str]) -> Resolution:
    """Of two `flags` for one setting, the later wins."""
    passed_over: list[str] = []
    in_file, in_variables, in_flags = (
        _translate(source, passed_over)
        for source in (read_config_file(config) if config else [], _variables(environment), flags)
    )
    texts = {field: each for field, each in (in_file | in_variables | in_flags).items() if each}
    fields = {flag.field: flag for flag in (*OWN_FLAGS.values(), *_VLLM_LAYOUT)}
    values = {field: _value(fields[field], origin, text) for field, (origin, text, _) in texts.items()}
    layout = {flag.field: values.pop(flag.field, flag.default) for flag in _VLLM_LAYOUT}
    settings = _with_token_shards(Settings(**values), layout.pop(PREFILL_CP), layout.pop(ALL_RANKS_CP))
    settings = _with_vllm_layout(settings, **layout)
    if per_group := [field for field, each in texts.items() if each.is_per_group and values[field] > 0]:
        groups = resolve_parallel(settings).attn_dp_size
        settings = replace(settings, **{field: values[field] * groups for field in per_group})
    return Resolution(settings, [field for field in in_flags if field in READERS], passed_over)


def _variables(environment: Mapping[str, str]) -> list[Given]:
    """An empty variable counts as unset: that is what `NAME=${NAME}` leaves in a compose file."""
    found = {flag: next(filter(environment.get, flag.variables), None) for flag in OWN_FLAGS.values()}
    return [Given(flag.spellings[0][2:], environment[name], name) for flag, name in found.items() if name]


def _translate(source: Sequence[Given], passed_over: list[str]) -> dict[str, _Text | None]:
    texts: dict[str, _Text | None] = {}
    for name, text, origin in _with_dotted_keys_joined(source):
        rule = find_rule(name)
        assert rule, "each source refuses unknown names in its own words"
        try:
            translated = rule.translate(text)
        except ValueError as error:
            raise StartupError(f"{origin} {error}") from None
        if not translated:
            passed_over.append(f"--{name} {text}" if name in OWN_FLAGS else f"--{name}")
        for field, value in translated.items():
            subject = origin if value == text else f"{origin} sets --{field.replace('_', '-')}, which"
            texts[field] = None if value is None else _Text(subject, value, rule.is_per_group)
    return texts


def _with_dotted_keys_joined(source: Sequence[Given]) -> list[Given]:
    """`--flag.a.b 1` puts {"a": {"b": 1}} into the JSON object of `--flag`."""
    joined: list[Given] = []
    for name, text, origin in source:
        name, *keys = name.split(".")
        if keys:
            earlier = [each for each in joined if each.name == name]
            joined = [each for each in joined if each.name != name]
            inner = whole = _json_or_text(earlier[-1].text) if earlier else {}
            for key in keys[:-1]:
                inner = inner.setdefault(key, {}) if isinstance(inner, dict) else None
            if not isinstance(inner, dict):
                raise StartupError(f"{origin} adds a key to something that is not a JSON object")
            inner[keys[-1]] = _json_or_text(text)
            text = json.dumps(whole)
        joined.append(Given(name, text, origin))
    return joined


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _with_token_shards(settings: Settings, added: int, is_enabled: bool) -> Settings:
    """vLLM's size adds ranks. SGLang's switch, without a size, makes each rank of an attention group a shard."""
    if added > 1:
        if settings.attn_cp_size > 1:
            raise StartupError("Give --attn-cp-size or --prefill-context-parallel-size, not both")
        return replace(settings, tp_size=settings.tp_size * added, attn_cp_size=added)
    if is_enabled and settings.attn_cp_size == 1:
        return replace(settings, attn_cp_size=settings.tp_size // resolve_parallel(settings).attn_dp_size)
    return settings


def _with_vllm_layout(
    settings: Settings, enable_expert_parallel: bool, master_addr: str | None, master_port: int
) -> Settings:
    """vLLM counts TP within a DP attention group, and divides the experts among the ranks of all groups."""
    if master_addr:
        host = f"[{master_addr}]" if ":" in master_addr else master_addr
        settings = replace(settings, dist_init_addr=f"{host}:{master_port}")
    if not enable_expert_parallel:
        return settings
    if settings.dp_size > 1 and settings.attn_dp_size == 1 and not settings.enable_dp_attention:
        ranks = settings.tp_size * settings.dp_size
        settings = replace(settings, tp_size=ranks, attn_dp_size=settings.dp_size, dp_size=1)
    if settings.ep_size not in (1, settings.tp_size):
        raise StartupError(f"--enable-expert-parallel means --ep-size {settings.tp_size}, not {settings.ep_size}")
    return replace(settings, ep_size=settings.tp_size)


def _value(flag: Flag, origin: str, text: str) -> Any:
    try:
        return flag.parse(text)
    except ValueError as error:
        raise StartupError(f"{origin} {error}" + ("" if flag.option.secret else f", not {text!r}")) from None


def _help(flag: Flag) -> str:
    text = flag.option.help
    if flag.option.choices:
        text += f" One of {', '.join(flag.option.choices)}."
    if flag.kind is not bool and flag.default not in (None, "", ()):
        text += f" Default: {flag.default}."
    return text.replace("%", "%%")
