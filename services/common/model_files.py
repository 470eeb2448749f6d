"""Finds a model's files: in a directory, in the Hugging Face cache, or on the hub."""

import json
import os
from pathlib import Path

from trunkline.common.errors import StartupError

DEEPSEEK_V32_ENCODER = "encoding/encoding_dsv32.py"
_METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*token*.py", DEEPSEEK_V32_ENCODER]
_WEIGHTS = ["*.safetensors"]
# Repos keep other copies of the weights in subfolders (onnx/, original/) and as consolidated files.
# Subfolders are ignored by kind of file, since "*/*" would hide DeepSeek's encoder.
_DUPLICATES = [*(f"*/{pattern}" for pattern in _METADATA + _WEIGHTS), "*token*/*", "consolidated*"]


def locate(path_or_repo: str, revision: str | None, *, weights: bool) -> Path:
    """The directory with the model's configs, tokenizer and, if asked, weights. Asks the hub only if it must."""
    if directory := _local_directory(path_or_repo):
        return directory
    return _cached(path_or_repo, revision, weights) or fetch(path_or_repo, revision, weights=weights)


def fetch(path_or_repo: str, revision: str | None, *, weights: bool) -> Path:
    """Like `locate`, but first brings the cache up to date with the hub, if the hub answers."""
    if directory := _local_directory(path_or_repo):
        return directory
    from huggingface_hub import snapshot_download

    try:
        snapshot = Path(
            snapshot_download(
                path_or_repo,
                revision=revision,
                allow_patterns=_METADATA + _WEIGHTS if weights else _METADATA,
                ignore_patterns=_DUPLICATES,
            )
        )
    except Exception as error:  # The hub, its HTTP client and its storage backend share no base class.
        if cached := _cached(path_or_repo, revision, weights):
            return cached
        raise StartupError(f"cannot get the model {path_or_repo!r}: {_explain(error, revision)}") from error
    if weights and not _has_weights(snapshot):
        raise StartupError(
            f"the model {path_or_repo!r} has no complete safetensors weights, on the hub or in the cache; "
            "other formats are not read"
        )
    return snapshot


def _local_directory(path_or_repo: str) -> Path | None:
    path = Path(os.path.expanduser(path_or_repo))  # Path's own raises for an unknown user.
    if not path_or_repo:
        raise StartupError("no model was given: name a directory or a Hugging Face repo with --model")
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"the model {path_or_repo!r} is a file: name the directory that holds config.json")
    if path_or_repo.startswith(("/", ".", "~")) or path_or_repo.count("/") > 1:
        raise StartupError(f"the model directory {path_or_repo!r} does not exist")
    return None


def _cached(repo: str, revision: str | None, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, "config.json" if weights else "tokenizer_config.json", revision=revision)
    except ValueError:  # Not a repo id; the download says so.
        return None
    if not isinstance(found, str):
        return None
    snapshot = Path(found).parent
    return snapshot if not weights or _has_weights(snapshot) else None


def _has_weights(snapshot: Path) -> bool:
    index = snapshot / "model.safetensors.index.json"
    if not index.exists():
        return any(snapshot.glob("*.safetensors"))
    return all((snapshot / shard).exists() for shard in set(json.loads(index.read_text())["weight_map"].values()))


def _explain(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "it is gated; accept its terms on the hub and run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "it is neither a directory nor a Hugging Face repo that you can read"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not a directory, it is not in the cache, and the hub did not supply it"
    return " ".join(str(error).split()) or type(error).__name__
