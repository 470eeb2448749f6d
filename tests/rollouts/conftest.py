from types import SimpleNamespace

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.fixtures import server  # noqa: F401
from tests.support.reference import Reference
from tests.support.updates import probe


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The weights that the servers here start with."""
    folder = write_checkpoint(tmp_path_factory.mktemp("old"), "qwen3_moe", seed=1)
    return SimpleNamespace(folder=folder, reference=Reference(folder))


@pytest.fixture(scope="session")
def new(tmp_path_factory, server):  # noqa: F811
    """Those of the shared server, which is never updated, and its answers."""
    folder = write_checkpoint(tmp_path_factory.mktemp("new"), "qwen3_moe")
    return SimpleNamespace(folder=folder, reference=Reference(folder), answers=probe(server))
