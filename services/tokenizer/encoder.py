"""Tokenizes texts of any size in bounded memory."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers

from trunkline.common.token_ids import ID_BYTES, pack_ids
from trunkline.tokenizer.escaping import MARKER

_Tokenize = Callable[[list[str]], list[list[int]]]

_BATCH_BYTES = 2**18  # The tokenizers library needs up to 250 bytes for each byte of text, and slows down with more.
_CONTEXT_CHARACTERS = 256  # How much text on each side of a cut is used to check that no token crosses it.
_CHARACTERS_PER_TOKEN = 6  # Few texts have more.
_UNSTABLE_TOKENS = 1024  # The last tokens of a truncated text, which the rest of the text might change.
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class _Chunk(NamedTuple):
    text_index: int
    text: str
    context_tokens: int  # Its first tokens repeat the end of the previous chunk.
    ids: list[int] | None = None  # If finding its end has already tokenized it.


class TextEncoder:
    """Returns packed ids, without the tokens that the tokenizer adds by itself. Safe to use from several threads."""

    def __init__(self, tokenizer: Any, escaped_spellings: list[str]) -> None:
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # The first call clears any padding and truncation that the files set, which threads must not race to do.
        bare, full = (tokenizer("Hello", add_special_tokens=adds)["input_ids"] for adds in (False, True))
        start = next(index for index in range(len(full) + 1) if full[index : index + len(bare)] == bare)
        # What the tokenizer adds before and after a text, such as BOS.
        self.added_ids = pack_ids(full[:start]), pack_ids(full[start + len(bare) :])
        self._unescaping = _unescaping_copy(self._backend, escaped_spellings) if self._backend else None

    def encode(self, texts: list[str], max_tokens: int) -> list[bytes]:
        """With `max_tokens`, a long text is read only until it has passed that many tokens."""
        return _encode_prefixes(self._tokenize, texts, max_tokens)

    def encode_escaped(self, text: str, max_tokens: int) -> bytes:
        """As `encode`, for a text with parts that an `Escaper` wrote."""
        return _encode_prefixes(self._tokenize_escaped if MARKER in text else self._tokenize, [text], max_tokens)[0]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if self._backend:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _tokenize_escaped(self, texts: list[str]) -> list[list[int]]:
        if self._unescaping:
            return [each.ids for each in self._unescaping.encode_batch_fast(texts, add_special_tokens=False)]
        return [[token for ids in self._tokenize(text.split(MARKER)) for token in ids] for text in texts]


def _unescaping_copy(backend: Tokenizer, spellings: list[str]) -> Tokenizer | None:
    """A tokenizer that shares the vocabulary, and deletes markers after it has matched the added tokens.

    None if the vocabulary alone turns a spelling into its token, as a Unigram model does.
    """
    copy, escaped = Tokenizer(backend.model), set(spellings)
    own = [] if backend.normalizer is None else [backend.normalizer]
    copy.normalizer = normalizers.Sequence([normalizers.Replace(MARKER, ""), *own])
    copy.pre_tokenizer = backend.pre_tokenizer
    added = []
    for _, token in sorted(backend.get_added_tokens_decoder().items()):
        options = {key: getattr(token, key) for key in ("single_word", "lstrip", "rstrip", "normalized", "special")}
        options["normalized"] &= token.content not in escaped  # It would be matched after its marker has been deleted.
        added.append(AddedToken(token.content, **options))
    copy.add_tokens(added)
    encoded = copy.encode_batch_fast([each[0] + MARKER + each[1:] for each in spellings], add_special_tokens=False)
    unknown = getattr(backend.model, "unk_token", None)  # Any text may produce this one.
    tokens = {backend.token_to_id(spelling) for spelling in spellings if spelling != unknown}
    return copy if all(tokens.isdisjoint(each.ids) for each in encoded) else None


def _encode_prefixes(tokenize: _Tokenize, texts: list[str], max_tokens: int) -> list[bytes]:
    enough = max_tokens + _UNSTABLE_TOKENS
    size = enough * _CHARACTERS_PER_TOKEN if max_tokens else sys.maxsize
    prompts = _encode_in_batches(tokenize, [text[:size] for text in texts])
    for index, text in enumerate(texts):
        read = size
        while read < len(text) and len(prompts[index]) < enough * ID_BYTES:
            read *= 4
            (prompts[index],) = _encode_in_batches(tokenize, [text[:read]])
    return prompts


def _encode_in_batches(tokenize: _Tokenize, texts: list[str]) -> list[bytes]:
    packed: list[list[bytes]] = [[] for _ in texts]
    for batch in _batches(tokenize, texts):
        tokenized = iter(tokenize(todo) if (todo := [chunk.text for chunk in batch if chunk.ids is None]) else ())
        for chunk in batch:
            ids = next(tokenized) if chunk.ids is None else chunk.ids
            packed[chunk.text_index].append(pack_ids(ids[chunk.context_tokens :]))
    return [b"".join(pieces) for pieces in packed]


def _batches(tokenize: _Tokenize, texts: list[str]) -> Iterator[list[_Chunk]]:
    batch: list[_Chunk] = []
    size = 0
    for index, text in enumerate(texts):
        for chunk in _chunks(tokenize, index, text):
            chunk_bytes = len(chunk.text.encode())
            if batch and size + chunk_bytes > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(chunk)
            size += chunk_bytes
    if batch:
        yield batch


def _chunks(tokenize: _Tokenize, index: int, text: str) -> Iterator[_Chunk]:
    """Each chunk starts with the end of the previous one, so that it is not tokenized as the start of a text."""
    start = context_tokens = 0
    while True:
        window = text[start : start + _BATCH_BYTES].encode()[:_BATCH_BYTES].decode(errors="ignore")
        end = start + len(window)
        if end == len(text):
            yield _Chunk(index, window, context_tokens)
            return
        whole = None
        if word := _LAST_WORD_END.match(window, len(window) // 2):
            end = start + word.end()
            next_start = end - 2 * _CONTEXT_CHARACTERS
        else:
            (whole,) = tokenize([window])
            next_start = start + _aligned_start(tokenize, window, whole)
        cut, next_start, next_context_tokens = _find_cut(tokenize, text, next_start, end)
        ids = whole and _before_cut(whole, *tokenize([text[next_start:cut], text[next_start:end]]))
        yield _Chunk(index, text[start:cut], context_tokens, ids)
        start, context_tokens = next_start, next_context_tokens


def _before_cut(whole: list[int], up_to_cut: list[int], up_to_end: list[int]) -> list[int] | None:
    """A window's ids up to a cut, given those of its last characters up to the cut and to its end. None if unsure."""
    after_cut = up_to_end[len(up_to_cut) :]
    ending = up_to_cut[-1:] + after_cut
    is_sure = up_to_cut and up_to_cut + after_cut == up_to_end and whole[-len(ending) :] == ending
    return whole[: len(whole) - len(after_cut)] if is_sure else None


def _aligned_start(tokenize: _Tokenize, text: str, whole: list[int]) -> int:
    """A start near the end that gives the text's own last tokens. Tokens in a long run depend on where it began."""
    latest = len(text) - 2 * _CONTEXT_CHARACTERS
    for start in range(latest, latest - _CONTEXT_CHARACTERS, -1):
        (ids,) = tokenize([text[start:]])
        if whole[len(ids) // -2 :] == ids[len(ids) // -2 :]:
            return start
    return latest


def _find_cut(tokenize: _Tokenize, text: str, start: int, end: int) -> tuple[int, int, int]:
    """A token boundary at or shortly before `end`, where its context starts, and how many tokens that has."""
    (across,) = tokenize([text[start : end + _CONTEXT_CHARACTERS]])
    for cut in range(end, end - _CONTEXT_CHARACTERS, -1):
        (context,) = tokenize([text[start:cut]])
        if across[: len(context)] == context:
            return cut, start, len(context)
    return end, end, 0
