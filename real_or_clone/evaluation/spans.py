"""Partly fake clips: the fake spans that a manifest lists, and how well a model's suspect spans localize them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from builders.schema import REAL
from real_or_clone.clips import get_text_column
from real_or_clone.evaluation.estimates import ScoredClips
from real_or_clone.intervals import compute_rate_interval
from real_or_clone.models import Span
from real_or_clone.records import SpanMetrics

SPANS_COLUMN = "fake_spans"
_TIME = r"((?:\d+:){0,2}(?:\d+(?:[.,]\d*)?|\.\d+))\s*s?"
SPAN_PATTERN = re.compile(rf"{_TIME}\s*(?:[-\N{{EN DASH}}\N{{EM DASH}}]|to)\s*{_TIME}")
SPAN_SEPARATOR = re.compile(r"[;|\n]|,\s+")
MIN_OVERLAP_FRACTION = 0.5

type FakeSpans = dict[int, list[Span]]


def read_fake_spans(rows: pd.DataFrame) -> FakeSpans:
    """Parse the `fake_spans` column.

    Args:
        rows: The manifest rows.

    Returns:
        The sorted, merged spans in seconds, by row index, for the rows that have any.

    Raises:
        ValueError: If a cell is malformed, or a real clip has spans.
    """
    if SPANS_COLUMN not in rows:
        return {}
    cells = get_text_column(rows, SPANS_COLUMN).str.strip()
    fake_spans = {}
    for row in np.flatnonzero(~cells.isin(["", "-"])).tolist():
        path = rows["path"][row]
        matches = [SPAN_PATTERN.fullmatch(part.strip()) for part in SPAN_SEPARATOR.split(cells[row]) if part.strip()]
        spans = [(_parse_seconds(match[1]), _parse_seconds(match[2])) for match in matches if match]
        if not spans or len(spans) < len(matches) or any(end <= start for start, end in spans):
            raise ValueError(
                f"{path}: {SPANS_COLUMN} is {cells[row][:200]!r}; write spans in seconds, such as 1.5-3.2; 7-9"
            )
        if rows["label"][row] == REAL:
            raise ValueError(f"{path} has {SPANS_COLUMN} but is labelled real; a partly fake clip is a clone")
        fake_spans[row] = _merge_overlaps(spans)
    return fake_spans


def compute_span_metrics(fake_spans: Sequence[list[Span]], clips: ScoredClips, results: pd.DataFrame) -> SpanMetrics:
    """Measure localization on the clones that have fake spans, and on the real clips, where any suspect span is wrong.

    Args:
        fake_spans: The ground truth of each clip.
        clips: The labels and clusters of the clips.
        results: A `Score` for each clip.

    Returns:
        The `spans` entry of a model in `evaluation.json`.
    """
    real_suspects = [_merge_overlaps(spans) for spans in results["suspect"][clips.is_real]]
    suspect_s = sum(map(_sum_durations, real_suspects))
    fake_s = 0.0
    overlap_s = 0.0
    is_found: list[bool] = []
    span_rows: list[int] = []
    edge_errors_s: list[float] = []
    for row in np.flatnonzero(clips.is_clone & list(map(bool, fake_spans))).tolist():
        suspects = _merge_overlaps(results["suspect"][row])
        duration_s = results["seconds"][row]
        suspect_s += _sum_durations(suspects)
        for start, listed_end in fake_spans[row]:
            end = min(listed_end, duration_s) if start < duration_s else listed_end
            overlapping = [(first, last) for first, last in suspects if first < end and last > start]
            covered_s = _sum_durations((max(start, first), min(end, last)) for first, last in overlapping)
            fake_s += end - start
            overlap_s += covered_s
            span_rows.append(row)
            is_found.append(covered_s >= MIN_OVERLAP_FRACTION * (end - start))
            if is_found[-1]:
                edge_errors_s += [abs(overlapping[0][0] - start), abs(overlapping[-1][1] - end)]
    has_suspect = list(map(bool, real_suspects))
    rates = {
        "found": (np.array(is_found, bool), clips.clusters[span_rows]),
        "real_with_suspect": (np.array(has_suspect, bool), clips.clusters[clips.is_real]),
    }
    return {
        "clips": len(set(span_rows)),
        "found": float(np.mean(is_found)) if is_found else None,
        "real_with_suspect": float(np.mean(has_suspect)) if has_suspect else None,
        "recall": float(overlap_s / fake_s) if fake_s else None,
        "precision": float(overlap_s / suspect_s) if suspect_s else None,
        "median_edge_error_s": float(np.median(edge_errors_s)) if edge_errors_s else None,
        "counts": {name: [int(events.sum()), len(events)] for name, (events, _) in rates.items()},
        "intervals": {name: compute_rate_interval(*rate) for name, rate in rates.items() if len(rate[0])},
    }


def _parse_seconds(text: str) -> float:
    return sum(float(part) * 60**power for power, part in enumerate(reversed(text.replace(",", ".").split(":"))))


def _sum_durations(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def _merge_overlaps(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
