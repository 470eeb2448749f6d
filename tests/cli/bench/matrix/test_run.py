import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from scripts.draw_matrix_chart import chart
from tests.support.servers import TRUNKLINE
from trunkline.cli.bench.matrix import run as matrix
from trunkline.cli.errors import CommandError
from trunkline.cli.main import build_parser

TINY = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 256}
TINY |= {"num_experts": 16, "intermediate_size": 64, "moe_intermediate_size": 64, "sliding_window": 20}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "shared_expert_intermediate_size": 64}
CELLS = ["--batch-size", "1", "3", "--context-len", "700", "--input-len", "600"]
# Stands in for the models' processes. Each format fails in its own way.
FAULTY = """
import json, os, sys, time
settings = json.loads(sys.argv[1])
method = json.load(open(settings["model_path"] + "/config.json"))["quantization_config"]["quant_method"]
say = lambda **answer: print(json.dumps(answer), flush=True)
if method == "awq":
    sys.exit(say(error="no such kernel"))
if method == "modelopt" and not os.path.exists(mark := settings["model_path"] + "/tried"):
    sys.exit(open(mark, "w") and say(error="out of memory", lacks_memory=True))
say(kernels={"linear": "hopper", "experts": "hopper+torch" if method == "fp8" else "hopper"})
for cell in map(json.loads, sys.stdin):
    if (method, cell["batch"]) == ("fp8", 3):
        os.abort()
    time.sleep(60 * ((method, cell["batch"]) == ("mxfp8", 3)))
    kernels = {"gemm": 7e-4, "norm": 2e-5} if cell["profile"] else {}
    seconds = 0.001 * cell["batch"] * (1 + cell["sampling"]["top_k"] * (settings["kernels"] == "{}"))
    say(seconds=seconds, kernel_seconds=kernels)
"""


@pytest.fixture
def stand_ins(monkeypatch):
    device = {"device_name": "GPU", "free_bytes": 1e12, "has_fp8": True, "bandwidth": 4.0, "tflops": 600.0}
    monkeypatch.setattr(matrix, "call_in_child", lambda *_: device)
    monkeypatch.setattr(matrix, "child_command", lambda _, settings: [sys.executable, "-Sc", FAULTY, settings])


def test_several_choices_of_kernels_are_compared_and_the_first_is_charted(tmp_path, stand_ins, capsys):
    flags = ["--families", "qwen3_moe", "gpt_oss", "--formats", "int4", "mxfp4", "--cache-types", "bf16", *CELLS]
    flags += ["--kernels", "{}", '{"sample": "torch"}', "--top-k", "3", "--output-file", str(tmp_path / "m")]
    matrix.run(build_parser().parse_args(["bench", "matrix", *flags]))
    headings, _, *rows = capsys.readouterr().out.split("\n\n")[1].replace(" ", "").splitlines()
    assert headings == "|Model|Cell|µs,default|µs,sample=torch|"
    assert len(rows) == 6 and rows[4] == "|gpt_ossmxfp4|decode3x700|12,000|3,000(4.00x)|"
    document = json.loads((tmp_path / "m").read_text())
    document["results"][0]["cells"][0]["share_of_floor"] = 0.874
    document["results"][0]["cells"][1]["share_of_floor"] = None
    words = [each.text for each in ElementTree.fromstring(chart(document)).findall("{*}text")]
    assert words[-8] == "gpt_oss mxfp4" and words[-4:-1] == ["qwen3_moe int4", "87", "-"]


def test_a_profile_names_each_cells_kernels(stand_ins, capsys):
    matrix.run(build_parser().parse_args(["bench", "matrix", "--families", "kimi_k2", "--profile", *CELLS]))
    assert "- kimi_k2 int4_experts, decode 3 x 700: gemm 700; norm 20\n" in capsys.readouterr().out


def test_a_model_or_a_cell_that_fails_loses_nothing_else(tmp_path, stand_ins, capsys):
    flags = [
        "--families",
        "qwen3_moe",
        "--formats",
        "fp8",
        "awq",
        "mxfp8",
        "nvfp4",
        "--cache-types",
        "bf16",
        "--jobs",
        "4",
        "--timeout",
        "2",
    ]
    arguments = build_parser().parse_args(["bench", "matrix", *flags, *CELLS, "--output-file", str(tmp_path / "m")])
    with pytest.raises(CommandError, match="5 of 12 cells failed"):
        matrix.run(arguments)
    fp8, awq, mxfp8, nvfp4 = json.loads((tmp_path / "m").read_text())["results"]
    assert [cell["seconds"] for cell in fp8["cells"]] == [0.001, None, 0.001]
    assert "signal 6" in fp8["cells"][1]["error"] and "--timeout 2" in mxfp8["cells"][1]["error"]
    assert (fp8["reference_ops"], nvfp4["reference_ops"], awq["error"]) == (["experts"], [], "no such kernel")
    table, kernels, failed = capsys.readouterr().out.split("\n\n")
    shares = [int(row.split("|")[5].strip(" %")) for row in table.splitlines()[2:]]
    assert len(shares) == 7 and shares == sorted(shares) and shares[0] < shares[-1]
    assert "qwen3_moe fp8: linear=hopper, experts=hopper+torch" in kernels
    assert "qwen3_moe mxfp8, decode 3 x 700: it took more" in failed


@pytest.mark.slow
def test_on_a_cpu_it_times_recurrent_and_windowed_models():
    flags = ["--families", "qwen3_next", "gpt_oss", "--formats", "bf16", "--cache-types", "fp8", "--all-combinations"]
    flags += ["--device", "cpu", "--json-model-override-args", json.dumps(TINY), "--top-k", "5", *CELLS]
    output = subprocess.check_output([*TRUNKLINE, "bench", "matrix", *flags], text=True)
    results = json.loads(output.splitlines()[-1])["results"]
    assert [result["family"] for result in results] == ["qwen3_next", "gpt_oss"]
    for result in results:
        one, three, prefill = result["cells"]
        assert all(0 < cell["floor_seconds"] < cell["seconds"] for cell in result["cells"])
        assert one["seconds"] < prefill["seconds"] and "prefill_attention" in result["reference_ops"]
        assert three["distinct_experts"] == pytest.approx(three["uniform_distinct_experts"], rel=0.2)
