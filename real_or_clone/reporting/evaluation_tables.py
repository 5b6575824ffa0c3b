"""An evaluation record of any release as text tables, for the terminal, the report, the model card and LaTeX."""

from collections.abc import Sequence
from dataclasses import replace

from real_or_clone.intervals import MIN_CLIP_COUNT
from real_or_clone.records import (
    BootstrapSummary,
    DataSummary,
    EvaluationRecord,
    GroupRow,
    MetricName,
    MetricRow,
    ModelEvaluation,
    SpanMetrics,
)
from real_or_clone.reporting.pages import MISSING, TextTable

HEADINGS: dict[MetricName, str] = {
    "eer": "EER %",
    "eer_unseen": "EER %, unseen generators",
    "min_dcf": "minDCF",
    "act_dcf": "actDCF",
    "cllr": "Cllr",
    "false_alarm_rate": "false alarms %",
    "miss_rate": "misses %",
    "real_called_clone": "real called clone %",
    "clone_called_real": "clones called real %",
    "uncertain": "uncertain %",
    "a_dcf": "a-DCF",
    "t_dcf": "t-DCF",
    "t_eer": "t-EER %",
}
GROUP_METRICS: tuple[MetricName, ...] = (
    "eer", "eer_unseen", "false_alarm_rate", "miss_rate", "real_called_clone", "clone_called_real", "uncertain",
)  # fmt: skip
# A group is ranked by the first of these that it has.
PRIMARY_METRICS: dict[MetricName, str] = {"eer": "EER", "false_alarm_rate": "false alarms", "miss_rate": "misses"}
PAIRED_DIFFERENCE = "eer_minus_first"
BREAKDOWN_TITLES = {
    "real_source": "real source",
    "seen_or_unseen": "seen or unseen",
    "lang": "language",
    "trained_on": "training",
}
BREAKDOWN_NOTES = {
    "real_source": "EER is that source's real clips against all clones.",
    "generator": "EER is all real clips against that generator's clones.",
    "seen_or_unseen": "EER is all real clips against those clones.",
    "channel": "Every clip, real or clone, was passed through the channel before scoring. "
    "The first row has the unprocessed clips.",
    "trained_on": "The model was trained on these clips, so these metrics are optimistic. No other table counts them.",
}
CLIP_COUNTS = {"scored": "clips scored", "no_speech": "no speech (scored 0)", "unreadable": "unreadable (left out)"}
ERROR_COUNTS: dict[MetricName, str] = {"false_alarm_rate": "false alarms, clips", "miss_rate": "misses, clips"}
CLUSTER_NOUNS = {"origin": "origin", "speaker": "speaker", "clip": "single clip"}
MIN_RELIABLE_CLUSTER_COUNT = 20
FEW_CLIPS_MARK = "*"
SINGLE_CLUSTER_MARK = "\N{DAGGER}"
SINGLE_ORIGIN_MARK = "\N{DOUBLE DAGGER}"
FOOTNOTES = {
    FEW_CLIPS_MARK: f"Under {MIN_CLIP_COUNT} clips of a class.",
    SINGLE_CLUSTER_MARK: "All clips of a class share one speaker, and count as one observation.",
    SINGLE_ORIGIN_MARK: "All clips of a class share one origin. The interval holds for that origin alone, and assumes "
    "that its speakers, or clips with no speaker id, are independent.",
}


def get_pooled_row(model: ModelEvaluation) -> MetricRow:
    """Return a model's headline metrics, with those of track 2 and the intervals."""
    return {**model["metrics"], **model.get("track2", {}), "intervals": model["intervals"]}


def format_data_summary(data: DataSummary) -> str:
    """Describe a record's `data` in one line."""
    return f"{data['name']}, {data['split']} clips: {data['real']:,} real and {data['clone']:,} clones"


def build_headline_tables(record: EvaluationRecord) -> list[TextTable]:
    """Return the cross-corpus table if there are several datasets, and then the pooled metrics."""
    return [
        *([_build_dataset_table(record)] if "datasets" in record["models"][0] else []),
        build_headline_table(record),
    ]


