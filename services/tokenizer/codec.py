"""Texts and conversations to token ids, and back."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.settings import Settings
from trunkline.common.token_ids import ID_BYTES, unpack_ids
from trunkline.common.tokenizer_files import load_with_transformers, locate_tokenizer
from trunkline.tokenizer.chat import kimi
from trunkline.tokenizer.chat.limits import render_budget
from trunkline.tokenizer.chat.renderer import Renderer
from trunkline.tokenizer.chat.template import GENERIC_CALL_FORMAT, ChatTemplate, template_source
from trunkline.tokenizer.encoder import TextEncoder
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.formats import Formats, model_type
from trunkline.tokenizer.planner import Planner

_END_CHARACTERS = 256  # Enough of a prompt's end to show whether it opens reasoning.


class Codec:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        directory = locate_tokenizer(settings)
        self._tokenizer = load_with_transformers(directory, settings.trust_remote_code)
        self._renderer, self._formats = _choose_renderer(self._tokenizer, directory, settings)
        self._encoder = TextEncoder(self._tokenizer, self._renderer.escaper.spellings)
        self._planner = Planner(self._formats, directory, settings)

    def describe(self) -> pb.TokenizerDescription:
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        return pb.TokenizerDescription(
            eos_token_ids=[] if eos is None else [eos],
            bos_token_id=bos,
            reasoning_parser=self._formats.reasoning,
            tool_call_parser=self._formats.calls,
        )

    def encode(self, request: pb.EncodeRequest, fraction_of_limits: float = 1) -> pb.EncodeReply:
        conversation, kept = request.conversation, request.keep_last_tokens
        starts_turn, continued_text = request.prompt_ends.start_turns, ""
        image_order: Sequence[int] = ()
        needed_tokens = 0 if kept else request.max_tokens
        if request.HasField("conversation"):
            with render_budget(fraction_of_limits):
                rendered = self._renderer.render(conversation)
            texts, prompts = [rendered.ending], [self._encoder.encode_escaped(rendered.text, needed_tokens)]
            adds_special_tokens, image_order = conversation.add_special_tokens, rendered.image_order
            if conversation.image_marker and unpack_ids(prompts[0]).count(conversation.image_token_id) != len(
                image_order
            ):
                raise UnusableInputError("the chat template does not write one image token for each image in messages")
            starts_turn = not (conversation.continue_final_message or conversation.omit_generation_prompt)
            if conversation.continue_final_message:
                continued_text = json.loads(conversation.messages_json)[-1]["content"]
        elif request.HasField("prompt_ends"):
            texts = list(self.decode(pb.DecodeRequest(ids=request.prompt_ends.ids)).texts)
            prompts, adds_special_tokens = [b""] * len(texts), False
        else:
            texts = list(request.texts.texts)
            prompts, adds_special_tokens = self._encoder.encode(texts, needed_tokens), not request.omit_special_tokens
        before, after = self._encoder.added_ids if adds_special_tokens else (b"", b"")
        reply = pb.EncodeReply()
        for text, ids in zip(texts, prompts, strict=True):
            if kept:
                ids = ids[max(0, len(before) + len(ids) + len(after) - kept * ID_BYTES) :]
            ids = (before + ids + after)[: kept * ID_BYTES or None]
            opening: Any = self._formats.opening(
                text[-_END_CHARACTERS:], starts_turn=starts_turn, continued_text=continued_text
            )
            returned = ids[: request.max_tokens * ID_BYTES or None]
            reply.prompts.add(ids=returned, length=len(ids) // ID_BYTES, opening=opening, image_order=image_order)
        return reply

    def plan(self, demands: pb.Demands) -> pb.OutputPlan:
        return self._planner.plan(demands)

    def decode(self, request: pb.DecodeRequest) -> pb.DecodeReply:
        options = {"skip_special_tokens": request.skip_special_tokens}
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):  # Its batch form lets other threads run.
            return pb.DecodeReply(texts=backend.decode_batch(list(map(unpack_ids, request.ids)), **options))
        options["clean_up_tokenization_spaces"] = False
        return pb.DecodeReply(texts=[self._tokenizer.decode(unpack_ids(ids), **options) for ids in request.ids])


def _choose_renderer(tokenizer: Any, directory: Path, settings: Settings) -> tuple[Renderer, Formats]:
    source, kind = template_source(tokenizer, settings), model_type(directory)
    formats = Formats.choose(settings.reasoning_parser, settings.tool_call_parser, directory, source)
    if kind in ("deepseek_v32", "deepseek_v4") and not source:
        from trunkline.tokenizer.chat.deepseek import V4Renderer  # It loads 38 MB of native code.
        from trunkline.tokenizer.chat.deepseek_v32 import V32Renderer

        common = tokenizer, json.loads(settings.default_chat_template_kwargs)
        return V4Renderer(*common) if kind == "deepseek_v4" else V32Renderer(*common, directory), formats
    if kimi.TOOLS_VARIABLE in source:
        return kimi.KimiTemplate(tokenizer, source, settings, formats.calls, directory), formats
    template = ChatTemplate(tokenizer, source, settings, formats.calls)
    if not (formats.calls or template.shows_tools) and settings.tool_call_parser == "auto":
        formats = replace(formats, calls=GENERIC_CALL_FORMAT)
    return template, formats
