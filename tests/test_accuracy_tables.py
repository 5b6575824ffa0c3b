import pytest

from benchmarks.accuracy_tables import PAGES, ROW_PATTERN, render_page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_accuracy_figures_match_the_default_detectors_evaluation(page):
    text = page.read_text("utf-8")
    assert len(ROW_PATTERN.findall(text)) >= 5
    assert text == render_page(page), "run `python -m benchmarks.accuracy_tables`"
