"""One sequence's grammar state, and the mask time that its request has used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trunkline.worker.grammar.parser import CompiledGrammar, GrammarParser

_ORDINARY_MASK_SECONDS = 0.00025
_MAX_DEBT_SECONDS = 0.05
_REPAID_SECONDS = 0.002


@dataclass(eq=False)
class RequestGrammars:
    """Shared by a request's sequences, so that each of its samples does not delay the other requests anew."""

    is_slow: bool = False  # No step waits for its masks.
    debt_seconds: float = 0.0
    background_seconds: float = 0.0
    private: dict[str, CompiledGrammar] = field(default_factory=dict)  # With lexers that no other request uses.

    def charge(self, cpu_seconds: float, masks: int) -> None:
        """Accumulates mask time beyond the usual. A request is slow from when that hits the limit until it is 0."""
        excess = cpu_seconds - masks * _ORDINARY_MASK_SECONDS
        debt = self.debt_seconds + (excess if excess > 0 else -_REPAID_SECONDS)
        self.debt_seconds = min(max(debt, 0), _MAX_DEBT_SECONDS)
        self.is_slow = debt >= _MAX_DEBT_SECONDS or (self.is_slow and debt > 0)


class Matcher:
    """A sequence's grammar state. It depends only on the output ids, so replaying them rebuilds it."""

    def __init__(
        self, request: RequestGrammars, grammar: str, output_ids: Sequence[int], min_tokens: int, stops: Sequence[int]
    ) -> None:
        self.request = request
        self.grammar = grammar
        self.output_ids = list(output_ids)
        self.compiled: CompiledGrammar | None = None
        self.parser: GrammarParser | None = None  # Made when the first token is consumed.
        self.mask: bytes | None = None  # For the next token, if it is known already.
        self.error: Exception | None = None  # Why the sequence cannot go on.
        self.on_ready: Callable[[], None] | None = None  # Called once a background thread has set one of those two.
        self.on_advance: Callable[[Matcher], None] | None = None  # Called once, at the next token.
        self.is_closed = False
        self._min_tokens, self._stops = min_tokens, stops

    def advance(self, token_id: int) -> None:
        """Takes the next output token. It is parsed with the next mask, off the engine's thread."""
        self.output_ids.append(token_id)
        self.mask = None
        if on_advance := self.on_advance:
            self.on_advance = None
            on_advance(self)

    def close(self) -> None:
        self.is_closed, self.on_ready = True, None

    def without_early_stops(self, mask: bytes, num_output_tokens: int) -> bytes:
        """Applies `min_new_tokens`, unless the grammar leaves nothing but to stop."""
        if num_output_tokens >= self._min_tokens:
            return mask
        bits = bytearray(mask)
        for token_id in self._stops:
            bits[token_id // 8] &= ~(1 << token_id % 8)
        return bytes(bits) if bits.count(0) < len(bits) else mask