def build_headline_table(record: EvaluationRecord) -> TextTable:
    """Return a row for each metric that the data allows, and a column for each model."""
    models = record["models"]
    estimates = list(map(get_pooled_row, models))
    rows = []
    for name, heading in HEADINGS.items():
        if any(estimate.get(name) is not None for estimate in estimates):
            rows.append([heading, *(_format_cell(estimate, name) for estimate in estimates)])
            if name == "eer" and len(models) > 1:
                rows.append(["EER % minus the first model's", *_format_differences(estimates)])
    for name, heading in ERROR_COUNTS.items():
        if any(counts := [model.get("counts", {}).get(name) for model in models]):
            rows.append([heading, *map(_format_counts, counts)])
    rows += [[heading, *(f"{model['clips'][name]:,}" for model in models)] for name, heading in CLIP_COUNTS.items()]
    if trained_on := record["data"].get("trained_on"):
        rows.append(["trained on (left out)", *[f"{trained_on:,}"] * len(models)])
    note = "False alarms (real taken for clone) and misses are at p_clone = 0.5. "
    note += _describe_intervals(record["bootstrap"])
    if any(ends == [0, 0] for model in models for name, ends in model["intervals"].items() if name in HEADINGS):
        note += " [0, 0] means that no such error was seen, not that none can happen."
    title = ("Pooled: " if "datasets" in models[0] else "") + format_data_summary(record["data"])
    return TextTable(title, ["", *(model["name"] for model in models)], rows, note)


def _build_dataset_table(record: EvaluationRecord) -> TextTable:
    """Return a row for each dataset, their average and the pooled clips, and a column for each model."""
    models = record["models"]

    def build_rows(
        title: str, estimates: Sequence[MetricRow], counts: GroupRow | DataSummary | None
    ) -> list[list[str]]:
        names = [name for name in PRIMARY_METRICS if any(row.get(name) is not None for row in estimates)]
        name: MetricName = names[0] if names else "eer"
        clip_counts = [f"{counts['real']:,}", f"{counts['clone']:,}"] if counts else ["", ""]
        rows = [[title, HEADINGS[name], *clip_counts, *(_format_cell(estimate, name) for estimate in estimates)]]
        if name == "eer" and len(models) > 1:
            rows.append(["", "minus the first's", "", "", *_format_differences(estimates)])
        return rows

    rows = []
    for estimates in zip(*(model["datasets"] for model in models), strict=True):
        rows += build_rows(_format_group_name(estimates[0]), estimates, estimates[0])
    rows += build_rows("average", [model["average"] for model in models], None)
    rows += build_rows("pooled", list(map(get_pooled_row, models)), record["data"])
    notes = [
        "The average gives equal weight to the datasets that have its metric; a dataset of one class has no EER.",
        f"Pooled is all clips under one threshold. In brackets: {record['bootstrap']['confidence']:.0%} intervals.",
        *_list_footnotes(models[0]["datasets"]),
    ]
    names = [row["group"] for row in models[0]["datasets"] if row.get("resampled") == "clips"]
    if names and len(models) > 1:
        notes.append(f"With too few speakers to resample, differences assume independent clips in {', '.join(names)}.")
    header = ["dataset", "metric", "real", "clone", *(model["name"] for model in models)]
    return TextTable("Across datasets", header, rows, " ".join(notes), text_columns=2)


def build_breakdown_tables(record: EvaluationRecord, brief: bool = False) -> dict[str, TextTable]:
    """Return each breakdown by its name, with a line for each group and model. `brief` tables fit a terminal."""
    models = record["models"]
    summaries = {name: channel["summary"] for name, channel in record.get("channels", {}).items()}
    tables = {}
    if "datasets" in models[0] and not brief:
        rows_by_model = {model["name"]: model["datasets"] for model in models}
        tables["dataset given"] = _build_breakdown_table("dataset", rows_by_model, brief, {})
    for name in dict.fromkeys(name for model in models for name in model["breakdowns"]):
        rows_by_model = {model["name"]: model["breakdowns"].get(name, []) for model in models}
        tables[name] = _build_breakdown_table(name, rows_by_model, brief, summaries if name == "channel" else {})
    if count := record["data"].get("channel_clips"):
        note = f"All rows use one sample of {count:,} clips, balanced over the classes and their origins or speakers."
        tables["channel"] = replace(tables["channel"], note=f"{note} {tables['channel'].note}")
    return tables


