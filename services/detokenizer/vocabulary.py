"""The bytes of each token. Decoding from them is incremental, with no need to decode earlier tokens again."""

import codecs
import functools
import json
import re
from collections.abc import Set

from tokenizers import Tokenizer

from trunkline.common.settings import Settings
from trunkline.common.tokenizer_files import (
    byte_level_alphabet,
    converted_definition,
    load_with_transformers,
    locate_tokenizer,
    unusable_tokenizer,
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_CHAR = byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._is_byte_level = self._decode(["a", "Ġ"]) == "a "
        self._has_byte_tokens = self._decode(["<0x41>"]) == "A"
        self.adds_leading_space = self._decode(["▁a"]) == "a"  # SentencePiece puts one before the first word.
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self.spell = functools.cache(self._spell)
        self.special_ids_within = functools.cache(self._special_ids_within)

    @classmethod
    def load(cls, settings: Settings) -> "Vocabulary":
        directory = locate_tokenizer(settings)
        file, definition = directory / "tokenizer.json", converted_definition(directory)
        if not (definition or file.exists()):
            converted = load_with_transformers(directory, settings.trust_remote_code)
            if not hasattr(converted, "backend_tokenizer"):
                raise unusable_tokenizer(directory, "it has no tokenizer.json, and cannot be converted to one")
            return cls(converted.backend_tokenizer)
        try:
            return cls(Tokenizer.from_str(json.dumps(definition)) if definition else Tokenizer.from_file(str(file)))
        except Exception as error:  # tokenizers raises a bare Exception.
            raise unusable_tokenizer(directory, error) from error

    def _special_ids_within(self, markers: tuple[str, ...]) -> frozenset[int]:
        return frozenset(token for token in self.special_ids if any(self._added[token].content in m for m in markers))

    def _spell(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id)
        if token is None:  # Embedding tables are often padded past the tokenizer's last id.
            return b""
        if self._is_byte_level:
            if token_id in self._added or not all(char in _BYTE_OF_CHAR for char in token):
                return token.encode()
            return bytes(_BYTE_OF_CHAR[char] for char in token)
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoded after another token, it keeps the leading space that it would lose at the start of a text.
        return self._decode(["a", token])[1:].encode()

    def _decode(self, tokens: list[str]) -> str:
        decoder = self._tokenizer.decoder
        return decoder.decode(tokens) if decoder else " ".join(tokens)


class TextDecoder:
    """Decodes one sequence, token by token. Bytes that can never be UTF-8 become U+FFFD at once."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        skip_special_tokens: bool,
        kept_ids: Set[int] = frozenset(),
        starts_reply: bool = False,
    ) -> None:
        """`kept_ids` are special tokens that are never skipped."""
        self._drops_space = starts_reply and vocabulary.adds_leading_space
        self._spell = vocabulary.spell
        self._unfinished = b""
        self.skipped_ids = vocabulary.special_ids if skip_special_tokens else frozenset()
        if kept_ids:  # Otherwise all sequences share one set.
            self.skipped_ids -= kept_ids

    def push(self, token_id: int) -> str:
        if token_id in self.skipped_ids:
            return ""
        utf8 = self._unfinished + self._spell(token_id)
        if self._drops_space and utf8:
            utf8, self._drops_space = utf8.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(utf8, "replace", False)
        self._unfinished = utf8[used:]
        return text

    def flush(self) -> str:
        return self._unfinished.decode(errors="replace")
