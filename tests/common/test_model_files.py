import json

import huggingface_hub.constants
import pytest
from huggingface_hub.utils import filter_repo_objects

from trunkline.common.errors import StartupError
from trunkline.common.model_files import fetch, locate

METADATA = {"config.json", "tokenizer_config.json", "tokenizer.json", "merges.txt", "chat_template.jinja"}


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The cache folder of the repo a/b, holding two shards of weights, while the hub is out of reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit = "1" * 40
    folder = tmp_path / "models--a--b/snapshots" / commit
    folder.mkdir(parents=True)
    (tmp_path / "models--a--b/refs").mkdir()
    (tmp_path / "models--a--b/refs/main").write_text(commit)
    shards = {"x": "model-1.safetensors", "y": "model-2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in (*METADATA, *shards.values()):
        (folder / name).write_text("{}")
    return folder


def test_a_directory_is_taken_as_it_is(tmp_path):
    assert locate(str(tmp_path), None, weights=True) == tmp_path


@pytest.mark.parametrize("find", [locate, fetch])
def test_the_cache_is_enough(snapshot, find):
    assert find("a/b", None, weights=True) == snapshot


def test_half_downloaded_weights_are_not_enough(snapshot):
    (snapshot / "model-2.safetensors").unlink()
    assert locate("a/b", None, weights=False) == snapshot
    with pytest.raises(StartupError, match="'a/b'"):
        locate("a/b", None, weights=True)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("", "no model was given"),
        ("/no/such/folder", "does not exist"),
        (__file__, "is a file"),
        ("a/other", "not in the cache"),
        ("not a name", "neither a directory nor"),
    ],
)
def test_a_missing_model_is_one_line(snapshot, name, complaint):
    with pytest.raises(StartupError, match=complaint) as error:
        locate(name, None, weights=True)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("weights", [False, True])
def test_only_what_is_needed_is_downloaded(snapshot, monkeypatch, weights):
    unwanted = ["pytorch_model.bin", "onnx/model.onnx", "original/model.safetensors", "consolidated.safetensors"]
    unwanted += ["original/config.json", "encoding/test_input_1.json", "inference/model.py", "tokenizer/convert.py"]
    wanted, downloaded = METADATA | {"encoding/encoding_dsv32.py"}, set()

    def download(repo, revision, **patterns):
        downloaded.update(filter_repo_objects([*wanted, "model.safetensors", *unwanted], **patterns))
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    fetch("a/b", None, weights=weights)
    assert downloaded == wanted | ({"model.safetensors"} if weights else set())
