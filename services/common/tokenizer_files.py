"""Finds and loads the model's tokenizer."""

import base64
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trunkline.common.errors import StartupError
from trunkline.common.model_files import locate, read_json_if_present, read_json_object
from trunkline.common.settings import Settings

_REMEDY = "name another with --tokenizer-path, or serve token ids with --skip-tokenizer-init"
_RANKS_FILE, TEKKEN_FILE = "tiktoken.model", "tekken.json"
_TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
# Beside a tekken.json, transformers prefers mistral-common's tokenizer if that is installed, which takes no chat
# template. And some of Mistral's tokenizer.json files split text by another pattern than the model was trained with.
_BESIDE_TEKKEN = {"mistral_format": False, "fix_mistral_regex": True}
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
    if not any(any(directory.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", TEKKEN_FILE)):
        raise unusable_tokenizer(directory, "it has no tokenizer files")
    # Hiding torch keeps transformers from importing it, which saves seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer

    definition = converted_definition(directory)
    options = _BESIDE_TEKKEN if (directory / TEKKEN_FILE).is_file() else {}
    try:
        if definition:
            return _with_definition(directory, definition)
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=trust_remote_code, **options)
    except Exception as error:  # transformers and tokenizers raise anything, a bare Exception included.
        raise unusable_tokenizer(directory, error) from error


def _with_definition(directory: Path, definition: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    config, keys = _read_config(directory), ("bos_token", "eos_token", "unk_token", "pad_token", "chat_template")
    settings = {key: config.get(key) for key in keys} | (
        _TEKKEN_SETTINGS if (directory / TEKKEN_FILE).is_file() else {}
    )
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


def converted_definition(directory: Path) -> dict[str, Any] | None:
    """What a tokenizer.json would hold, for a vocabulary that is published as tiktoken's ranks. None for others."""
    if (directory / _RANKS_FILE).is_file() and _read_config(directory).get("tokenizer_class") == "TikTokenTokenizer":
        name, convert = _RANKS_FILE, _kimi_definition
    elif (directory / TEKKEN_FILE).is_file() and not (directory / "tokenizer.json").is_file():
        name, convert = TEKKEN_FILE, _tekken_definition
    else:
        return None
    try:
        return convert(directory)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {name} and its added tokens in {directory}: {error!r}") from error


def _read_config(directory: Path) -> dict[str, Any]:
    return read_json_if_present(directory / "tokenizer_config.json")


def _kimi_definition(directory: Path) -> dict[str, Any]:
    """transformers can convert the ranks too, but splits text by another model's pattern, and so gives other tokens."""
    words = (directory / _RANKS_FILE).read_bytes().split()
    ranks = _ranks(zip(words[0::2], map(int, words[1::2]), strict=True))
    named = _read_config(directory).get("added_tokens_decoder", {})
    added = {
        number: named.get(str(number), {"content": f"<|reserved_token_{number}|>", "special": True})
        for number in range(len(ranks), len(ranks) + _RESERVED_TOKENS)
    }
    return _definition("|".join(_PIECES), ranks, added)


def _tekken_definition(directory: Path) -> dict[str, Any]:
    """Mistral's. The special tokens come first, and the file has more ranks than the model uses."""
    tekken = read_json_object(directory / TEKKEN_FILE)
    config, named = tekken["config"], {token["rank"]: token["token_str"] for token in tekken["special_tokens"]}
    specials = config["default_num_special_tokens"]
    used = tekken["vocab"][: config["default_vocab_size"] - specials]
    ranks = _ranks((token["token_bytes"], token["rank"]) for token in used)
    added = {
        number: {"content": named.get(number, f"<SPECIAL_{number}>"), "special": True} for number in range(specials)
    }
    definition = _definition(config["pattern"], {token: specials + rank for token, rank in ranks.items()}, added)
    definition["model"]["vocab"] |= {token["content"]: number for number, token in added.items()}
    return definition


def _ranks(encoded: Iterable[tuple[bytes | str, int]]) -> dict[str, int]:
    """From each token's bytes in base64."""
    letters = {byte: letter for letter, byte in byte_level_alphabet().items()}
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(letters): rank for token, rank in encoded
    }
    if sorted(ranks.values()) != list(range(max(len(ranks), 256))):
        raise ValueError("the ranks should count up from 0, and cover every byte")
    return ranks


def _definition(pattern: str, ids: dict[str, int], added: dict[int, dict[str, Any]]) -> dict[str, Any]:
    # tiktoken joins the two neighbours that make the token of the lowest rank, whichever way they divide it.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {
        "added_tokens": [
            {"id": number, "content": token["content"], "special": bool(token.get("special")), **options}
            for number, token in added.items()
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": True},
    }
