"""Draws docs/decode.svg from the first table of docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
BATCHES = (1, 8, 32, 128)
COLOURS = {"trunkline": "#1f6feb", "SGLang": "#a0a7b0"}
FONT = 'font-family="sans-serif" font-size="11"'
PANEL, BAR, HEIGHT, BASE = 280, 22, 160, 210


def decode_rates():
    """By model and engine, for each batch size."""
    section = (DOCS / "performance.md").read_text().split("## Beside SGLang")[1].split("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in section.splitlines() if line.startswith("|")]
    models = {}
    for model, engine, *figures in rows[2:]:
        if model:
            engines = models[model] = {}
        engines[engine] = [int(figure.replace(",", "")) for figure in figures[: len(BATCHES)]]
    return models


def text(x, y, words, anchor="middle"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def panel(left, model, engines):
    yield box(left + 20, BASE - HEIGHT, PANEL - 40, HEIGHT, "#f1f3f5")
    yield text(left + PANEL // 2, BASE + 38, model)
    for place, batch in enumerate(BATCHES):
        middle = left + 50 + 60 * place
        yield text(middle, BASE + 16, f"batch {batch}")
        for x, (engine, colour) in zip((middle - BAR, middle), COLOURS.items(), strict=True):
            share = engines[engine][place] / engines["the floor"][place]
            height = round(HEIGHT * share)
            yield box(x, BASE - height, BAR, height, colour)
            yield text(x + BAR // 2, BASE - height - 3, round(100 * share))


def chart():
    models = decode_rates()
    width, height = PANEL * len(models), BASE + 52
    shapes = [box(0, 0, width, height, "white")]
    shapes.append(text(20, 28, "Decode speed on one H200, in % of what its memory bandwidth allows", "start"))
    for x, (engine, colour) in zip((width - 190, width - 90), COLOURS.items(), strict=True):
        shapes += [box(x, 18, 12, 12, colour), text(x + 18, 28, engine, "start")]
    for place, (model, engines) in enumerate(models.items()):
        shapes += panel(PANEL * place, model, engines)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {FONT}>'
    return "\n".join([head, *shapes, "</svg>", ""])


if __name__ == "__main__":
    (DOCS / "decode.svg").write_text(chart())
