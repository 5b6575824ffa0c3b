"""Terminal output and prompts. They display results and add no decision to them."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import typer

from real_or_clone.reporting import words
from real_or_clone.reporting.words import ResultData

if TYPE_CHECKING:
    from real_or_clone.external.fake_label import LabelPrompt
    from real_or_clone.inbox.checking import CheckSummary
    from real_or_clone.reporting.pages import TextTable

BAR_WIDTH = 20
VERDICT_COLORS = {"clone": "red", "uncertain": "yellow", "real": "green", "no_speech": None, "error": "red"}
MAX_EXAMPLES = 3
MAX_NARROW_COLUMNS = 6
WIDE_HEADING_WIDTH = 8
PIPE_WIDTH = 200


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that names in the data can't control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_line(text: str, err: bool = False) -> None:
    """Print one escaped line, to standard error if `err`."""
    typer.echo(escape_control_characters(text), err=err)


def create_label_prompt() -> LabelPrompt | None:
    """Return a function that asks which label of a model means fake, or None if standard input is no terminal."""

    def ask_label(model: str, labels: list[str]) -> str:
        question = escape_control_characters(f"Which label of {model} means fake ({', '.join(labels)})?")
        while (answer := typer.prompt(question, prompt_suffix=" ", err=True)) not in labels:
            print_line(f"It has no label {answer}.", err=True)
        return answer

    return ask_label if sys.stdin.isatty() else None


def print_table(table: TextTable, max_rows: int = 40) -> None:
    """Print the first `max_rows` rows of a table, with its title and note."""
    import rich.box
    import rich.console
    import rich.table

    # By default, rich fits many columns into 80 characters by breaking their headings inside words.
    is_wide = len(table.header) > MAX_NARROW_COLUMNS
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0 if is_wide else 1))
    for index, heading in enumerate(map(escape_control_characters, table.header)):
        justify: rich.console.JustifyMethod = "left" if index < table.text_columns else "right"
        lines = textwrap.wrap(heading, WIDE_HEADING_WIDTH, break_long_words=False) if is_wide else [heading]
        grid.add_column("\n".join(lines), justify=justify, overflow="fold")
    for row in table.rows[:max_rows]:
        grid.add_row(*map(escape_control_characters, row))
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    console = rich.console.Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(escape_control_characters(table.title), style="bold")
    console.print(grid)
    if len(table.rows) > max_rows:
        console.print(f"... and {len(table.rows) - max_rows:,} more, in the JSON file")
    console.print(table.note, style="dim", end="\n\n" if table.note else "\n")


def format_result(row: ResultData) -> str:
    """Return the lines for one recording: its label, verdict, warnings and details, or its error."""
    name = escape_control_characters(row["path"])
    if "error" in row:
        return f"{name}: {_colorize('error')}: {escape_control_characters(row['error'])}"
    calibrated = row["calibrated"]
    details = [*_format_warnings(row), *_format_prior_and_match(row), *_format_sides(row), *_format_speakers(row)]
    if row["suspect"]:
        details.append(f"most suspect: {', '.join(map(words.format_span, row['suspect']))}")
    for chunk in row["chunks"]:
        score = words.format_score(chunk["p_clone"], calibrated)
        details.append(f"{words.format_span(chunk)}  {_format_bar(chunk['p_clone'])} {score:>4}")
    headlines = [*_format_provenance(row), _format_verdict(row, calibrated)]
    return "\n".join([*(f"{name}: {line}" for line in headlines), *(f"  {line}" for line in details)])


class WindowFormatter:
    """Formats the windows of a live stream. Every window repeats the label and warnings so far; each is shown once."""

    def __init__(self) -> None:
        self._shown_notices: set[str] = set()

    def format_window(self, row: ResultData) -> str:
        """Return the line for one window, after any notice that is new."""
        notices = [*_format_provenance(row), *_format_warnings(row)]
        new_notices = [notice for notice in notices if notice not in self._shown_notices]
        self._shown_notices.update(notices)
        verdict = _format_verdict(row, row["calibrated"])
        parts = [f"{words.format_span(row)}  {_format_bar(row['p_clone'] or 0)} {verdict}", *_format_sides(row)]
        if row.get("running"):
            parts.append(f"so far: {_format_verdict(row['running'], row['calibrated'])}")
        return "\n".join([*new_notices, "; ".join(parts), *(f"  {line}" for line in _format_prior_and_match(row))])


def format_summary(summary: CheckSummary) -> str:
    """Return the counts of a run and its most suspect recordings."""
    counts = ", ".join(f"{summary.counts[key]:,} {_colorize(key)}" for key in VERDICT_COLORS if summary.counts[key])
    lines = [f"Checked {_format_count(summary.counts.total(), 'file', 'files')}: {counts}."]
    if summary.incomplete_count:
        count = _format_count(summary.incomplete_count, "file was", "files were")
        lines.append(f"{count} not analyzed in full; see `warnings` in the results.")
    if summary.most_suspect:
        lines.append("Most suspect:")
    for row in summary.most_suspect:
        sentences = [*_format_provenance(row), _format_verdict(row, row["calibrated"]), *_format_prior_and_match(row)]
        lines.append(f"  {escape_control_characters(row['path'])}: {' '.join(sentences)}")
    return "\n".join(lines)


def format_voice_groups(summary: CheckSummary) -> Iterator[str]:
    """Yield a line for each voice that several recordings share, the largest group first."""
    groups = [(group, paths) for group, paths in summary.voice_groups.items() if len(paths) > 1]
    for group, paths in sorted(groups, key=lambda item: -len(item[1])):
        yield f"Voice group {group}, {len(paths):,} recordings: {_format_examples(paths, 10)}"
    if not groups:
        yield "No two recordings sound like one voice."


def format_skipped_files(summary: CheckSummary) -> Iterator[str]:
    """Yield a line for each type of file that was skipped."""
    for paths, singular, plural in (
        (summary.not_audio, "file that is not audio", "files that are not audio"),
        (summary.hidden, "hidden file or directory", "hidden files or directories"),
    ):
        if paths:
            yield f"Left out {_format_count(len(paths), singular, plural)}: {_format_examples(paths, MAX_EXAMPLES)}"


def _format_verdict(result: ResultData, calibrated: bool) -> str:
    score = "" if result["p_clone"] is None else f", {words.describe_score(result['p_clone'], calibrated)}"
    return f"{_colorize(result['verdict'])}{score} ({words.describe_verdict(result)})"


def _format_provenance(row: ResultData) -> Iterator[str]:
    if row["provenance"]:
        yield typer.style(escape_control_characters(words.describe_provenance(row["provenance"])), bold=True)


def _format_warnings(row: ResultData) -> Iterator[str]:
    for warning in row["warnings"]:
        yield f"{typer.style('warning', fg='yellow')}: {escape_control_characters(warning['message'])}"


def _format_prior_and_match(row: ResultData) -> Iterator[str]:
    if sentence := words.describe_prior(row):
        yield sentence
    if row["reference_match"]:
        yield words.describe_reference_match(row)


def _format_sides(row: ResultData) -> Iterator[str]:
    for side in row["sides"]:
        yield f"{words.get_side_name(side)}: {_format_verdict(side, row['calibrated'])}"


def _format_speakers(row: ResultData) -> Iterator[str]:
    if len(row["speakers"]) < 2:
        return
    for speaker in row["speakers"]:
        side_name = words.get_side_name(speaker)
        name = words.get_speaker_name(speaker) + (f" ({side_name})" if side_name else "")
        match = f"; {words.describe_match_verdict(speaker['reference_match'])}" if speaker["reference_match"] else ""
        yield f"{name}: {_format_verdict(speaker, row['calibrated'])}{match}"
        turns = _format_examples([words.format_span(turn) for turn in speaker["turns"]], MAX_EXAMPLES)
        yield f"  {words.format_duration(speaker['speech_seconds'])} of speech: {turns}"


def _format_examples(items: Sequence[str], max_count: int) -> str:
    remainder = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + remainder


def _format_count(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def _format_bar(fraction: float) -> str:
    return f"[{'#' * round(fraction * BAR_WIDTH):.<{BAR_WIDTH}}]"


def _colorize(verdict: str) -> str:
    return typer.style(verdict, fg=VERDICT_COLORS[verdict], bold=True)
