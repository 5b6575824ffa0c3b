"""The metrics of scored clips with their confidence intervals, pooled and broken down by group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from builders.schema import CLONE, REAL, normalize_generator_names
from real_or_clone import metrics
from real_or_clone.clips import get_text_column
from real_or_clone.intervals import (
    MIN_CLIP_COUNT,
    Bootstrap,
    Indices,
    Mask,
    assign_rank_bins,
    compute_curve_eers,
    compute_eer_interval,
    compute_rate_interval,
    find_clusters,
)
from real_or_clone.metrics import Floats
from real_or_clone.models import UNREADABLE
from real_or_clone.records import UNKNOWN_GROUP, GroupRow, Intervals, MetricName, Metrics

VERDICTS = ("real", "clone", "uncertain")
METRICS = cast(tuple[MetricName, ...], tuple(Metrics.__annotations__))

STANDARD_COLUMNS = ("lang", "accent", "gender", "codec", "condition", "method")
# These have their own grouping rules, which `--by` does not change.
BUILT_IN_BREAKDOWNS = ("real_source", "generator", "seen_or_unseen", "length")
# These describe the run. A manifest column of the same name gets a separate breakdown.
RUN_BREAKDOWNS = ("channel", "trained_on")
LENGTH_EDGES_S = (1.5, 3, 6, 12)
LENGTH_NAMES = ("under 1.5 s", "1.5 to 3 s", "3 to 6 s", "6 to 12 s", "12 s or more")
MAX_GROUP_COUNT = 5000


@dataclass(frozen=True)
class ScoredClips:
    """One model's results, with an entry for each clip. An unreadable clip is neither real nor clone."""

    scores: Floats
    """Higher means real, as in ASVspoof. A clip without speech has 0, and stays in every metric."""
    is_real: Mask
    is_clone: Mask
    is_unseen: Mask
    verdicts: NDArray[np.int8]
    """Indices into `VERDICTS`, or -1."""
    is_unscored: Mask
    clusters: Indices

    @classmethod
    def from_results(
        cls, labels: pd.Series, results: pd.DataFrame, is_unseen: Mask | None = None, clusters: Indices | None = None
    ) -> ScoredClips:
        """Build from a table with the fields of `Score`. Without `clusters`, the clips are independent."""
        is_readable = (results["verdict"] != UNREADABLE).to_numpy()
        is_clone = (labels == CLONE).to_numpy()
        verdicts = pd.Index(VERDICTS).get_indexer(results["verdict"]).astype(np.int8)
        return cls(
            scores=0.0 - results["log_odds"].fillna(0.0).to_numpy(),
            is_real=is_readable & ~is_clone,
            is_clone=is_readable & is_clone,
            is_unseen=is_readable & is_clone & (False if is_unseen is None else is_unseen),
            verdicts=verdicts,
            is_unscored=(verdicts < 0) & (results["verdict"] != "").to_numpy(),
            clusters=np.arange(len(labels)) if clusters is None else clusters,
        )

    def select(self, index: NDArray) -> ScoredClips:
        """Return the clips that a mask or an array of indices selects."""
        return ScoredClips(*(getattr(self, field.name)[index] for field in fields(self)))

    @property
    def min_class_size(self) -> int:
        """The clip count of the smaller class, among the classes that are present."""
        return min(filter(None, (int(self.is_real.sum()), int(self.is_clone.sum()))), default=0)

    @property
    def min_cluster_count(self) -> int:
        """The lowest cluster count among the classes that are present."""
        counts = (len(np.unique(self.clusters[mask])) for mask in (self.is_real, self.is_clone))
        return min(filter(None, counts), default=0)

    def define_rates(self, has_verdicts: bool) -> dict[str, tuple[Mask, Mask]]:
        """Return, for each rate with a nonempty denominator, the masks of its event and of its denominator."""
        rates = {"false_alarm_rate": (self.scores < 0, self.is_real), "miss_rate": (self.scores >= 0, self.is_clone)}
        if has_verdicts:
            is_called = {verdict: self.verdicts == index for index, verdict in enumerate(VERDICTS)}
            rates |= {
                "real_called_clone": (is_called["clone"], self.is_real),
                "clone_called_real": (is_called["real"], self.is_clone),
                "uncertain": (is_called["uncertain"], self.is_real | self.is_clone),
            }
        return {name: (is_event, mask) for name, (is_event, mask) in rates.items() if mask.any()}


