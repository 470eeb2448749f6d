"""Turns a request into samples: tokenizes its prompts, and runs the checks that depend on their lengths."""

import asyncio
import itertools
import random
import reprlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trunkline.common.markup import MESSAGE_FORMATS
from trunkline.common.rpc.detokenizer_pb2 import Markup
from trunkline.common.rpc.tokenizer_pb2 import (
    OPENING_ANSWER,
    Conversation,
    Demands,
    EncodedPrompt,
    EncodeRequest,
    Opening,
    OutputPlan,
    PromptEnds,
    Texts,
)
from trunkline.common.settings import Settings
from trunkline.common.stop_patterns import MAX_EXPANDED_SIZE, compile_stop_pattern, expanded_size
from trunkline.common.tasks import gather_or_cancel, time_sliced
from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.router.errors import ContextOverflowError, RequestError
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.images.library import ImageLibrary
from trunkline.router.images.types import Tokens
from trunkline.router.log.sample import AdmittedPrompt, Sample
from trunkline.router.requests import limits
from trunkline.router.requests.types import GenerationRequest, Model, Prompt, TokenBudget, new_id, text_bytes
from trunkline.router.telemetry.record import current_record

_PROMPTS_AT_ONCE = 4  # Of a batch, while their images are decoded.
_END_BYTES = 24 * ID_BYTES  # Enough of a prompt's end to tell whether the output starts inside reasoning.


class _Encoded(NamedTuple):
    tokens: Tokens  # Possibly truncated at the context length.
    length: int  # Before that truncation.
    opening: Opening
    is_truncated: bool = False  # Whether truncate_prompt_tokens may have cut it.
    image_order: Sequence[int] = ()


