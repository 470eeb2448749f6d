"""Whether computed or cached, a sequence is told each position's row once, in order, and no other's."""

import random

import pytest

from tests.support.simulated_executor import fingerprints
from tests.worker.scheduling.test_kv_connector import Peer, prompt_of
from tests.worker.scheduling.tiers.harness import TieredHarness
from trunkline.common import captures
from trunkline.common.captures import INDEXER_TOPK
from trunkline.worker.step import RowRange

ALL_ROWS = {"captures": {INDEXER_TOPK: 0}}


def check_rows(harness):
    for number, log in enumerate(harness.logs):
        start, rows = log.request.captures.get(INDEXER_TOPK), harness.indexer_rows[number]
        expected = [] if start is None else list(enumerate(fingerprints(log.tokens)[1:-1]))[start:]
        assert rows == (expected[: len(rows)] if log.finish.kind == "abort" else expected)


@pytest.mark.parametrize("model", ["full", "compressed"])
def test_among_evictions_preemptions_aborts_and_updates(model, monkeypatch):
    monkeypatch.setattr(captures, "_STEP_BYTES", 10 * 8)
    rng = random.Random(0)
    harness = TieredHarness(model, rng, files={}, indexes=True, max_total_tokens=120)
    for _ in range(80):
        earlier = rng.choice(harness.logs[-6:]).tokens[:60] if harness.logs else []
        prompt = earlier * (rng.random() < 0.7) + prompt_of(rng.randint(1, 20), rng.random())
        starts = rng.choice([{}, {INDEXER_TOPK: 0}, {INDEXER_TOPK: 0}, {INDEXER_TOPK: rng.randint(0, len(prompt))}])
        log = harness.submit(prompt, rng.choice([0, 1, 30]), captures=starts, priority=rng.randrange(2))
        for _ in range(rng.choice([0, 2, 40])):
            harness.advance()
        if (event := rng.random()) < 0.1:
            harness.abort(log)
        elif event < 0.14:
            harness.update_weights(str(event))
    harness.drain()
    check_rows(harness)
    assert sum(bool(log.cached_tokens) for log in harness.logs if log.request.captures.get(INDEXER_TOPK) == 0) > 5
    assert any(log.finish.preemptions for log in harness.logs)


def test_an_outputs_rows_are_kept_until_the_weights_change():
    harness = TieredHarness("full", random.Random(0), indexes=True)
    history = harness.run(prompt_of(30), 21, **ALL_ROWS).tokens
    assert harness.run([*history, 1], 1, **ALL_ROWS).cached_tokens == 48
    harness.update_weights("new")
    harness.run(history, 1)
    assert harness.run(history, 1, **ALL_ROWS).cached_tokens == 0
    check_rows(harness)


def test_rows_from_a_prefill_worker_are_dropped_if_the_weights_have_changed_meanwhile():
    harness, prefill = TieredHarness("full", random.Random(0), indexes=True), Peer()
    prefill.match = lambda sequence, cache: 32 * (sequence.id == 0)
    harness.scheduler._loads.connectors.append(prefill)
    harness.submit(prompt_of(33), 1, **ALL_ROWS)
    harness.update_weights("new")
    harness.scheduler.take_loaded_rows(0, INDEXER_TOPK, RowRange(0, 32, b"old rows" * 32))
    harness.scheduler.end_kv_load(0)
    harness.drain()
    assert harness.run(prompt_of(33), 1, **ALL_ROWS).cached_tokens == 32
    check_rows(harness)


def test_the_budget_keeps_the_start_of_a_prefix():
    harness = TieredHarness("full", random.Random(0), host_ratio=0.5, indexes=True, max_total_tokens=256)
    harness.run(prompt_of(200), 1, **ALL_ROWS)
    assert harness.run(prompt_of(200), 1, **ALL_ROWS).cached_tokens == 64  # A quarter of the tier, at 8 bytes a row.
    check_rows(harness)
