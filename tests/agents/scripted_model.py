"""A real router, tokenizer and detokenizer in front of a scripted worker, with a chat template of one's choice."""

import contextlib
import json
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.checkpoints import CHAT_TEMPLATE, write_checkpoint
from tests.support.fleets import running_fleet

TEMPLATES = Path(__file__).parents[1] / "support" / "templates"
CONTEXT_LENGTH = 8192

_DEEPSEEK_TOOL_TOKENS = [
    f"<｜tool▁{name}▁{side}｜>" for name in ("calls", "call", "outputs", "output") for side in ("begin", "end")
]
# For each template: the tokens that end a reply, its other special tokens, and its added tokens that are not special.
_TOKENS = {
    "qwen3_5_think": (
        ["<|im_end|>"],
        ["<|im_start|>"],
        ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
    ),
    "gptoss": (["<|return|>", "<|call|>"], ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"], []),
    "llama3_1": (["<|eot_id|>"], ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], []),
    "deepseekv3": (
        ["<｜end▁of▁sentence｜>"],
        [],
        ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "<｜tool▁sep｜>", *_DEEPSEEK_TOOL_TOKENS],
    ),
    "sentencepiece": (["</s>"], [], []),
}


class ScriptedModel:
    def __init__(self, fleet, folder, tokenizer, end_ids):
        self.fleet = fleet
        self.router = fleet.services[0]
        self.tokenizer = tokenizer
        self._folder = folder
        self._end_ids = end_ids

    def will_say(self, *replies):
        """Queues replies, as texts or ids. The last is repeated."""
        queue = [self.encode(reply) if isinstance(reply, str) else reply for reply in replies]
        queue = [ids if ids[-1] in self._end_ids else [*ids, self._end_ids[0]] for ids in queue]
        (self._folder / "replies.json").write_text(json.dumps(queue))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def prompts(self):
        """The ids of every prompt that the worker has got."""
        return [json.loads(line) for line in (self._folder / "prompts.jsonl").read_text().splitlines()]

    def last_prompt(self):
        return self.decode(self.prompts()[-1])


@contextlib.contextmanager
def scripted_model(folder, name, *router_flags, templates=TEMPLATES, tokenizer=None, context_length=CONTEXT_LENGTH):
    """Unless one is given, the tokenizer has a token for each byte."""
    ends, special, plain = _TOKENS[name]
    write_checkpoint(folder, "llama")
    if name == "sentencepiece":
        tokenizer, template, bos = _sentencepiece_tokenizer(), CHAT_TEMPLATE, "<s>"
    else:
        tokenizer = tokenizer or Tokenizer.from_file(str(folder / "tokenizer.json"))
        template, bos = (templates / f"{name}.jinja").read_text(), "<|endoftext|>"
    tokenizer.add_special_tokens(ends + special)
    tokenizer.add_tokens(plain)
    tokenizer.save(str(folder / "tokenizer.json"))
    end_ids = [tokenizer.token_to_id(token) for token in ends]
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": context_length}
    for file, changes in {
        "config.json": {**sizes, "eos_token_id": end_ids},
        "tokenizer_config.json": {"chat_template": template, "bos_token": bos, "eos_token": ends[0]},
    }.items():
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))

    with running_fleet(folder) as fleet:
        router = fleet.start("router", "--enable-cache-report", *router_flags)
        worker = fleet.start("worker", program=[sys.executable, "-P", Path(__file__).with_name("scripted_worker.py")])
        router.wait_for(fleet.start("tokenizer"), fleet.start("detokenizer"), worker)
        model = ScriptedModel(fleet, folder, tokenizer, end_ids)
        model.will_say("Done.")
        yield model


def _sentencepiece_tokenizer():
    """As Llama 2's: it adds BOS, marks the start of a word, and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "H", "i", "▁H", "▁Hi"]
    merges = [("▁", "H"), ("▁H", "i")]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
