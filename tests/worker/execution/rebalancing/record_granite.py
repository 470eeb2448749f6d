"""Records how Granite routes real text, for test_planner.py. It takes about two minutes on one core.

    python -m tests.worker.execution.rebalancing.record_granite

The texts come with Python and Debian. Each passage is the middle of another document.
"""

import importlib
import inspect
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from tests.support.engines import Engine
from trunkline.common.model_files import locate

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS, EXPERTS, TOP_K, TOKENS = 24, 32, 8, 256
TOPICS = "assignment calls comparisons execmodel formatstrings import types try"
MODULES = "argparse calendar difflib fractions heapq shutil smtplib zipfile"
LICENCES = "Apache-2.0 Artistic CC0-1.0 GFDL-1.3 GPL-3 LGPL-2.1 MPL-1.1 MPL-2.0"


def main():
    documents = {
        "manual": [topics[name] for name in TOPICS.split()],
        "code": [inspect.getsource(importlib.import_module(name)) for name in MODULES.split()],
        "law": [Path("/usr/share/common-licenses", name).read_text() for name in LICENCES.split()],
    }
    folder = locate(MODEL, None, weights=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    engine = Engine(folder, context_length=2 * TOKENS, max_running_requests=8, max_total_tokens=16 * TOKENS)
    loads = {}
    for kind, texts in documents.items():
        prompts = [(ids := tokenizer.encode(text).ids)[len(ids) // 2 :][:TOKENS] for text in texts]
        routes = [np.frombuffer(each.routes, np.uint8) for each in engine.generate(prompts, 1)]
        chosen = np.stack(routes).reshape(len(texts), TOKENS, LAYERS, TOP_K, 1) == np.arange(EXPERTS)
        loads[kind] = chosen.sum((1, 3), dtype=np.uint16)  # [passages, layers, experts]
    np.savez_compressed(Path(__file__).with_name("granite_loads.npz"), **loads)


if __name__ == "__main__":
    main()
