import gc

import pytest


@pytest.fixture
def no_collections():
    """A collection would add other tests' finalizers to a count of calls."""
    gc.disable()
    yield
    gc.enable()
