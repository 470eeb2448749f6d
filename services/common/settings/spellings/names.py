"""Looks up a flag by any of its names. A name has no leading dashes here."""

import difflib
import functools
import re
from collections.abc import Iterable

from trunkline.common.settings import Settings
from trunkline.common.settings.flags import Flag, flags_of
from trunkline.common.settings.spellings.other_engines import OTHER_FLAGS, OTHER_VALUES
from trunkline.common.settings.spellings.rules import SWITCH, VALUE, Rule, Texts, negated

OWN_FLAGS = {spelling[2:]: flag for flag in flags_of(Settings) for spelling in flag.spellings}


def normalized(name: str) -> str:
    """What follows a dot is a path of JSON keys, which keep their underscores."""
    flag, dot, keys = name.partition(".")
    return flag.replace("_", "-") + dot + keys


def find_rule(name: str) -> Rule | None:
    name, dot, _ = name.partition(".")
    if flag := OWN_FLAGS.get(name):
        rule = Rule(SWITCH if flag.kind is bool else VALUE, functools.partial(_own, flag))
        return rule if flag.option.is_json_object or not dot else None
    if name in OTHER_FLAGS:
        return OTHER_FLAGS[name] if OTHER_FLAGS[name].takes == VALUE or not dot else None
    if name.startswith("no-") and not dot and (switch := find_rule(name[3:])) and switch.takes == SWITCH:
        translate = switch.translate
        return Rule(SWITCH, lambda text: translate(negated(text)))
    return None


def closest_name(name: str, others: Iterable[str] = ()) -> str | None:
    known = [*OWN_FLAGS, *OTHER_FLAGS, *others]
    known += [f"no-{each}" for each in known if name.startswith("no-") and find_rule(f"no-{each}")]
    return next(iter(difflib.get_close_matches(name.lower().partition(".")[0], known, n=1)), None)


def _own(flag: Flag, text: str) -> Texts:
    if text in flag.option.choices:
        return {flag.field: text}
    if (value := OTHER_VALUES.get(flag.field, str)(text)) is None:
        return {}
    return {flag.field: next((choice for choice in flag.option.choices if _letters(choice) == _letters(value)), value)}


def _letters(text: str) -> str:
    return re.sub("[-_]", "", text.lower())
