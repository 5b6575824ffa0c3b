"""The HTML report with each model's most confident errors, and the headline tables in LaTeX."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from scipy.special import expit

from audio_airealnet import SAMPLE_RATE_HZ, AudioError, open_audio
from real_or_clone.augmentation.conditions import NO_CONDITION
from real_or_clone.clips import Clips
from real_or_clone.evaluation.scoring import ModelRun
from real_or_clone.records import EvaluationRecord
from real_or_clone.reporting import evaluation_tables as tables
from real_or_clone.reporting.charts import ClassScores, build_charts
from real_or_clone.reporting.pages import write_page

REPORT_FILE = "report.html"
LATEX_FILE = "table.tex"
EXCERPT_DIRECTORY = "report_audio"
MAX_EXAMPLE_COUNT = 10
MAX_EXCERPT_S = 30


class Misclassification(NamedTuple):
    """A clip on the wrong side of p_clone = 0.5."""

    row: int
    clip_id: str
    description: str
    p_clone: float
    verdict: str


class MisclassificationGroup(NamedTuple):
    """One model's errors on one class."""

    title: str
    total: int
    examples: list[Misclassification]


def write_report(
    directory: Path, record: EvaluationRecord, clips: Clips, runs: Sequence[ModelRun], embed_audio: bool
) -> None:
    """Write `report.html`, its audio excerpts and `table.tex`.

    Args:
        directory: The output directory.
        record: The content of `evaluation.json`.
        clips: The clips of the headline.
        runs: Each model's results on them.
        embed_audio: Whether the excerpts go into the page, instead of beside it.
    """
    headlines = tables.build_headline_tables(record)
    breakdowns = tables.build_breakdown_tables(record)
    groups = [group for run in runs for group in _find_misclassifications(clips, run, show_model=len(runs) > 1)]
    paths = {example.row: clips.rows["path"][example.row] for group in groups for example in group.examples}
    class_scores = {}
    for run in runs:
        scored = run.get_scored_clips(clips)
        class_scores[run.system.name] = ClassScores(scored.scores[scored.is_real], scored.scores[scored.is_clone])
    write_page(
        directory / REPORT_FILE,
        __package__,
        record=record,
        data_summary=tables.format_data_summary(record["data"]),
        headlines=headlines,
        channels=breakdowns.pop("channel", None),
        extra_tables=tables.build_optional_tables(record),
        error_groups=groups,
        audio_urls=_write_excerpts(directory / EXCERPT_DIRECTORY, paths, embed_audio),
        embed_audio=embed_audio,
        max_excerpt_s=MAX_EXCERPT_S,
        charts=build_charts(class_scores),
        breakdowns=list(breakdowns.values()),
        unscored=tables.build_unscored_table(record),
    )
    latex = "\n".join(table.format_latex() for table in headlines)
    (directory / LATEX_FILE).write_text(latex, "utf-8", "backslashreplace")


def _find_misclassifications(clips: Clips, run: ModelRun, show_model: bool) -> list[MisclassificationGroup]:
    def describe_clip(index: int) -> Misclassification:
        row = clips.rows.iloc[index]
        result = run.results[NO_CONDITION].iloc[index]
        dataset = clips.names[clips.dataset_indices[index]] if len(clips.names) > 1 else ""
        description = ", ".join(dict.fromkeys(filter(None, (dataset, row["source"], row["generator"], row["lang"]))))
        return Misclassification(index, row["id"], description, float(expit(result["log_odds"])), result["verdict"])

    scored_clips = run.get_scored_clips(clips)
    masks = {
        "Real clips taken for clones": scored_clips.is_real & (scored_clips.scores < 0),
        "Clones taken for real": scored_clips.is_clone & (scored_clips.scores > 0),
    }
    groups = []
    for kind, mask in masks.items():
        if len(indices := np.flatnonzero(mask)):
            order = np.argsort(-np.abs(scored_clips.scores[indices]), kind="stable")[:MAX_EXAMPLE_COUNT]
            title = f"{run.system.name}: {kind.lower()}" if show_model else kind
            groups.append(
                MisclassificationGroup(title, len(indices), list(map(describe_clip, indices[order].tolist())))
            )
    return groups


def _write_excerpts(directory: Path, paths: dict[int, str], embed_audio: bool) -> dict[int, str]:
    """Return a URL for each row whose audio is readable.

    A link to the source file would not play in every format, and would reveal the directories on the way to it.
    """
    for stale_path in directory.glob("row-*.mp3"):
        stale_path.unlink()
    urls = {}
    for row, path in paths.items():
        try:
            mp3 = _encode_excerpt(path)
        except AudioError:  # A score file can cover a clip whose audio is absent.
            continue
        if embed_audio:
            urls[row] = f"data:audio/mpeg;base64,{base64.b64encode(mp3).decode()}"
        else:
            urls[row] = f"{directory.name}/row-{row}.mp3"
            directory.mkdir(exist_ok=True)
            (directory.parent / urls[row]).write_bytes(mp3)
    return urls


def _encode_excerpt(path: str) -> bytes:
    stream = open_audio(path)
    blocks = []
    for block in stream:
        blocks.append(block)
        if stream.seconds >= MAX_EXCERPT_S:
            break
    mp3 = io.BytesIO()
    soundfile.write(mp3, np.concatenate(blocks)[: MAX_EXCERPT_S * SAMPLE_RATE_HZ], SAMPLE_RATE_HZ, format="MP3")
    return mp3.getvalue()
