import pytest

from scripts.draw_decode_chart import DOCS, chart
from scripts.draw_matrix_chart import drawn_files
from scripts.generate_result_tables import PAGES, with_tables


def test_the_chart_shows_the_committed_results():
    assert (DOCS / "decode.svg").read_text() == chart(), "run `make docs`"


def test_the_matrix_is_drawn_only_from_committed_results():
    for path, text in drawn_files().items():
        assert (path.read_text(encoding="utf-8") if path.exists() else None) == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_show_the_committed_results(page):
    text = page.read_text(encoding="utf-8")
    assert text == with_tables(text), "run `make docs`"
