import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_docs_list_the_flags_as_they_are_defined(tmp_path):
    committed = ROOT / "docs/flags.md"
    regenerated = Path(shutil.copy(committed, tmp_path))
    subprocess.run([sys.executable, ROOT / "scripts/generate_flag_tables.py", regenerated], check=True)
    assert committed.read_text() == regenerated.read_text(), "run `make docs`"
    assert "| `--port` | int, from 1 up to 65535 | `30000` |" in committed.read_text()
