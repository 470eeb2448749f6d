import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.fleets import redis_server  # noqa: F401


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")