@dataclass(frozen=True)
class Estimate:
    """The metrics of one model on one set of clips."""

    values: Metrics
    intervals: Intervals
    counts: dict[str, list[int]]
    """The numerator and denominator of each rate."""


def compute_group_metrics(clips: ScoredClips, has_verdicts: bool, other_class: ScoredClips | None = None) -> Estimate:
    """Compute the metrics of `clips`, with intervals for the rates and the EER.

    Args:
        clips: The group.
        has_verdicts: Whether to include the verdict rates.
        other_class: The clips to compare with, if the group has only one class.

    Returns:
        Every metric except `eer_unseen`.
    """
    values: dict[str, float | None] = dict.fromkeys(METRICS)
    intervals = {}
    counts = {}
    for name, (is_event, mask) in clips.define_rates(has_verdicts).items():
        values[name] = float(is_event[mask].mean())
        intervals[name] = compute_rate_interval(is_event[mask], clips.clusters[mask])
        counts[name] = [int(is_event[mask].sum()), int(mask.sum())]
    reals = clips if other_class is None or clips.is_real.any() else other_class
    clones = clips if other_class is None or clips.is_clone.any() else other_class
    real_scores = reals.scores[reals.is_real]
    clone_scores = clones.scores[clones.is_clone]
    if len(real_scores) and len(clone_scores):
        values.update(metrics.compute_track1_metrics(real_scores, clone_scores))
        intervals["eer"] = compute_eer_interval(
            real_scores, reals.clusters[reals.is_real], clone_scores, clones.clusters[clones.is_clone]
        )
    return Estimate(cast(Metrics, values), intervals, counts)


def compute_pooled_metrics(clips: ScoredClips, has_verdicts: bool) -> Estimate:
    """Return `compute_group_metrics` with the EER on unseen generators."""
    estimate = compute_group_metrics(clips, has_verdicts)
    if clips.is_real.any() and clips.is_unseen.any():
        unseen = compute_group_metrics(clips.select(clips.is_real | clips.is_unseen), has_verdicts=False)
        estimate.values["eer_unseen"] = unseen.values["eer"]
        estimate.intervals["eer_unseen"] = unseen.intervals["eer"]
    return estimate


def resample_metrics(clips: ScoredClips, bootstrap: Bootstrap) -> dict[str, Floats]:
    """Return the EER and the three costs in each resample, or nothing if a class is too small to resample."""
    if min(clips.is_real.sum(), clips.is_clone.sum()) < MIN_CLIP_COUNT:
        return {}
    bins = assign_rank_bins(clips.scores, clips.is_real, clips.is_clone)
    curves = bootstrap.resample_error_curves(bins, clips.is_real, clips.is_clone)
    is_rejected = clips.scores < metrics.BAYES_THRESHOLD
    bits = np.logaddexp(0, np.where(clips.is_real, -clips.scores, clips.scores)) / np.log(2)
    return {
        "eer": compute_curve_eers(*curves),
        "min_dcf": np.min(metrics.compute_detection_cost(*curves), axis=1),
        "act_dcf": metrics.compute_detection_cost(
            bootstrap.resample_means(is_rejected, clips.is_real), bootstrap.resample_means(~is_rejected, clips.is_clone)
        ),
        "cllr": (bootstrap.resample_means(bits, clips.is_real) + bootstrap.resample_means(bits, clips.is_clone)) / 2,
    }


def validate_breakdown_columns(rows: pd.DataFrame, columns: Sequence[str]) -> None:
    """Raise ValueError unless `rows` can be broken down by each of `columns`."""
    for column in columns:
        if column not in BUILT_IN_BREAKDOWNS and (count := get_text_column(rows, column).nunique()) > MAX_GROUP_COUNT:
            raise ValueError(f"'{column}' has {count:,} values; a breakdown takes at most {MAX_GROUP_COUNT:,}")


def get_breakdown_name(column: str) -> str:
    """Return the key of a manifest column's breakdown."""
    return f"{column} column" if column in RUN_BREAKDOWNS else column


