"""Finds and loads the model's tokenizer."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate, read_json_object
from trunkline.common.settings import Settings
from trunkline.common.tiktoken_files import read_tiktoken

_REMEDY = "name another with --tokenizer-path, or serve token ids with --skip-tokenizer-init"


def locate_tokenizer(settings: Settings) -> Path:
    if settings.tokenizer_path and settings.tokenizer_path != settings.model_path:
        return locate(settings.tokenizer_path, None, weights=False)
    return locate(settings.model_path, settings.revision, weights=False)


def load_with_transformers(directory: Path, trust_remote_code: bool) -> Any:
    # Given a bare config.json, transformers makes up an empty tokenizer.
    if not any(any(directory.glob(pattern)) for pattern in ("tokenizer*", "vocab.*")):
        raise unusable_tokenizer(directory, "it has no tokenizer files")
    # Hiding torch keeps transformers from importing it, which saves seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    definition = read_tiktoken(directory)
    try:
        if definition:
            return _with_definition(directory, definition)
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and tokenizers raise anything, a bare Exception included.
        raise unusable_tokenizer(directory, error) from error


def _with_definition(directory: Path, definition: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    config = read_json_object(directory / "tokenizer_config.json")
    settings = {key: config.get(key) for key in ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")}
    if (template := directory / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(definition)), **settings)


def unusable_tokenizer(directory: Path, cause: object) -> StartupError:
    return StartupError(f"cannot load a tokenizer from {directory}: {' '.join(str(cause).split())}; {_REMEDY}")
