"""Chooses a prefill worker for a long prompt. The decode worker, which knows its own KV cache, may decline it."""

import random

from trunkline.router.fleet.members import Member
from trunkline.router.log.sample import Sample
from trunkline.router.routing.prefix_index import PrefixIndex


def generating_workers(workers: list[Member]) -> list[Member]:
    """The workers that may run whole requests. Prefill workers do so only if there is no other."""
    return [worker for worker in workers if worker.disaggregation_mode != "prefill"] or workers


def choose_prefill_worker(
    decoder: Member, workers: list[Member], sample: Sample, index: PrefixIndex, threshold: int
) -> Member | None:
    """The prefill worker with the fewest tokens to compute, including this prompt's."""
    prompt = sample.prompt
    length = prompt.length + len(sample.output_ids)
    if decoder.disaggregation_mode != "decode" or length <= threshold:
        return None
    if lora := prompt.params.lora:
        workers = [worker for worker in workers if lora.id in worker.lora_ids]
    workers = [worker for worker in workers if worker.image_input or not prompt.images]
    able, model = [worker for worker in workers if _can_prefill(worker, decoder, length)], index.of(decoder)
    hits = model.credits(model.match(prompt.ids, prompt.params.cache_salt, prompt.images)) if len(able) > 1 else {}
    random.shuffle(able)
    return min(able, key=lambda worker: worker.prompt_tokens - hits.get(worker, 0), default=None)


def _can_prefill(worker: Member, decoder: Member, length: int) -> bool:
    return (
        worker.disaggregation_mode == "prefill"
        and worker.max_sequence_length >= length
        and has_same_weights(worker, decoder)
    )


def has_same_weights(one: Member, other: Member) -> bool:
    """For two workers that were started with the same model."""
    return _weights(one) == _weights(other)


def _weights(worker: Member) -> tuple[str, str]:
    description = worker.lease.worker
    return description.rollout.state.weights.id, description.model.weight_version
