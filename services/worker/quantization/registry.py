"""The known weight formats, and which of them each module of a checkpoint has."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.families import read_quantization_config
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.quantization import compressed_tensors, modelopt
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.cache_scales import asks_for_fp8_cache
from trunkline.worker.quantization.fp4 import Mxfp4
from trunkline.worker.quantization.fp8 import Fp8, Mxfp8, OnlineFp8
from trunkline.worker.quantization.int4 import Awq, Gptq
from trunkline.worker.quantization.unquantized import Unquantized

# Each reads a quantization_config, and returns formats by module: a name, a glob, or "re:" and a regular expression.
DETECTORS: list[Callable[[Config], Mapping[str, WeightFormat]]] = [
    modelopt.detect,
    compressed_tensors.detect,
    Mxfp4.detect,
    Fp8.detect,
    Mxfp8.detect,
    Awq.detect,
    Gptq.detect,
]

_METHODS = ("fp8", "mxfp8", "mxfp4", "modelopt", compressed_tensors.METHOD, "awq", "gptq")
_SKIP_KEYS, _MODELOPT_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers"), ("exclude_modules", "ignore")


@dataclasses.dataclass(frozen=True)
class Quantization:
    rules: tuple[tuple[str, WeightFormat], ...] = ()  # Modules, and the format that they may have.
    # Needed only where no tensors show a module's format.
    skipped: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    has_cache_scales: bool = False

    @functools.cached_property
    def formats(self) -> list[WeightFormat]:
        return list(dict.fromkeys(format for _, format in self.rules))

    def format_of(self, weights: Weights, module: str, *, quantizable: bool = True) -> WeightFormat:
        """Publishers leave some modules, such as routers, unquantised.

        The tensors decide, and the rules only say what to try first: a config may name modules as transformers does
        in memory, which is not always as they are stored.
        """
        named = [self._named[name] for name in _with_parents(module) if name in self._named]
        matched = [format for pattern, format in self._patterns if pattern.match(module)]
        if weights.is_dummy or any(isinstance(format, OnlineFp8) for format in matched):
            spellings = module, module.replace(".language_model.", ".")  # GLM-5.3-Flash's list has the second.
            is_skipped = not quantizable or (self.skipped and any(map(self._skip_pattern.match, spellings)))
            candidates = named if is_skipped else named + matched
        else:
            candidates = [format for format in (*named, *matched, *self.formats) if format.is_stored(weights, module)]
        return candidates[0] if candidates else Unquantized()

    @functools.cached_property
    def _named(self) -> dict[str, WeightFormat]:
        """A config may name each of tens of thousands of experts."""
        return {name: format for name, format in self.rules if not _is_pattern(name)}

    @functools.cached_property
    def _patterns(self) -> list[tuple[re.Pattern[str], WeightFormat]]:
        return [(_compiled(_expression(name)), format) for name, format in self.rules if _is_pattern(name)]

    @functools.cached_property
    def _skip_pattern(self) -> re.Pattern[str]:
        # Whole parts of a name: "mlp.gate" does not cover "mlp.gate_proj".
        globs = (name + tail for name in self.skipped if not name.startswith("re:") for tail in ("", ".*"))
        expressions = [_expression(name) for name in self.skipped if name.startswith("re:")]
        expressions.append(rf"(?:.*\.)?(?:{'|'.join(map(fnmatch.translate, globs)) or '(?!)'})")
        return _compiled("|".join(expressions))


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


def _is_pattern(name: str) -> bool:
    return name.startswith("re:") or "*" in name


def _expression(pattern: str) -> str:
    return f"(?:{pattern.removeprefix('re:')})" if pattern.startswith("re:") else fnmatch.translate(pattern)


def _compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise StartupError(f"The checkpoint's quantization_config has a bad regular expression: {error}") from None


def read_quantization(folder: Path, config: Config, flag: str | None) -> Quantization:
    """`flag` is the value of --quantization."""
    stated = read_quantization_config(folder, config) or Config({})
    stored = _detect(stated) if stated.values else Quantization()
    flags = [stated.values.get("quant_method"), *(name for format in stored.formats for name in format.flags)]
    if flag is None or flag in flags or (flag in ("modelopt", "modelopt_mixed") and "quant_algo" in stated):
        return stored
    if flag == "fp8" and not stored.rules:
        return Quantization((("*", OnlineFp8()),), has_cache_scales=stored.has_cache_scales)
    found = " and ".join(dict.fromkeys(format.kind.upper() for format in stored.formats)) or "not quantised"
    raise StartupError(f"--quantization {flag}: the checkpoint is {found}. Without the flag it is served as it is")


def _detect(stated: Config) -> Quantization:
    rules = tuple(rule for detect in DETECTORS for rule in detect(stated).items())
    method = stated.get(str, "quant_method", default="an unnamed method")
    if not rules and method not in _METHODS:  # A known method may quantise only the KV cache.
        raise StartupError(
            f"The checkpoint is quantised with {method}, which is not supported; these are: {', '.join(_METHODS)}"
        )
    # A mixed export names its modules. What it excludes may still have the format of the checkpoint that it came from.
    keys = _SKIP_KEYS if stated.values.get("quant_algo") == modelopt.MIXED else _MODELOPT_SKIP_KEYS + _SKIP_KEYS
    skipped = [*map(str, stated.get(list, *keys, default=[]))]
    if method == "gptq":
        skipped += [f"re:{name[2:]}" for name in stated.get(dict, "dynamic", default={}) if name.startswith("-:")]
    return Quantization(rules, tuple(skipped), asks_for_fp8_cache(stated))