def compute_breakdowns(
    rows: pd.DataFrame,
    clips: ScoredClips,
    seconds: pd.Series,
    is_unseen: Mask | None,
    has_verdicts: bool,
    extra_columns: Sequence[str] = (),
) -> dict[str, list[GroupRow]]:
    """Compute every breakdown that the data allows.

    As in ASVspoof, a generator is compared with all real clips, and a real source with all clones. Any other group
    uses its own two classes.

    Args:
        rows: The manifest rows.
        clips: One model's scores for them.
        seconds: The duration of each clip.
        is_unseen: Whether each clip's generator is unseen, or None if that is not known.
        has_verdicts: Whether to include the verdict rates.
        extra_columns: Further columns to group by.

    Returns:
        The rows of each breakdown, by its name.
    """
    sorted_clips = clips.select(clips.scores.argsort())  # Every group sorts the other class again.
    other_classes = {
        None: None,
        REAL: sorted_clips.select(sorted_clips.is_clone),
        CLONE: sorted_clips.select(sorted_clips.is_real),
    }

    speaker_clusters = len(rows) + find_clusters(rows.drop(columns="origin", errors="ignore")).indices

    def build_row(name: str, indices: Indices, other_class: ScoredClips | None) -> GroupRow:
        group = clips.select(indices)
        has_single_origin = False
        # A source or a generator often is one origin. Its row describes that origin, so its speakers are the clusters.
        for mask in (group.is_real, group.is_clone):
            speakers = speaker_clusters[indices][mask]
            if len(np.unique(group.clusters[mask])) == 1 < len(np.unique(speakers)):
                group.clusters[mask] = speakers
                has_single_origin = True
        row = build_group_row(name, group, compute_group_metrics(group, has_verdicts, other_class))
        return row | {"single_origin": True} if has_single_origin else row

    def build_rows(names: pd.Series, label: int | None = None) -> list[GroupRow]:
        if label is not None:
            names = names[rows["label"] == label]
        return [build_row(name, indices, other_classes[label]) for name, indices in _iterate_groups(names)]

    generators = rows["generator"].where(normalize_generator_names(rows["generator"]) != "", "")
    tables = {"real_source": build_rows(rows["source"], REAL), "generator": build_rows(generators, CLONE)}
    if is_unseen is not None:
        kinds = pd.Series(np.where(is_unseen, "unseen", "seen")).where(generators != "", "")
        tables["seen_or_unseen"] = build_rows(kinds, CLONE)
    unseen_names = None if is_unseen is None else set(rows["generator"][is_unseen].unique())
    for row in tables["generator"]:
        row["unseen"] = None if unseen_names is None or row["group"] == UNKNOWN_GROUP else row["group"] in unseen_names
    for column in dict.fromkeys([*(name for name in STANDARD_COLUMNS if name in rows), *extra_columns]):
        if column not in BUILT_IN_BREAKDOWNS:
            tables[get_breakdown_name(column)] = build_rows(get_text_column(rows, column))
    if "codec" not in rows and (extensions := rows["path"].str.extract(r"(\.\w+)$")[0].str.lower()).nunique() > 1:
        tables["codec"] = build_rows(extensions.fillna(""))
    lengths = pd.cut(seconds, [0, *LENGTH_EDGES_S, np.inf], right=False, labels=LENGTH_NAMES)
    tables["length"] = build_rows(lengths.cat.add_categories("").fillna(""))
    return {name: groups for name, groups in tables.items() if groups}


def build_group_row(name: str, group: ScoredClips, estimate: Estimate) -> GroupRow:
    """Return one row of a breakdown, as `evaluation.json` stores it."""
    return {
        "group": name,
        "real": int(group.is_real.sum()),
        "clone": int(group.is_clone.sum()),
        "unscored": int(group.is_unscored.sum()),
        "few_clips": group.min_class_size < MIN_CLIP_COUNT,
        "clusters": group.min_cluster_count,
        **estimate.values,
        "intervals": round_intervals(estimate.intervals),
    }


def round_intervals(intervals: Intervals) -> Intervals:
    """Drop the digits of each interval that carry no information."""
    return {name: [round(end, 6) for end in ends] for name, ends in intervals.items()}


def _iterate_groups(names: pd.Series) -> Iterator[tuple[str, Indices]]:
    """Yield each name with its row indices, the unknown last. Yield nothing if all are unknown."""
    groups = names.groupby(names, observed=True).indices
    unknown_offsets = groups.pop("", None)
    yield from ((str(name), names.index[offsets].to_numpy()) for name, offsets in groups.items())
    if groups and unknown_offsets is not None:
        yield UNKNOWN_GROUP, names.index[unknown_offsets].to_numpy()
