from tests.router.scripted import scripted, scripted_fleet  # noqa: F401
from tests.support.fixtures import server  # noqa: F401
from tests.support.fleets import redis_server  # noqa: F401
