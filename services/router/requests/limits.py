"""Limits on one request. They are well above real use, and keep one request from slowing the others."""

from trunkline.router.errors import RequestError

HEADER_BYTES = 64 * 2**10
BODY_BYTES = 48 * 2**20
TENSOR_BODY_BYTES = 2 * 2**30  # Of /update_weights_from_tensor, which needs the admin key.
JSON_DEPTH = 100
JSON_NODES = 2**20  # Strings, lists and objects in a body.
JSON_FLOATS = 2**20  # Numbers with a fraction or an exponent, which are slow to encode again.
TEXT_BYTES = 8 * 2**20  # In all prompts together. Each byte may become a token, and tokens take the memory.
MESSAGES = 65_536  # In a conversation, and parts in a message.
IMAGES = 16_384  # In all prompts together.
IMAGE_BYTES = 256 * 2**20  # Their files in base64, which URLs can make larger than the body. Also those of a session.
SAMPLES = 16_384  # Prompts times n.
NATIVE_N = 4096
OPENAI_N = 128
PROMPT_TOKENS = 2**24  # Over all samples.
DECODED_TOKENS = 2**21  # In one /detokenize.
TOP_LOGPROBS = 128
PROBE_IDS = 1024
PROMPT_LOGPROBS = 2**23  # Values, over all samples.
OUTPUT_LOGPROBS = 2**24  # Top logprobs and those of given tokens, over all samples.
STOPS = 32
STOP_CHARACTERS = 1024
STOP_PATTERN_CHARACTERS = 256
STOP_TOKEN_IDS = 1024
LOGIT_BIASES = 4096
LOGIT_BIAS = 1e30  # Sums of this size stay finite in float32.
SAMPLING_BYTES = 64 * 2**20  # Stops, biases and probe ids, over all samples.
TOOLS = 1024
SCHEMA_BYTES = 2**20  # A constraint, or all tools together.
CHOICES = 65_536
GRAMMARS = 256  # Different ones in a batch.
GRAMMAR_BYTES = 256 * 2**20  # Over all samples.
LABEL_CHARACTERS = 512  # Request ids and cache salts.
TENSORS = 2**18  # In one weight update.
TENSOR_VALUES = 2**36
GROUP_RANKS = 2**20
REFERENCED_RESPONSES = 4096  # Stored responses whose items one request refers to.
SESSION_TURNS = 16_384
SESSION_TOKENS = 2**23  # Over all of a session's turns.
SESSION_SECONDS = 30 * 24 * 3600


def check_total(what: str, total: int, limit: int) -> None:
    if total > limit:
        raise RequestError(f"the request has more than the limit of {limit} {what}")
