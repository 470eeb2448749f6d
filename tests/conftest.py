import gc
import os
import shutil
import sys
from pathlib import Path

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads crawl when cores are shared.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Streams that wait for each other need a queue each.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # As in a worker. It is in the key of Triton's cache.
os.environ["USE_HUB_KERNELS"] = "NO"  # The reference is transformers' own code, and no kernel from the hub.
# Triton reads this when it is first imported, which transformers may do.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
    # The default is 700 new objects, and imports and models' builds make millions. On a GPU, garbage holds its memory.
    gc.set_threshold(100_000)

# Parallel workers take files in order, and would not end together if one of these came late.
LONGEST_FIRST = ("worker/models/test_conformance.py", "worker/kernels/fast/test_fast_kernels.py")


def pytest_addoption(parser):
    default = Path(__file__).parent / "support" / "templates"
    parser.addoption("--templates", type=Path, default=default, help="The folder of chat templates for property tests.")


def pytest_generate_tests(metafunc):
    if "template_file" in metafunc.fixturenames:
        files = sorted(metafunc.config.getoption("--templates").glob("*.jinja"))
        assert files, "--templates has no .jinja files"
        metafunc.parametrize("template_file", files, ids=lambda file: file.stem)


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not str(item.path).endswith(LONGEST_FIRST))


def pytest_collection_finish():
    if "triton.runtime.interpreter" in sys.modules and os.environ.get("TRITON_INTERPRET"):
        from tests.support.interpreter import skip_needless_work

        skip_needless_work()
    gc.freeze()  # Collections then skip the modules and the tests.


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


def pytest_runtest_logfinish():
    gc.collect(1)  # Frees the test's models. The oldest generation is left out, since examining it takes long.
