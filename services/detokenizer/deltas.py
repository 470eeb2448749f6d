"""Runs one sequence's parser, and turns its results into content and deltas of reasoning and tool calls."""

import functools

import msgspec

from trunkline.common.markup import INLINE_REASONING, THINK, Opening
from trunkline.common.rpc.detokenizer_pb2 import Aside, Markup
from trunkline.detokenizer.parsing.output import Channel, Piece
from trunkline.detokenizer.parsing.parser import Parser
from trunkline.detokenizer.parsing.values import Tools
from trunkline.detokenizer.vocabulary import Vocabulary


@functools.lru_cache(8)
def _decode_tools(parameter_types_json: bytes) -> Tools:
    """The samples of one request share the result, which can take megabytes."""
    return msgspec.json.decode(parameter_types_json or b"{}")


class DeltaParser:
    def __init__(self, markup: Markup, vocabulary: Vocabulary) -> None:
        reasoning, opening = markup.reasoning_parser, Opening(markup.opening)
        is_inline = markup.separates_reasoning and reasoning == INLINE_REASONING
        separated = reasoning if markup.separates_reasoning and not is_inline else ""
        self._opener = THINK if is_inline and opening == Opening.REASONING else ""
        self._parser = None
        if separated or markup.tool_call_parser:
            calls, tools = markup.tool_call_parser, _decode_tools(markup.parameter_types_json)
            self._parser = Parser(reasoning, calls, opening, tools, markup.single_call, bool(separated))
        # Reasoning that stays in the text is still counted. After a raw prompt, the model may open it itself.
        self._counter = None
        if reasoning and not separated:
            self._counter = Parser(reasoning, "", opening or Opening.UNDECIDED, {})
        self._spell = vocabulary.spell
        self._reasoning_tokens = 0
        self.kept_ids = vocabulary.special_ids_within(self._parser.markers if self._parser else ())

    @property
    def is_complete(self) -> bool:
        return self._parser is not None and self._parser.is_complete

    def push(self, token_id: int, text: str) -> tuple[str, Aside | None]:
        """The content that is final after this token, and a delta with any new reasoning and calls."""
        count = 0
        if self._opener:
            text, self._opener = self._opener + text, ""
        if counter := self._counter:
            pieces = counter.push(self._spell(token_id).decode(errors="replace"))
            count = counter.reasoning_tokens
            if any(piece.channel == Channel.CONTENT for piece in pieces):
                self._counter = None
        if self._parser is None:
            return text, self._split([], count)[1]
        return self._split(self._parser.push(text), count or self._parser.reasoning_tokens)

    def finish(self, text: str, was_cut: bool) -> tuple[str, Aside | None]:
        if self._parser is None:
            return text, None
        return self._split(self._parser.finish(text, was_cut), self._parser.reasoning_tokens)

    def _split(self, pieces: list[Piece], reasoning_tokens: int) -> tuple[str, Aside | None]:
        content = "".join([piece.text for piece in pieces if piece.channel == Channel.CONTENT])
        others = [piece for piece in pieces if piece.channel != Channel.CONTENT]
        if not others and reasoning_tokens <= self._reasoning_tokens:
            return content, None
        self._reasoning_tokens = max(reasoning_tokens, self._reasoning_tokens)
        delta = Aside(reasoning_tokens=self._reasoning_tokens)
        for piece in others:
            if piece.channel == Channel.CALL:
                delta.calls.add(name=piece.name, arguments=piece.text)
            else:
                delta.reasoning += piece.text
        return content, delta
