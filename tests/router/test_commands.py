"""`trunkline chat` and `trunkline bench gsm8k`, against a scripted model."""

import json
import subprocess

from tests.router.parrot import say
from tests.router.scripted import API_KEY
from tests.support.servers import TRUNKLINE


def run(server, *words, key=API_KEY, stdin=""):
    command = [*TRUNKLINE, *map(str, words), "--base-url", f"{server.url}/v1", "--api-key", key]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)


def test_chat_keeps_its_history_until_it_is_cleared(scripted):
    result = run(scripted, "chat", stdin=f"a\nb\n/clear\n{say('<think>Hm.</think>Yes.')}\n")
    first = "user: a\nassistant: "
    assert result.stdout == f"{first}\n{first}{first}\nuser: b\nassistant: \nYes.\n"
    assert result.stderr.strip() == "Hm."


def test_a_refusal_is_one_line(scripted):
    result = run(scripted, "chat", "Hi", key="wrong")
    assert (result.returncode, result.stderr.count("\n"), "--api-key" in result.stderr) == (1, 1, True)


def test_gsm8k_scores_the_final_numbers(scripted, tmp_path):
    cases = [
        ("So 3-1 = 1,200.\n#### 1,200.0 in 2 days", "1200"),
        ("It is -4 Question 9", "-4"),
        ("7", "8"),
        ("No", "1"),
    ]
    lines = [json.dumps({"question": say(reply), "answer": f"2 more\n#### {answer}"}) for reply, answer in cases]
    (tmp_path / "test.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    (tmp_path / "train.jsonl").write_text(lines[2])
    result = run(scripted, "bench", "gsm8k", "--data", tmp_path, "--num-shots", 1, "--output-file", tmp_path / "out")
    assert "(2 of 4, 1-shot)\nNo number in the answer: 1" in result.stdout, result.stderr
    assert [each["correct"] for each in json.loads((tmp_path / "out").read_text())["answers"]] == [
        True,
        True,
        False,
        False,
    ]
