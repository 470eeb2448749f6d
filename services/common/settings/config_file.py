"""Reads the YAML file of `--config`. Its keys are flags without their leading dashes."""

import json
from pathlib import Path

import yaml

from trunkline.common.errors import StartupError
from trunkline.common.settings.flags import Given
from trunkline.common.settings.spellings.names import OWN_FLAGS, closest_name, find_rule, normalized

FORMAT_VERSION = 1

_VERSION_KEY = "format-version"
_NULL = "tag:yaml.org,2002:null"


def read_config_file(path: str) -> list[Given]:
    """Values are taken as typed, since YAML's guesses would turn the revision `1.10` into 1.1 and `no` into false."""
    entries = [(_key(key), f"{path}, line {key.start_mark.line + 1}", value) for key, value in _pairs(path)]
    for key, place, value in entries:
        if key == _VERSION_KEY and value.value != str(FORMAT_VERSION):
            found = repr(value.value) if isinstance(value, yaml.ScalarNode) else "not a number"
            raise StartupError(f"{place}: {_VERSION_KEY} is {found}, and this trunkline reads {FORMAT_VERSION}")

    given, seen = [], set()
    for key, place, value in entries:
        if key == _VERSION_KEY:
            continue
        if not find_rule(key):
            similar = closest_name(key)
            raise StartupError(f"{place}: unknown key {key!r}" + (f"; did you mean {similar!r}?" if similar else ""))
        if (flag := OWN_FLAGS.get(key, key)) in seen:
            raise StartupError(f"{place}: {key} is set twice")
        if value.tag != _NULL:
            seen.add(flag)
            given.append(Given(key, _text(value, key, f"{place}: {key}"), f"{place}: {key}"))
    return given


def _pairs(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        document = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"cannot read the config file {path!r}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path}, line {line}: not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not UTF-8 or UTF-16 text") from error
    if document is None or document.tag == _NULL:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise StartupError(f"{path} must hold `key: value` lines")
    return document.value


def _key(node: yaml.Node) -> str:
    return normalized(node.value) if isinstance(node, yaml.ScalarNode) else yaml.serialize(node).strip()


def _text(node: yaml.Node, key: str, origin: str) -> str:
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if key in OWN_FLAGS and not (OWN_FLAGS[key].option.is_json_object or OWN_FLAGS[key].option.is_list):
        raise StartupError(f"{origin} takes a single value")
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise StartupError(f"{origin} must hold only what JSON can") from error
