"""Settings of LoRA adapters."""

import json
import reprlib
from dataclasses import dataclass

from trunkline.common.errors import StartupError
from trunkline.common.settings.option import option

MAX_NAME_CHARACTERS = 256


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    enable_lora: bool = option(False, "Serve LoRA adapters. `--lora-paths` implies it.")
    lora_paths: tuple[str, ...] = option(
        (),
        "PEFT adapters to load at the start, each as `NAME=PATH`. A path is a directory or a Hugging Face repo id.",
        aliases=("--lora-modules",),
        is_list=True,
    )
    max_lora_rank: int | None = option(
        None, "The highest rank of an adapter. By default the highest in `--lora-paths`, and at least 16.", minimum=1
    )
    lora_target_modules: tuple[str, ...] = option(
        (),
        "The modules that adapters may change, such as `q_proj v_proj`, `experts` or `all`. "
        "By default those that `--lora-paths` change. Without any it is `auto`: all, but the routed experts only if "
        "their slots are small.",
        is_list=True,
    )
    max_loras_per_batch: int = option(
        8, "Adapters on the GPU at once. The others wait in host memory. The base model takes no slot.", minimum=1
    )
    max_loaded_loras: int | None = option(None, "The most adapters that may be loaded. By default no limit.", minimum=1)

    @property
    def serves_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def initial_loras(self) -> dict[str, str]:
        """The path of each adapter in --lora-paths, by name."""
        paths: dict[str, str] = {}
        for entry in self.lora_paths:
            name, path = _name_and_path(entry)
            if problem := name_problem(name):
                raise StartupError(f"--lora-paths: an adapter's name {problem}, not {reprlib.repr(name)}")
            if paths.setdefault(name, path) != path:
                raise StartupError(f"--lora-paths gives the name {name!r} to two adapters")
        if len(paths) > (self.max_loaded_loras or len(paths)):
            raise StartupError(f"--lora-paths has {len(paths)} adapters, which is more than --max-loaded-loras")
        return paths


def name_problem(name: str) -> str:
    """Why an adapter cannot have this name, as the rest of a sentence. Empty if it can."""
    if 0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable():
        return ""
    return f"must be 1 to {MAX_NAME_CHARACTERS} printable characters"


def _name_and_path(entry: str) -> tuple[str, str]:
    """An entry is NAME=PATH, a path that is its own name, or the JSON object of SGLang or of vLLM."""
    if not entry.startswith("{"):
        name, equals, path = entry.partition("=")
        path = path if equals else name
    else:
        try:
            fields = json.loads(entry)
        except (ValueError, RecursionError):
            fields = {}
        name, path = (fields.get(f"lora_{key}", fields.get(key)) for key in ("name", "path"))
    if not (isinstance(name, str) and isinstance(path, str) and path):
        raise StartupError(f'--lora-paths takes NAME=PATH or {{"name": NAME, "path": PATH}}, not {entry!r}')
    return name, path
