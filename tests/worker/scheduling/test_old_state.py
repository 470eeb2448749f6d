"""The scheduler, on every kind of state: nothing that old weights made is found afterwards."""

import pytest

from tests.support.simulated_executor import MODELS, undisturbed
from tests.worker.scheduling.harness import Harness

PROMPT = [*range(1, 41)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("steps", [1, 10])  # Within the prompt, and within the output.
@pytest.mark.parametrize(("retracts", "has_routes"), [(False, False), (False, True), (True, False), (True, True)])
def test_only_a_sequence_that_is_computed_afresh_shares_its_pages(model, steps, retracts, has_routes):
    harness = Harness(model, chunked_prefill_size=16)
    harness.run(PROMPT[:30], 4)
    log = harness.submit([*PROMPT, *PROMPT], 40, captures={"routed_experts": 0} if has_routes else {})
    for _ in range(2 * steps):
        harness.advance(overlap=False)
    if retracts:
        harness.scheduler.retract()
    harness.scheduler.reset_prefix_cache("new")
    harness.drain()
    assert log.tokens == undisturbed([*PROMPT, *PROMPT], 120)
    is_shared = retracts and not has_routes
    assert bool(harness.prefixes) == is_shared == bool(harness.run(log.tokens, 1).cached_tokens)
    assert harness.run(log.tokens, 1).cached_tokens
