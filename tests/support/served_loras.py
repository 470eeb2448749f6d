"""Adapters that `peft` wrote, and checks of which one made a server's reply."""

import numpy as np

from tests.support.lora import PeftReference, write_adapter
from tests.support.updates import PREFIX


class Tuned:
    """The model with a random adapter in `folder`, or without a folder the base model."""

    def __init__(self, model, folder=None, seed=0, r=4):
        self.path = str(folder)
        self._reference = PeftReference(model, folder and write_adapter(model, folder, seed, r=r))

    def made(self, reply, prompt=PREFIX):
        """Whether a reply to `asking` has this model's logprobs."""
        logprobs, ids, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        return np.allclose(logprobs, self._reference.logprobs([*prompt, *ids])[len(prompt) - 1 :], atol=1e-3, rtol=0)


def asking(tokens=6, prompt=PREFIX, **fields):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | fields


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


def load(router, name, tuned):
    return router.post("/load_lora_adapter", lora_name=name, lora_path=tuned.path)


def held_ids(router):
    """The adapters that each serving worker holds."""
    members = router.http.get("/fleet").json()["members"]
    return [each["lora_ids"] for each in members if each["role"] == "worker" and each["state"] == "serving"]
