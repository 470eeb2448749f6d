"""Once a worker is warm, no step needs a kernel that it has not compiled."""

import json

import pytest

from scripts import profile_step
from tests.support.checkpoints import CONFIGS

pytestmark = pytest.mark.gpu(gib=8, seconds=80)

# Sequences, and the tokens of each prompt. Longer ones take several steps, in which the first already decode.
LOADS = [(1, 1), (2, 16), (3, 333), (7, 1500), (16, 64), (17, 700), (29, 401), (33, 1), (64, 256), (100, 130)]


@pytest.mark.parametrize(
    ("model", "layers"), [("Qwen3-30B-A3B", 1), ("Qwen3-30B-A3B-FP8", 1), ("Qwen3-Next-80B-A3B-Instruct-FP8", 4)]
)
def test_nothing_compiles_after_the_start(monkeypatch, model, layers):
    flags = "--load-format dummy --context-length 2048 --max-running-requests 100 --max-total-tokens 40000"
    shortened = ["--json-model-override-args", json.dumps({"num_hidden_layers": layers})]
    stepper = profile_step.Stepper(profile_step.parse(["--model", str(CONFIGS / model), *shortened, *flags.split()])[1])
    compiled = []
    knobs = pytest.importorskip("triton").knobs.runtime
    monkeypatch.setattr(knobs, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for count, length in LOADS:
        stepper.start(count, length)
        stepper.run(5)
    assert compiled == []
