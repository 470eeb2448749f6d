"""The files of a PEFT LoRA adapter: its config, and the names and shapes of its matrices."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from trunkline.common.errors import StartupError
from trunkline.common.model_files import LORA_FILES
from trunkline.common.stored_tensors import StoredTensor, read_header

CONFIG_FILE, WEIGHTS_FILE = LORA_FILES
_MATRIX = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_FLOATS = ("F16", "BF16", "F32", "F64")
# With any of these set, the adapter computes something other than the base model plus B A x.
_UNSUPPORTED_KEYS = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_Rank = Annotated[int, msgspec.Meta(ge=1)]


class PeftConfig(msgspec.Struct):
    """The defaults are PEFT's."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    peft_version: str = ""

    def rank(self, *names: str) -> int:
        """`names` are what PEFT may have called the module."""
        return int(_by_pattern(self.rank_pattern, names, self.r))

    def scale(self, *names: str) -> float:
        rank = self.rank(*names)
        return _by_pattern(self.alpha_pattern, names, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def swaps_expert_axes(self) -> bool:
        """Before 0.19, PEFT took a stack of experts to be [experts, inputs, outputs]."""
        version = re.match(r"0\.(\d{1,6})\.", self.peft_version)
        return bool(version and int(version[1]) < 19)


class MatrixPair(NamedTuple):
    """The tensors of one module: A is [rank, inputs], and B is [outputs, rank]."""

    module: str
    a: str
    b: str
    a_shape: tuple[int, ...]
    b_shape: tuple[int, ...]


class PeftAdapter(NamedTuple):
    config: PeftConfig
    stored: dict[str, StoredTensor] | None  # None: it has only a config, and gets dummy weights.
    pairs: list[MatrixPair]


def read_adapter(folder: Path, *, may_be_dummy: bool = False) -> PeftAdapter:
    """Reads the config and the tensors' header. Raises StartupError for anything but plain LoRA."""
    config = _read_config(folder / CONFIG_FILE)
    if not (folder / WEIGHTS_FILE).exists():
        if may_be_dummy:
            return PeftAdapter(config, None, [])
        raise StartupError(f"{folder} has no {WEIGHTS_FILE}; other formats are not read")
    stored, modules = read_header(folder / WEIGHTS_FILE), dict[str, dict[str, str]]()
    for name, tensor in stored.items():
        if not (found := _MATRIX.fullmatch(name)):
            raise StartupError(f"The adapter has {name}, but only the lora_A and lora_B of linear layers are supported")
        if tensor.dtype not in _FLOATS or len(tensor.shape) != 2:
            raise StartupError(f"{name} must be a matrix of floats, not {tensor.dtype} of the shape {tensor.shape}")
        modules.setdefault(found[1].removeprefix("base_model.model."), {})[found[2]] = name
    for module, names in modules.items():
        if len(names) < 2:
            raise StartupError(f"The adapter lacks the lora_{'B' if 'A' in names else 'A'} of {module}")
    if not modules:
        raise StartupError(f"{folder / WEIGHTS_FILE} has no tensors")
    pairs = [(module, names["A"], names["B"]) for module, names in modules.items()]
    return PeftAdapter(config, stored, [MatrixPair(m, a, b, stored[a].shape, stored[b].shape) for m, a, b in pairs])


def _read_config(path: Path) -> PeftConfig:
    try:
        given = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        config = msgspec.convert({key: value for key, value in given.items() if value is not None}, PeftConfig)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            _matches(pattern, "")
    except (OSError, ValueError, RecursionError, re.error, msgspec.ValidationError) as error:
        raise StartupError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    unsupported = [key for key in _UNSUPPORTED_KEYS if given.get(key)]
    unsupported += [
        key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if given.get(key) not in (plain, None)
    ]
    if unsupported:
        raise StartupError(
            f"The adapter has {unsupported[0]} = {json.dumps(given[unsupported[0]])}, which is not supported"
        )
    if (init := str(given.get("init_lora_weights"))).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise StartupError(
            f"The adapter has init_lora_weights = {init!r}, which changes the base weights. Save it as plain LoRA, "
            "with PEFT's path_initial_model_for_weight_conversion"
        )
    return config


def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name) is not None


def _by_pattern(values: dict[str, int] | dict[str, float], names: tuple[str, ...], default: float) -> float:
    """The first pattern that matches the end of a name, from a dot on, decides."""
    return next((value for key, value in values.items() if any(_matches(key, name) for name in names)), default)
