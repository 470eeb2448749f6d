"""Finds a model's files: in a directory, in the Hugging Face cache, or on the hub."""

import contextlib
import glob
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trunkline.common import logs
from trunkline.common.errors import StartupError

DEEPSEEK_V32_ENCODER = "encoding/encoding_dsv32.py"
KIMI_TOOL_ENCODER = "tool_declaration_ts.py"
LORA_FILES = ("adapter_config.json", "adapter_model.safetensors")
_METADATA = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*token*.py"]
_METADATA += [DEEPSEEK_V32_ENCODER, KIMI_TOOL_ENCODER]
_SINGLE_FILE, _INDEX, _ANY_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "*.safetensors"
# Repos keep other copies of the weights in subfolders (onnx/, original/) and as consolidated files.
# Subfolders are ignored by kind of file, since "*/*" would hide DeepSeek's encoder.
_DUPLICATES = [*(f"*/{pattern}" for pattern in [*_METADATA, _ANY_WEIGHTS]), "*token*/*", "consolidated*"]


def locate(path_or_repo: str, revision: str | None, *, weights: bool) -> Path:
    """The directory with the model's configs, tokenizer and, if asked, weights. Asks the hub only if it must."""
    if directory := _local_directory(path_or_repo):
        return directory
    return _cached(path_or_repo, revision, weights) or fetch(path_or_repo, revision, weights=weights)


def fetch(
    path_or_repo: str, revision: str | None, *, weights: bool, before_weights: Callable[[Path], None] | None = None
) -> Path:
    """Like `locate`, but first brings the cache up to date with the hub, if the hub answers.

    If weights must be downloaded, `before_weights` first gets the folder with the other files.
    """
    if directory := _local_directory(path_or_repo):
        return directory
    try:
        snapshot = _download(path_or_repo, revision, weights, before_weights)
    except StartupError:
        raise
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


def locate_lora(path_or_repo: str) -> Path:
    """The directory of a PEFT adapter. A repo is brought up to date with the hub, if the hub answers."""
    if not (folder := _local_directory(path_or_repo, "adapter", LORA_FILES[0])):
        from huggingface_hub import snapshot_download

        try:
            folder = Path(snapshot_download(path_or_repo, allow_patterns=list(LORA_FILES)))
        except Exception as error:  # As in `fetch`.
            raise StartupError(f"cannot get the adapter {path_or_repo!r}: {_explain(error, None)}") from error
    if not (folder / LORA_FILES[0]).is_file():
        raise StartupError(f"the adapter {path_or_repo!r} has no {LORA_FILES[0]}")
    return folder.absolute()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return values


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. If it would find none, all safetensors files."""
    if (entry := _entry_file(folder)) is None:
        return sorted(folder.glob(_ANY_WEIGHTS))
    return [folder / name for name in sorted(set(indexed_files(folder).values()))] or [entry]


def weights_on_hub(path_or_repo: str, folder: Path) -> list[str] | None:
    """The names of the files that `fetch` would download into `folder`. None if they are already on disk."""
    if _local_directory(path_or_repo) or _has_weights(folder):
        return None
    from huggingface_hub import list_repo_files
    from huggingface_hub.utils import filter_repo_objects

    names = list_repo_files(path_or_repo, revision=folder.name)
    if (single := _named_in_config(folder) or _SINGLE_FILE) in names and not single.endswith(".json"):
        return [single]
    others = filter_repo_objects(names, allow_patterns=_ANY_WEIGHTS, ignore_patterns=_DUPLICATES)
    return sorted(set(indexed_files(folder).values()) or others)


def indexed_files(folder: Path) -> dict[str, str]:
    """The file of each tensor, if the checkpoint is read through an index."""
    if (index := _entry_file(folder)) is None or index.suffix != ".json":
        return {}
    files = read_json_object(index).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files")
    return files


def _entry_file(folder: Path) -> Path | None:
    """The weights' file or index, in transformers' order of preference."""
    if named := _named_in_config(folder):
        return folder / named
    return next((folder / name for name in (_SINGLE_FILE, _INDEX) if (folder / name).is_file()), None)


def _named_in_config(folder: Path) -> str:
    return str(read_json_if_present(folder / "config.json").get("transformers_weights") or "")


def _download(repo: str, revision: str | None, weights: bool, before_weights: Callable[[Path], None] | None) -> Path:
    from huggingface_hub import snapshot_download

    snapshot = Path(snapshot_download(repo, revision=revision, allow_patterns=_METADATA, ignore_patterns=_DUPLICATES))

    def add(patterns: list[str], ignored: list[str] | None = None) -> None:
        # A snapshot's folder is named by its commit, and the branch may move meanwhile.
        with logs.progress(
            f"Downloading {repo}", lambda: f"{_bytes_on_disk(snapshot.parents[1] / 'blobs') / 1e9:.1f} GB"
        ):
            snapshot_download(repo, revision=snapshot.name, allow_patterns=patterns, ignore_patterns=ignored)

    if weights and before_weights and not _has_weights(snapshot):
        before_weights(snapshot)
    if weights:
        add([glob.escape(_named_in_config(snapshot) or _SINGLE_FILE)])
        if _entry_file(snapshot) is None:
            add([_ANY_WEIGHTS], _DUPLICATES)
        elif missing := [path for path in weight_files(snapshot) if not path.exists()]:
            add([glob.escape(os.path.relpath(path, snapshot)) for path in missing])
    return snapshot


def _bytes_on_disk(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # A finished download is renamed.
            total += path.stat().st_blocks * 512
    return total


def _local_directory(path_or_repo: str, kind: str = "model", config: str = "config.json") -> Path | None:
    path = Path(os.path.expanduser(path_or_repo))  # Path's own raises for an unknown user.
    if not path_or_repo:
        raise StartupError("no model was given: name a directory or a Hugging Face repo with --model")
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"the {kind} {path_or_repo!r} is a file: name the directory that holds {config}")
    if path_or_repo.startswith(("/", ".", "~")) or path_or_repo.count("/") > 1:
        raise StartupError(f"the {kind} directory {path_or_repo!r} does not exist")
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
    files = weight_files(snapshot)
    return bool(files) and all(path.exists() for path in files)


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
