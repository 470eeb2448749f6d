"""`trunkline bench mmlu` against a real server, with transformers as the truth."""

import csv
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import write_checkpoint
from trunkline.cli.bench import mmlu
from trunkline.cli.errors import CommandError
from trunkline.cli.main import build_parser

SHOT = ["2 + 2?", "3", "4", "5", "6", "B"]
ROWS = [[f'Is "{number}",\nodd?', "é", "no", "1,5", "", "ABCD"[number % 4]] for number in range(4)]


def write(folder, subject, split, rows, encoding="utf-8"):
    (folder / split).mkdir(exist_ok=True)
    with (folder / split / f"{subject}_{split}.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture
def data(tmp_path):
    write(tmp_path, "old_maths", "test", [["question", *"ABCD", "answer"], *ROWS, []], "utf-8-sig")
    write(tmp_path, "art", "test", ROWS[:2])
    for subject in ("old_maths", "art"):
        write(tmp_path, subject, "dev", [SHOT])
    return tmp_path


def test_the_scores_are_those_of_transformers(server, data):
    words = f"bench mmlu --data {data} --num-shots 1 --base-url {server.url} --output-file {data}/out"
    arguments = build_parser().parse_args(words.split())
    arguments.run(arguments)
    result = json.loads((data / "out").read_text())

    folder = write_checkpoint(data / "model", "qwen3_moe")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
        AutoTokenizer.from_pretrained(folder),
    )
    asked = [("art", row) for row in ROWS[:2]] + [("old maths", row) for row in ROWS]
    correct = 0
    for (topic, row), answer in zip(asked, result["answers"], strict=True):
        text = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
        text += f"2 + 2?\nA. 3\nB. 4\nC. 5\nD. 6\nAnswer: B\n\n{row[0]}\nA. é\nB. no\nC. 1,5\nD. \nAnswer: "
        logprobs = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1].log_softmax(-1)
        expected = logprobs[tokenizer.convert_tokens_to_ids(list("ABCD"))]
        assert answer["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
        correct += "ABCD"[expected.argmax()] == row[-1]
    assert (result["correct"], result["questions"], len(result["subjects"])) == (correct, 6, 2)


def test_a_few_questions_are_spread_over_the_subjects(data):
    assert [question.subject for question in mmlu.load(data, None, 0, 3)[1]] == ["art", "old_maths", "old_maths"]


def test_bad_data_is_named(data):
    with pytest.raises(CommandError, match="no subject 'arts'; these are: art, old_maths"):
        mmlu.load(data, ["arts"], 0, None)
    with pytest.raises(CommandError, match="art has only 1"):
        mmlu.load(data, None, 5, None)
    write(data, "art", "test", [ROWS[0], [*ROWS[1][:-1], "AB"]])
    with pytest.raises(CommandError, match=r"row 2 of .*art_test\.csv"):
        mmlu.load(data, None, 0, None)
