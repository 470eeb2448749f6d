import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def stubs(folder):
    return {path.name: path.read_text() for path in folder.glob("*_pb2*.py*")}


def test_committed_stubs_are_what_the_protos_generate(tmp_path):
    subprocess.run([ROOT / "scripts/generate_stubs.sh", sys.executable, tmp_path], check=True)
    generated = stubs(tmp_path / "trunkline/common/rpc")
    assert "worker_pb2.py" in generated
    assert stubs(ROOT / "services/common/rpc") == generated, "run `make proto`"
