"""Turns a gRPC sequence into a request. It repeats the router's checks, since nothing unchecked may reach a kernel."""

import math
from collections.abc import Collection, Sequence

import msgspec
import numpy as np

from trunkline.common.captures import CAPTURES, ROUTED_EXPERTS, requested_starts
from trunkline.common.images import PromptImage, read_images
from trunkline.common.rpc import images_pb2, worker_pb2
from trunkline.common.token_ids import ID_BYTES
from trunkline.worker.engine.messages import Ready
from trunkline.worker.scheduling.messages import Peer, PrefillWorker, SequenceRequest
from trunkline.worker.step import LogprobSettings, RowRange, SamplingParams

MAX_LOGPROBS = 1024  # Per position, for `top_count` and for `probe_ids`.
_GREEDY_BELOW = 1e-6
_DIGEST_BYTES = 32
_SAMPLING_FIELDS = [name for name in SamplingParams.__struct_fields__ if hasattr(worker_pb2.Sampling(), name)]


class BadSequence(ValueError):
    pass


def checked_request(sequence_id: int, sequence: worker_pb2.Sequence, engine: Ready) -> SequenceRequest:
    vocab_size = engine.metadata.vocab_size
    prompt_ids, output_ids = sequence.prompt_ids, sequence.output_ids
    max_new_tokens = sequence.sampling.max_new_tokens
    prompt_length = checked_prompt_length(prompt_ids, max_new_tokens, engine)
    output_length = _count_ids("output_ids", output_ids, vocab_size)
    _require(output_length <= max_new_tokens, "output_ids is longer than max_new_tokens")
    request = SequenceRequest(
        id=sequence_id,
        packed_ids=prompt_ids + output_ids,
        prompt_length=prompt_length,
        images=checked_images(sequence.images, prompt_ids, engine),
        image_source=sequence.image_source,
        max_new_tokens=max_new_tokens,
        sampling=_sampling(sequence.sampling, vocab_size),
        ignore_eos=sequence.sampling.ignore_eos,
        captures=requested_starts(sequence),
        replayed_weights_id=sequence.routes_weights_id,
        cache_salt=sequence.cache_salt,
        lora_id=sequence.lora_id,
        priority=sequence.priority,
        request_key=sequence.request_key,
        request_size=sequence.request_size,
        grammar=sequence.grammar,
    )
    schedulers = engine.settings.dp_size * engine.settings.attn_dp_size
    _require(sequence.dp_rank < schedulers, f"routed_dp_rank must be less than {schedulers}")
    labels = sequence.request_id, sequence.traceparent
    if sequence.HasField("prefill"):
        prefill = sequence.prefill
        request.prefill = PrefillWorker(prefill.worker_id, prefill.address, prefill.threshold, *labels)
    elif sequence.HasField("peer"):
        request.peer = Peer(sequence.peer.worker_id, sequence.peer.address, sequence.peer.tokens, *labels)
    if sequence.HasField("logprobs"):
        request.logprobs = _logprobs(sequence.logprobs, vocab_size)
        if sequence.logprobs.HasField("prompt_start"):
            request.logprobs_start = sequence.logprobs.prompt_start
            _require(request.logprobs_start <= prompt_length, "prompt_start is past the prompt")
    for name, start in request.captures.items():
        flag = CAPTURES[name].flag if name in CAPTURES else ""
        _require(name in engine.metadata.captures, f"{name} needs {flag or 'a model that has it'}")
        _require(start <= prompt_length + output_length, f"{name}_start is past the end")
    if sequence.reported_routed_experts:
        _require(ROUTED_EXPERTS in request.captures, "reported_routed_experts needs routed_experts_start")
        request.replayed[ROUTED_EXPERTS] = _reported_rows(sequence, engine)
    return request


def checked_prompt_length(prompt_ids: bytes, max_new_tokens: int, engine: Ready) -> int:
    length, limit = _count_ids("prompt_ids", prompt_ids, engine.metadata.vocab_size), engine.layout.max_sequence_length
    _require(length > 0, "prompt_ids is empty")
    if length + max_new_tokens > limit:
        raise BadSequence(
            f"the prompt's {length} tokens and max_new_tokens of {max_new_tokens} exceed the limit of {limit} tokens"
        )
    return length


