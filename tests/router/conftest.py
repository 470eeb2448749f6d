from tests.support.fixtures import server  # noqa: F401
