"""Which weight format a checkpoint has, and which of its modules have it."""

import fnmatch
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from trunkline.common.errors import StartupError
from trunkline.common.model_files import read_json_object
from trunkline.worker.checkpoints.config import Config

PLAIN, FP8, NVFP4, MXFP4 = "plain", "fp8", "nvfp4", "mxfp4"
FP8_BLOCK = 128

_FLAG_VALUES = {"fp8": FP8, "modelopt_fp4": NVFP4, "modelopt": NVFP4, "mxfp4": MXFP4}
_KNOWN = "block FP8, ModelOpt NVFP4 and MXFP4 are"


@dataclass(frozen=True)
class Quantization:
    kind: str = PLAIN
    skipped: tuple[str, ...] = ()  # Real weights speak for themselves; dummy ones go by this list.
    while_loading: bool = False  # The checkpoint is not quantised, and we are to do it.
    has_cache_scales: bool = False
    scale_suffix: str | None = None  # Set if a module's scales do not have the format's usual name.

    def skips(self, module: str) -> bool:
        return bool(self.skipped and self._skip_pattern.match(module))

    @functools.cached_property
    def _skip_pattern(self) -> re.Pattern[str]:
        # A whole name, or a parent: "mlp.gate" does not cover "mlp.gate_proj".
        return re.compile("|".join(fnmatch.translate(name + tail) for name in self.skipped for tail in ("", ".*")))


def read_quantization(folder: Path, config: Config, requested: str | None) -> Quantization:
    stored = _stored_quantization(folder, config)
    if requested is None or _FLAG_VALUES[requested] == stored.kind:
        return stored
    if requested == "fp8" and stored.kind == PLAIN:
        return Quantization(FP8, while_loading=True)
    found = "not quantised" if stored.kind == PLAIN else stored.kind.upper()
    raise StartupError(f"--quantization {requested}: the checkpoint is {found}. Without the flag it is served as it is")


def _stored_quantization(folder: Path, config: Config) -> Quantization:
    if (modelopt := folder / "hf_quant_config.json").exists():
        return _modelopt(Config(Config(read_json_object(modelopt)).get(dict, "quantization")))
    if "quantization_config" not in config:
        return Quantization()
    stated = Config(config.get(dict, "quantization_config"))
    method = stated.get(str, "quant_method", default="an unnamed method")
    skipped = tuple(map(str, stated.get(list, "modules_to_not_convert", "ignored_layers", default=[])))
    match method:
        case "fp8":
            if (block := stated.get(list, "weight_block_size", default=[])) != [FP8_BLOCK, FP8_BLOCK]:
                scales = f"blocks of {block}" if block else "one scale per tensor"
                raise StartupError(f"The checkpoint is FP8 with {scales}, which is not supported; blocks of 128 are")
            stated.expect("activation_scheme", "dynamic")
            stated.expect("fmt", "e4m3")
            return Quantization(FP8, skipped)
        case "mxfp4":
            return Quantization(MXFP4, skipped)
        case "modelopt" | "modelopt_fp4":
            return _modelopt(stated)
    raise StartupError(f"The checkpoint is quantised with {method}, which is not supported; {_KNOWN}")


def _modelopt(stated: Config) -> Quantization:
    if (algorithm := stated.get(str, "quant_algo", default="an unnamed algorithm")) != "NVFP4":
        raise StartupError(f"The checkpoint is quantised with ModelOpt {algorithm}, which is not supported; {_KNOWN}")
    stated.expect("group_size", 16)
    stated.expect("kv_cache_quant_algo", "FP8")
    skipped = tuple(map(str, stated.get(list, "exclude_modules", "ignore", default=[])))
    return Quantization(NVFP4, skipped, has_cache_scales="kv_cache_quant_algo" in stated or "kv_cache_scheme" in stated)