def build_optional_tables(record: EvaluationRecord) -> list[TextTable]:
    """Return the tables of span localization and of speaker similarity, each only if the record has its metrics."""
    tables = []
    if columns := {model["name"]: _format_spans(model["spans"]) for model in record["models"] if "spans" in model}:
        rows = [[title, *(cells[title] for cells in columns.values())] for title in next(iter(columns.values()))]
        note = "A fake span is found if suspect spans cover at least half of it. Edges count only where it was found."
        tables.append(TextTable("Localization of fake spans", ["", *columns], rows, note))
    if record.get("speaker_similarity"):
        rows = []
        for row in record["speaker_similarity"]:
            similarity = _format_value(row["mean"], row["interval"] or (), is_rate=False)
            rows.append([row["generator"], row["lang"], f"{row['clips']:,}", similarity])
        note = f"The mean cosine between a clip and its prompt, by {record['verifier']['name']}. Higher is more alike."
        tables.append(TextTable("Speaker similarity", ["generator", "language", "clips", "similarity"], rows, note, 2))
    return tables


def build_unscored_table(record: EvaluationRecord) -> TextTable:
    """Return the clips that were unreadable or had no speech."""
    rows = [
        [clip["id"], model["name"], clip["channel"], clip["status"].replace("_", " "), clip["reason"]]
        for model in record["models"]
        for clip in model["unscored"]
    ]
    return TextTable("Clips without a score", ["clip", "model", "channel", "status", "reason"], rows, text_columns=5)


def _format_spans(spans: SpanMetrics) -> dict[str, str]:
    edge_error_s = spans["median_edge_error_s"]
    return {
        "fake spans found": _format_counts(spans["counts"]["found"]),
        "fake spans found %": _format_value(spans["found"], spans["intervals"].get("found", ()), is_rate=True),
        "fake time that is suspect %": _format_value(spans["recall"], is_rate=True),
        "suspect time that is fake %": _format_value(spans["precision"], is_rate=True),
        "median error of an edge, s": MISSING if edge_error_s is None else f"{edge_error_s:.2f}",
        "real clips with a suspect span": _format_counts(spans["counts"]["real_with_suspect"]),
    }


def _describe_intervals(bootstrap: BootstrapSummary) -> str:
    prefix = f"In brackets: {bootstrap['confidence']:.0%} intervals"
    counts = bootstrap.get("cluster_counts")
    if counts is None:  # Records of version 0.2.0 and earlier have only the total.
        return f"{prefix} over {bootstrap['clusters']:,} {'clusters' if bootstrap['clustered_by'] else 'clips'}."
    text = f"{prefix} (Wilson score for rates and EERs, bootstrap for costs and differences)."
    if not bootstrap["clustered_by"]:
        return f"{text} The data names no speakers, so all {bootstrap['clusters']:,} clips are assumed independent."
    units = [f"{count:,} {CLUSTER_NOUNS[kind]}{'s' * (count != 1)}" for kind, count in counts.items()]
    text += f" Assumed independent: {' and '.join(units)}{' with no speaker id' * ('clip' in counts)}."
    if bootstrap["resampled"] == "clips":
        text += " That is too few to resample, so the bootstrap assumes independent clips."
    elif bootstrap["clusters"] < MIN_RELIABLE_CLUSTER_COUNT:
        text += " With so few, the intervals of rare errors are likely too narrow."
    return text


def _format_value(value: float | None, interval: Sequence[float] = (), *, is_rate: bool) -> str:
    """Return `value [low, high]`, with rates in percent."""
    if value is None:
        return MISSING
    text, *ends = (f"{100 * number:.2f}" if is_rate else f"{number:.3f}" for number in (value, *interval))
    return f"{text} [{', '.join(ends)}]" if ends else text


def _format_cell(row: MetricRow, name: MetricName, with_interval: bool = True) -> str:
    interval = row.get("intervals", {}).get(name, ()) if with_interval else ()
    return _format_value(row.get(name), interval, is_rate="%" in HEADINGS[name])


def _format_counts(counts: Sequence[int] | None) -> str:
    return "{:,} of {:,}".format(*counts) if counts and counts[1] else MISSING


def _format_differences(estimates: Sequence[MetricRow]) -> list[str]:
    """Format each model's EER minus the first model's."""
    first, *others = estimates
    cells = [MISSING]
    for row in others:
        difference = None if row["eer"] is None or first["eer"] is None else row["eer"] - first["eer"]
        cells.append(_format_value(difference, row["intervals"].get(PAIRED_DIFFERENCE, ()), is_rate=True))
    return cells


