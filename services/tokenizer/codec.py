"""Texts and conversations to token ids, and back."""

from trunkline.common.rpc import tokenizer_pb2 as pb
from trunkline.common.settings import Settings
from trunkline.common.token_ids import pack_ids, unpack_ids
from trunkline.common.tokenizer_files import load_with_transformers, locate_tokenizer
from trunkline.tokenizer.chat import ChatTemplate


class Codec:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings) -> None:
        self._tokenizer = load_with_transformers(locate_tokenizer(settings), settings.trust_remote_code)
        self._template = ChatTemplate(self._tokenizer, settings)
        # The first call clears any padding and truncation that the files set, which threads must not race to do.
        self._tokenize(["Hello"], add_special_tokens=True)

    def describe(self) -> pb.TokenizerDescription:
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        return pb.TokenizerDescription(eos_token_ids=[] if eos is None else [eos], bos_token_id=bos)

    def encode(self, request: pb.EncodeRequest) -> pb.EncodeReply:
        if request.HasField("conversation"):
            prompts = self._tokenize([self._template.render(request.conversation)], add_special_tokens=False)
        else:
            prompts = self._tokenize(list(request.texts.texts), add_special_tokens=True)
        limit = request.max_tokens or None
        return pb.EncodeReply(prompts=[pb.EncodedPrompt(ids=pack_ids(ids[:limit]), length=len(ids)) for ids in prompts])

    def decode(self, request: pb.DecodeRequest) -> pb.DecodeReply:
        options = {"skip_special_tokens": request.skip_special_tokens, "clean_up_tokenization_spaces": False}
        return pb.DecodeReply(texts=[self._tokenizer.decode(unpack_ids(ids), **options) for ids in request.ids])

    def _tokenize(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if not texts:
            return []
        encoded = self._tokenizer(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return encoded["input_ids"]
