import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from trunkline.common.fleet import fingerprints
from trunkline.common.settings import Settings

SAMPLES = Path(__file__).parents[2] / "fleet" / "samples"


@pytest.fixture
def tensors():
    random, shapes = np.random.default_rng(0), {"embed": (4096, 64), "scale": ()}
    for layer in range(2):
        shapes |= {f"layers.{layer}.router": (8, 64), f"layers.{layer}.norm": (64,)}
        shapes |= {f"layers.{layer}.experts.{expert}.up": (256, 64) for expert in range(8)}
    return {name: np.array(random.random(shape), np.float32) for name, shape in shapes.items()}


def fingerprint(folder, tensors=None):
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return fingerprints.model_fingerprint(Settings(model_path=str(folder)))


def test_one_value_of_any_tensor_of_a_small_kind_changes_it(tmp_path, tensors):
    seen = {fingerprint(tmp_path, tensors)}
    for tensor in tensors.values():
        tensor.flat[tensor.size * 2 // 3] += 1
        seen.add(fingerprint(tmp_path, tensors))
    assert len(seen) == 1 + len(tensors)


def test_every_tensor_is_sampled_however_many_there_are(tmp_path, tensors, monkeypatch):
    monkeypatch.setattr(fingerprints, "_BYTES_PER_KIND", 1)
    seen = {fingerprint(tmp_path, tensors)}
    for tensor in tensors.values():
        tensor += 1
        seen.add(fingerprint(tmp_path, tensors))
    assert len(seen) == 1 + len(tensors)


def test_each_expert_of_a_stack_and_each_value_of_a_router_count_whatever_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_BYTES_PER_KIND", 1)
    stack, router = np.zeros((16, 32, 64), np.float32), np.zeros((16, 512), np.float32)
    tensors = {"mlp.experts.down_proj": stack, "mlp.gate.weight": router}
    seen = {fingerprint(tmp_path, tensors)}
    for part in (*stack, *router[:, :1]):
        part += 1
        seen.add(fingerprint(tmp_path, tensors))
    assert len(seen) == 33


def test_names_and_the_quantisation_config_count(tmp_path, tensors):
    first = fingerprint(tmp_path, tensors)
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert first != (second := fingerprint(tmp_path))
    tensors["scalf"] = tensors.pop("scale")
    assert fingerprint(tmp_path, tensors) != second


def test_leftover_files_and_the_division_into_shards_do_not_count(tmp_path, tensors):
    first = fingerprint(tmp_path, tensors)
    save_file({"scale": np.ones(1)}, tmp_path / "model_old.safetensors")
    assert fingerprint(tmp_path) == first
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"{len(name)}.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert fingerprint(tmp_path) == first


def test_the_legacy_fingerprint_is_the_one_in_stored_sessions(tmp_path):
    folder = shutil.copytree(SAMPLES / "model", tmp_path / "model")
    key = next(iter(json.loads((SAMPLES / "sessions-1.json").read_text())))
    assert fingerprints.legacy_model_fingerprint(Settings(model_path=str(folder))) == key.split(":")[3]
