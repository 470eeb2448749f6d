"""The weight-only GEMMs, compiled for Hopper. Triton 3.6 makes a race of them unless they wait; 3.9 does not."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Qwen3-30B-A3B-INT4", "Qwen3-30B-A3B-NVFP4"])
def test_no_step_overwrites_weights_that_a_wgmma_still_reads(model):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.hopper", model, "--ops", "experts", "--tokens", "700"]
    kernels = [*map(json.loads, subprocess.check_output(command, env=environment).splitlines())]
    assert {kernel["races"] for kernel in kernels if kernel["wgmma"]} == {0}
