"""Renders a sample as a `/generate` output."""

import base64
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from trunkline.common.rpc.worker_pb2 import FINISH_KIND_LENGTH, FINISH_KIND_STOP
from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.router.http.sliced_json import sliced_list
from trunkline.router.log.sample import Cursor, LogprobLog, Sample
from trunkline.router.requests.types import Model

# A cumulative stream caches this many values of a logprob column, over all samples. A larger one is not cached.
_CACHED_VALUES = 2**17


class GrowingJson:
    """A JSON string or array that can be appended to without encoding its earlier content again."""

    def __init__(self) -> None:
        self._json = b""

    def extend(self, more: str | list[Any]) -> msgspec.Raw:
        encoded = msgspec.json.encode(more)
        if len(self._json) <= len(b"[]"):
            self._json = encoded
        elif more:
            self._json = b"".join((self._json[:-1], b"" if isinstance(more, str) else b",", encoded[1:]))
        return msgspec.Raw(self._json)


class NativeView:
    """`take` returns the whole output so far if the view is cumulative, and otherwise the delta since the last call."""

    def __init__(self, sample: Sample, model: Model, *, cumulative: bool, sample_count: int = 1) -> None:
        self._sample = sample
        self._model = model
        self._cursor = Cursor(sample)
        self._prompt_length = sample.prompt.length
        self._listed = range(0)  # The prompt positions that have logprobs.
        self._cached_values = _CACHED_VALUES // sample_count
        self._history = defaultdict[str, GrowingJson](GrowingJson) if cumulative else None

    def take(self) -> dict[str, Any]:
        sample, is_first = self._sample, not self._cursor.has_started
        ids, text = self._cursor.advance()
        meta: dict[str, Any] = {
            "id": sample.id,
            "finish_reason": None,
            "prompt_tokens": self._prompt_length,
            "completion_tokens": self._cursor.tokens,
            "reasoning_tokens": sample.reasoning_tokens,
            "cached_tokens": sample.cached_tokens,
            "cached_tokens_details": cached_tokens_details(sample),
            "weight_version": sample.weights.latest(self._cursor.tokens, self._model.weight_version),
            "worker_id": sample.worker_id,
            "num_retractions": 0,
            "total_retractions": 0,
        }
        meta |= sample.weights.fields(self._cursor.tokens)
        meta |= sample.acceptance.fields()
        if sample.dp_rank is not None:
            meta["dp_rank"] = sample.dp_rank
        if is_first:
            meta["response_sent_to_client_ts"] = time.time()
        if sample.logprobs is not None:
            meta |= self._logprobs(sample.logprobs, ids, is_first)
        if sample.end is not None:
            meta["finish_reason"] = _finish_reason(sample)
            meta["num_retractions"] = meta["total_retractions"] = sample.end.finish.preemptions
            meta["e2e_latency"] = sample.ended_at - sample.prompt.arrived_at
            meta |= captured_fields(sample, self._model)
        output = {"text": self._column("text", text), "output_ids": self._column("output_ids", ids), "meta_info": meta}
        if not self._model.has_tokenizer:
            del output["text"]
        return output

    def _column(self, name: str, new: str | list[Any]) -> Any:
        return new if self._history is None else self._history[name].extend(new)

    def _logprobs(self, log: LogprobLog, new_ids: list[int], is_first: bool) -> dict[str, Any]:
        prompt, count = self._sample.prompt, self._cursor.tokens
        if is_first:
            self._listed = self._sample.prompt_logprob_range()
        new_inputs = self._listed if is_first else range(0)
        input_ids = memoryview(prompt.ids).cast("i")[new_inputs.start : new_inputs.stop]
        outputs = range(prompt.length, prompt.length + count)
        fields = self._scores("input", log, self._listed, input_ids, without_logprob=self._listed.start)
        fields |= self._scores("output", log, outputs, new_ids, without_logprob=-1)
        if prompt.params.logprobs and prompt.params.logprobs.with_support:
            fields |= _top_p_fields(log.support[count - len(new_ids) if self._history is None else 0 : count])
        return fields | {"output_token_logprobs_length": count}

    def _scores(
        self, side: str, log: LogprobLog, positions: range, new_ids: Sequence[int], without_logprob: int
    ) -> dict[str, Any]:
        """`new_ids` are at the end of `positions`. The position `without_logprob` is listed without a logprob."""
        wanted, new = self._sample.prompt.params.logprobs, positions[len(positions) - len(new_ids) :]
        assert wanted is not None

        def text(token: int) -> str | None:
            return log.token_bytes(token).decode(errors="replace") if wanted.with_text else None

        def rows(read: Callable[[int], list[tuple[float, int]]], span: range) -> Iterable[Any]:
            for position in span:
                if position == without_logprob:
                    yield None
                elif wanted.with_text:
                    yield [(logprob, token, text(token)) for logprob, token in read(position)]
                else:
                    yield [(logprob, token, None) for logprob, token in read(position)]

        chosen = (
            (None if position == without_logprob else log.chosen(position), token, text(token))
            for position, token in zip(new, new_ids, strict=True)
        )
        name = f"{side}_token_logprobs"
        columns = {name: sliced_list(chosen, len(new)) if self._history is None else self._column(name, list(chosen))}
        for kind, read, width in (("top", log.top, wanted.top_count), ("token_ids", log.probed, len(wanted.probe_ids))):
            name = f"{side}_{kind}_logprobs"
            if not width:
                continue
            if self._history is not None and len(positions) * width <= self._cached_values:
                columns[name] = self._column(name, list(rows(read, new)))
            else:
                span = new if self._history is None else positions
                columns[name] = sliced_list(rows(read, span), len(span), width)
        return columns


def _top_p_fields(support: list[bytes]) -> dict[str, str]:
    offsets = itertools.accumulate((len(ids) // ID_BYTES for ids in support), initial=0)
    columns = {"top_p_token_ids": b"".join(support), "top_p_token_offsets": pack_ids(list(offsets))}
    return {name: base64.b64encode(packed).decode() for name, packed in columns.items()}


def cached_tokens_details(sample: Sample) -> dict[str, int | str] | None:
    """In SGLang's shape, where all that comes from outside the worker's memory is `storage`."""
    if not (tiers := sample.cached_by_tier):
        return None
    details: dict[str, int | str] = {tier: tiers.get(tier, 0) for tier in ("device", "host")}
    if backends := {name: tiers[tier] for tier, name in (("storage", "file"), ("peer", "peer")) if tier in tiers}:
        details |= {"storage": sum(backends.values()), "storage_backend": "+".join(backends)}
    return details


def captured_fields(sample: Sample, model: Model) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, rows in sample.captures.items():
        fields[name], fields[f"{name}_shape"] = rows, [rows.count, *model.capture_shapes[name]]
    return fields


def _finish_reason(sample: Sample) -> dict[str, Any]:
    assert sample.end is not None
    finish = sample.end.finish
    if finish.kind == FINISH_KIND_STOP:
        return {"type": "stop", "matched": sample.matched_stop}
    if finish.kind == FINISH_KIND_LENGTH:
        stop_ids = set(sample.prompt.params.decoding.sampling.stop_token_ids).intersection(sample.output_ids)
        stops = ({"position": position} for position, token in enumerate(sample.output_ids) if token in stop_ids)
        ignored = next(stops) if stop_ids else None
        return {"type": "length", "length": len(sample.output_ids), "ignored_stop": ignored}
    return {"type": "abort", "message": finish.message, "status_code": finish.status_code or None, "err_type": None}
