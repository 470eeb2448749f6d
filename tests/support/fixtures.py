"""One server on a tiny mixture of experts, shared by every test folder whose conftest imports `server`."""

import contextlib

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import Server, serving

CONTEXT_LENGTH = 4096

_SERVER = pytest.StashKey[Server]()


@pytest.fixture(scope="session")
def server(request, tmp_path_factory):
    config = request.config
    if _SERVER not in config.stash:
        folder = write_checkpoint(tmp_path_factory.mktemp("shared"), "qwen3_moe")
        flags = "--device cpu --dtype float32 --enable-return-routed-experts --enable-cache-report"
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        config.stash[_SERVER] = stack.enter_context(serving(folder, "--served-model-name", "tiny", *flags.split()))
    return config.stash[_SERVER]
