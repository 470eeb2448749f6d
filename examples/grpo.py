"""GRPO against a live server: the model learns to continue a text with digits. docs/trainers.md shows how to run it."""

import argparse
import base64
import json

import httpx
import numpy as np
import torch
from safetensors.torch import save
from transformers import AutoModelForCausalLM

PROMPTS = ["The answer is", "The total was", "It happened in", "She counted about"]
GROUP_SIZE, NEW_TOKENS, TRAINED_LAYERS = 8, 6, 4


def reward(text):
    return sum(character.isdigit() for character in text) / max(len(text), 1)


def sample_group(server, prompt, seed, has_experts):
    sampling = {"n": GROUP_SIZE, "max_new_tokens": NEW_TOKENS, "ignore_eos": True, "sampling_seed": seed}
    request = {"text": prompt, "sampling_params": sampling | {"temperature": 1, "top_p": 1, "top_k": -1}}
    request |= {"return_logprob": True, "return_prompt_token_ids": True, "return_routed_experts": has_experts}
    return server.post("/generate", json=request).raise_for_status().json()


def replayed_logprobs(model, routers, group):
    """The trainer's logprobs of the sampled tokens, with each token sent to the experts that the server chose."""

    def take_routes(layer):
        rows = b"".join(base64.b64decode(sample["meta_info"]["routed_experts"]) for sample in group)
        routes = np.frombuffer(rows, "<i4").reshape(-1, *group[0]["meta_info"]["routed_experts_shape"][1:])
        experts = torch.tensor(routes[:, layer]).long()
        return lambda router, inputs, chosen: (chosen[0], chosen[0].gather(1, experts).softmax(-1), experts)

    hooks = [router.register_forward_hook(take_routes(layer)) for layer, router in routers.items()]
    ids = torch.tensor([sample["prompt_token_ids"] + sample["output_ids"] for sample in group])
    logits = model(ids[:, :-1], logits_to_keep=NEW_TOKENS).logits
    for hook in hooks:
        hook.remove()
    return logits.log_softmax(-1).gather(2, ids[:, -NEW_TOKENS:, None])[..., 0]


def train(server, model_path, rounds, learning_rate):
    """Yields each round's mean reward, and the largest gap between the trainer's logprobs and the server's."""
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32).requires_grad_(False)
    layers = model.model.layers
    layers[-TRAINED_LAYERS:].requires_grad_(True)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    routers = {number: layer.mlp.gate for number, layer in enumerate(layers) if hasattr(layer.mlp, "gate")}
    optimizer = torch.optim.Adam(trained.values(), learning_rate)

    for step in range(rounds):
        rewards, gap = [], 0.0
        for number, prompt in enumerate(PROMPTS):
            group = sample_group(server, prompt, step * len(PROMPTS) + number, bool(routers))
            served = torch.tensor([[entry[0] for entry in s["meta_info"]["output_token_logprobs"]] for s in group])
            scores = torch.tensor([reward(sample["text"]) for sample in group])
            advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
            log_ratios = replayed_logprobs(model, routers, group) - served
            # With one step for each batch of rollouts, the ratios stay at 1 and need no clipping.
            (-advantages[:, None] * log_ratios.exp()).mean().backward()
            rewards.append(scores.mean().item())
            gap = max(gap, log_ratios.abs().max().item())
        optimizer.step()
        optimizer.zero_grad()
        file = base64.b64encode(save({name: weight.detach() for name, weight in trained.items()})).decode()
        update = {"serialized_named_tensors": [file], "weight_version": step + 1}
        server.post("/update_weights_from_tensor", json=update).raise_for_status()
        yield {"round": step, "reward": sum(rewards) / len(rewards), "logprob_gap": gap}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="The model that the server has just been started with.")
    parser.add_argument("--url", default="http://127.0.0.1:30001", help="The server's trainer port.")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    flags = parser.parse_args()
    with httpx.Client(base_url=flags.url, timeout=600) as client:
        for result in train(client, flags.model, flags.rounds, flags.learning_rate):
            print(json.dumps(result), flush=True)
