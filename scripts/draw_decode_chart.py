"""Draws docs/decode.svg from docs/results/."""

from scripts.results import BATCHES, COMPARED_MODELS, DECODE, DOCS, batches

COLOURS = {"trunkline": "#1f6feb", "SGLang": "#a0a7b0"}
FONT = 'font-family="sans-serif" font-size="11"'
PANEL, BAR, HEIGHT, BASE = 280, 22, 160, 210


def text(x, y, words, anchor="middle"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def svg(width, height, shapes):
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {FONT}>'
    return "\n".join([head, box(0, 0, width, height, "white"), *shapes, "</svg>", ""])


def panel(left, model):
    yield box(left + 20, BASE - HEIGHT, PANEL - 40, HEIGHT, "#f1f3f5")
    yield text(left + PANEL // 2, BASE + 38, model)
    for place, batch in enumerate(BATCHES):
        middle = left + 50 + 60 * place
        yield text(middle, BASE + 16, f"batch {batch}")
        for x, (engine, colour) in zip((middle - BAR, middle), COLOURS.items(), strict=True):
            share = batches(model, engine)[place][DECODE] / batches(model)[place]["floor"][DECODE]
            height = round(HEIGHT * share)
            yield box(x, BASE - height, BAR, height, colour)
            yield text(x + BAR // 2, BASE - height - 3, round(100 * share))


def chart():
    width, height = PANEL * len(COMPARED_MODELS), BASE + 52
    shapes = [text(20, 28, "Decode speed on one H200, in % of what its memory bandwidth allows", "start")]
    for x, (engine, colour) in zip((width - 190, width - 90), COLOURS.items(), strict=True):
        shapes += [box(x, 18, 12, 12, colour), text(x + 18, 28, engine, "start")]
    for place, model in enumerate(COMPARED_MODELS):
        shapes += panel(PANEL * place, model)
    return svg(width, height, shapes)


if __name__ == "__main__":
    (DOCS / "decode.svg").write_text(chart())
