"""Scores a server on GSM8K's word problems: few-shot, greedy, through `/generate`."""

import argparse
import asyncio
import re
import time
from decimal import Decimal
from pathlib import Path

import aiohttp
import msgspec
import uvloop

from trunkline.cli.bench.report import write_json
from trunkline.cli.connection import ServerReply, open_session
from trunkline.cli.errors import CommandError
from trunkline.common.tasks import gather_or_cancel

STOPS = ["Question", "Assistant:", "<|separator|>"]

_SHOT_FILES = ("shots.jsonl", "train.jsonl")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?", re.ASCII)


class Problem(msgspec.Struct):
    question: str
    answer: str


class _MetaInfo(msgspec.Struct):
    completion_tokens: int


class _Output(ServerReply):
    text: str
    meta_info: _MetaInfo


def run(arguments: argparse.Namespace) -> None:
    shots, problems = load(Path(arguments.data), arguments.num_shots, arguments.num_questions)
    began = time.perf_counter()
    outputs = uvloop.run(_ask(arguments, [prompt(shots, problem) for problem in problems]))
    seconds = time.perf_counter() - began
    answers = [final_number(output.text) for output in outputs]
    marks = [answer == final_number(problem.answer) for answer, problem in zip(answers, problems, strict=True)]
    tokens = sum(output.meta_info.completion_tokens for output in outputs)
    print(f"Accuracy: {sum(marks) / len(marks):.3f} ({sum(marks)} of {len(marks)}, {len(shots)}-shot)")
    print(f"No number in the answer: {answers.count(None)}")
    print(f"Output: {tokens} tokens in {seconds:.1f} s")
    figures = {
        "benchmark": "gsm8k",
        "base_url": arguments.base_url,
        "shots": len(shots),
        "questions": len(marks),
        "correct": sum(marks),
        "accuracy": sum(marks) / len(marks),
        "output_tokens": tokens,
        "total_seconds": seconds,
    }
    if arguments.output_file:
        figures["answers"] = [{"text": out.text, "correct": mark} for out, mark in zip(outputs, marks, strict=True)]
    write_json(figures, arguments.output_file)


def load(folder: Path, shot_count: int, question_count: int) -> tuple[list[Problem], list[Problem]]:
    """The worked examples, and the problems to score."""
    problems = _read(folder / "test.jsonl")[:question_count]
    if not problems:
        raise CommandError(f"{folder / 'test.jsonl'} holds no questions")
    if not shot_count:
        return [], problems
    file = next((folder / name for name in _SHOT_FILES if (folder / name).exists()), None)
    if file is None:
        raise CommandError(f"{folder} has neither {' nor '.join(_SHOT_FILES)} to take worked examples from")
    if len(shots := _read(file)) < shot_count:
        raise CommandError(f"--num-shots is {shot_count}, but {file} holds only {len(shots)}")
    return shots[:shot_count], problems


def prompt(shots: list[Problem], problem: Problem) -> str:
    examples = "".join(f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in shots)
    return f"{examples}Question: {problem.question}\nAnswer:"


def final_number(text: str) -> Decimal | None:
    """The number after `####`, as the examples mark it, or else the last one."""
    numbers = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _read(file: Path) -> list[Problem]:
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot read {file}: {getattr(error, 'strerror', 'it is not UTF-8')}") from error
    problems = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            problems.append(msgspec.json.decode(line, type=Problem))
        except msgspec.DecodeError as error:
            raise CommandError(f"line {number} of {file} is not a question and its answer: {error}") from error
        if final_number(problems[-1].answer) is None:
            raise CommandError(f"the answer on line {number} of {file} has no number")
    return problems


async def _ask(arguments: argparse.Namespace, prompts: list[str]) -> list[_Output]:
    sampling = {"max_new_tokens": arguments.max_new_tokens, "temperature": 0, "stop": STOPS}
    slots = asyncio.Semaphore(arguments.max_concurrency)

    async def generate(session: aiohttp.ClientSession, text: str) -> _Output:
        async with slots:
            return await _Output.post(session, "generate", {"text": text, "sampling_params": sampling})

    async with open_session(arguments.base_url, arguments.api_key) as session:
        first = await generate(session, prompts[0])  # Alone, so that the others find the examples in the cache.
        return [first, *await gather_or_cancel(generate(session, text) for text in prompts[1:])]
