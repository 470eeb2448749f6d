"""The known weight formats, and which of them each module of a checkpoint has."""

import fnmatch
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.families import read_quantization_config
from trunkline.worker.checkpoints.weights import Weights
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.fp4 import Mxfp4, Nvfp4
from trunkline.worker.quantization.fp8 import Fp8, OnlineFp8
from trunkline.worker.quantization.unquantized import Unquantized

FORMATS: list[type[WeightFormat]] = [Nvfp4, Mxfp4, Fp8]  # A module has the first that fits it.

_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")


@dataclass(frozen=True)
class Quantization:
    rules: tuple[tuple[str, WeightFormat], ...] = ()  # A pattern of module names, and the format that they may have.
    skipped: tuple[str, ...] = field(default=(), compare=False)  # Needed only where no tensors show a module's format.
    has_cache_scales: bool = False

    def format_of(self, weights: Weights, modules: Iterable[str], *, quantizable: bool = True) -> WeightFormat:
        """The format of modules fused into one GEMM. Publishers leave some, such as routers, unquantised."""
        formats = {module: self._module_format(weights, module, quantizable) for module in modules}
        if len(distinct := set(formats.values())) > 1:
            raise StartupError(f"{', '.join(formats)} do not have one weight format, which is not supported")
        return distinct.pop()

    def _module_format(self, weights: Weights, module: str, quantizable: bool) -> WeightFormat:
        for format in (format for pattern, format in self.rules if fnmatch.fnmatchcase(module, pattern)):
            if weights.is_dummy or isinstance(format, OnlineFp8):
                if quantizable and not (self.skipped and self._skip_pattern.match(module)):
                    return format
            elif format.is_stored(weights, module):
                return format
        return Unquantized()

    @functools.cached_property
    def _skip_pattern(self) -> re.Pattern[str]:
        # A whole name, or a parent: "mlp.gate" does not cover "mlp.gate_proj".
        return re.compile("|".join(fnmatch.translate(name + tail) for name in self.skipped for tail in ("", ".*")))


def read_quantization(folder: Path, config: Config, flag: str | None) -> Quantization:
    """`flag` is the value of --quantization."""
    stated = read_quantization_config(folder, config)
    stored = _detect(stated) if stated else Quantization()
    if flag is None or any(flag in format.flags for _, format in stored.rules):
        return stored
    if flag in Fp8.flags and not stored.rules:
        return Quantization((("*", OnlineFp8()),))
    found = " and ".join(format.kind.upper() for _, format in stored.rules) or "not quantised"
    raise StartupError(f"--quantization {flag}: the checkpoint is {found}. Without the flag it is served as it is")


def _detect(stated: Config) -> Quantization:
    method = stated.get(str, "quant_method", default="an unnamed method")
    if is_modelopt := method in Nvfp4.flags:
        method = f"ModelOpt {stated.get(str, 'quant_algo', default='an unnamed algorithm')}"
    if not (rules := tuple(rule for format in FORMATS for rule in format.detect(stated).items())):
        known = ", ".join(format.kind.upper() for format in FORMATS)
        raise StartupError(f"The checkpoint is quantised with {method}, which is not supported; these are: {known}")
    stated.expect("kv_cache_quant_algo", "FP8")
    has_cache_scales = is_modelopt and ("kv_cache_quant_algo" in stated or "kv_cache_scheme" in stated)
    return Quantization(rules, tuple(map(str, stated.get(list, *_SKIP_KEYS, default=[]))), has_cache_scales)
