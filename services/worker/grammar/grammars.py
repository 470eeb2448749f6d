"""Compiles grammars in threads of its own, and computes a batch's masks. llguidance releases the interpreter lock."""

import functools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from trunkline.common.errors import StartupError
from trunkline.common.grammars import GrammarError, compile_grammar, load_vocabulary
from trunkline.common.settings import Settings
from trunkline.common.tokenizer_files import locate_tokenizer
from trunkline.worker.grammar.matcher import Matcher

_CACHED_GRAMMARS = 64
_COMPILING_THREADS = 2
_MOST_MASK_THREADS = 8

logger = logging.getLogger(__name__)


class Grammars:
    def __init__(self, vocabulary: LLTokenizer | str) -> None:
        """In place of a vocabulary, a string says why there is none. Every grammar then fails with it."""
        self._vocabulary = vocabulary
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_anew)
        self._compilers = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._mask_threads = LLExecutor(min(os.cpu_count() or 1, _MOST_MASK_THREADS))

    @classmethod
    def load(cls, settings: Settings, vocab_size: int, eos_token_ids: Sequence[int]) -> "Grammars":
        """A model whose tokenizer llguidance cannot read is still served, without structured output."""
        if settings.skip_tokenizer_init:
            return cls("structured output needs a tokenizer, but the worker runs with --skip-tokenizer-init")
        try:
            return cls(load_vocabulary(locate_tokenizer(settings), vocab_size, eos_token_ids))
        except (GrammarError, StartupError) as error:
            logger.warning("%s", error)
            return cls(str(error))

    def start(
        self, grammar: str, output_ids: Sequence[int], min_new_tokens: int, stop_token_ids: Sequence[int]
    ) -> Future[Matcher]:
        """A matcher that has taken `output_ids`, or a GrammarError."""

        def build() -> Matcher:
            matcher = Matcher(self._compile(grammar).deep_copy(), min_new_tokens, stop_token_ids)
            for token_id in output_ids:
                matcher.advance(token_id)
            if error := matcher.error:
                raise GrammarError(error)
            return matcher

        return self._compilers.submit(build)

    def fill(self, bitmask: np.ndarray, rows: Sequence[tuple[Matcher, int]]) -> list[int]:
        """Writes each matcher's mask to its row of a contiguous int32 [rows, ceil(vocabulary / 32)] array.

        Token t is allowed where bit t % 32 of word t // 32 is set. No mask is empty, and other rows are left alone.
        Returns the rows whose matchers have failed: those sequences must end, with `Matcher.error`.
        """
        if not rows:
            return []
        fill_next_token_bitmask_par(self._mask_threads, [(matcher.parser, row) for matcher, row in rows], bitmask)
        for matcher, row in rows:
            matcher.hold_back_stops(bitmask[row])
        return [row for matcher, row in rows if matcher.parser.is_error()]

    def _compile_anew(self, grammar: str) -> LLMatcher:
        if isinstance(self._vocabulary, str):
            raise GrammarError(self._vocabulary)
        return compile_grammar(self._vocabulary, grammar)
