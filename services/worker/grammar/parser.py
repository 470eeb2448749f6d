"""llguidance's parser, called so that a slow grammar never holds the GIL for long."""

import threading
import time

from llguidance import LLExecutor, LLMatcher, LLTokenizer

from trunkline.common.grammars import GrammarError, compile_grammar, reason

_SLOW_MASK_SECONDS = 0.002
_this_thread = threading.local()


class CompiledGrammar:
    """All parsers of a compiled grammar share its lexer, and llguidance runs only one of them at a time."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str, is_private: bool = False) -> None:
        self.vocabulary = vocabulary
        self.mask_bytes = 4 * -(-vocabulary.vocab_size // 32)
        self.initial = compile_grammar(vocabulary, grammar)
        self.first_mask = self.initial.compute_bitmask()[: self.mask_bytes]
        self.is_private = is_private  # Owned by one slow request, which replays tokens without masks.
        self.users: set[int] = set()  # The threads that compute masks on it. All but one are past their deadline.


class GrammarParser:
    """A position in a compiled grammar. For one thread at a time."""

    def __init__(self, compiled: CompiledGrammar, state: LLMatcher | None = None) -> None:
        self.compiled = compiled
        self.num_consumed = 0
        self._state = (state or compiled.initial).deep_copy()
        self._was_slow = False

    def fork(self) -> "GrammarParser":
        fork = GrammarParser(self.compiled, self._state)
        fork.num_consumed, fork._was_slow = self.num_consumed, self._was_slow
        return fork

    def consume(self, token_id: int) -> None:
        """A failure shows at the next mask."""
        self.num_consumed += 1
        # `consume_token` holds the GIL. It takes no longer than the mask before it, which tried the token.
        if not (self._was_slow or self.compiled.is_private or len(self.compiled.users) > 1):
            self._state.consume_token(token_id)
            return
        if not hasattr(_this_thread, "executor"):
            _this_thread.executor = LLExecutor(1)
            _this_thread.filler = LLMatcher(self.compiled.vocabulary, "", log_level=0)
        # This call releases the GIL, but only for two matchers or more.
        _this_thread.executor.consume_token_par([(self._state, token_id), (_this_thread.filler, 0)])

    def mask(self) -> bytes:
        """Token t is allowed where bit t % 8 of byte t // 8 is set. No mask is empty."""
        began = time.monotonic()
        mask = self._state.compute_bitmask()
        self._was_slow = time.monotonic() - began > _SLOW_MASK_SECONDS
        if self._state.is_error():
            raise GrammarError(f"the grammar cannot be followed: {reason(self._state)}")
        return mask[: self.compiled.mask_bytes]
