import os
import shutil
from pathlib import Path

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads crawl when cores are shared.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Streams that wait for each other need a queue each.
# Triton reads this when it is first imported, which transformers may do.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    default = Path(__file__).parent / "support" / "templates"
    parser.addoption("--templates", type=Path, default=default, help="The folder of chat templates for property tests.")


def pytest_generate_tests(metafunc):
    if "template_file" in metafunc.fixturenames:
        files = sorted(metafunc.config.getoption("--templates").glob("*.jinja"))
        assert files, "--templates has no .jinja files"
        metafunc.parametrize("template_file", files, ids=lambda file: file.stem)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
