import pytest


def slow(*values):
    """A case of a parametrised test that runs only with -m slow."""
    return pytest.param(*values, marks=pytest.mark.slow)
