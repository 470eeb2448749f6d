import json
import os
import subprocess
import sys

import pytest

from tests.support.hopper import SHARED_BYTES


@pytest.mark.slow
def test_the_kernels_compile_for_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.worker.kernels.fast.lora_for_hopper"]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert {"_shrink", "_expand", "_shrink_expand", "_expert_keys", "_grouped_gemm"} <= {
        kernel["name"] for kernel in kernels
    }
    for kernel in kernels:
        assert not kernel["spilled"] and not kernel["races"], kernel
        # Its tiles do not depend on the GPU, so they must fit the smallest.
        assert kernel["name"] != "_shrink_expand" or kernel["shared"] <= min(SHARED_BYTES.values()), kernel
