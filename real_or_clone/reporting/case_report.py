"""The case report: one recording's result, and the error rates that apply to it, as a self-contained HTML file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from audio_airealnet.reading import get_file_name
from real_or_clone import get_version
from real_or_clone.models import Detector
from real_or_clone.records import (
    EVALUATION_PATTERN,
    UNKNOWN_GROUP,
    DataSummary,
    EvaluationRecord,
    GroupRow,
    MetricName,
    MetricRow,
    ModelEvaluation,
    read_record,
)
from real_or_clone.reporting.finding import STYLE_FILE, render_finding
from real_or_clone.reporting.pages import render_page
from real_or_clone.reporting.words import ResultData, format_duration
from real_or_clone.utils.logging import logger

CLEAN_CONDITION = "none"
NOISY_CONDITION = "ambience"
TELEPHONE_CONDITION = "g711"
MAX_TELEPHONE_RATE_HZ = 8_000
# The conditions of `evaluate --channel` that a recording's codec and degradation can be matched to.
CONDITION_DESCRIPTIONS = {
    CLEAN_CONDITION: "with no added noise or compression",
    "opus16": "compressed like a voice note (Opus, 16 kbit/s)",
    "opus12": "compressed like an internet call (narrowband Opus, 12 kbit/s)",
    "aac32": "compressed like a small audio or video file (AAC, 32 kbit/s)",
    TELEPHONE_CONDITION: "sent through a landline codec (G.711)",
    "gsm": "sent through a mobile phone codec (GSM)",
    "amr": "sent through a mobile phone codec (AMR)",
    NOISY_CONDITION: "with background noise 12 dB below the voice",
}
# Patterns of FFmpeg's codec names. The first match counts.
CONDITIONS_BY_CODEC = {
    r"amr.?nb|g729|g723": "amr",
    r"gsm": "gsm",
    r"silk|speex": "opus12",
    r"opus|amr.?wb": "opus16",
}
LOSSY_CODECS = r"aac|mp[23]|vorbis|wma|ac3"
# The groups of the `length` breakdown, with their lower limits in seconds.
LENGTH_GROUPS = {"under 1.5 s": 0, "1.5 to 3 s": 1.5, "3 to 6 s": 3, "6 to 12 s": 6, "12 s or more": 12}
SHORT_SPEECH_S = 3
RATE_HEADINGS: dict[MetricName, str] = {
    "real_called_clone": "Human voices called AI",
    "clone_called_real": "AI voices called human",
    "uncertain": "Could not tell",
}


@dataclass(frozen=True)
class ErrorRates:
    """`rows` maps a description of test clips to their rates and `intervals`. `caveats` say what was not measured."""

    record: EvaluationRecord
    model: ModelEvaluation
    data_description: str
    rows: dict[str, MetricRow]
    caveats: list[str]


def render_case_report(
    result: ResultData,
    *,
    file_name: str,
    sha256: str,
    detector: Detector,
    aggregate: str | None = None,
    threshold: float | None = None,
    reference_names: Sequence[str] = (),
    speaker_samples: Mapping[int, str] | None = None,
) -> str:
    """Render a case report. Reports get mailed, so of every path or URL it shows only the last component.

    Args:
        result: The output of `Result.to_dict()`.
        file_name: The recording's name or path.
        sha256: The hash of the recording's file.
        detector: The detector that gave the result. Its `directory` is searched for evaluations.
        aggregate: The aggregation that the user chose, if any.
        threshold: The threshold that the user chose, if any.
        reference_names: The names or paths of the reference recordings.
        speaker_samples: Base64-encoded MP3 audio to embed, by speaker index.

    Returns:
        An HTML document without scripts or links.
    """
    settings = {"aggregate": aggregate, "threshold": threshold}
    evaluations = _read_evaluations(detector.directory, detector.fingerprint) if detector.directory else []
    finding = render_finding(
        result, reference_names=list(map(get_file_name, reference_names)), speaker_samples=speaker_samples
    )
    html = render_page(
        __package__,
        "case_report.html",
        file_name=get_file_name(file_name),
        sha256=sha256,
        date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        duration=format_duration(result["seconds"]),
        fingerprint=detector.fingerprint,
        version=get_version(),
        settings=[f"{name} {value}" for name, value in settings.items() if value is not None],
        finding=finding,
        style=STYLE_FILE.read_text("utf-8"),
        is_external=detector.directory is None,
        has_references=result["reference_match"] is not None,
        error_rates=[select_error_rates(result, record, model) for record, model in evaluations],
        rate_headings=RATE_HEADINGS,
    )
    # A file name that is not UTF-8 holds surrogates, which cannot be encoded.
    return html.encode(errors="backslashreplace").decode()


@cache
def _read_evaluations(directory: Path, fingerprint: str) -> list[tuple[EvaluationRecord, ModelEvaluation]]:
    """Return each record that evaluated these weights and this calibration, at any precision, with their entry."""
    digest = fingerprint.partition("-")[0]
    evaluations = []
    for path in sorted(directory.glob(EVALUATION_PATTERN)):
        try:
            record: EvaluationRecord = read_record(path)
        except (OSError, ValueError) as error:
            logger.warning(f"Case reports will give no error rates from {path.name}: {error}")
            continue
        models = [model for model in record.get("models", []) if model.get("fingerprint", "").startswith(f"{digest}-")]
        evaluations += [(record, model) for model in models[:1]]
    return evaluations


def select_error_rates(result: ResultData, record: EvaluationRecord, model: ModelEvaluation) -> ErrorRates:
    """Select the rows of an evaluation that are nearest to a recording in codec, noise and length.

    Args:
        result: The output of `Result.to_dict()`.
        record: The content of an `evaluation.json`.
        model: The detector's entry in the record's `models`.

    Returns:
        At least one row: that of the unmodified clips if no nearer condition was measured.
    """
    breakdowns = model.get("breakdowns", {})
    conditions: dict[str, MetricRow] = {row["group"]: row for row in breakdowns.get("channel", [])}
    conditions[CLEAN_CONDITION] = {**model["metrics"], "intervals": model["intervals"]}
    lengths = {row["group"]: row for row in breakdowns.get("length", []) if row["group"] in LENGTH_GROUPS}

    nearest_names = find_nearest_conditions(result)
    measured_names = [name for name in nearest_names if name in conditions] or [CLEAN_CONDITION]
    rows = {CONDITION_DESCRIPTIONS[name]: conditions[name] for name in measured_names}
    caveats = [
        f"This recording is more like clips {CONDITION_DESCRIPTIONS[name]}, which were not tested. Expect more errors."
        for name in nearest_names
        if name not in conditions
    ]
    if (sample_size := record["data"].get("channel_clips")) and measured_names != [CLEAN_CONDITION]:
        caveats.append(f"The rates for processed audio were measured on a sample of {sample_size:,} of the clips.")
    if result["poor_audio"] and NOISY_CONDITION in conditions:
        worst_rates = [max(row.get(name) or 0 for row in conditions.values()) for name in RATE_HEADINGS]
        caveats.append(
            "The detector can tell that this recording is degraded, but not how. In the hardest conditions that were "
            "tested, these three rates reached {:.1%}, {:.1%} and {:.1%}.".format(*worst_rates)
        )

    speech_s = result["speech_seconds"]
    length_group = [name for name, min_s in LENGTH_GROUPS.items() if speech_s >= min_s][-1]
    if length_group in lengths and speech_s < SHORT_SPEECH_S:
        description = f"as short as this speech ({length_group}), {CONDITION_DESCRIPTIONS[CLEAN_CONDITION]}"
        rows[description] = lengths[length_group]
    elif lengths and speech_s and length_group not in lengths:
        *shorter_groups, longest_group = (name for name in LENGTH_GROUPS if name in lengths)
        tested_groups = " or ".join(filter(None, [", ".join(shorter_groups), longest_group]))
        caveats.append(
            f"This recording has {format_duration(speech_s)} of speech, a length that was not tested. "
            f"The test clips lasted {tested_groups}."
        )
    return ErrorRates(record, model, _describe_data(record["data"], breakdowns), rows, caveats)


def find_nearest_conditions(result: ResultData) -> list[str]:
    """Return the names of the conditions nearest to a recording: a noisy one if it is degraded, and its codec's."""
    codec = result["codec"] or ""
    codec_condition = next((name for pattern, name in CONDITIONS_BY_CODEC.items() if re.search(pattern, codec)), None)
    if not codec_condition and 0 < (result["source_rate_hz"] or 0) <= MAX_TELEPHONE_RATE_HZ:
        codec_condition = TELEPHONE_CONDITION
    if not codec_condition and re.search(LOSSY_CODECS, codec):
        codec_condition = "aac32"
    names = [NOISY_CONDITION if result["poor_audio"] else None, codec_condition]
    return [name for name in names if name] or [CLEAN_CONDITION]


def _describe_data(data: DataSummary, breakdowns: dict[str, list[GroupRow]]) -> str:
    description = f"{data['real']:,} human and {data['clone']:,} AI clips"
    for breakdown, phrase in (("generator", "from {} voice generators"), ("lang", "in {} languages")):
        if (count := sum(row["group"] != UNKNOWN_GROUP for row in breakdowns.get(breakdown, []))) > 1:
            description += f" {phrase.format(count)}"
    return f"{description} (split: {data['split']})"
