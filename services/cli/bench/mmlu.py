"""Scores a server on MMLU's multiple-choice questions: few-shot, by the logprobs of the four letters."""

import argparse
import asyncio
import csv
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import uvloop

from trunkline.cli.bench.report import write_json
from trunkline.cli.connection import ServerReply, open_session
from trunkline.cli.errors import CommandError
from trunkline.common.tasks import gather_or_cancel

LETTERS = "ABCD"
_CUE = "Answer:"


class Question(NamedTuple):
    subject: str
    text: str
    choices: list[str]
    answer: int

    def written(self) -> str:
        choices = "".join(f"{letter}. {choice}\n" for letter, choice in zip(LETTERS, self.choices, strict=True))
        return f"{self.text.strip()}\n{choices}{_CUE}"


class _Tokens(ServerReply):
    tokens: list[list[int]]


class _MetaInfo(msgspec.Struct):
    output_token_ids_logprobs: tuple[list[tuple[float, int, Any]]]


class _Scores(ServerReply):
    meta_info: _MetaInfo


def run(arguments: argparse.Namespace) -> None:
    shots, questions = load(Path(arguments.data), arguments.subjects, arguments.num_shots, arguments.num_questions)
    began = time.perf_counter()
    scores = uvloop.run(_score(arguments, shots, questions))
    seconds = time.perf_counter() - began
    scored = list(zip(questions, scores, strict=True))
    marks = [row.index(max(row)) == question.answer for question, row in scored]
    mean_logprob = statistics.fmean(row[question.answer] for question, row in scored)
    by_subject: dict[str, list[bool]] = {}
    for question, mark in zip(questions, marks, strict=True):
        by_subject.setdefault(question.subject, []).append(mark)
    print(f"Accuracy: {statistics.fmean(marks):.3f} ({sum(marks)} of {len(marks)}, {arguments.num_shots}-shot)")
    print(f"Mean logprob of the right letter: {mean_logprob:.4f}")
    print(f"Subjects: {len(by_subject)}, in {seconds:.1f} s")
    figures = {
        "benchmark": "mmlu",
        "base_url": arguments.base_url,
        "shots": arguments.num_shots,
        "questions": len(marks),
        "correct": sum(marks),
        "accuracy": statistics.fmean(marks),
        "mean_logprob": mean_logprob,
        "subjects": {subject: statistics.fmean(own) for subject, own in by_subject.items()},
        "total_seconds": seconds,
    }
    if arguments.output_file:
        figures["answers"] = [
            {"subject": question.subject, "logprobs": row, "correct": mark}
            for (question, row), mark in zip(scored, marks, strict=True)
        ]
    write_json(figures, arguments.output_file)


def load(
    folder: Path, subjects: list[str] | None, shot_count: int, question_count: int | None
) -> tuple[dict[str, list[Question]], list[Question]]:
    """Each subject's worked examples, and the questions to score, evenly spaced over all subjects."""
    files = (path.name for path in (folder / "test").glob("*_test.csv"))
    present = sorted(name.removesuffix("_test.csv") for name in files if not name.startswith("."))
    if not present:
        raise CommandError(f"{folder / 'test'} has no SUBJECT_test.csv")
    if unknown := [subject for subject in subjects or () if subject not in present]:
        raise CommandError(f"there is no subject {unknown[0]!r}; these are: {', '.join(present)}")
    chosen = [subject for subject in present if not subjects or subject in subjects]
    questions = [question for subject in chosen for question in _read(folder, "test", subject)]
    if not questions:
        raise CommandError(f"{folder / 'test'} holds no questions")
    count = min(question_count or len(questions), len(questions))
    shots = {subject: _read(folder, "dev", subject)[:shot_count] if shot_count else [] for subject in chosen}
    for subject, own in shots.items():
        if len(own) < shot_count:
            raise CommandError(f"--num-shots is {shot_count}, but {subject} has only {len(own)} in {folder / 'dev'}")
    return shots, [questions[index * len(questions) // count] for index in range(count)]


def prompt(shots: list[Question], question: Question) -> str:
    """The form of MMLU's authors, which published scores use."""
    topic = question.subject.replace("_", " ")
    examples = "".join(f"{shot.written()} {LETTERS[shot.answer]}\n\n" for shot in shots)
    return (
        f"The following are multiple choice questions (with answers) about {topic}.\n\n{examples}{question.written()}"
    )


def _read(folder: Path, split: str, subject: str) -> list[Question]:
    file = folder / split / f"{subject}_{split}.csv"
    try:
        with file.open(encoding="utf-8-sig") as lines:
            rows = [row for row in csv.reader(lines) if any(row)]
    except (OSError, UnicodeError, csv.Error) as error:
        raise CommandError(f"cannot read {file}: {getattr(error, 'strerror', error)}") from error
    questions = []
    for number, (*texts, answer) in enumerate(rows, 1):
        if len(texts) == 1 + len(LETTERS) and answer.strip() in list(LETTERS):
            questions.append(Question(subject, texts[0], texts[1:], LETTERS.index(answer.strip())))
        elif number > 1 or answer.strip().lower() != "answer":  # Otherwise it is a header.
            raise CommandError(f"row {number} of {file} is not a question, four choices and a letter from A to D")
    return questions


async def _score(
    arguments: argparse.Namespace, shots: dict[str, list[Question]], questions: list[Question]
) -> list[list[float]]:
    slots = asyncio.Semaphore(arguments.max_concurrency)
    async with open_session(arguments.base_url, arguments.api_key) as session:
        gap, letter_ids = await _letter_tokens(session)
        fields = {"return_logprob": True, "token_ids_logprob": letter_ids, "sampling_params": {"max_new_tokens": 1}}

        async def ask(question: Question) -> list[float]:
            async with slots:
                text = prompt(shots[question.subject], question) + gap
                reply = await _Scores.post(session, "generate", {"text": text, **fields})
            return [logprob for logprob, _, _ in reply.meta_info.output_token_ids_logprobs[0]]

        async def ask_subject(subject: str) -> list[list[float]]:
            """The first goes alone, so that the others find the examples in the cache."""
            first, *others = (question for question in questions if question.subject == subject)
            return [await ask(first), *await gather_or_cancel(map(ask, others))]

        subjects = dict.fromkeys(question.subject for question in questions)
        return [row for rows in await gather_or_cancel(map(ask_subject, subjects)) for row in rows]


async def _letter_tokens(session: aiohttp.ClientSession) -> tuple[str, list[int]]:
    """The letters' tokens, and the space to put before them if it is not a part of each."""
    texts = [_CUE, f"{_CUE} ", *(f"{_CUE} {letter}" for letter in LETTERS)]
    reply = await _Tokens.post(session, "tokenize", {"prompt": texts, "add_special_tokens": False})
    bare, spaced, *answers = reply.tokens
    for gap, start in (("", bare), (" ", spaced)):
        if all(answer[:-1] == start for answer in answers):
            return gap, [answer[-1] for answer in answers]
    raise CommandError(f"this tokenizer has no single token for a letter after {_CUE!r}")
