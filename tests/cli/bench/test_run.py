"""Against a stand-in for another server, which keeps no expert counts. tests/e2e has a real one."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import AsyncMock

import pytest
from PIL import Image

from tests.support.checkpoints import CONFIGS
from trunkline.cli.bench.client import Client, DecodeCounts
from trunkline.cli.bench.workloads import BatchWorkload
from trunkline.cli.errors import CommandError
from trunkline.cli.main import build_parser


@pytest.fixture
def bench(capsys):
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            for total in range(1, body["sampling_params"]["max_new_tokens"] + 1):
                self.wfile.write(
                    b'data: {"output_ids": [%d], "meta_info": {"completion_tokens": %d}}\n\n' % (-total, total)
                )
            self.wfile.write(b"data: [DONE]\n\n")

    def run(command):
        arguments = build_parser().parse_args(["bench", *command.split(), f"--url=127.0.0.1:{server.server_port}"])
        arguments.run(arguments)
        return capsys.readouterr().out, bodies

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield run
        server.shutdown()


def output_lengths(bodies):
    return [body["sampling_params"]["max_new_tokens"] for body in bodies]


def test_each_row_is_warmed_up_and_repeated_with_fresh_prompts(bench):
    printed, bodies = bench("batch --batch-size 1 3 --input-len 20 --output-len 5 --repeats 2 --vocab-size 50")
    assert output_lengths(bodies) == [5] * (1 + 3) * (1 + 2)
    assert len({tuple(body["input_ids"]) for body in bodies}) == len(bodies)
    assert all(len(body["input_ids"]) == 20 and max(body["input_ids"]) < 50 for body in bodies)
    assert "Prefill tok/s |" in printed
    assert "Distinct experts" not in printed
    results = json.loads(printed.splitlines()[-1])["results"]
    assert [(result["workload"]["requests"], len(result["runs"])) for result in results] == [(1, 2), (3, 2)]


def test_a_step_that_drafts_is_timed_and_its_rejected_drafts_count(bench, monkeypatch):
    counts = iter([DecodeCounts(), DecodeCounts(10, 20, 300, proposed_drafts=30, accepted_drafts=10)])
    monkeypatch.setattr(Client, "decode_counts", AsyncMock(side_effect=counts))
    monkeypatch.setattr(BatchWorkload, "figures", lambda *_: {"decode_tokens_per_second": 400})
    printed, _ = bench("batch --batch-size 1 --input-len 4 --output-len 2 --repeats 1 --warmup-output-len 0")
    figures = json.loads(printed.splitlines()[-1])["results"][0]["median"]
    assert [figures[name] for name in ("ms_per_step", "mean_decode_batch", "distinct_experts")] == [5, 4, 30]


@pytest.mark.parametrize(
    ("when_full", "expected"), [(DecodeCounts(10, 10, 80), [3, 20]), (DecodeCounts(20, 40, 280), [2, 14])]
)
def test_a_batch_is_counted_from_when_it_is_full_unless_no_step_follows(bench, monkeypatch, when_full, expected):
    counts = [DecodeCounts(), when_full, DecodeCounts(20, 40, 280)]
    monkeypatch.setattr(Client, "decode_counts", AsyncMock(side_effect=counts))
    printed, _ = bench("batch --batch-size 3 --input-len 4 --output-len 2 --repeats 1 --warmup-output-len 0")
    figures = json.loads(printed.splitlines()[-1])["results"][0]["median"]
    assert [figures["mean_decode_batch"], figures["distinct_experts"]] == expected


def test_extra_fields_reach_every_request(bench):
    _, bodies = bench('batch --batch-size 2 --output-len 2 --extra-request-body {"return_routed_experts":true}')
    assert [body["return_routed_experts"] for body in bodies] == [True] * 4


def test_extra_sampling_settings_join_those_of_the_workload(bench):
    _, bodies = bench('batch --batch-size 1 --output-len 2 --extra-request-body {"sampling_params":{"top_p":0.5}}')
    assert bodies[0]["sampling_params"] == {"max_new_tokens": 2, "temperature": 1, "ignore_eos": True, "top_p": 0.5}


def test_floors_follow_the_overrides_of_the_config(bench):
    command, cut = (
        "batch --batch-size 1 --input-len 4 --output-len 2",
        '--json-model-override-args {"num_hidden_layers":24}',
    )
    floors = f"{command} --model {CONFIGS}/DeepSeek-V4-Flash --bandwidth 4"
    whole, part = (json.loads(bench(each)[0].splitlines()[-1])["results"][0] for each in (floors, f"{floors} {cut}"))
    assert 1.5 < part["floor"]["decode_tokens_per_second"] / whole["floor"]["decode_tokens_per_second"] < 43 / 24
    with pytest.raises(CommandError, match="needs --model"):
        bench(f"{command} {cut}")


@pytest.mark.parametrize(("warmup", "expected"), [(2, [2] * 2 + [5] * 6), (0, [5] * 6)])
def test_a_short_warm_up_is_one_round(bench, tmp_path, warmup, expected):
    _, bodies = bench(
        f"serving --num-prompts 6 --max-concurrency 2 --output-len 5 --warmup-output-len {warmup} "
        f"--output-file {tmp_path}/r.json"
    )
    assert output_lengths(bodies) == expected
    assert json.loads((tmp_path / "r.json").read_text())["results"][0]["median"]["requests_per_second"] > 0


def test_an_agents_turn_extends_its_history_and_goes_to_the_back_of_the_queue(bench):
    sizes = "--opening-len 20 --input-len 3 --output-len 2 --warmup-output-len 0"
    printed, bodies = bench(f"agent --conversations 3 --max-concurrency 1 {sizes} --commit abc")
    prompts = [body["input_ids"] for body in bodies]
    assert [*map(len, prompts)] == [20] * 3 + [25] * 3 + [30] * 3
    assert all(later[:-3] == [*earlier, -1, -2] for earlier, later in zip(prompts, prompts[3:], strict=False))
    assert json.loads(printed.splitlines()[-1])["commit"] == "abc"


def test_groups_are_cached_first_and_share_their_root(bench):
    _, bodies = bench("groups --groups 2 --samples 3 --input-len 30 --root-len 10 --output-len 4 --warmup-output-len 0")
    assert output_lengths(bodies) == [1] * 2 + [4] * 6
    prompts = [tuple(body["input_ids"]) for body in bodies]
    assert [prompts.count(prompt) for prompt in prompts[:2]] == [4, 4]
    assert len({prompt[:10] for prompt in prompts}) == 1


def test_each_screenshot_is_a_new_png_of_the_given_size(bench):
    printed, bodies = bench("screenshot --num-prompts 3 --width 320 --height 200 --input-len 7 --output-len 2")
    images = [Image.open(io.BytesIO(base64.b64decode(body["image_data"]))) for body in bodies]
    assert {(image.format, image.size) for image in images} == {("PNG", (320, 200))}
    assert len({image.tobytes() for image in images}) == 2 * 3
    assert {len(body["text"].partition("<|vision_end|>")[2]) for body in bodies} == {7}
    assert "TTFT median" in printed
