"""Gives each prompt of a request the adapter that `model` or `lora_path` names."""

import reprlib
from dataclasses import replace

from trunkline.common.page_hashes import lora_salt
from trunkline.router.errors import RequestError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.requests.types import GenerationRequest, Prompt


def with_loras(request: GenerationRequest, pool: ModelPool, model_lora: str) -> GenerationRequest:
    """`model_lora` is the name in `model`, if any. The request keeps these adapters, whatever becomes of the names."""
    if not (model_lora or any(prompt.lora_path for prompt in request.prompts)):
        return request
    return replace(request, prompts=[_with_lora(prompt, pool, model_lora) for prompt in request.prompts])


def _with_lora(prompt: Prompt, pool: ModelPool, model_lora: str) -> Prompt:
    if not (name := prompt.lora_path or model_lora):
        return prompt
    if model_lora not in ("", name):
        raise RequestError(f"model names the adapter {model_lora!r}, but lora_path names {reprlib.repr(name)}")
    if not (lora := pool.loras.named.get(name)):
        raise pool.unknown_lora(name, "lora_path" if prompt.lora_path else "model")
    return replace(prompt, lora=lora, cache_salt=lora_salt(lora.id, prompt.cache_salt))
