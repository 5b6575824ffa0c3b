"""The schema of `audit.json`. docs/audit.md describes its keys."""

from typing import NotRequired, TypedDict

from real_or_clone.records import ConditionSummary, DataSummary, Record


class CrossingName(TypedDict):
    """A speaker or generator in several splits, with its clip count in each."""

    name: str
    train: int
    validation: int
    test: int


class SplitOverlap(TypedDict):
    """The speakers or generators of a dataset. `affected` counts the clips whose name is also in an earlier split."""

    clips_named: int
    names: int
    crossing: list[CrossingName]
    affected: dict[str, int]


class DuplicateGroup(TypedDict):
    """The clips that hold one recording."""

    clips: list[dict[str, str]]
    similarity: float
    crosses_splits: bool
    crosses_datasets: bool
    mixed_labels: bool


class Duplicates(TypedDict):
    """All groups of duplicates, and the count of each kind."""

    across_datasets: int
    within_splits: dict[str, int]
    crossing: int
    affected: dict[str, int]
    mixed_labels: int
    groups: list[DuplicateGroup]


class CueTest(TypedDict):
    """A cue's EER, and the EER at or below which it is flagged."""

    eer: float
    flag_below: float


class ValueCounts(TypedDict):
    """The clips of each class that have one value of a cue."""

    value: str
    real: int
    clone: int


class Cue(TypedDict):
    """How well one cue predicts the label. A test is None if a class has too few clips for it."""

    cue: str
    real: str
    clone: str
    unit: str
    clone_minus_real: float | None
    most_telling: ValueCounts | None
    held_out: CueTest | None
    train_to_test: CueTest | None
    flagged: bool
    explained_by: NotRequired[str]


class DatasetAudit(TypedDict):
    """The measurements of the data."""

    splits: dict[str, int]
    speakers: SplitOverlap
    generators: SplitOverlap
    duplicates: Duplicates
    cues: list[Cue]
    folds_by: list[str]
    unreadable: list[dict[str, str]]


class PerturbationResult(TypedDict):
    """How far one perturbation moves a model's scores."""

    change: str
    clips: int
    movement: float
    shift: float
    p_clone_change: float
    flipped: float
    eer: float | None
    flagged: bool


class VerdictChanges(TypedDict):
    """The wrong and undecided verdicts on one class, before and after a condition."""

    clips: int
    faults: list[str]
    wrong_before: int
    wrong_after: int
    undecided_before: int
    undecided_after: int
    flagged: bool


class ConditionResult(TypedDict):
    """How one condition changes a model's verdicts on each class."""

    condition: str
    channel: ConditionSummary
    classes: dict[str, VerdictChanges]
    flagged: bool


class ModelAudit(TypedDict):
    """The measurements of one model."""

    name: str
    fingerprint: str
    precision: str
    clips: int
    classes: dict[str, int]
    spread: float
    eer: float | None
    changes: list[PerturbationResult]
    conditions: list[ConditionResult]
    unreadable: list[dict[str, str]]


class Finding(TypedDict):
    """One fault, with its remedy in the message."""

    kind: str
    subject: str
    message: str


class Measurements(Record):
    """The part of `audit.json` from which the findings are derived."""

    data: DataSummary
    dataset: DatasetAudit | None
    models: list[ModelAudit]


class AuditRecord(Measurements):
    """`audit.json`."""

    findings: list[Finding]
    not_checked: list[str]
    remarks: list[str]
    conclusion: dict[str, str]
