"""The internal request that every API is parsed into, and the model's properties that it is validated against."""

import dataclasses
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trunkline.common.rpc.detokenizer_pb2 import TextOptions
from trunkline.common.rpc.images_pb2 import ImageInput
from trunkline.common.rpc.tokenizer_pb2 import Conversation, Demands
from trunkline.common.rpc.worker_pb2 import Sampling
from trunkline.router.errors import RequestError
from trunkline.router.images.types import ImageFile


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    vocab_size: int
    max_sequence_length: int
    bos_token_id: int | None
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, float]
    capture_shapes: Mapping[str, tuple[int, ...]]  # Of a row, for each capture that a worker records.
    weight_version: str
    has_tokenizer: bool
    reasoning_parser: str  # This and the next are empty if the model has none.
    tool_call_parser: str
    model_type: str = ""
    image_input: ImageInput | None = None

    @property
    def takes_images(self) -> bool:
        return self.has_tokenizer and self.image_input is not None

    def require_images(self, field: str) -> ImageInput:
        if self.image_input is None:
            family = f" ({self.model_type})" if self.model_type else ""
            raise RequestError(f"{field} is not supported: the model {self.name!r}{family} is served without images")
        self.require_tokenizer(field)
        return self.image_input

    def require_tokenizer(self, field: str, advice: str = "") -> None:
        if not self.has_tokenizer:
            raise RequestError(f"{field} needs a tokenizer, but the server runs with --skip-tokenizer-init{advice}")


@dataclass(frozen=True, kw_only=True)
class TokenBudget:
    """How many tokens to generate."""

    field: str  # The request field's name, for errors.
    max_tokens: int | None = None  # Set by the client. It is an error if it does not fit the context.
    default: int | None = None  # Used otherwise, and shrinks to fit. None fills the context.
    min_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class DecodeParams:
    """How to choose tokens, when to stop, and how to turn them into text."""

    budget: TokenBudget
    sampling: Sampling  # Each sample adds its budget, seed and index.
    text: TextOptions = field(default_factory=TextOptions)
    constraints: Demands | None = None  # The grammar and the tools. `opening` is set after tokenizing.
    seed: int | None = None
    stream_interval: int | None = None


@dataclass(frozen=True, kw_only=True)
class LogprobRequest:
    prompt_start: int | None = None  # The first prompt position to report. None reports the output only.
    top_count: int = 0
    probe_ids: tuple[int, ...] = ()
    with_text: bool = False
    as_sampled: bool = False
    with_support: bool = False  # The tokens that each output token was drawn from. It needs `as_sampled`.

    @property
    def width(self) -> int:
        """The logprobs at each position, besides that of the token there."""
        return self.top_count + len(self.probe_ids)


@dataclass(frozen=True)
class Lora:
    name: str
    id: str  # A hash of its files, by which workers know it.
    path: str


@dataclass(frozen=True, kw_only=True)
class Prompt:
    source: str | bytes | Conversation  # A text, packed ids or messages.
    field: str  # The request field's name, for errors.
    decoding: DecodeParams
    id: str | None = None
    logprobs: LogprobRequest | None = None
    captures: Mapping[str, int] = dataclasses.field(default_factory=dict)  # First positions; -1 is the prompt's last.
    cache_salt: str = ""
    lora_path: str = ""  # An adapter's name, as the client gave it.
    lora: Lora | None = None
    priority: int = 0
    dp_rank: int | None = None
    echo: bool = False  # The reply needs the prompt as text.
    images: Sequence[ImageFile] = ()
    is_chat: bool = False
    separates_reasoning: bool = False


@dataclass(frozen=True, kw_only=True)
class SessionTurn:
    id: str
    parent: str | None  # The turn that it continues.
    offset: int  # If not 0, only `history[:offset]` is kept.
    drops_output: bool


def text_bytes(source: str | Conversation) -> int:
    return len(source.encode()) if isinstance(source, str) else source.ByteSize()


def new_id() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    prompts: list[Prompt]
    id: str = field(default_factory=new_id)
    n: int = 1
    model_name: str = ""  # What the reply calls the model.
    stream: bool = False
    add_special_tokens: bool | None = None  # By default, texts get them and conversations do not.
    keep_last_tokens: int = 0  # Truncates each prompt from the left. 0 keeps all.
    session: SessionTurn | None = None
    is_health_check: bool = False  # It is neither counted nor refused for a full queue.
    arrived_at: float = field(default_factory=time.monotonic)
