import argparse
import json

import pytest

from trunkline.cli.preflight import check_worker_settings
from trunkline.common.errors import StartupError
from trunkline.common.settings.parsing import add_flags, resolve
from trunkline.common.settings.spellings.command_line import FlagParser

WANTED = {"sql": "/my adapters/a=b", "日本": "org/repo"}
ITEMS = [f"{name}={path}" for name, path in WANTED.items()]


def parse(*words, **environment):
    add_flags(parser := FlagParser())
    return resolve(parser.parse_args(words, argparse.Namespace()), environment)


def test_every_way_to_list_adapters_gives_the_same(tmp_path):
    config = tmp_path / "config.yaml"
    sglang = [json.dumps({"lora_name": name, "lora_path": path, "pinned": True}) for name, path in WANTED.items()]
    vllm = [json.dumps({"name": name, "path": path, "base_model_name": "m"}) for name, path in WANTED.items()]
    found = [parse("--lora-paths", *ITEMS), parse("--lora-paths", *sglang), parse("--lora_modules", *vllm, "--tp", "1")]
    found.append(parse(TRUNKLINE_LORA_PATHS=json.dumps(ITEMS)))
    for value in (ITEMS, WANTED, [*map(json.loads, vllm)]):
        config.write_text(f"lora-paths: {json.dumps(value)}")
        found.append(parse("--config", str(config)))
    assert all(each.serves_lora and each.initial_loras == WANTED for each in found)
    assert parse(TRUNKLINE_LORA_PATHS="a=/x org/b").initial_loras == {"a": "/x", "org/b": "org/b"}
    assert parse("--max-loras", "3", "--max-cpu-loras", "9").max_loras_per_batch == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a="], "NAME=PATH"),
        (["=/x"], "printable"),
        (["a\n=/x"], "printable"),
        (['{"name": "a"'], "NAME=PATH"),
        (['{"name": "a", "path": 1}'], "NAME=PATH"),
        (["a=/x", "a=/y"], "two adapters"),
        (["a=/x", "b=/y", "--max-loaded-loras", "1"], "--max-loaded-loras"),
        (["a=/x", "--served-model-name", "a"], "model's own name"),
    ],
)
def test_a_bad_list_is_refused_before_the_start(words, cause):
    with pytest.raises(StartupError, match=cause):
        check_worker_settings(parse("--lora-paths", *words))
