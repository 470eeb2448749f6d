"""Turns the marks that stand for images in messages' text into the parts that chat templates take."""

from typing import Any

from trunkline.tokenizer.chat.capabilities import Message


def with_image_parts(messages: list[Message], marker: str) -> tuple[list[Message], list[int]]:
    """Also returns the images' numbers in their new order, since fitting a conversation may move tool results."""
    result, order = [], []
    for message in messages:
        if marker and marker in message["content"]:
            parts: list[dict[str, Any]] = []
            for index, piece in enumerate(message["content"].split(marker)):
                if index % 2:
                    order.append(int(piece))
                    parts.append({"type": "image"})
                elif piece:
                    parts.append({"type": "text", "text": piece})
            message = message | {"content": parts}
        result.append(message)
    return result, order