@dataclass
class Preprocessor:
    """Serves one request."""

    version: ModelVersion
    images: ImageLibrary
    request: GenerationRequest
    model: Model
    seeds: random.Random
    settings: Settings

    def __post_init__(self) -> None:
        self._longest_output = _longest_output_for_logprobs(self.request)
        self._spellings: dict[int, bytes] = {}
        self._plans: dict[tuple[str, str, Opening], tuple[str, OutputPlan]] = {}  # A batch has no tools.
        self._grammar_bytes = 0
        self._has_images = any(prompt.images for prompt in self.request.prompts)

    async def admit(self, history: Tokens) -> list[Sample]:
        """Each prompt continues `history`."""
        request, model = self.request, self.model
        await _check_size_before_encoding(request)
        if any(prompt.decoding.text.stop_patterns for prompt in request.prompts):
            await asyncio.to_thread(_check_stop_patterns, request.prompts)
        encoded = await self._encode()
        if self._has_images:
            encoded = await self._place_images(encoded)
        if history.ids:
            limits.check_total("prompt tokens times n", len(encoded) * history.length, limits.PROMPT_TOKENS)
            encoded = [_prepend_history(history, each, model) for each in encoded]
        prompts = [
            await self._resolve(prompt, each)
            async for prompt, each in time_sliced(zip(request.prompts, encoded, strict=True))
        ]
        _check_size(prompts, request.n)
        return [
            Sample(prompt.params.id if prompt.params.id and request.n == 1 else new_id(), i * request.n + j, prompt, j)
            async for i, prompt in time_sliced(enumerate(prompts))
            for j in range(request.n)
        ]

    async def _encode(self) -> list[_Encoded]:
        generation, prompts, model = self.request, self.request.prompts, self.model
        sources = [prompt.source for prompt in prompts]
        kept = 0 if self._has_images else generation.keep_last_tokens  # With images, it applies once they are placed.
        if packed := [source for source in sources if isinstance(source, bytes)]:  # A batch is all of one kind.
            packed = [ids[-kept * ID_BYTES :] for ids in packed]
            openings = await self._openings(packed)
            return [
                _Encoded(Tokens(ids), len(ids) // ID_BYTES, each) for ids, each in zip(packed, openings, strict=True)
            ]
        model.require_tokenizer(prompts[0].field, "; send token ids")
        record = current_record()
        request = EncodeRequest(
            max_tokens=0 if self._has_images else model.max_sequence_length,
            request_id=record.given_id or generation.id,
            traceparent=record.traceparent,
            keep_last_tokens=kept,
            omit_special_tokens=generation.add_special_tokens is False,
        )
        if isinstance(sources[0], Conversation):
            request.conversation.CopyFrom(sources[0])
            request.conversation.add_special_tokens = bool(generation.add_special_tokens)
        else:
            request.texts.CopyFrom(Texts(texts=[source for source in sources if isinstance(source, str)]))
        encoded = await self.version.tokenizers.encode(request)
        async for prompt, result in time_sliced(zip(prompts, encoded, strict=True)):
            _check_vocabulary(prompt, result, model)
        return [
            _Encoded(Tokens(result.ids), result.length, result.opening, result.length == kept, result.image_order)
            for result in encoded
        ]

    async def _place_images(self, encoded: list[_Encoded]) -> list[_Encoded]:
        kept = self.request.keep_last_tokens
        context = sys.maxsize if kept or self.settings.allow_auto_truncate else self.model.max_sequence_length

        async def place(prompt: Prompt, each: _Encoded) -> _Encoded:
            tokens = each.tokens
            if files := [prompt.images[index] for index in each.image_order] or prompt.images:
                tokens = await self.images.place(
                    self.version, tokens.ids, files, prompt.field, prompt.cache_salt, context
                )
            if is_truncated := 0 < kept < tokens.length:
                tokens = tokens.cut(tokens.length - kept, tokens.length)
            return _Encoded(tokens, tokens.length, each.opening, is_truncated)

        placed: list[_Encoded] = []
        file_bytes: dict[int, int] = {}  # By identity, since the prompts of a batch may share a file.
        length, unplaced = 0, map(place, self.request.prompts, encoded)
        while batch := await gather_or_cancel(itertools.islice(unplaced, _PROMPTS_AT_ONCE)):
            placed += batch
            file_bytes |= {id(file): len(file) for each in batch for file in each.tokens.files.values()}
            limits.check_total("bytes of images", sum(file_bytes.values()), limits.IMAGE_BYTES)
            length += sum(each.length for each in batch)
            limits.check_total("prompt tokens times n", length, limits.PROMPT_TOKENS)
        return placed

    async def _openings(self, packed: list[bytes]) -> list[Opening]:
        if not (self.model.reasoning_parser or self.model.tool_call_parser in MESSAGE_FORMATS):
            return [OPENING_ANSWER] * len(packed)
        ends = PromptEnds(ids=[ids[-_END_BYTES:] for ids in packed], start_turns=self.request.prompts[0].is_chat)
        return [each.opening for each in await self.version.tokenizers.encode(EncodeRequest(prompt_ends=ends))]

    async def _resolve(self, prompt: Prompt, encoded: _Encoded) -> AdmittedPrompt:
        tokens, length, opening, is_truncated, _ = encoded
        decoding, context = prompt.decoding, self.model.max_sequence_length
        longest = context if decoding.budget.max_tokens == 0 else context - 1
        if length > longest:
            if not self.settings.allow_auto_truncate:
                raise ContextOverflowError.of_prompt(context, prompt.field, length, longest)
            tokens = tokens.cut(0, longest)
            length, is_truncated = tokens.length, True
        if length == 0:  # After truncation, since that leaves out an image that it would divide.
            raise RequestError(f"{prompt.field} is empty")
        if tokens.images:  # Those of a session's history count too.
            self.model.require_images("a session with images")
            self.images.check_count(len(tokens.images))
        if prompt.logprobs and (prompt.logprobs.prompt_start or 0) > length:
            raise RequestError(f"logprob_start_len must be at most the prompt's length, {length}")
        for name, start in prompt.captures.items():
            if start > length:
                raise RequestError(f"{name}_start_len must be at most the prompt's length, {length}")
        max_new_tokens = self._fit(decoding.budget, length, context)
        if decoding.budget.max_tokens is None and decoding.budget.default is None:
            max_new_tokens = min(max_new_tokens, max(self._longest_output, decoding.budget.min_tokens))
        grammar, markup = await self._grammar_and_markup(prompt, opening)
        return AdmittedPrompt(
            params=prompt,
            ids=tokens.ids,
            images=tokens.images,
            image_files=tokens.files,
            max_new_tokens=max_new_tokens,
            seed=self.seeds.getrandbits(64) if decoding.seed is None else decoding.seed % 2**64,
            captures={name: length - 1 if start == -1 else start for name, start in prompt.captures.items()},
            echo=await self._echo(prompt, tokens.ids, is_truncated) if prompt.echo and self.model.has_tokenizer else "",
            arrived_at=self.request.arrived_at,
            spellings=self._spellings,
            grammar=grammar,
            markup=markup,
        )

    async def _grammar_and_markup(self, prompt: Prompt, opening: Opening) -> tuple[str, Markup | None]:
        constraints, grammar = prompt.decoding.constraints, ""
        markup = Markup(
            reasoning_parser=self.model.reasoning_parser,
            opening=opening,
            separates_reasoning=prompt.separates_reasoning,
        )
        if constraints:
            grammar, plan = await self._plan(constraints, opening)
            markup.tool_call_parser, markup.parameter_types_json = plan.tool_call_parser, plan.parameter_types_json
            markup.single_call = constraints.single_call
            self._grammar_bytes += self.request.n * len(grammar)
            limits.check_total("bytes of grammars over all samples", self._grammar_bytes, limits.GRAMMAR_BYTES)
        return grammar, markup if markup.reasoning_parser or markup.tool_call_parser else None

    async def _plan(self, constraints: Demands, opening: Opening) -> tuple[str, OutputPlan]:
        """Returns the grammar separately so that prompts share one string: reading a protobuf field copies it."""
        if (key := (constraints.kind, constraints.constraint, opening)) not in self._plans:
            limits.check_total("different grammars", len(self._plans) + 1, limits.GRAMMARS)
            self.model.require_tokenizer(constraints.field)
            constraints.opening = opening
            plan = await self.version.tokenizers.plan_output(constraints)
            self._plans[key] = plan.grammar, plan
        return self._plans[key]

    def _fit(self, budget: TokenBudget, prompt_length: int, context: int) -> int:
        room = context - prompt_length
        wanted = max(budget.max_tokens or 0, budget.min_tokens)
        if wanted > room and not self.settings.allow_auto_truncate:
            raise ContextOverflowError(
                context, f"{budget.field} asks for {wanted} tokens after a prompt of {prompt_length}"
            )
        most = budget.default if budget.max_tokens is None else budget.max_tokens
        return room if most is None else min(most, room)

    async def _echo(self, prompt: Prompt, ids: bytes, is_truncated: bool) -> str:
        if isinstance(prompt.source, str) and not is_truncated:
            return prompt.source
        return (await self.version.tokenizers.decode([ids], prompt.decoding.text.skip_special_tokens))[0]


def _longest_output_for_logprobs(request: GenerationRequest) -> int:
    """The cap on outputs without max_tokens that keeps their logprobs within the limit."""
    width = request.n * sum(prompt.logprobs.width for prompt in request.prompts if prompt.logprobs)
    return max(1, limits.OUTPUT_LOGPROBS // width) if width else sys.maxsize


def _prepend_history(history: Tokens, encoded: _Encoded, model: Model) -> _Encoded:
    tokens, length = encoded.tokens, encoded.length
    if model.bos_token_id is not None and tokens.ids.startswith(pack_ids([model.bos_token_id])):
        tokens, length = tokens.cut(1, tokens.length), length - 1
    return encoded._replace(tokens=history + tokens, length=history.length + length)


def _check_vocabulary(prompt: Prompt, encoded: EncodedPrompt, model: Model) -> None:
    """A tokenizer may know tokens that the model has no embedding for."""
    if (largest := max(memoryview(encoded.ids).cast("i"), default=0)) >= model.vocab_size:
        raise RequestError(f"{prompt.field} encodes to token {largest}, outside the vocabulary of {model.vocab_size}")


def _check_stop_patterns(prompts: list[Prompt]) -> None:
    """Compiling is slow, so the limit on their number applies to a batch as a whole."""
    patterns = {pattern for prompt in prompts for pattern in prompt.decoding.text.stop_patterns}
    limits.check_total("different patterns in stop_regex", len(patterns), limits.STOPS)
    size = 0
    for pattern in patterns:
        try:
            compile_stop_pattern(pattern)
        except ValueError as error:
            raise RequestError(f"stop_regex {reprlib.repr(pattern)} cannot be used: {error}") from None
        size += expanded_size(pattern)
        limits.check_total("characters of stop_regex with its repeats written out", size, MAX_EXPANDED_SIZE)


async def _check_size_before_encoding(request: GenerationRequest) -> None:
    prompt_bytes = settings_bytes = 0
    async for prompt in time_sliced(request.prompts):
        if not isinstance(prompt.source, bytes):
            prompt_bytes += text_bytes(prompt.source)
        settings_bytes += prompt.decoding.sampling.ByteSize() + prompt.decoding.text.ByteSize()
        settings_bytes += len(prompt.logprobs.probe_ids) * ID_BYTES if prompt.logprobs else 0
        limits.check_total(
            "bytes of stop and logit_bias over all samples", settings_bytes * request.n, limits.SAMPLING_BYTES
        )
    limits.check_total(f"bytes in {request.prompts[0].field.partition('[')[0]}", prompt_bytes, limits.TEXT_BYTES)


def _check_size(prompts: list[AdmittedPrompt], n: int) -> None:
    limits.check_total("prompt tokens times n", n * sum(prompt.length for prompt in prompts), limits.PROMPT_TOKENS)
    prompt_values = output_values = 0
    for prompt in prompts:
        if wanted := prompt.params.logprobs:
            prompt_values += (prompt.length - prompt.first_reported_position) * (1 + wanted.width)
            output_values += prompt.max_new_tokens * wanted.width
    limits.check_total("prompt logprobs", n * prompt_values, limits.PROMPT_LOGPROBS)
    limits.check_total(
        "output logprobs (top logprobs times tokens times samples)", n * output_values, limits.OUTPUT_LOGPROBS
    )
