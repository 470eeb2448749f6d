"""Draws docs/matrix.svg and shows it in docs/performance.md, if docs/results/ has a run of `trunkline bench matrix`."""

import json
import re
import statistics
from html import escape

import msgspec

from scripts.draw_decode_chart import box, svg, text
from scripts.results import DOCS
from trunkline.cli.bench.matrix.cells import ModelResult

RESULTS, CHART, PAGE = DOCS / "results" / "matrix.json", DOCS / "matrix.svg", DOCS / "performance.md"
IMAGE = "![Each family's and format's speed as a share of the floor's](matrix.svg)\n"
LEFT, TOP, WIDTH, HEIGHT = 210, 76, 66, 20


def colour(share):
    return "#f1f3f5" if share is None else f"hsl({round(20 + 110 * min(share, 1))}, 65%, 78%)"


def chart(document):
    """A row for each model with its default kernels, worst first, and a column for each cell."""
    results = [each for each in msgspec.convert(document["results"], list[ModelResult]) if not each.requested_kernels]
    results.sort(key=lambda result: statistics.fmean(cell.share_of_floor or 0 for cell in result.cells))
    shapes = [text(20, 28, f"Speed on one {escape(document['device_name'])}, in % of the floor's", "start")]
    for column, cell in enumerate(results[0].cells):
        for y, words in zip((TOP - 20, TOP - 7), cell.name.split(maxsplit=1), strict=True):
            shapes.append(text(LEFT + WIDTH * column + WIDTH // 2, y, words.replace(" ", "")))
    for row, result in enumerate(results):
        y = TOP + HEIGHT * row
        shapes.append(text(LEFT - 8, y + 14, result.label, "end"))
        for column, share in enumerate(cell.share_of_floor for cell in result.cells):
            x, words = LEFT + WIDTH * column, "-" if share is None else round(100 * share)
            shapes += [box(x, y, WIDTH - 1, HEIGHT - 1, colour(share)), text(x + WIDTH // 2, y + 14, words)]
    return svg(LEFT + WIDTH * len(results[0].cells) + 20, TOP + HEIGHT * len(results) + 20, shapes)


def drawn_files():
    """Each file's text, or None for one that should not exist."""
    drawn = chart(json.loads(RESULTS.read_text())) if RESULTS.exists() else None
    page = re.sub(r"(?<=<!-- matrix chart -->\n)(!\[.*\n)?", IMAGE if drawn else "", PAGE.read_text(encoding="utf-8"))
    return {CHART: drawn, PAGE: page}


if __name__ == "__main__":
    for path, content in drawn_files().items():
        if content:
            path.write_text(content, encoding="utf-8")
        else:
            path.unlink(missing_ok=True)
