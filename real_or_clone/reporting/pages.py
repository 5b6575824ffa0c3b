"""Report rendering: the Jinja environment for every HTML page and Markdown card, and the table that reports share."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, pass_context, select_autoescape
from jinja2.runtime import Context

MISSING = "-"
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)

# Brackets that form no link, and an underscore inside a word, are not Markdown syntax.
MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|&#~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


@dataclass(frozen=True)
class TextTable:
    """A titled table of formatted cells, which the terminal, the HTML reports, the model card and LaTeX all render."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    text_columns: int = 1
    """The number of leading columns that hold text, which is aligned left. The others hold numbers."""

    def format_latex(self) -> str:
        """Return a `tabular` environment for the booktabs package."""

        def format_row(cells: list[str]) -> str:
            line = " & ".join(cell.translate(LATEX_ESCAPES) for cell in cells) + r" \\"
            # LaTeX would parse a leading [ or * as an argument of the preceding line break.
            return "{}" + line if line.startswith(("[", "*")) else line

        comments = [f"% {' '.join(text.split())}" for text in (self.title, self.note)]
        alignments = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        body = [r"\toprule", format_row(self.header), r"\midrule", *map(format_row, self.rows), r"\bottomrule"]
        return "\n".join([*comments, rf"\begin{{tabular}}{{{alignments}}}", *body, r"\end{tabular}", ""])


def render_page(package: str, template_name: str, /, **context: object) -> str:
    """Render a template.

    Args:
        package: The package whose `templates` directory holds the template. Those of this package can be extended.
        template_name: Values are HTML-escaped if it ends in `.html`, and Markdown-escaped otherwise.
        **context: The template's variables.

    Returns:
        The rendered text.
    """
    return _get_environment(package).get_template(template_name).render(context)


def write_page(path: Path, package: str, /, **context: object) -> None:
    """Render the template of `package` that has the same name as `path`, and write it to `path`."""
    path.write_text(render_page(package, path.name, **context), "utf-8", "backslashreplace")


@cache
def _get_environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=select_autoescape(["html"]),
        finalize=_escape_markdown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["count"] = "{:,}".format
    environment.filters["percent"] = "{:.2%}".format
    return environment


@pass_context
def _escape_markdown(context: Context, value: object) -> object:
    is_marked_safe = hasattr(value, "__html__")
    if context.eval_ctx.autoescape or is_marked_safe:
        return value
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(value).split()))
