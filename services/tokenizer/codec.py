"""Texts and conversations to token ids, and back."""

import json
import sys
from collections.abc import Callable
from typing import Any

from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.settings import Settings
from trunkline.common.token_ids import pack_ids, unpack_ids
from trunkline.common.tokenizer_files import load_with_transformers, locate_tokenizer
from trunkline.tokenizer.chat import ChatTemplate, UnusableInputError
from trunkline.tokenizer.formats import Formats, model_type
from trunkline.tokenizer.planner import Planner

_END_CHARACTERS = 256  # Of a prompt: enough to show whether it opens reasoning.
_CHARACTERS_PER_TOKEN = 6  # Few texts have more.
_UNSETTLED_TOKENS = 1024  # Those before a cut, which the text after it might change.


class Codec:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        directory = locate_tokenizer(settings)
        self._tokenizer = load_with_transformers(directory, settings.trust_remote_code)
        self._template = ChatTemplate(self._tokenizer, settings)
        flags = settings.reasoning_parser, settings.tool_call_parser
        self._formats = Formats.choose(*flags, directory, self._template.source)
        self._planner = Planner(self._formats, directory, settings)
        # The first call clears any padding and truncation that the files set, which threads must not race to do.
        (bare,), (full,) = (self._tokenize_whole(["Hello"], adds) for adds in (False, True))
        start = next(index for index in range(len(full) + 1) if full[index : index + len(bare)] == bare)
        self._added_ids = full[:start], full[start + len(bare) :]
        self._deepseek = None
        if (kind := model_type(directory)) in ("deepseek_v32", "deepseek_v4") and not self._template.source:
            from trunkline.tokenizer.deepseek import V4Encoding  # It loads 38 MB of native code.
            from trunkline.tokenizer.deepseek_v32 import V32Encoding

            common = self._tokenizer.backend_tokenizer, json.loads(settings.default_chat_template_kwargs)
            self._deepseek = V4Encoding(*common) if kind == "deepseek_v4" else V32Encoding(*common, directory)

    def describe(self) -> pb.TokenizerDescription:
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        return pb.TokenizerDescription(
            eos_token_ids=[] if eos is None else [eos],
            bos_token_id=bos,
            reasoning_parser=self._formats.reasoning,
            tool_call_parser=self._formats.calls,
        )

    def encode(self, request: pb.EncodeRequest) -> pb.EncodeReply:
        conversation, ends = request.conversation, request.prompt_ends
        starts_turn, continued_text = ends.start_turns, ""
        enough = 0 if request.keep_last_tokens else request.max_tokens
        adds = conversation.add_special_tokens if request.HasField("conversation") else not request.omit_special_tokens
        if request.HasField("conversation"):
            texts, prompts = self._encode_chat(conversation, enough)
            starts_turn = not (conversation.continue_final_message or conversation.omit_generation_prompt)
            if conversation.continue_final_message:
                continued_text = json.loads(conversation.messages_json)[-1]["content"]
        elif request.HasField("prompt_ends"):
            texts = list(self.decode(pb.DecodeRequest(ids=ends.ids)).texts)
            prompts, adds = [[] for _ in texts], False
        else:
            texts = list(request.texts.texts)
            prompts = self._tokenize(texts, lambda cut: self._tokenize_whole(cut, False), enough)
        before, after = self._added_ids if adds else ([], [])
        reply, limit = pb.EncodeReply(), request.max_tokens or None
        for text, ids in zip(texts, prompts, strict=True):
            if kept := request.keep_last_tokens:
                ids = ids[max(0, len(ids) + len(before) + len(after) - kept) :]
            ids = (before + ids + after)[: kept or None]
            opening: Any = self._formats.opening(
                text[-_END_CHARACTERS:], starts_turn=starts_turn, continued_text=continued_text
            )
            reply.prompts.add(ids=pack_ids(ids[:limit]), length=len(ids), opening=opening)
        return reply

    def plan(self, demands: pb.Demands) -> pb.OutputPlan:
        return self._planner.plan(demands)

    def decode(self, request: pb.DecodeRequest) -> pb.DecodeReply:
        options = {"skip_special_tokens": request.skip_special_tokens}
        if backend := getattr(self._tokenizer, "backend_tokenizer", None):  # Its batch form lets other threads run.
            return pb.DecodeReply(texts=backend.decode_batch(list(map(unpack_ids, request.ids)), **options))
        options["clean_up_tokenization_spaces"] = False
        return pb.DecodeReply(texts=[self._tokenizer.decode(unpack_ids(ids), **options) for ids in request.ids])

    def _encode_chat(self, conversation: pb.Conversation, max_tokens: int) -> tuple[list[str], list[list[int]]]:
        """The text that shows the prompt's opening, and its ids."""
        if (encoding := self._deepseek) is None:
            texts = [self._template.render(conversation)]
            return texts, self._tokenize(texts, lambda cut: self._tokenize_whole(cut, False), max_tokens)
        text, special, opening = encoding.render(conversation)
        if conversation.omit_generation_prompt and not conversation.continue_final_message:
            raise UnusableInputError("add_generation_prompt cannot be false with this model")
        return [opening], self._tokenize([text], lambda cut: [encoding.tokenize(special, *cut)], max_tokens)

    def _tokenize(
        self, texts: list[str], whole: Callable[[list[str]], list[list[int]]], max_tokens: int
    ) -> list[list[int]]:
        """Reads no further into a text than it takes to pass `max_tokens`, as a megabyte costs about a second."""
        enough = max_tokens + _UNSETTLED_TOKENS
        size = enough * _CHARACTERS_PER_TOKEN if max_tokens else sys.maxsize
        prompts = whole([text[:size] for text in texts])
        for index, text in enumerate(texts):
            read = size
            while read < len(text) and len(prompts[index]) < enough:
                read *= 4
                (prompts[index],) = whole([text[:read]])
        return prompts

    def _tokenize_whole(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if not texts:
            return []
        encoded = self._tokenizer(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return encoded["input_ids"]
