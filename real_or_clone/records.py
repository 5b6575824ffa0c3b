"""The file names, format version and schemas of the JSON records that we write.

A key may be added to a record within a format version, so readers treat a `NotRequired` key as optional.
"""

from pathlib import Path
from typing import Any, Final, Literal, NotRequired, TypedDict

from real_or_clone.utils.files import compute_file_sha256, read_json

FORMAT_VERSION = 1

CONFIG_FILE = "config.json"
ENCODER_FILE = "encoder.json"
TRAINING_FILE = "training.json"
CALIBRATION_FILE = "calibration.json"
EVALUATION_FILE = "evaluation.json"
EVALUATION_PATTERN = "evaluation*.json"
AUDIT_FILE = "audit.json"

# The keys under which records list the hashes of the clips that a model was fitted on.
TRAINED_ON: Final = "clip_sha256"
CALIBRATED_ON: Final = "calibration_sha256"
CLIP_HASH_DIGITS = 16
# The name of the group of clips whose value in a column is empty.
UNKNOWN_GROUP = "(unknown)"

type MetricName = Literal[
    "eer", "eer_unseen", "min_dcf", "act_dcf", "cllr", "false_alarm_rate", "miss_rate",
    "real_called_clone", "clone_called_real", "uncertain", "a_dcf", "t_dcf", "t_eer",
]  # fmt: skip
type Intervals = dict[str, list[float]]
"""`[low, high]` by the name of a metric."""


class Record(TypedDict):
    """The key that every record has."""

    format_version: int


class TrainingData(TypedDict):
    """The `data` of a `TrainingRecord`."""

    clips: dict[str, dict[str, int]]
    hours: float | None
    sources: dict[str, int]
    generators: list[str]
    languages: dict[str, int]
    licences: dict[str, int]
    notes: list[str]
    clip_sha256: list[str]
    calibration_sha256: NotRequired[list[str]]


class TrainingRecord(Record):
    """`training.json`: the data, settings and validation results of a training run."""

    run: str
    settings: dict[str, Any]
    started_from: NotRequired[str | None]
    data: TrainingData
    history: list[dict[str, float]]
    validation: dict[str, Any] | None


class CalibrationRecord(Record):
    """`calibration.json`: the data and target error rates of `calibrate`."""

    data: str
    clips: dict[str, int]
    false_alarm_rate: float
    miss_rate: float | None
    probabilities: bool
    calibration_sha256: NotRequired[list[str]]


class DataSummary(TypedDict):
    """The `data` of an evaluation or audit."""

    name: str
    split: str
    clips: int
    real: int
    clone: int
    notes: list[str]
    trained_on: NotRequired[int]
    channel_clips: NotRequired[int]


class ConditionSummary(TypedDict):
    """The sounds that a condition adds."""

    sounds: dict[str, str]
    snr_db: float | None
    summary: str


class Track2Metrics(TypedDict, total=False):
    """The metrics of ASVspoof 5's track 2, and the number of trials of each class."""

    trials: dict[str, int]
    a_dcf: float
    t_dcf: float
    t_eer: float


class Metrics(TypedDict):
    """The metrics of a set of clips, with None where the clips cannot give one."""

    eer: float | None
    eer_unseen: float | None
    min_dcf: float | None
    act_dcf: float | None
    cllr: float | None
    false_alarm_rate: float | None
    miss_rate: float | None
    real_called_clone: float | None
    clone_called_real: float | None
    uncertain: float | None


class MetricRow(Metrics, Track2Metrics):
    """Metrics with their intervals."""

    intervals: NotRequired[Intervals]


class GroupRow(MetricRow):
    """A row of a breakdown, or of the table of datasets."""

    group: str
    real: int
    clone: int
    unscored: int
    few_clips: NotRequired[bool]
    clusters: NotRequired[int]
    single_origin: NotRequired[bool]
    unseen: NotRequired[bool | None]
    resampled: NotRequired[str]


class AverageRow(MetricRow):
    """The mean over datasets, with the number of datasets that have each metric."""

    datasets: dict[str, int]


class SpanMetrics(TypedDict):
    """How well suspect spans localize the fake spans of partly fake clips."""

    clips: int
    found: float | None
    real_with_suspect: float | None
    recall: float | None
    precision: float | None
    median_edge_error_s: float | None
    counts: dict[str, list[int]]
    intervals: Intervals


class ModelEvaluation(TypedDict):
    """One entry of an evaluation's `models`."""

    name: str
    fingerprint: str
    precision: str
    verdict_bounds: dict[str, float] | None
    unseen_by: str | None
    clips: dict[str, int]
    trained_on: NotRequired[int | None]
    warnings: list[str]
    metrics: Metrics
    intervals: Intervals
    counts: NotRequired[dict[str, list[int]]]
    breakdowns: dict[str, list[GroupRow]]
    unscored: NotRequired[list[dict[str, str]]]
    """Absent from a published record, since it names clips."""
    datasets: NotRequired[list[GroupRow]]
    average: NotRequired[AverageRow]
    spans: NotRequired[SpanMetrics]
    track2: NotRequired[Track2Metrics]


class BootstrapSummary(TypedDict):
    """The resamples and clusters behind an evaluation's intervals."""

    resamples: int
    confidence: float
    clustered_by: list[str]
    clusters: int
    cluster_counts: NotRequired[dict[str, int]]
    resampled: NotRequired[str]


class SimilarityRow(TypedDict):
    """The mean cosine between one generator's clips and their prompts."""

    generator: str
    lang: str
    clips: int
    mean: float
    interval: list[float] | None


class EvaluationRecord(Record):
    """`evaluation.json`: the metrics of one or more models on one split. docs/evaluation.md describes its keys."""

    data: DataSummary
    bootstrap: BootstrapSummary
    models: list[ModelEvaluation]
    channels: NotRequired[dict[str, ConditionSummary]]
    verifier: NotRequired[dict[str, str]]
    speaker_similarity: NotRequired[list[SimilarityRow]]


def read_record(path: Path) -> Any:
    """Read a record of any release.

    Args:
        path: The JSON file.

    Returns:
        The record. The caller annotates it with the schema that it expects.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If it is not JSON, or its `format_version` is not `FORMAT_VERSION`.
    """
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    record = read_json(path)
    if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{path.name} is not a record of format_version {FORMAT_VERSION}")
    return record


def compute_clip_hash(path: str) -> str:
    """Return the hash by which records identify a clip under any name, or "" if the file cannot be read."""
    try:
        return compute_file_sha256(path)[:CLIP_HASH_DIGITS]
    except OSError:
        return ""
