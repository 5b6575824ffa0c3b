"""Fills in the rows of the accuracy tables in the README and docs/accuracy.md from the default detector's evaluation.

    python -m benchmarks.accuracy_tables

A row's first cell ends in a comment that names its source: `<!-- channel: amr -->`, say, or `<!-- all -->`.
"""

import re
from pathlib import Path

from real_or_clone.encoders import DEFAULT_DETECTOR_DIRECTORY
from real_or_clone.records import EVALUATION_FILE, read_record

PAGES = [Path(__file__).parents[1] / name for name in ("README.md", "docs/accuracy.md")]
ROW_PATTERN = re.compile(r"^\| (?P<label>[^|]*<!-- (?P<breakdown>\w+)(?:: (?P<group>\S+))? -->) \|.*$", re.MULTILINE)
RATE_NAMES = ("eer", "real_called_clone", "clone_called_real", "uncertain")


def render_page(page: Path) -> str:
    """Return the text of `page` with the present figures in each marked row."""
    record = read_record(DEFAULT_DETECTOR_DIRECTORY / EVALUATION_FILE)
    (model,) = record["models"]

    def render_row(match: re.Match[str]) -> str:
        if match["breakdown"] == "all":
            row = record["data"] | model["metrics"]
        else:
            (row,) = (row for row in model["breakdowns"][match["breakdown"]] if row["group"] == match["group"])
        # A group of one class has an EER against the other groups, which these tables omit.
        eer = row["eer"] if row["real"] and row["clone"] else None
        rates = ("" if rate is None else f"{100 * rate:.1f}" for rate in (eer, *map(row.get, RATE_NAMES[1:])))
        return "| " + " | ".join([match["label"], f"{row['real'] + row['clone']:,}", *rates]) + " |"

    return ROW_PATTERN.sub(render_row, page.read_text("utf-8"))


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(render_page(path), "utf-8")
