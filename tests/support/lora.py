"""Adapters that the peft library writes and runs, and an engine that serves them."""

import contextlib
import itertools
import time
import warnings
from array import array
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.engines import Answer, Engine
from tests.support.pipelines import _connect
from tests.support.speculation import FLAGS
from trunkline.common.page_hashes import lora_salt
from trunkline.common.settings import Settings
from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.executor import LocalExecutor
from trunkline.worker.engine.messages import ControlCall, ControlReply, Report
from trunkline.worker.engine.pipeline import PipelineGroup, follow_in_pipeline
from trunkline.worker.engine.rank_group import RankGroup, follow
from trunkline.worker.execution.control_ops import LoadLora
from trunkline.worker.execution.loader import LoadedModel
from trunkline.worker.layout import RankInfo
from trunkline.worker.scheduling.kv_cache.sizing import size_cache
from trunkline.worker.scheduling.messages import SequenceRequest
from trunkline.worker.step import LogprobSettings, SamplingParams

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
EXPERT_STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def _base(model_folder):
    from tests.support.reference import Reference

    return Reference(model_folder).model


def write_adapter(model_folder, folder, seed=0, **config):
    """`config` is that of `peft.LoraConfig`. B is random too, so that the adapter changes the answers."""
    import peft

    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(_base(model_folder), peft.LoraConfig(**{"target_modules": ATTENTION} | config))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.1)
        model.save_pretrained(folder)
    return folder


class PeftReference:
    """peft's own forward pass in float32, or without an adapter, that of transformers."""

    def __init__(self, model_folder, adapter=None):
        import peft

        with warnings.catch_warnings(action="ignore"):
            base = _base(model_folder)
            self.model = peft.PeftModel.from_pretrained(base, adapter).eval() if adapter else base
        self._known = {}  # Seeded requests repeat their tokens in every layout.

    def logprobs(self, tokens):
        """Of every token but the first."""
        if (key := tuple(tokens)) not in self._known:
            with torch.no_grad():
                logits = self.model(input_ids=torch.tensor([tokens[:-1]])).logits[0]
            self._known[key] = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()
        return self._known[key]


class LoraEngine(Engine):
    """`EngineCore` on one rank, or on those of `ranks.on_ranks`. Attention groups take the sequences in turn."""

    def __init__(self, folder, seat=None, **flags):
        self._seat = seat = seat or RankInfo()
        layout, self._ids = seat.layout, itertools.count(1)
        fixed = {"device": "cpu", "dtype": "float32", "enable_lora": True, "tp_size": layout.tp, "ep_size": layout.ep}
        fixed |= {"attn_dp_size": layout.attn_dp, "pp_size": layout.pp}
        fixed |= {} if "lora_paths" in flags else {"lora_target_modules": ("all",)}
        self.model = LoadedModel(Settings(model_path=str(folder), **FLAGS | fixed | flags), rank_info=seat)
        self._layout = size_cache(self.model.states, 1 << 30, self.model.settings)
        self.model.allocate(self._layout.pools)
        if layout.ranks == 1:
            self.core = EngineCore(LocalExecutor(self.model), self._layout)

    def lead_or_follow(self, work):
        """Rank 0 returns what `work` does."""
        if self._seat.layout.ranks == 1:
            return work()
        links, is_pipeline = _connect(self._seat), self._seat.layout.pp > 1
        try:
            if self._seat.world_rank == 0:
                self.core = EngineCore((PipelineGroup if is_pipeline else RankGroup)(self.model, links), self._layout)
                return work()
            with contextlib.suppress(ConnectionError):
                (follow_in_pipeline if is_pipeline else follow)(self.model, *links, SimpleNamespace(send=id))
        finally:
            for link in links:
                link.socket.close()

    def control(self, op):
        """Returns the error, if any."""
        self.core.handle(ControlCall(next(self._ids), op))
        for _ in range(20_000):
            for event in self.core.step():
                if isinstance(event, ControlReply):
                    return event.result.error
            time.sleep(0.002)
        raise AssertionError("no reply came")

    def load(self, lora_id, folder):
        return self.control(LoadLora(lora_id, str(folder)))

    def serve(self, requests, count=6, *, score_prompts=True, preempt_every=None, **sampling):
        """Each request is a prompt and an adapter's id."""
        core, answers = self.core, {}
        for prompt, lora_id in requests:
            answers[number := next(self._ids)] = Answer(list(prompt))
            request = SequenceRequest(
                id=number,
                packed_ids=array("i", prompt).tobytes(),
                prompt_length=len(prompt),
                max_new_tokens=count,
                sampling=SamplingParams(temperature=1.0, seed=len(answers), **sampling),
                logprobs=LogprobSettings(),
                logprobs_start=0 if score_prompts else None,
                lora_id=lora_id,
                cache_salt=lora_salt(lora_id),
                group=number % len(core.schedulers),
            )
            core.add(request)
        for step in range(1, 10_000):
            if core.is_idle:
                return list(answers.values())
            if preempt_every and step % preempt_every == 0:
                core._retire_all()
                for scheduler in core.schedulers:
                    if scheduler.stats().running > 1:
                        scheduler._preempt(scheduler._victim())
            for event in core.step():
                for group in event.groups if isinstance(event, Report) else ():
                    self._collect(answers, group.output)
            time.sleep(min(core.wait_seconds, 0.002))
        raise AssertionError("the engine makes no progress")


def mixed_requests(ids):
    """Each adapter and the base get one shared prompt, which spans two chunks, and a short one of their own."""
    random = np.random.default_rng(0)
    shared = random.integers(3, 259, 83).tolist()
    own = [(random.integers(3, 259, 2 + 3 * number).tolist(), each) for number, each in enumerate(["", *ids])]
    return own + [(shared, each) for each in ["", *ids]]


def serve_mixed(seat, runs):
    """For each model, its adapters' folders and its flags: the answers to `mixed_requests`, cold and then cached."""
    results = []
    for folder, adapters, flags in runs:
        engine = LoraEngine(folder, seat, **flags)

        def work(engine=engine, adapters=adapters):
            assert [engine.load(*each) for each in adapters.items()] == [""] * len(adapters)
            requests = mixed_requests(adapters)
            return engine.serve(requests) + engine.serve(requests, score_prompts=False, preempt_every=5)

        results.append(engine.lead_or_follow(work))
    return results


def after_a_refusal(seat, folder, bad, good):
    """The error for `bad`, and an answer from `good`, which is then loaded under the same id."""
    engine = LoraEngine(folder, seat)
    return engine.lead_or_follow(
        lambda: (engine.load("a", bad), engine.load("a", good), engine.serve([(list(range(3, 20)), "a")]))
    )
