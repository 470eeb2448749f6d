"""A checkpoint's safetensors files."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import read_json_object


def open_tensors(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None


def list_tensors(folder: Path) -> dict[str, Path]:
    """The file of each stored tensor."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        files = sorted({folder / name for name in read_json_object(index).get("weight_map", {}).values()})
    else:
        files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise StartupError(f"{folder} has no safetensors weights; --load-format dummy runs without them")
    return {name: path for path in files for name in open_tensors(path).keys()}  # noqa: SIM118  (not a dict)
