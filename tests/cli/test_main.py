import subprocess
import sys

import pytest

from tests.support.servers import TRUNKLINE, free_port
from trunkline.cli.main import build_parser, serve_settings


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "trunkline", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--model-path" in result.stdout
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "grpc", "numpy", "aiohttp", "starlette"}


def test_the_help_of_serve_opens_with_examples_that_parse_and_the_common_flags(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "--help"])
    opening = capsys.readouterr().out.partition("\nModel:")[0].splitlines()
    examples = [line.strip().split("   ")[0].split()[1:] for line in opening if line.startswith("  trunkline")]
    assert len(examples) > 2 and all(serve_settings(build_parser().parse_args(each)).model_path for each in examples)
    flags = [line.split()[0] for line in opening if line.startswith("  --")]
    assert len(flags) == 13 and {"--model-path", "--tp-size", "--port"} <= set(flags)


@pytest.mark.parametrize("argv", [["a/b", "--port", "9"], ["--port", "9", "a/b"], ["--port", "9", "--model", "a/b"]])
def test_the_model_may_be_positional(argv):
    settings = serve_settings(build_parser().parse_args(["serve", *argv]))
    assert (settings.model_path, settings.port) == ("a/b", 9)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "required"),
        ("serve --port {port}", "no model was given"),
        ("serve a/b --model c/d", "two models were given"),
        ("serve a/b --no-such-flag", "--no-such-flag"),
        ("serve a/b --max 1", "ambiguous"),
        ("serve a/b --disable-radix-cache=true", "--disable-radix-cache"),
        ("serve a/b --page-size 0", "--page-size must be at least 1"),
        ("bench batch --batch-size 0", "--batch-size: must be at least 1"),
        ("bench batch --bandwidth 3", "--bandwidth needs --model"),
        ("bench serving --base-url 127.0.0.1:{port}", "a request to http://127.0.0.1:"),
    ],
)
def test_a_mistake_gets_one_line(arguments, complaint):
    result = subprocess.run([*TRUNKLINE, *arguments.format(port=free_port()).split()], capture_output=True, text=True)
    assert result.returncode != 0
    [line] = (result.stdout + result.stderr).splitlines()
    assert line.startswith("trunkline: error: ")
    assert complaint in line
