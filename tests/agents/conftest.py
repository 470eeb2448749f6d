import contextlib
import functools

import pytest

from tests.agents.scripted_model import scripted_model


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """Gives the scripted model with the named template, which is started when it is first needed."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(scripted_model(tmp_path_factory.mktemp(name), name)))


@pytest.fixture
def qwen(model_with):
    return model_with("qwen3_5_think")


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
