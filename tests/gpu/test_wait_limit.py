import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.gpu(gib=1, seconds=35)


def test_a_gluon_kernel_that_waits_in_vain_ends_with_an_error():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    command = [sys.executable, "-m", "tests.support.endless_wait"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "launched" in ended.stdout and "CUDA error" in ended.stderr, ended.stderr
