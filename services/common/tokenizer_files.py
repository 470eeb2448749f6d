"""Finds and loads the model's tokenizer."""

import base64
import json
import os
import sys
from pathlib import Path
from typing import Any

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate, read_json_object
from trunkline.common.settings import Settings

_REMEDY = "name another with --tokenizer-path, or serve token ids with --skip-tokenizer-init"
_RANKS_FILE = "tiktoken.model"
_RESERVED_TOKENS = 256
# How Kimi's tokenizer splits text.
_UPPER, _LOWER = (rf"[{letters}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = [f"{_LEAD}{letters}{_CONTRACTION}" for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")]
_PIECES = [r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]


def locate_tokenizer(settings: Settings) -> Path:
    if settings.tokenizer_path and settings.tokenizer_path != settings.model_path:
        return locate(settings.tokenizer_path, None, weights=False)
    return locate(settings.model_path, settings.revision, weights=False)


def load_with_transformers(directory: Path, trust_remote_code: bool) -> Any:
    # Given a bare config.json, transformers makes up an empty tokenizer.
    if not any(any(directory.glob(pattern)) for pattern in ("tokenizer*", "vocab.*")):
        raise unusable_tokenizer(directory, "it has no tokenizer files")
    # Hiding torch keeps transformers from importing it, which saves seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    definition = read_tiktoken(directory)
    try:
        if definition:
            return _with_definition(directory, definition)
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers and tokenizers raise anything, a bare Exception included.
        raise unusable_tokenizer(directory, error) from error


def _with_definition(directory: Path, definition: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    config = read_json_object(directory / "tokenizer_config.json")
    settings = {key: config.get(key) for key in ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")}
    if (template := directory / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(definition)), **settings)


def unusable_tokenizer(directory: Path, cause: object) -> StartupError:
    return StartupError(f"cannot load a tokenizer from {directory}: {' '.join(str(cause).split())}; {_REMEDY}")


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable Latin-1 bytes as themselves, and numbers the others from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


def read_tiktoken(directory: Path) -> dict[str, Any] | None:
    """What a tokenizer.json would hold for Kimi's tokenizer, which is published as ranks and code. None for others.

    transformers can convert the ranks too, but splits text by another model's pattern, and so gives other tokens.
    """
    if not (directory / _RANKS_FILE).is_file():
        return None
    config = read_json_object(directory / "tokenizer_config.json")
    if config.get("tokenizer_class") != "TikTokenTokenizer":
        return None
    try:
        ranks = _read_ranks(directory / _RANKS_FILE)
        added = _added_tokens(config.get("added_tokens_decoder", {}), len(ranks))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {_RANKS_FILE} and its added tokens in {directory}: {error!r}") from error
    # tiktoken joins the two neighbours that make the token of the lowest rank, whichever way they divide it.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": "|".join(_PIECES)}, "behavior": "Isolated", "invert": False}
    return {
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
    }


def _read_ranks(path: Path) -> dict[str, int]:
    letters, words = {byte: letter for letter, byte in byte_level_alphabet().items()}, path.read_bytes().split()
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
        for token, rank in zip(words[0::2], words[1::2], strict=True)
    }
    if sorted(ranks.values()) != list(range(max(len(ranks), 256))):
        raise ValueError("the ranks should count up from 0, and cover every byte")
    return ranks


def _added_tokens(named: dict[str, dict[str, Any]], first: int) -> list[dict[str, Any]]:
    """The ids after the ranks. Those that the config does not name are reserved."""
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ids = range(first, first + _RESERVED_TOKENS)
    tokens = (named.get(str(number), {"content": f"<|reserved_token_{number}|>", "special": True}) for number in ids)
    return [
        {"id": number, "content": token["content"], "special": bool(token.get("special")), **options}
        for number, token in zip(ids, tokens, strict=True)
    ]
