"""Keeps a request on one version of the weights for as long as that version has a worker."""

import logging

from trunkline.router.fleet.members import Member
from trunkline.router.fleet.version import ModelVersion, same_vocabulary
from trunkline.router.log.sample import Sample
from trunkline.router.requests.stream import RequestStream

logger = logging.getLogger(__name__)


def workers_for(sample: Sample, generation: RequestStream) -> list[Member]:
    """The workers that may run the sample now, all of `generation.version`, which changes if it has none left."""
    version = generation.version
    if workers := _able(sample, version, version.serving["worker"]):
        return workers
    others = [
        other
        for other in generation.pool.shares()
        if _able(sample, other, other.serving["worker"]) and _can_take_over(other, generation, sample)
    ]
    if version.is_recovering or not others:
        return []
    # A draining worker still runs what it is sent, and the request may end there with the weights that it began with.
    if workers := _able(sample, version, [each for each in version.workers() if not version.is_stale(each)]):
        return workers
    successor = generation.version = generation.pool.draw(others) or version
    logger.info("Request %r moves from version %s to %s", generation.request.id, version.id, successor.id)
    return _able(sample, successor, successor.serving["worker"])


def _able(sample: Sample, version: ModelVersion, workers: list[Member]) -> list[Member]:
    if not version.serving["detokenizer"]:
        return []
    length, captures = sample.required_length, sample.prompt.captures.keys()
    workers = [each for each in workers if each.max_sequence_length >= length]
    if lora := sample.prompt.params.lora:
        workers = [each for each in workers if lora.id in each.lora_ids]
    if sample.prompt.images:
        workers = [each for each in workers if each.image_input]
    return [each for each in workers if captures <= each.capture_shapes.keys()] if captures else workers


def _can_take_over(other: ModelVersion, generation: RequestStream, sample: Sample) -> bool:
    """Whether `other` gives the same meaning to the sample's token ids and captured rows."""
    ours, theirs = generation.model, other.model()
    return (
        same_vocabulary(other.vocabulary, generation.version.vocabulary)
        and theirs.vocab_size >= ours.vocab_size
        and (not sample.prompt.images or theirs.image_input == ours.image_input)
        and all(theirs.capture_shapes.get(name) == ours.capture_shapes[name] for name in sample.prompt.captures)
    )
