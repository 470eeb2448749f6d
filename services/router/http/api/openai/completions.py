"""`/v1/completions`."""

import functools
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from trunkline.common.token_ids import unpack_ids
from trunkline.router.http.api import options, unsupported
from trunkline.router.http.api.constraints import OpenAIGrammarFields, read_constraints, read_format
from trunkline.router.http.api.openai import common
from trunkline.router.http.api.openai.offsets import TextOffsets
from trunkline.router.http.declarations import JsonObject, TextOrList
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import Dialect, Parsed
from trunkline.router.http.sliced_json import sliced_list
from trunkline.router.log.sample import LogprobLog, Sample
from trunkline.router.requests.stream import Generation
from trunkline.router.requests.types import Model

_DEFAULT_MAX_TOKENS = 16


class CompletionFields(common.ChoiceFields, kw_only=True):
    UNSUPPORTED: ClassVar = unsupported.COMPLETIONS

    prompt: TextOrList
    best_of: Annotated[int, Meta(ge=1)] = 1
    echo: bool = False
    logprobs: options.TopCount | None = None
    response_format: JsonObject


class CompletionsDialect(Dialect):
    fields = (
        CompletionFields,
        options.RequestFields,
        options.OpenAISamplingFields,
        OpenAIGrammarFields,
        common.ReplyFields,
    )

    def parse(self, body: Field, model: Model) -> Parsed:
        request, fields = options.RequestFields.read(body), CompletionFields.read(body)
        sampling, reply = options.OpenAISamplingFields.read(body), common.ReplyFields.read(body)
        if fields.best_of not in (1, fields.n):
            fields.field("best_of").refuse("is not supported unless it is 1 or n: this server does not rank samples")
        budget = options.read_budget(fields.max_tokens, fields.min_tokens, _DEFAULT_MAX_TOKENS)
        constraints = read_constraints(OpenAIGrammarFields.read(body), read_format(fields.response_format))
        shared = {
            "decoding": sampling.decoding(model, budget, sampling.seed, {}, constraints),
            "logprobs": None if fields.logprobs is None else fields.logprob_request(fields.logprobs, fields.echo),
            "echo": fields.echo,
        }
        prompts = [{"source": each.value, "field": each.name, **shared} for each in _read_sources(fields.prompt, model)]
        return request.request(model, prompts, fields.n, len(prompts) > 1), functools.partial(self._reply, reply)

    def _reply(self, fields: common.ReplyFields, generation: Generation) -> common.OpenAIReply:
        writers = [CompletionWriter(sample) for sample in generation.samples]
        return common.OpenAIReply(fields, generation, self._settings, writers, ("text_completion", "text_completion"))


class CompletionWriter:
    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._echo = sample.prompt.echo
        self._position = sample.prompt.first_reported_position
        self._offsets = TextOffsets(self._echo, sample.prompt.length - self._position)

    def whole(self, ids: list[int], text: str) -> common.Choice:
        text, self._echo = self._echo + text, ""
        log = self._sample.logprobs
        return {"text": text, "logprobs": None if log is None else self._logprobs(log, ids)}

    def opening(self) -> None:
        return None

    def deltas(self, ids: list[int], text: str, must_send: bool) -> list[common.Choice]:
        return [self.whole(ids, text)] if text or must_send or self._sample.end is not None else []

    def _logprobs(self, log: LogprobLog, ids: list[int]) -> dict[str, Any]:
        if self._position == 0:
            ids = unpack_ids(self._sample.prompt.ids)[: self._sample.scored_prompt_positions().stop] + ids
        positions = range(self._position, self._position + len(ids))
        self._position = positions.stop
        tops = (_top_by_text(log, position) if position else None for position in positions)
        offsets = (self._offsets.advance(log.token_bytes(token), token in log.skipped_ids) for token in ids)
        return {
            "tokens": sliced_list((common.token_text(log.token_bytes(token)) for token in ids), len(ids)),
            "token_logprobs": sliced_list((log.chosen(at) if at else None for at in positions), len(ids)),
            "top_logprobs": sliced_list(tops, len(ids), 1 + log.top_count),
            "text_offset": sliced_list(offsets, len(ids)),
        }


def _top_by_text(log: LogprobLog, position: int) -> dict[str, float]:
    top: dict[str, float] = {}
    for logprob, token in log.top(position):  # If texts are equal, the likeliest token wins.
        top.setdefault(common.token_text(log.token_bytes(token)), logprob)
    return top


def _read_sources(prompt: Field, model: Model) -> list[Field]:
    if not (isinstance(prompt.value, str) or prompt.is_list):
        prompt.wrong_type("a string, a list of token ids, or a list of either")
    if isinstance(prompt.value, str) or not prompt.value or isinstance(prompt.value[0], str):
        return options.read_texts(prompt)
    return options.read_id_lists(prompt, model)
