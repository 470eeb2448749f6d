"""Finds and loads the model's tokenizer."""

import os
import sys
from pathlib import Path
from typing import Any

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate
from trunkline.common.settings import Settings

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

    try:
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and tokenizers raise anything, a bare Exception included.
        raise unusable_tokenizer(directory, error) from error


def unusable_tokenizer(directory: Path, cause: object) -> StartupError:
    return StartupError(f"cannot load a tokenizer from {directory}: {' '.join(str(cause).split())}; {_REMEDY}")
