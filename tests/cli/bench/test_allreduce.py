import json
import os
import subprocess

import pytest

from tests.support.servers import TRUNKLINE


def bench(*flags, **env):
    command = [*TRUNKLINE, "bench", "allreduce", "--hidden-size", "256", "--max-tokens", "100", *flags]
    table, document = subprocess.check_output(command, text=True, env=os.environ | env).split("\n\n")
    print(table)
    assert "Fastest" in table
    return json.loads(document)["seconds"]


@pytest.mark.slow
def test_without_a_gpu_it_times_gloo():
    seconds = bench(CUDA_VISIBLE_DEVICES="")
    assert list(seconds) == ["1", "8", "64", "100"]
    assert all(list(row) == ["gloo"] and row["gloo"] > 0 for row in seconds.values())


@pytest.mark.gpu(seconds=500)  # With an empty cache it compiles FlashInfer's kernels, so it must start first.
def test_every_candidate_passes_its_check_and_is_timed():
    assert set(bench("--gpu-id-step", "0")["1"]) == {"nccl", "one_shot", "two_shot", "flashinfer"}
