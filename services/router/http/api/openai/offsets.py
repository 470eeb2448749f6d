"""`text_offset` in a completion's logprobs: where each token begins in the choice's text."""

import codecs


class TextOffsets:
    """Takes the tokens of the echoed prompt, if there is one, and then those of the output."""

    def __init__(self, echo: str, prompt_tokens: int) -> None:
        self._echo = echo
        self._prompt_tokens_left = prompt_tokens
        self._offset = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, spelling: bytes, is_skipped: bool) -> int:
        """Returns the token's offset. `is_skipped`: it is a special token that decoding leaves out."""
        offset = self._offset
        if not self._prompt_tokens_left:
            self._offset += 0 if is_skipped else len(self._utf8.decode(spelling))
            return offset
        # The echo is the client's own text. It may spell special tokens, and lacks the spaces that SentencePiece adds.
        text = self._utf8.decode(spelling)
        if not self._echo.startswith(text, offset):
            text = "" if is_skipped else text.removeprefix(" ")
        self._offset = min(offset + len(text), len(self._echo))
        self._prompt_tokens_left -= 1
        if not self._prompt_tokens_left:
            self._offset = len(self._echo)
            self._utf8.reset()
        return offset
