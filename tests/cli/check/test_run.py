"""`trunkline check` and `serve`, against a hub on loopback that records what is downloaded."""

import contextlib
import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.qwen3_next import NEXT, write_hybrid
from tests.support.servers import TRUNKLINE, free_port, serving

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        files = [{"type": "file", "path": each.name, "size": each.stat().st_size} for each in folder.iterdir()]
        if "/tree/" in path:
            body = json.dumps([file | {"oid": COMMIT} for file in files]).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": file["path"]} for file in files]
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = (folder / (name := path.rpartition("/")[2])).read_bytes()
            if span := self.headers["Range"]:
                if not self.server.serves_ranges:
                    return self.send_error(416)
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                body = body[first : last + 1]
            elif self.command == "GET":
                self.server.downloaded.add(name)
        self.send_response(200)
        for header in (
            ("Content-Length", len(body)),
            ("X-Repo-Commit", COMMIT),
            ("ETag", hashlib.sha1(body).hexdigest()),
        ):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hub(tmp_path, **config):
    folder = write_checkpoint(tmp_path / "repo", "qwen3_moe")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.downloaded, server.serves_ranges = folder, set(), True
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        server.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def run(server, words):
    return subprocess.run([*TRUNKLINE, *words.split()], env=os.environ | server.env, capture_output=True, text=True)


def test_check_reads_only_the_headers_and_plans_for_gpus_that_are_not_there(tmp_path):
    with hub(tmp_path) as server:
        result = run(
            server, "check a/b --gpus 2xH100 -dp 2 -ep --input-len 20 --output-len 9 --reasoning-parser qwen3 --json"
        )
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)
    assert "config.json" in server.downloaded and "model.safetensors" not in server.downloaded
    assert found["problems"] == [] and found["tensors"] > 20 and found["reasoning_parser"] == "qwen3"
    assert found["given"]["flags"] == "--tp 2 --ep 2 --attn-dp-size 2"
    speeds = [layout["speed"]["output_tokens_per_second"] for layout in found["layouts"]]
    assert len(speeds) == 3 and speeds == sorted(speeds, reverse=True)


@pytest.mark.parametrize("command", ["check --gpus H200", "serve --device cpu"])
def test_a_model_that_does_not_fit_its_config_is_refused_before_its_weights_are_downloaded(tmp_path, command):
    with hub(tmp_path, num_hidden_layers=9) as server:
        result = run(server, f"{command} a/b --port {free_port()} --skip-tokenizer-init")
    assert result.returncode == 1 and "lacks the tensor model.layers." in result.stdout + result.stderr
    assert "Traceback" not in result.stderr and "model.safetensors" not in server.downloaded


@pytest.mark.slow
def test_serve_goes_on_without_headers_and_checks_nothing_once_it_has_the_weights(tmp_path):
    with hub(tmp_path) as server:
        server.serves_ranges = False
        with serving("a/b", "--device", "cpu", env=server.env) as first:
            assert "checked after the download" in first.log
        with serving("a/b", "--device", "cpu", env=server.env) as second:
            assert "Checking the model" not in second.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "up to 3 for each sequence in a step"),
        ("--kv-cache-memory-bytes 300000", "none. The MTP head is not used: Too little memory"),
    ],
)
def test_check_shows_whether_the_mtp_head_drafts(tmp_path, flags, words):
    command = [*TRUNKLINE, "check", write_hybrid(tmp_path, NEXT), "--gpus", "H200", "--skip-tokenizer-init"]
    result = subprocess.run([*command, *flags.split()], capture_output=True, text=True)
    assert f"Drafts:    {words}" in result.stdout, result.stdout + result.stderr
