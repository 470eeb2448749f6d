"""A caller of the worker's gRPC service."""

from dataclasses import dataclass, field

from trunkline.common.rpc import worker_pb2
from trunkline.common.token_ids import pack_ids


def sequence(handle, prompt=(1, 2, 3), max_new_tokens=4, sampling=None, **fields):
    sampling = {"max_new_tokens": max_new_tokens, "top_p": 1, "repetition_penalty": 1, **(sampling or {})}
    return worker_pb2.Sequence(**{"handle": handle, "prompt_ids": pack_ids(prompt), "sampling": sampling, **fields})


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    cached_tokens: int | None = None
    dp_rank: int | None = None
    finish: worker_pb2.Finish | None = None


def gather(messages):
    """Each handle's answer."""
    answers = {}
    for message in messages:
        for handle, token in zip(message.handles, message.token_ids, strict=True):
            assert answers.setdefault(handle, Answer()).finish is None
            answers[handle].tokens.append(token)
        for update in message.updates:
            answer = answers.setdefault(update.handle, Answer())
            assert answer.finish is None
            answer.logprobs += update.logprobs
            if update.HasField("routed_experts"):
                answer.rows.append(update.routed_experts)
            if update.HasField("cached_tokens"):
                answer.cached_tokens = update.cached_tokens
                answer.dp_rank = update.dp_rank if update.HasField("dp_rank") else None
            if update.HasField("finish"):
                answer.finish = update.finish
    return answers
