from scripts.draw_decode_chart import DOCS, chart


def test_the_chart_shows_the_figures_of_its_table():
    assert (DOCS / "decode.svg").read_text() == chart(), "run `make docs`"
