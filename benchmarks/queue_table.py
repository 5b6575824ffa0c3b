"""Regenerate the table in docs/queue.md from the default detector's evaluation.json."""

import json
import re
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).parents[1]
PAGE = CHECKOUT / "docs" / "queue.md"
EVALUATION = CHECKOUT / "real_or_clone" / "default_detector" / "evaluation.json"
GENERATED_SECTION = re.compile(r"(?<=<!-- queue table -->\n).*(?=<!-- end of queue table -->)", re.DOTALL)
NOTE_COUNT = 10_000
PRIORS = (0.001, 0.01, 0.1)


def compute_class_rates(rows: list[dict[str, Any]], label: str) -> tuple[float, float]:
    """Return the fractions of `uncertain` and of unscored clips, from a breakdown that partitions one class."""
    clip_count = sum(row[label] for row in rows)
    uncertain_count = sum(row[label] * row["uncertain"] for row in rows)
    return uncertain_count / clip_count, sum(row["unscored"] for row in rows) / clip_count


def format_table(evaluation: dict[str, Any]) -> str:
    """Return the expected outcomes per `NOTE_COUNT` notes at each prior, as Markdown."""
    model = evaluation["models"][0]
    metrics = model["metrics"]
    real_uncertain, _ = compute_class_rates(model["breakdowns"]["real_source"], "real")
    clone_uncertain, clone_unscored = compute_class_rates(model["breakdowns"]["generator"], "clone")
    detection_rate = 1 - metrics["clone_called_real"] - clone_uncertain - clone_unscored
    lines = [
        "| fakes in the queue | true alarms | false alarms | alarms that are true | fakes called `real` | `uncertain` "
        "| false alarms at a threshold of 0.5 |",
        "|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for prior in PRIORS:
        clone_count = NOTE_COUNT * prior
        real_count = NOTE_COUNT - clone_count
        true_alarms = clone_count * detection_rate
        false_alarms = real_count * metrics["real_called_clone"]
        low, high = (real_count * rate for rate in model["intervals"]["real_called_clone"])
        uncertain_count = real_count * real_uncertain + clone_count * clone_uncertain
        cells = [
            f"{100 * prior:g}% ({clone_count:,.0f})",
            f"{true_alarms:,.0f}",
            f"{false_alarms:,.0f} ({low:,.0f} to {high:,.0f})",
            f"{true_alarms / (true_alarms + false_alarms):.0%}",
            f"{clone_count * metrics['clone_called_real']:,.1f}",
            f"{uncertain_count:,.0f} ({uncertain_count / NOTE_COUNT:.1%})",
            f"{real_count * metrics['false_alarm_rate']:,.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    data = evaluation["data"]
    lines += [
        "",
        f"The rates are those of {data['real']:,} real and {data['clone']:,} cloned test clips, as they are. "
        f"The range is the {evaluation['bootstrap']['confidence']:.0%} confidence interval.",
    ]
    return "\n".join(lines) + "\n"


def render_page() -> str:
    """Return the text of the page with an up-to-date table."""
    table = format_table(json.loads(EVALUATION.read_text("utf-8")))
    before, after = GENERATED_SECTION.split(PAGE.read_text("utf-8"))
    return before + table + after


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