def _get_footnote_mark(row: GroupRow) -> str:
    if row.get("few_clips"):
        return FEW_CLIPS_MARK
    if row.get("clusters") == 1:
        return SINGLE_CLUSTER_MARK
    return SINGLE_ORIGIN_MARK if row.get("single_origin") else ""


def _format_group_name(row: GroupRow) -> str:
    return f"{row['group']} {mark}" if (mark := _get_footnote_mark(row)) else row["group"]


def _list_footnotes(rows: Sequence[GroupRow]) -> list[str]:
    marks = set(map(_get_footnote_mark, rows))
    return [f"{mark} {text}" for mark, text in FOOTNOTES.items() if mark in marks]


def _rank_group(row: GroupRow) -> tuple[int, float, float]:
    """Return an ascending sort key: groups by their primary metric, and then by its value, highest first."""
    errors = [(index, -value) for index, name in enumerate(PRIMARY_METRICS) if (value := row.get(name)) is not None]
    index, error = errors[0] if errors else (len(PRIMARY_METRICS), 0)
    return index, error, min((error for _, error in errors), default=0)


def _build_breakdown_table(
    name: str, rows_by_model: dict[str, list[GroupRow]], brief: bool, summaries: dict[str, str]
) -> TextTable:
    rows_by_group: dict[str, dict[str, GroupRow]] = {}
    for model_name, model_rows in rows_by_model.items():
        for row in model_rows:
            rows_by_group.setdefault(row["group"], {})[model_name] = row
    first_rows = [next(iter(group.values())) for group in rows_by_group.values()]
    # The unprocessed clips stay above the channels, as their baseline.
    pinned_count = int(name == "channel")
    first_rows[pinned_count:] = sorted(first_rows[pinned_count:], key=_rank_group)
    rows = [row for model_rows in rows_by_model.values() for row in model_rows]
    counts = [count for count in ("real", "clone", "unscored") if any(row.get(count) for row in rows)]
    metrics = [metric for metric in GROUP_METRICS if any(row.get(metric) is not None for row in rows)]
    if brief:
        has_verdicts = all(row["uncertain"] is not None for row in rows)
        omitted_metrics = {"eer_unseen", *(ERROR_COUNTS if has_verdicts else ())}
        metrics = [metric for metric in metrics if metric not in omitted_metrics]
    title = BREAKDOWN_TITLES.get(name, name)
    text_headings = {"group": title}
    if any(summaries.values()) and not brief:
        text_headings["sounds"] = "sounds"
    if len(rows_by_model) > 1:
        text_headings["model"] = "model"
    if any(row.get("unseen") is not None for row in rows):
        text_headings["unseen"] = "in training"
    lines = []
    for first_row in first_rows:
        for model_name, row in rows_by_group[first_row["group"]].items():
            texts = {
                "group": _format_group_name(row) if row is first_row else "",
                "sounds": summaries.get(row["group"], "") if row is first_row else "",
                "model": model_name,
                "unseen": {True: "unseen", False: "seen", None: MISSING}[row.get("unseen")],
            }
            cells = [f"{row.get(count):,}" for count in counts]
            cells += [_format_cell(row, metric, not brief or metric == metrics[0]) for metric in metrics]
            lines.append([*(texts[key] for key in text_headings), *cells])
    notes = [BREAKDOWN_NOTES.get(name, "")]
    if len(first_rows) > pinned_count + 1:
        subject = "The others" if pinned_count else "Rows"
        notes.append(_describe_order(first_rows[pinned_count:], subject, len(rows_by_model)))
    if brief:
        for summary in dict.fromkeys(filter(None, summaries.values())):
            notes.append(f"{', '.join(channel for channel in summaries if summaries[channel] == summary)}: {summary}.")
    notes += _list_footnotes(first_rows)
    header = [*text_headings.values(), *counts, *(HEADINGS[metric] for metric in metrics)]
    return TextTable(f"By {title}", header, lines, " ".join(filter(None, notes)), len(text_headings))


def _describe_order(rows: list[GroupRow], subject: str, model_count: int) -> str:
    indices = {_rank_group(row)[0] for row in rows}
    keys = [label for index, label in enumerate(PRIMARY_METRICS.values()) if index in indices]
    owner = "the first model's " if model_count > 1 else ""
    return f"{subject} are sorted by {owner}{', or else '.join(keys)}, highest first." if keys else ""
