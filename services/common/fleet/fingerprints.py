"""Tells models and tokenizers apart by their files, wherever those lie and whatever they are called."""

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_intdigest

from trunkline.common.errors import StartupError
from trunkline.common.model_files import DEEPSEEK_V32_ENCODER, KIMI_TOOL_ENCODER, locate, weight_files
from trunkline.common.models.image_processor import PROCESSOR_FILES
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import StoredTensor, list_tensors
from trunkline.common.tokenizer_files import TEKKEN_FILE, locate_tokenizer

_CONFIG_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *(DEEPSEEK_V32_ENCODER, KIMI_TOOL_ENCODER, "tiktoken.model", TEKKEN_FILE),
)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "added_tokens.json")
_NUMBERS = re.compile(r"\d+")
_ROUTER = re.compile(r"\.(gate|router)\.")
_BYTES_PER_KIND = 16 << 20
_MIN_SAMPLE_BYTES, _MAX_SAMPLE_BYTES = 512, 256 << 10
_LEGACY_SAMPLES_PER_FILE = _LEGACY_SAMPLE_BYTES = 256


def model_fingerprint(settings: Settings) -> str:
    """Covers the configs, and the name, type, shape and values of every tensor that a load would read.

    Reading all values would take minutes. So tensors whose names differ only in their numbers form a group, and share
    a budget of bytes evenly. Routers and small groups, such as norms and biases, are read whole.
    """
    folder, digest = _config_digest(settings, (*_CONFIG_FILES, "hf_quant_config.json", *PROCESSOR_FILES))
    tensors = {} if settings.load_format == "dummy" else _tensors_or_files(folder)
    kinds = [_NUMBERS.sub("", name) for name in tensors]
    budgets = {kind: max(_BYTES_PER_KIND // count, _MIN_SAMPLE_BYTES) for kind, count in Counter(kinds).items()}
    samples: defaultdict[Path, list[tuple[int, int, int]]] = defaultdict(list)
    for (name, (path, start, end, dtype, shape, _)), kind in zip(tensors.items(), kinds, strict=True):
        seed, size, budget = xxh3_64_intdigest(f"{name} {dtype} {shape}".encode()), end - start, budgets[kind]
        if size <= budget or _ROUTER.search(name):
            samples[path].append((start, size, seed))
            continue
        # A stack of experts gets a sample from the middle of each.
        count = max(-(-budget // _MAX_SAMPLE_BYTES), shape[0] if len(shape) > 2 else 1)
        length = min(max(budget // count, _MIN_SAMPLE_BYTES), size // count)
        for piece in range(count):
            samples[path].append((start + size * (2 * piece + 1) // (2 * count) - length // 2, length, seed + piece))
    # A sum, so that it does not matter which file holds a tensor.
    digest.update(str(sum(_hash_samples(path, sorted(places)) for path, places in samples.items())).encode())
    return digest.hexdigest()


def legacy_model_fingerprint(settings: Settings) -> str:
    """The name under which the first release stored a model's sessions. Its value must never change."""
    folder, digest = _config_digest(settings, _CONFIG_FILES)
    for path in () if settings.load_format == "dummy" else sorted(folder.glob("*.safetensors")):
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:  # It may be an unreadable leftover.
            size = path.stat().st_size
            starts = [size * index // _LEGACY_SAMPLES_PER_FILE for index in range(_LEGACY_SAMPLES_PER_FILE)]
            digest.update(b"".join(_read_spans(file.fileno(), [(start, _LEGACY_SAMPLE_BYTES) for start in starts])))
    return digest.hexdigest()


def tokenizer_fingerprint(settings: Settings) -> str:
    return _digest_of(locate_tokenizer(settings), _TOKENIZER_FILES).hexdigest()


def vocabulary_fingerprint(settings: Settings) -> str:
    """Leaves out the chat template and the tokenizer's options, which do not change what a token id means."""
    folder = locate_tokenizer(settings)
    has_known_format = any((folder / name).is_file() for name in _VOCABULARY_FILES)
    return _digest_of(folder, _VOCABULARY_FILES if has_known_format else _TOKENIZER_FILES).hexdigest()


def _config_digest(settings: Settings, names: tuple[str, ...]) -> tuple[Path, xxh3_64]:
    folder = locate(settings.model_path, settings.revision, weights=settings.load_format != "dummy")
    digest = _digest_of(folder, names)
    digest.update(json.dumps(json.loads(settings.json_model_override_args), sort_keys=True).encode())
    return folder, digest


def _tensors_or_files(folder: Path) -> dict[str, StoredTensor]:
    """If the headers cannot be read, each file counts as one tensor. Reporting the damage is the loader's job."""
    try:
        return list_tensors(folder)
    except StartupError:
        return {path.name: StoredTensor(path, 0, path.stat().st_size, "", ()) for path in weight_files(folder)}


def _hash_samples(path: Path, samples: list[tuple[int, int, int]]) -> int:
    """Each sample is a start, a length and a seed."""
    with path.open("rb", buffering=0) as file:
        contents = _read_spans(file.fileno(), [sample[:2] for sample in samples])
        return sum(map(xxh3_64_intdigest, contents, (seed for _, _, seed in samples)))


def _read_spans(file: int, spans: list[tuple[int, int]]) -> Iterator[bytes]:
    if hasattr(os, "posix_fadvise"):  # Announcing all reads first lets a cold disk serve them in parallel.
        for start, length in spans:
            os.posix_fadvise(file, start, max(length, 1), os.POSIX_FADV_WILLNEED)
    return (os.pread(file, length, start) for start, length in spans)


def _digest_of(folder: Path, names: tuple[str, ...]) -> xxh3_64:
    digest = xxh3_64()
    for name in names:
        if (folder / name).is_file():
            digest.update(name.encode() + (folder / name).read_bytes())
    return digest
