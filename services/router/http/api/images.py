"""Reads images: the parts of messages in each API's form, and `image_data`."""

import re
import secrets
from typing import NamedTuple

from trunkline.router.http.fields import Field, show
from trunkline.router.images.types import ImageFile
from trunkline.router.requests import limits
from trunkline.router.requests.types import Model

_KINDS = ("image", "image_url", "input_image")
_SCHEME = re.compile(r"\s{0,16}([a-zA-Z][a-zA-Z0-9+.-]{0,30}):")
_DATA_URL = re.compile(r"[^,]{0,1000};\s*base64\s*,", re.IGNORECASE)
_URL_CHARACTERS = 16_384


Part = str | Field  # A text, or an image as the client sent it.


class MixedContent(NamedTuple):
    """A message's content that has images."""

    parts: list[Part]


class Attachments:
    """Collects a conversation's images, and gives the text that stands for each."""

    def __init__(self, model: Model | None) -> None:
        self.files: list[ImageFile] = []
        self.marker = secrets.token_hex(8)
        self._model = model

    @property
    def token_id(self) -> int:
        return self._model.require_images("an image").token_id if self._model and self.files else 0

    def texts(self, content: MixedContent, role: str) -> list[str]:
        return [part if isinstance(part, str) else self._add(part, role) for part in content.parts]

    def _add(self, part: Field, role: str) -> str:
        if role == "tool" and not (self._model and self._model.takes_images):
            return "[An image was left out here, because you can read only text.]"  # See `omitted_note`.
        if self._model is None or role not in ("user", "tool"):
            part["type"].refuse(f"is {show(part['type'].value)}, but only users' messages and tool results take images")
        self._model.require_images(f"{part['type'].name} is {show(part['type'].value)}, which")
        limits.check_total("images", len(self.files) + 1, limits.IMAGES)
        self.files.append(_read_part(part))
        return f"{self.marker}{len(self.files) - 1}{self.marker}"


def is_image(part: Field) -> bool:
    return isinstance(part.value, dict) and part["type"].value in _KINDS


def read_image_data(field: Field, model: Model, prompts: int, is_batch: bool) -> list[list[ImageFile]]:
    """Each prompt's images. In a batch, a list has an entry for each prompt, and one image is for all of them."""
    if is_batch and field.is_list and field.value:
        field.check_batch_size(prompts)
        entries = [_one_or_more(each) for each in field.items(prompts)]
    else:
        entries = [_one_or_more(field)]
    if any(entries):
        model.require_images(field.name)
    limits.check_total("images", sum(map(len, entries)) * (prompts // len(entries)), limits.IMAGES)
    return [[_read_url(each) for each in entry] for entry in entries] * (prompts // len(entries))


def _one_or_more(field: Field) -> list[Field]:
    return [each for each in field.one_or_more(limits.IMAGES) if each.value]


def _read_part(part: Field) -> ImageFile:
    if part["file_id"].is_set:
        part["file_id"].refuse("is not supported: this server stores no files; send the image as base64")
    if part["type"].value != "image":
        return _read_url(part["image_url"])
    if not (source := part["source"]).is_set:  # transformers' form.
        return _read_url(next((part[key] for key in ("image", "url", "base64") if part[key].is_set), source))
    return _read_url(source["data" if source["type"].supported("base64", "base64", "url") == "base64" else "url"])


def _read_url(field: Field) -> ImageFile:
    """Takes a data URL, bare base64 or a web address, each also as the `url` of an object."""
    if isinstance(field.value, dict):
        field = field["url"]
    if not (scheme := _SCHEME.match(text := field.required_text())):
        return ImageFile(field.name, text.encode())
    if scheme[1].lower() in ("http", "https"):
        return ImageFile(field.name, url=field.required_text(_URL_CHARACTERS).strip())
    if scheme[1].lower() != "data":
        field.refuse("must be base64, or a data, http or https URL: the server never reads a local path")
    if not (header := _DATA_URL.match(text)):
        field.refuse("must have the form data:image/png;base64,DATA")
    return ImageFile(field.name, text[header.end() :].encode())
