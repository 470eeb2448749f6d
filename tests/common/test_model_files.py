import json
import shutil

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


def downloads(snapshot, monkeypatch, repo_files, *, weights=True):
    """The files that `fetch` takes from a repo, which maps names to contents."""
    shutil.rmtree(snapshot)

    def download(repo, revision, **patterns):
        for name in filter_repo_objects(repo_files, **patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / name).write_text(repo_files[name])
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    fetch("a/b", None, weights=weights)
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}


@pytest.mark.parametrize("weights", [False, True])
def test_only_what_is_needed_is_downloaded(snapshot, monkeypatch, weights):
    unwanted = ["pytorch_model.bin", "onnx/model.onnx", "original/model.safetensors", "consolidated.safetensors"]
    unwanted += ["original/config.json", "encoding/test_input_1.json", "inference/model.py", "tokenizer/convert.py"]
    wanted = METADATA | {"encoding/encoding_dsv32.py"}
    repo = dict.fromkeys([*wanted, "model.safetensors", "model_old.safetensors", *unwanted], "{}")
    taken = downloads(snapshot, monkeypatch, repo, weights=weights)
    assert taken == wanted | ({"model.safetensors"} if weights else set())


@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        ({}, {"part[1].safetensors", "parts/2.safetensors"}),
        ({"model.safetensors": ""}, {"model.safetensors"}),
        ({"model.safetensors": "", "config.json": '{"transformers_weights": "old.safetensors"}'}, {"old.safetensors"}),
    ],
)
def test_only_the_weights_that_are_loaded_are_downloaded(snapshot, monkeypatch, more, wanted):
    shards = {"x": "part[1].safetensors", "y": "parts/2.safetensors"}
    repo = dict.fromkeys([*METADATA, *shards.values(), "old.safetensors"], "{}")
    repo["model.safetensors.index.json"] = json.dumps({"weight_map": shards})
    assert {name for name in downloads(snapshot, monkeypatch, repo | more) if name.endswith(".safetensors")} == wanted
