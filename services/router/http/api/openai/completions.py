"""`/v1/completions`."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from trunkline.common.settings import Settings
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
from trunkline.router.requests.stream import RequestStream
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
        general, fields = options.RequestFields.read(body), CompletionFields.read(body)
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
        request = general.request(model, prompts, fields.n, len(prompts) > 1)
        return request, lambda generation: CompletionReply(reply, generation, self._settings)


class CompletionReply(common.OpenAIReply):
    kinds = ("text_completion", "text_completion")

    def __init__(self, fields: common.ReplyFields, generation: RequestStream, settings: Settings) -> None:
        super().__init__(fields, generation, settings)
        prompts = [sample.prompt for sample in generation.samples]
        # For each sample: the echo that is still to be sent, and the position of its next logprob.
        self._echoes = [prompt.echo for prompt in prompts]
        self._positions = [prompt.first_reported_position for prompt in prompts]
        self._offsets = [TextOffsets(prompt.echo, prompt.length - prompt.first_reported_position) for prompt in prompts]

    def _content(self, sample: Sample, ids: list[int], text: str) -> common.Choice:
        text, self._echoes[sample.index] = self._echoes[sample.index] + text, ""
        log = sample.logprobs
        return {"text": text, "logprobs": None if log is None else self._logprobs(sample, log, ids)}

    def _deltas(self, sample: Sample, ids: list[int], text: str, must_send: bool) -> list[common.Choice]:
        return [self._content(sample, ids, text)] if text or must_send or sample.end is not None else []

    def _logprobs(self, sample: Sample, log: LogprobLog, ids: list[int]) -> dict[str, Any]:
        start, advance = self._positions[sample.index], self._offsets[sample.index].advance
        if start == 0:
            ids = unpack_ids(sample.prompt.ids)[: sample.prompt_logprob_range().stop] + ids
        positions = range(start, start + len(ids))
        self._positions[sample.index] = positions.stop
        tops = (_top_by_text(log, position) if position else None for position in positions)
        offsets = (advance(log.token_bytes(token), token in log.skipped_ids) for token in ids)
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
