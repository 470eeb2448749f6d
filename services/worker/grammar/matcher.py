"""One sequence's place in its grammar."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from trunkline.common.grammars import reason


class Matcher:
    """Depends on the output ids alone, so replaying them rebuilds it. For one thread at a time."""

    def __init__(self, parser: LLMatcher, min_new_tokens: int, stop_token_ids: Sequence[int]) -> None:
        self.parser = parser
        self._tokens_before_stop = min_new_tokens
        self._stop_token_ids = stop_token_ids

    @property
    def error(self) -> str | None:
        """Why the sequence cannot go on."""
        return f"the grammar cannot be followed: {reason(self.parser)}" if self.parser.is_error() else None

    def fork(self) -> "Matcher":
        return Matcher(self.parser.deep_copy(), self._tokens_before_stop, self._stop_token_ids)

    def advance(self, token_id: int) -> None:
        """Takes the next output token. A failure shows at the next mask."""
        self._tokens_before_stop -= 1
        self.parser.consume_token(token_id)

    def hold_back_stops(self, mask: np.ndarray) -> None:
        """Applies `min_new_tokens`, unless the grammar leaves nothing but to stop."""
        if self._tokens_before_stop <= 0:
            return
        words = mask.view(np.uint32).copy()
        for token_id in self._stop_token_ids:
            words[token_id // 32] &= ~np.uint32(1 << token_id % 32)
        if words.any():
            mask[:] = words.view(np.int32)
