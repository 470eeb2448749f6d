"""Offers a decode worker a prefill worker for a long prompt. Only the decode worker knows exactly what it has cached,
so it has the last word on the threshold."""

import random

from trunkline.router.fleet.members import Member
from trunkline.router.log.sample import Sample
from trunkline.router.routing.prefix_index import PrefixIndex


def takers(workers: list[Member]) -> list[Member]:
    """Prefill workers run requests only if no other worker can."""
    return [worker for worker in workers if worker.disaggregation_mode != "prefill"] or workers


def choose_partner(
    decoder: Member, workers: list[Member], sample: Sample, index: PrefixIndex, threshold: int
) -> Member | None:
    """The one with the fewest tokens to compute, this prompt's included."""
    prompt = sample.prompt
    length = prompt.length + len(sample.output_ids)
    if decoder.disaggregation_mode != "decode" or length <= threshold:
        return None
    able = [worker for worker in workers if _can_prefill(worker, decoder, length)]
    hits = index.hits(index.marks(prompt.ids, prompt.asked.cache_salt)) if len(able) > 1 else {}
    random.shuffle(able)
    return min(able, key=lambda worker: worker.prompt_tokens - hits.get(worker, 0), default=None)


def _can_prefill(worker: Member, decoder: Member, length: int) -> bool:
    return (
        worker.disaggregation_mode == "prefill"
        and worker.longest_sequence >= length
        and _weights(worker) == _weights(decoder)
    )


def _weights(worker: Member) -> tuple[str, str]:
    description = worker.lease.worker
    return description.rollout.state.weights.id, description.model.weight_version
