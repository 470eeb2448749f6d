"""The figures of a sample that metrics and logs need.

They are counted and formatted later, many at a time, which is several times cheaper than one by one between requests.
Keeping the sample until then would keep its tokens and captures too.
"""

import msgspec

from trunkline.router.log.sample import Sample


class Outcome(msgspec.Struct, gc=False):
    finish_kind: int
    sample_index: int
    worker_id: str | None
    prompt_tokens: int
    cached_tokens: int
    cached_by_tier: dict[str, int]
    output_tokens: int
    arrived_at: float
    queue_seconds: float | None
    first_token_at: float
    ended_at: float


def outcome_of(sample: Sample, now: float) -> Outcome:
    """A sample that has not ended counts as aborted now."""
    return Outcome(
        sample.finish_kind,
        sample.sample_index,
        sample.worker_id,
        sample.prompt.length,
        sample.cached_tokens,
        sample.cached_by_tier,
        len(sample.output_ids),
        sample.prompt.arrived_at,
        sample.queue_seconds,
        sample.first_token_at,
        sample.ended_at or now,
    )
