import pytest
from jinja2 import UndefinedError

from real_or_clone.reporting.pages import render_page

TEMPLATE = "{% macro show(text) %}[{{ text }}]{% endmacro %}{{ value }} {{ value | safe }} {{ show(value) | safe }}"


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / tmp_path.name / "templates").mkdir(parents=True)
    (tmp_path / tmp_path.name / "__init__.py").touch()
    for name in ("card.md", "card.html"):
        (tmp_path / tmp_path.name / "templates" / name).write_text(TEMPLATE)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path.name


def test_values_are_escaped_for_the_template_format(package):
    assert render_page(package, "card.html", value="<b>*") == "&lt;b&gt;* <b>* [&lt;b&gt;*]"
    assert render_page(package, "card.md", value="<b>*") == r"\<b\>\* <b>* [\<b\>\*]"


def test_undefined_variable_is_an_error(package):
    with pytest.raises(UndefinedError):
        render_page(package, "card.md")
