"""A checkpoint's config.json, in the publisher's spelling or in the one that transformers saves."""

from pathlib import Path
from typing import Any, TypeVar

from trunkline.common.errors import StartupError
from trunkline.common.model_files import read_json_object

T = TypeVar("T", int, float, bool, str, list, dict)

_FLOAT32_TINY, _FLOAT32_MAX = 1.2e-38, 3.4e38
_ROPE_PARTS, _ROPE_GEOMETRY = ("rope_parameters", "rope_scaling"), ("rope_theta", "partial_rotary_factor")
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Config:
    """Typed access to the keys. A key may have several spellings, and null counts as absent."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._stated = values

    def replace(self, values: dict[str, Any]) -> "Config":
        return Config(self._stated | values)

    def with_defaults(self, **defaults: Any) -> "Config":
        """For the keys that are left out. One that is null stays off, as in transformers."""
        return Config(defaults | self._stated)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, kind: type[T], *spellings: str, default: T | None = None) -> T:
        key = next((key for key in spellings if key in self.values), None)
        if key is None:
            if default is None:
                raise StartupError(f"The model's config has no {spellings[0]}")
            return default
        value = self.values[key]
        if kind in (int, float) and type(value) in (int, float):
            if not abs(value) < _FLOAT32_MAX:
                raise StartupError(f"{key} in the model's config should be a finite float32 number, not {value}")
            value = kind(value) if kind is float or value == int(value) else value
        if type(value) is not kind:
            raise StartupError(f"{key} in the model's config should be of type {kind.__name__}, not {value!r}")
        return value

    def size(self, *spellings: str, default: int | None = None, least: int = 1, most: int = 2**48) -> int:
        value = self.get(int, *spellings, default=default)
        if not least <= value <= most:
            bound = f"at least {least}" if value < least else f"at most {most}"
            raise StartupError(f"{spellings[0]} in the model's config should be {bound}, not {value}")
        return value

    def positive(self, key: str, *, default: float | None = None, above: float = 0.0) -> float:
        """Kernels compute in float32, so a value that would round to `above` is refused too."""
        value = self.get(float, key, default=default)
        if value < above + _FLOAT32_TINY or value == above:
            raise StartupError(f"{key} in the model's config should be more than {above:g}, not {value}")
        return value

    def expect(self, key: str, supported: Any) -> None:
        if self.values.get(key, supported) != supported:
            raise StartupError(f"The model's config has {key}={self.values[key]!r}; only {supported!r} is supported")

    def token_ids(self, key: str) -> list[int]:
        if isinstance(self.values.get(key), int):
            return [self.values[key]]
        return [token for token in self.get(list, key, default=[]) if isinstance(token, int)]

    @property
    def rope(self) -> "Config":
        outer = {key: self.values.get(key) for key in _ROPE_GEOMETRY}
        parts = (outer, *(self.get(dict, key, default={}) for key in _ROPE_PARTS))
        values = {key: value for part in parts for key, value in part.items() if value is not None}
        # An override may use the old key "type", beside a saved "rope_type": "default".
        return Config(values | ({"rope_type": values["type"]} if "type" in values else {}))


def read_config(folder: Path, overrides: dict[str, Any]) -> Config:
    """An override replaces its key's whole value. Under `text_config` it is merged into it, as in vLLM."""
    values = _flattened(read_json_object(folder / "config.json"))
    text = Config(overrides).get(dict, "text_config", default={})
    for given, merges in ((text, True), (overrides, False)):
        for key, value in given.items():
            _override(values, key, value, merges)
    return Config(values)


def _override(values: dict[str, Any], key: str, value: Any, merges: bool) -> None:
    """RoPE's keys have an old and a new spelling, and an override in either must beat what is stored in the other."""
    for part in (name for name in _ROPE_PARTS if isinstance(values.get(name), dict)):
        if key in _ROPE_GEOMETRY and key in values[part]:
            values[part] = values[part] | {key: value}
        elif key == "rope_parameters" or (key == "rope_scaling" and not value):
            values |= {name: values[part][name] for name in _ROPE_GEOMETRY if name in values[part]}
            key = part
    if merges and isinstance(value, dict) and isinstance(values.get(key), dict):
        value = values[key] | value
    values[key] = value


def _flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint nests the keys of its language model."""
    text = Config(values).get(dict, "text_config", default={})
    return text | {key: value for key, value in values.items() if value is not None or key not in text}


def read_generation_config(folder: Path) -> Config:
    path = folder / "generation_config.json"
    return Config(read_json_object(path) if path.exists() else {})


def sampling_defaults(generation: Config) -> dict[str, float]:
    return {key: generation.get(float, key) for key in _SAMPLING_DEFAULTS if key in generation}
