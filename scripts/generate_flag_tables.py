"""usage: generate_flag_tables.py PAGE

Rewrites the end of a Markdown page, from the marker on, with a table for each group of settings.
"""

import sys
from pathlib import Path

from trunkline.common.settings import GROUPS
from trunkline.common.settings.flags import Flag, flags_of

MARKER = "<!-- `make docs` writes the rest of this page from services/common/settings/. -->"


def row(flag: Flag) -> str:
    names = ", ".join(f"`{spelling}`" for spelling in flag.spellings)
    value = ", ".join(f"`{choice}`" for choice in flag.option.choices) or flag.placeholder.lower()
    if flag.option.minimum is not None:
        value += f", from {flag.option.minimum}"
    if flag.option.maximum is not None:
        value += f" up to {flag.option.maximum}"
    default = "off" if flag.default is False else "" if flag.default in (None, "", ()) else f"`{flag.default}`"
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (names, value, default, flag.option.help)) + " |"


def main(page: Path) -> None:
    lines = [page.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    for title, group in GROUPS.items():
        lines += ["", f"## {title}", "", "| Flag | Value | Default | Meaning |", "|---|---|---|---|"]
        lines += map(row, flags_of(group))
    page.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
