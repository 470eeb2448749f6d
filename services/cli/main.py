"""Parses the command line. A command's code is imported only when it runs, so that `--help` is quick."""

import argparse
import os
import signal
import sys
from typing import NoReturn

from trunkline import __version__
from trunkline.cli import chat
from trunkline.cli.bench.arguments import add_benchmarks
from trunkline.cli.check.arguments import add_check_flags
from trunkline.cli.errors import CommandError
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.flags import Given
from trunkline.common.settings.parsing import Resolution, add_flags, resolve_flags
from trunkline.common.settings.spellings.command_line import FlagParser

_SERVE_EXAMPLES = """\
Examples:
  trunkline serve ibm-granite/granite-3.1-1b-a400m-instruct    a small model that runs on a CPU
  trunkline serve Qwen/Qwen3-30B-A3B-FP8 --port 8000           one GPU
  trunkline serve deepseek-ai/DeepSeek-V3 --tp-size 8          eight GPUs
  trunkline serve ./checkpoint --host 0.0.0.0 --api-key KEY    local files, for other machines"""


class _Parser(FlagParser):
    def error(self, message: str) -> NoReturn:
        _fail(message, status=2)


def main() -> None:
    # KeyboardInterrupt would print a traceback, and wait for a download's threads first.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = build_parser().parse_args()
    try:
        arguments.run(arguments)
    except (StartupError, CommandError) as error:
        _fail(str(error), status=1)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trunkline", description="A fast, small server for mixture-of-experts language models.")
    parser.add_argument("--version", action="version", version=f"trunkline {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)

    for name, purpose, run in (
        ("serve", "Serve a model over HTTP.", _serve),
        ("check", "Say whether and how a model can be served, without downloading its weights.", _check),
        ("router", "Run one of a fleet's routers, which serve HTTP.", _service),
        ("tokenizer", "Run one of a fleet's tokenizers.", _service),
        ("detokenizer", "Run one of a fleet's detokenizers.", _service),
        ("worker", "Run one of a fleet's workers.", _service),
        ("health", "Fail unless a tokenizer, detokenizer or worker is serving at --host and --port.", _health),
    ):
        command = commands.add_parser(
            name,
            help=purpose,
            usage=f"trunkline {name} [MODEL] [flags]",
            description=_SERVE_EXAMPLES if name == "serve" else purpose,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            epilog="Each flag is also a variable: --page-size is TRUNKLINE_PAGE_SIZE. vLLM's flags work too.",
        )
        command.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-path.")
        if run is _check:
            add_check_flags(command)
        add_flags(command, name if run is _service else None)
        command.set_defaults(run=run, command=name)
    commands.choices["health"].add_argument("--ready", action="store_true", help="Also fail if it can get no traffic.")

    chat.add_arguments(commands.add_parser("chat", help="Talk to a running server."))
    bench = commands.add_parser("bench", help="Measure a running server.")
    add_benchmarks(bench)
    bench.set_defaults(run=_bench)
    return parser


def serve_settings(arguments: argparse.Namespace) -> Settings:
    return _resolve(arguments).settings


def _resolve(arguments: argparse.Namespace) -> Resolution:
    positional = [] if arguments.model is None else [Given("model", arguments.model, "MODEL")]
    resolution = resolve_flags([*positional, *arguments.flags], arguments.config, os.environ)
    if arguments.model not in (None, model := resolution.settings.model_path):
        raise CommandError(f"two models were given: {arguments.model!r} and {model!r}")
    return resolution


def _serve(arguments: argparse.Namespace) -> None:
    from trunkline.cli.serve import serve

    serve(_resolve(arguments))


def _check(arguments: argparse.Namespace) -> None:
    from trunkline.cli.check.run import run

    resolution = _resolve(arguments)
    resolution.log_passed_over()
    run(resolution.settings, arguments)


def _service(arguments: argparse.Namespace) -> None:
    from trunkline.cli.service import run_service

    run_service(arguments.command, _resolve(arguments))


def _health(arguments: argparse.Namespace) -> None:
    from trunkline.cli.service import check_health

    check_health(serve_settings(arguments), arguments.ready)


def _bench(arguments: argparse.Namespace) -> None:
    from trunkline.cli.bench import allreduce, gsm8k, mmlu, run
    from trunkline.cli.bench.matrix import run as matrix

    own = {"gsm8k": gsm8k, "mmlu": mmlu, "allreduce": allreduce, "matrix": matrix}
    own.get(arguments.benchmark, run).run(arguments)


def _fail(message: str, status: int) -> NoReturn:
    print("trunkline: error:", *message.split(), file=sys.stderr)
    sys.exit(status)
