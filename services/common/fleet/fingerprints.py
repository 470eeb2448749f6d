"""Tells models and tokenizers apart by their files, wherever those lie and whatever they are called."""

import json
from pathlib import Path

from xxhash import xxh3_64

from trunkline.common.model_files import DEEPSEEK_V32_ENCODER, locate
from trunkline.common.settings import Settings
from trunkline.common.tokenizer_files import locate_tokenizer

_CONFIG_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    DEEPSEEK_V32_ENCODER,
)
_SAMPLES_PER_FILE = 256
_SAMPLE_BYTES = 256


def model_fingerprint(settings: Settings) -> str:
    """Covers the configs and an even sample of each weight file, since reading them all would take minutes."""
    has_weights = settings.load_format != "dummy"
    folder = locate(settings.model_path, settings.revision, weights=has_weights)
    digest = _digest_of(folder, _CONFIG_FILES)
    digest.update(json.dumps(json.loads(settings.json_model_override_args), sort_keys=True).encode())
    for path in sorted(folder.glob("*.safetensors")) if has_weights else ():
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for index in range(_SAMPLES_PER_FILE):
                file.seek(size * index // _SAMPLES_PER_FILE)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def tokenizer_fingerprint(settings: Settings) -> str:
    return _digest_of(locate_tokenizer(settings), _TOKENIZER_FILES).hexdigest()


def _digest_of(folder: Path, names: tuple[str, ...]) -> xxh3_64:
    digest = xxh3_64()
    for name in names:
        if (folder / name).is_file():
            digest.update(name.encode() + (folder / name).read_bytes())
    return digest