def checked_images(
    messages: Sequence[images_pb2.Image], prompt_ids: bytes, engine: Ready, *, is_prefix: bool = False
) -> tuple[PromptImage, ...]:
    """The last image of a prefix may reach past its end."""
    if not messages:
        return ()
    if not (limits := engine.metadata.images):
        raise BadSequence(f"this worker serves {engine.metadata.model_type} without images")
    images, ids, end = read_images(messages), np.frombuffer(prompt_ids, "<i4"), 0
    for image in images:
        _require(len(image.digest) == _DIGEST_BYTES, "an image's digest is not a SHA-256")
        if not 0 < image.length <= limits.max_tokens:
            raise BadSequence(
                f"an image has {image.length} tokens, and the worker takes 1 to {limits.max_tokens}; "
                "it needs the tokenizer's --image-max-area"
            )
        is_inside = image.start < len(ids) if is_prefix else image.end <= len(ids)
        _require(end <= image.start and is_inside, "the images overlap, or are not in order inside the prompt")
        end = image.end
        _require(bool((ids[image.start : end] == limits.token_id).all()), "an image covers other tokens than its own")
    return images


def _reported_rows(sequence: worker_pb2.Sequence, engine: Ready) -> RowRange:
    spec = engine.metadata.captures[ROUTED_EXPERTS]
    packed, end = sequence.reported_routed_experts, sequence.routed_experts_start
    count, rest = divmod(len(packed), ID_BYTES * math.prod(spec.shape))
    _require(not rest and count <= end, "reported_routed_experts is not whole rows before routed_experts_start")
    experts = np.frombuffer(packed, "<u4")
    _require(int(experts.max()) < engine.metadata.experts, "reported_routed_experts has an expert that the model lacks")
    return RowRange(end - count, count, experts.astype(spec.dtype).tobytes())


def _sampling(sampling: worker_pb2.Sampling, vocab_size: int) -> SamplingParams:
    _require(sampling.min_new_tokens <= sampling.max_new_tokens, "min_new_tokens is above max_new_tokens")
    fields = {name: getattr(sampling, name) for name in _SAMPLING_FIELDS}
    fields["logit_bias"] = dict(sampling.logit_bias)
    fields["stop_token_ids"] = [*dict.fromkeys(sampling.stop_token_ids)]
    _check_ids("logit_bias", fields["logit_bias"], vocab_size)
    _check_ids("stop_token_ids", fields["stop_token_ids"], vocab_size)
    if 0 < sampling.temperature < _GREEDY_BELOW:
        fields["temperature"] = 0.0
    try:
        return msgspec.convert(fields, SamplingParams)
    except msgspec.ValidationError as error:
        raise BadSequence(str(error)) from None


def _logprobs(options: worker_pb2.LogprobOptions, vocab_size: int) -> LogprobSettings:
    most = min(MAX_LOGPROBS, vocab_size)
    _require(options.top_count <= most, f"top_count is above {most}")
    _require(len(options.probe_ids) <= MAX_LOGPROBS, f"probe_ids has more than {MAX_LOGPROBS} ids")
    _check_ids("probe_ids", options.probe_ids, vocab_size)
    return LogprobSettings(options.top_count, tuple(options.probe_ids), options.as_sampled, options.with_support)


def _count_ids(field: str, packed: bytes, vocab_size: int) -> int:
    _require(len(packed) % ID_BYTES == 0, f"{field} is not a whole number of ids")
    if packed:
        # Read as unsigned, a negative id is a huge one.
        _check_ids(field, [int(np.frombuffer(packed, "<u4").max())], vocab_size)
    return len(packed) // ID_BYTES


def _check_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    _require(max(ids, default=0) < vocab_size, f"{field} has an id outside the vocabulary of {vocab_size} tokens")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise BadSequence(problem)
