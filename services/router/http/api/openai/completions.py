"""`/v1/completions`."""

import codecs
from typing import Any

from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.common.token_ids import unpack_ids
from trunkline.router.errors import RequestError
from trunkline.router.http.admin.sessions import read_session_turn
from trunkline.router.http.api import options
from trunkline.router.http.api.constraints import read_demands, read_format
from trunkline.router.http.api.openai import common
from trunkline.router.http.fields import Field
from trunkline.router.log.sample import LogprobLog, Sample
from trunkline.router.requests import limits
from trunkline.router.requests.stream import Generation
from trunkline.router.requests.types import GenerationRequest, LogprobRequest, Model, Prompt

_DEFAULT_MAX_TOKENS = 16


class CompletionsDialect:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def parse(self, body: Field, model: Model, content_type: str) -> GenerationRequest:
        common.check_request(body, content_type)
        body.refuse_features({"suffix": "insertion"})
        n = body["n"].integer(1, 1, limits.OPENAI_N)
        if body["best_of"].integer(1, 1) not in (1, n):
            body["best_of"].refuse("is not supported unless it is 1 or n: this server does not rank samples")
        sources = _read_sources(body["prompt"], model)
        request_id, ids = options.read_ids(body["rid"], len(sources), is_batch=len(sources) > 1)
        budget = options.read_budget(body["max_tokens"], body["min_tokens"], _DEFAULT_MAX_TOKENS)
        demands = read_demands(body, read_format(body["response_format"]))
        decoding = options.read_decoding(body, model, budget, body["seed"], {}, demands)
        options.check_stop_patterns([decoding])
        echo = body["echo"].boolean()
        top_count = body["logprobs"].integer(None, 0, min(limits.TOP_LOGPROBS, model.vocab_size))
        logprobs, as_sampled = None, options.read_as_sampled(body)
        if top_count is not None:
            start = 0 if echo else None
            logprobs = LogprobRequest(prompt_start=start, top_count=top_count, spelled=True, as_sampled=as_sampled)
        rows_start = options.read_routed_experts_start(body, model)
        indexer_topk = options.read_indexer_topk(body, model)
        priority, dp_rank = options.read_priority(body), options.read_dp_rank(body)
        prompts = [
            Prompt(
                source=source.content,
                field=source.field,
                id=prompt_id,
                decoding=decoding,
                logprobs=logprobs,
                routed_experts_start=rows_start,
                indexer_topk=indexer_topk,
                cache_salt=salt,
                priority=priority,
                dp_rank=dp_rank,
                echo=echo,
            )
            for source, prompt_id, salt in zip(sources, ids, options.read_cache_salts(body, len(sources)), strict=True)
        ]
        return GenerationRequest(
            id=request_id, prompts=prompts, n=n, stream=body["stream"].boolean(), session=read_session_turn(body)
        )

    def reply(self, body: Field, generation: Generation) -> common.OpenAIReply:
        writers: list[common.ChoiceWriter] = [CompletionWriter(sample) for sample in generation.samples]
        return common.OpenAIReply(body, generation, self._settings, writers, ("text_completion", "text_completion"))

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        return common.refusal(error)


class CompletionWriter:
    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._echo = sample.prompt.echo
        self._position = sample.prompt.first_reported_position
        self._text_length = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def whole(self, ids: list[int], text: str) -> common.Choice:
        text, self._echo = self._echo + text, ""
        log = self._sample.logprobs
        return {"text": text, "logprobs": None if log is None else self._logprobs(log, ids)}

    def opening(self) -> None:
        return None

    def deltas(self, ids: list[int], text: str, must_send: bool) -> list[common.Choice]:
        return [self.whole(ids, text)] if text or must_send or self._sample.end is not None else []

    def _logprobs(self, log: LogprobLog, ids: list[int]) -> dict[str, list[Any]]:
        if self._position == 0:
            ids = unpack_ids(self._sample.prompt.ids)[: self._sample.scored_prompt_positions().stop] + ids
        positions = range(self._position, self._position + len(ids))
        self._position = positions.stop
        return {
            "tokens": [common.token_text(log.spell(token)) for token in ids],
            "token_logprobs": [log.chosen(position) if position else None for position in positions],
            "top_logprobs": [_top_by_text(log, position) if position else None for position in positions],
            "text_offset": [self._advance_offset(log, token) for token in ids],
        }

    def _advance_offset(self, log: LogprobLog, token: int) -> int:
        offset = self._text_length
        if token not in log.skipped_ids:
            self._text_length += len(self._utf8.decode(log.spell(token)))
        return offset


def _top_by_text(log: LogprobLog, position: int) -> dict[str, float]:
    top: dict[str, float] = {}
    for logprob, token in log.top(position):
        top.setdefault(common.token_text(log.spell(token)), logprob)  # Of tokens spelled alike, the likeliest stays.
    return top


def _read_sources(prompt: Field, model: Model) -> list[options.Source]:
    if not isinstance(prompt.value, str | list):
        prompt.wrong_type("a string, a list of token ids, or a list of either")
    if isinstance(prompt.value, str) or not prompt.value or isinstance(prompt.value[0], str):
        return options.read_texts(prompt)
    return options.read_id_lists(prompt, model)
