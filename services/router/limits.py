"""Limits on one request. They lie well above real use, and keep any request from hurting the others."""

BODY_BYTES = 48 * 2**20
TEXT_CHARACTERS = 8 * 2**20  # In all prompts together.
MESSAGES = 65_536  # In a conversation, and parts in a message.
SAMPLES = 16_384  # Prompts times n.
NATIVE_N = 4096
OPENAI_N = 128
PROMPT_TOKENS = 2**24  # Over all samples.
TOP_LOGPROBS = 128
PROBE_IDS = 1024
PROMPT_LOGPROBS = 2**23  # Values, over all samples.
STOPS = 32
STOP_CHARACTERS = 1024
STOP_PATTERN_CHARACTERS = 256
STOP_TOKEN_IDS = 1024
LOGIT_BIASES = 4096
LOGIT_BIAS = 1e30  # Sums of this size stay finite in float32.
SAMPLING_BYTES = 64 * 2**20  # Stops, biases and probes, over all samples.
LABEL_CHARACTERS = 512  # Request ids and cache salts.
SESSIONS = 65_536  # Open at once, where the router keeps them itself.
SESSION_TURNS = 16_384
SESSION_TOKENS = 2**23  # Over all of a session's turns.
SESSION_SECONDS = 30 * 24 * 3600
