"""Which files of a folder are the checkpoint."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import write_checkpoint
from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import list_tensors

NORM, INDEX = "model.norm.weight", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["model.safetensors", "model_old.safetensors", "a.safetensors"], None),
        (["model.safetensors", "shard.safetensors", INDEX], None),
        (["shard.safetensors", "zzz.safetensors", INDEX], None),
        (["model.safetensors", "other.safetensors", "zzz.safetensors"], "other.safetensors"),
        (["model.safetensors", "shard.safetensors", INDEX], INDEX),
    ],
)
def test_the_files_are_those_that_transformers_loads(tmp_path, files, named):
    write_checkpoint(tmp_path, "llama", num_hidden_layers=1, **({"transformers_weights": named} if named else {}))
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    for number, name in enumerate(files):
        if name == INDEX:
            index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "shard.safetensors")}
            (tmp_path / name).write_text(json.dumps(index))
        else:
            save_file(tensors | {NORM: torch.full([64], float(number))}, tmp_path / name, {"format": "pt"})
    loaded = files[int(AutoModelForCausalLM.from_pretrained(tmp_path).model.norm.weight[0].detach())]
    assert {tensor.path.name for tensor in list_tensors(tmp_path).values()} == {loaded}


def test_a_tensor_in_two_files_is_taken_from_the_indexed_one_or_refused(tmp_path):
    for name in "ab":
        save_file({"x": torch.zeros(1), name: torch.zeros(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(StartupError, match=r"x is stored in both a\.safetensors and b\.safetensors"):
        list_tensors(tmp_path)
    for wanted in ("a.safetensors", "b.safetensors"):
        places = {"a": "a.safetensors", "b": "b.safetensors", "x": wanted}
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
        assert {name: tensor.path.name for name, tensor in list_tensors(tmp_path).items()} == places


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:20],
        lambda content: content[:-1],
        lambda content: b"version https://git-lfs.github.com/spec/v1\n",
        lambda content: content.replace(b"[0,16]", b"[16,0]"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    save_file({"x": torch.zeros(4)}, path := tmp_path / "model.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=r"Cannot read .*model\.safetensors"):
        list_tensors(tmp_path)


@pytest.mark.parametrize("index", ["{", "[]", "{}", '{"weight_map": []}', '{"weight_map": {"x": 1}}'])
def test_a_damaged_index_is_named(tmp_path, index):
    (tmp_path / INDEX).write_text(index)
    with pytest.raises(StartupError, match=INDEX):
        list_tensors(tmp_path)
