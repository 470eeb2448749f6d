"""A checkpoint's config.json, in the publisher's spelling or in the one that transformers saves."""

from pathlib import Path
from typing import Any, TypeVar

from trunkline.common.errors import StartupError
from trunkline.common.model_files import read_json_object

T = TypeVar("T", int, float, bool, str, list, dict)

# Trainers change these, and they have no part in a forward pass.
_HARMLESS = (
    *("_name_or_path", "transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache"),
    *("attention_dropout", "initializer_range", "output_router_logits", "router_aux_loss_coef", "producer"),
)
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Config:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def first_difference(self, other: "Config") -> str | None:
        """A key that both have, with values that would make other models."""
        for key in sorted(self._values.keys() & other._values.keys()):
            ours, theirs = self._values[key], other._values[key]
            if key in _HARMLESS or key.endswith("_token_id"):
                continue
            if isinstance(ours, dict) and isinstance(theirs, dict):
                if inner := Config(ours).first_difference(Config(theirs)):
                    return f"{key}.{inner}"
            elif ours != theirs:
                return key
        return None

    def get(self, kind: type[T], *spellings: str, default: T | None = None) -> T:
        key = next((key for key in spellings if key in self._values), None)
        if key is None:
            if default is None:
                raise StartupError(f"The model's config has no {spellings[0]}")
            return default
        value = self._values[key]
        if kind in (int, float) and type(value) in (int, float) and kind(value) == value:
            value = kind(value)
        if type(value) is not kind:
            raise StartupError(f"{key} in the model's config should be of type {kind.__name__}, not {value!r}")
        return value

    def size(self, *spellings: str, default: int | None = None) -> int:
        value = self.get(int, *spellings, default=default)
        if value < 1:
            raise StartupError(f"{spellings[0]} in the model's config should be at least 1, not {value}")
        return value

    def expect(self, key: str, supported: Any) -> None:
        if self._values.get(key, supported) != supported:
            raise StartupError(f"The model's config has {key}={self._values[key]!r}; only {supported!r} is supported")

    def token_ids(self, key: str) -> list[int]:
        if isinstance(self._values.get(key), int):
            return [self._values[key]]
        return [token for token in self.get(list, key, default=[]) if isinstance(token, int)]

    @property
    def rope(self) -> "Config":
        outer = {key: self._values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        parts = (outer, self._values.get("rope_parameters", {}), self.get(dict, "rope_scaling", default={}))
        values = {key: value for part in parts for key, value in part.items() if value is not None}
        # An override may spell the kind the old way, beside a saved "rope_type": "default".
        return Config(values | ({"rope_type": values["type"]} if "type" in values else {}))


def read_config(folder: Path, overrides: dict[str, Any]) -> Config:
    return Config(_flattened(read_json_object(folder / "config.json")) | _flattened(overrides))


def _flattened(values: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint nests the keys of its language model."""
    text = Config(values).get(dict, "text_config", default={})
    return text | {key: value for key, value in values.items() if value is not None or key not in text}


def read_generation_config(folder: Path) -> Config:
    path = folder / "generation_config.json"
    return Config(read_json_object(path) if path.exists() else {})


def sampling_defaults(generation: Config) -> dict[str, float]:
    return {key: generation.get(float, key) for key in _SAMPLING_DEFAULTS if key in generation}
