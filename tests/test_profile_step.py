from scripts import profile_step
from tests.support.families import SMALL


def test_it_reports_a_decode_step_and_its_experts(tmp_path, capsys):
    folder, _ = SMALL["qwen3_moe"].write(tmp_path)
    words = ["--model", str(folder), "--device", "cpu", "--context-length", "64", "--max-total-tokens", "512"]
    profile_step.report_decode(profile_step.Stepper(profile_step.parse(words)[1]), 2, 8)
    line = capsys.readouterr().out
    assert line.startswith("Decode, batch 2, 8 tokens") and float(line.split()[-3]) >= 1
