"""Score and key files: those of both ASVspoof 5 tracks, and the headerless layouts that papers publish."""

import csv
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from builders.schema import LABEL_NUMBERS, LABEL_WORDS, LABELS, TRIAL_CLASSES
from real_or_clone import metrics
from real_or_clone.metrics import Floats
from real_or_clone.tables import protocols
from real_or_clone.tables.cells import MissingColumnsError, Table, TableError, normalize_word
from real_or_clone.tables.csv_files import escape_cell, unescape_cell
from real_or_clone.tables.reading import read_table
from real_or_clone.tables.split_names import parse_split_name

if TYPE_CHECKING:
    import pandas as pd

# Only a file name may contain spaces. Otherwise `c0 2,51` would be split at its decimal comma.
_ID = r"(?:\S+|.+\.[A-Za-z]\w{1,3})"
_NUMBER = r"[-+\N{MINUS SIGN}]?\.?\d[-+.,\deE]*"
_LABEL = rf"(?i:{'|'.join(LABELS)})"
_LABEL_WORD = rf"(?i:{'|'.join(LABEL_WORDS)})"
_TRIAL_CLASS = rf"(?i:{'|'.join(TRIAL_CLASSES)})"

TRIAL_ALIASES = {
    "spk": ("speaker", "speaker_id", "spk_id"),
    "filename": ("file", "id", "utt", "utt_id", "utterance", "trial", "path"),
}
KEY_ALIASES = TRIAL_ALIASES | {"cm_label": ("label", "key", "ground_truth"), "asv_label": ("asv_key",)}
KEY_LAYOUTS = {
    rf"{_ID} {_LABEL}": "filename cm_label",
    **protocols.ASVSPOOF5,
    **protocols.ASVSPOOF5_TRIALS,
    **protocols.ASVSPOOF2019,
    **protocols.ASVSPOOF2019_TRIALS,
    **protocols.ASVSPOOF2021_LA,
    **protocols.ASVSPOOF2021_DF,
    # The first line cannot tell `path subset label` from a trial list. `_read_keys` does, from all lines.
    rf"{_ID} \S+ ({_LABEL}|{_TRIAL_CLASS})": "spk filename asv_label",
}
SCORE_ALIASES = KEY_ALIASES | {"cm_score": ("score", "llr"), "asv_score": (), "sasv_score": ()}
TRACK2_LAYOUT = {rf"(\S+ ){{3}}(?!{_TRIAL_CLASS} )\S+ {_NUMBER}": "spk filename cm_score asv_score sasv_score"}
SCORE_LAYOUTS = {
    rf"{_ID} {_NUMBER}": "filename cm_score",
    rf"{_ID} {_LABEL_WORD} {_NUMBER}": "filename cm_label cm_score",
    rf"{_ID} {_NUMBER} {_LABEL_WORD}": "filename cm_score cm_label",
    rf"{_ID} {_NUMBER} {_NUMBER}": "filename first_number second_number",
    rf"\S+ \S+ {_LABEL_WORD} {_NUMBER}": "filename attack cm_label cm_score",
    rf"\S+ \S+ \S+ {_TRIAL_CLASS} {_NUMBER}": "spk filename attack asv_label sasv_score",
    rf"\S+ \S+ - \S+ {_LABEL_WORD} {_NUMBER}": "spk filename - attack cm_label cm_score",
    **TRACK2_LAYOUT,
}


@dataclass(frozen=True)
class Track1Trials:
    """A countermeasure's scores by class, with the table that they were read from."""

    bonafide: Floats
    spoof: Floats
    scores: Table
    reading_warnings: tuple[str, ...] = ()
    track = 1

    def count_trials(self) -> dict[str, int]:
        """Return the number of trials of each class."""
        return {"bonafide": len(self.bonafide), "spoof": len(self.spoof)}

    def metrics(self) -> dict[str, float]:
        """Return the EER, minDCF, actDCF and Cllr by their JSON names."""
        return metrics.compute_track1_metrics(self.bonafide, self.spoof)

    def compute_thresholds(self) -> dict[str, float]:
        """Return the threshold of each metric, the primary one first. A score above a threshold is accepted."""
        curve = metrics.error_curve(self.bonafide, self.spoof)
        return {"min_dcf": curve.min_dcf_threshold(), "eer": curve.eer_threshold(), "act_dcf": metrics.BAYES_THRESHOLD}

    def write_labels(self, path: Path, threshold: float) -> None:
        """Write each trial's score and its decision at `threshold`."""
        _write_labels(path, self.scores, ["filename", "cm_score"], threshold, ("bonafide", "spoof"))

    def list_warnings(self) -> list[str]:
        """Return what was left out, and whether the scores look inverted or like probabilities."""
        warnings = [*self.reading_warnings, *_check_order("cm-score", "bona fide", self.bonafide, "spoof", self.spoof)]
        if metrics.looks_like_probabilities(self.bonafide, self.spoof):
            warnings.append(
                "every score is between 0 and 1, like a probability; actDCF and Cllr only make sense for "
                "log-likelihood ratios, such as ln(p / (1 - p))"
            )
        return warnings


@dataclass(frozen=True)
class Track2Trials:
    """Each kind of score as [target, nontarget, spoof]. A system with a single score has no `cm` or `asv`."""

    sasv: list[Floats]
    cm: list[Floats] | None
    asv: list[Floats] | None
    scores: Table
    reading_warnings: tuple[str, ...] = ()
    track = 2

    def count_trials(self) -> dict[str, int]:
        """Return the number of trials of each class."""
        return dict(zip(TRIAL_CLASSES, map(len, self.sasv), strict=True))

    def metrics(self) -> dict[str, float]:
        """Return the a-DCF, and the t-DCF and t-EER where their scores are present."""
        values = {"a_dcf": metrics.a_dcf(*self.sasv)}
        if self.cm:
            bonafide = np.concatenate(self.cm[:2])
            values["t_dcf"] = metrics.t_dcf(bonafide, self.cm[2])
            if self.asv:
                values["t_eer"] = metrics.t_eer(bonafide, self.cm[2], *self.asv)
        return values

    def compute_thresholds(self) -> dict[str, float]:
        """Return the threshold of the a-DCF. A score above it is accepted."""
        return {"a_dcf": metrics.a_dcf_with_threshold(*self.sasv)[1]}

    def write_labels(self, path: Path, threshold: float) -> None:
        """Write each trial's fused score and its decision at `threshold`."""
        _write_labels(path, self.scores, ["spk", "filename", "sasv_score"], threshold, ("accept", "reject"))

    def list_warnings(self) -> list[str]:
        """Return what was left out, and which score columns look inverted."""
        warnings = [*self.reading_warnings]
        warnings += _check_order("sasv-score", "target", self.sasv[0], "other", np.concatenate(self.sasv[1:]))
        if self.cm:
            warnings += _check_order("cm-score", "bona fide", np.concatenate(self.cm[:2]), "spoof", self.cm[2])
        if self.asv:
            warnings += _check_order("asv-score", "target", self.asv[0], "nontarget", self.asv[1])
        return warnings


def read_trials(scores_path: str | Path, keys_path: str | Path | None = None) -> Track1Trials | Track2Trials:
    """Pair scores with their keys. Scores of trials that the keys lack are left out, with a warning.

    Args:
        scores_path: A score file of either track.
        keys_path: A key or protocol file, or None if the score file has a label column.

    Returns:
        The scores by class, for the track that the columns imply.

    Raises:
        TableError: If a file is malformed, a trial is listed twice, a key has no score, or a class is absent.
    """
    with ThreadPoolExecutor(1) as pool:
        pending_keys = pool.submit(_read_keys, keys_path) if keys_path else None
        scores = _read_score_table(scores_path)
        keys = pending_keys.result() if pending_keys else scores
    if "cm_score" in keys and "cm_label" in scores and "cm_score" not in scores:
        raise TableError("the files are in the wrong order: scores come first, then keys")
    if keys is scores and not ("cm_label" in keys or "asv_label" in keys):
        raise TableError(f"{scores_path} has no label column; name a key or protocol file after it")
    is_track2 = "asv_label" in keys or "sasv_score" in scores
    return _pair_track2(scores, keys) if is_track2 else _pair_track1(scores, keys)


def read_scores(path: str | Path) -> tuple[list[str], Floats]:
    """Read a track 1 score file.

    Args:
        path: The file. A score column named `log_odds` or `p_clone` points to clone, and is converted.

    Returns:
        The trial names, and their scores, in which higher means bona fide.

    Raises:
        TableError: If the file is malformed or lists a trial twice.
    """
    table = _read_score_table(path)
    table.require_unique("filename")
    if "cm_score" in table or not ("log_odds" in table or "p_clone" in table):
        _require_columns(1, (table, ["cm_score"]))
        scores = table.parse_numbers("cm_score")
    elif "log_odds" in table:
        scores = -table.parse_numbers("log_odds")
    else:
        # `check` leaves p_clone empty for a clip without speech, which is no evidence either way.
        p_clone = np.nan_to_num(table.parse_numbers("p_clone", optional=True), nan=0.5)
        table.require((p_clone >= 0) & (p_clone <= 1), "is not between 0 and 1", "p_clone")
        if "error" in table:
            table.require(pc.equal(table.columns["error"], ""), "left this clip without a score", "error")
        p_clone = p_clone.clip(1e-12, 1 - 1e-12)
        scores = np.log1p(-p_clone) - np.log(p_clone)
    return [unescape_cell(name) for name in table.columns["filename"].to_pylist()], scores


def read_asv_scores(path: str | Path, trials: pd.DataFrame) -> Floats:
    """Read a speaker verifier's scores.

    Args:
        path: A table of `spk`, `filename` and `asv-score`. Trials that `trials` lacks are ignored.
        trials: Rows with `spk` and `filename`.

    Returns:
        A score for each row of `trials`.

    Raises:
        TableError: If a trial is missing or listed twice.
    """
    aliases = TRIAL_ALIASES | {"asv_score": ("score", "llr")}
    layouts = TRACK2_LAYOUT | {rf"\S+ \S+ {_NUMBER}": "spk filename asv_score"}
    table = read_table(path, ["spk", "filename", "asv_score"], aliases, layouts)
    table.require_unique("spk", "filename")
    requested = pa.array(trials["spk"] + "\t" + trials["filename"], pa.string())
    indices = pc.index_in(requested, table.join_columns("spk", "filename"))
    if indices.null_count:
        example = requested.filter(indices.is_null())[0].as_py().replace("\t", " ")
        raise TableError(f"{path}: {indices.null_count:,} of {len(indices):,} trials are missing, such as {example!r}")
    return table.parse_numbers("asv_score")[indices.to_numpy()]


def write_track1(
    scores_path: str | Path, keys_path: str | Path, ids: Iterable[str], cm_scores: ArrayLike, is_bonafide: ArrayLike
) -> None:
    """Write the official score and key files of track 1.

    Args:
        scores_path: The score file to write.
        keys_path: The key file to write.
        ids: The name of each trial.
        cm_scores: The score of each trial. Higher means bona fide.
        is_bonafide: The key of each trial.
    """
    ids = list(ids)
    _write_table(scores_path, {"filename": ids, "cm-score": cm_scores})
    _write_table(keys_path, {"filename": ids, "cm-label": np.where(is_bonafide, "bonafide", "spoof")})


def write_track2(
    scores_path: str | Path,
    keys_path: str | Path,
    trials: pd.DataFrame,
    cm_scores: ArrayLike,
    asv_scores: ArrayLike,
    sasv_scores: ArrayLike,
) -> None:
    """Write the official score and key files of track 2.

    Args:
        scores_path: The score file to write.
        keys_path: The key file to write.
        trials: Rows with `spk`, `filename` and `asv_label`.
        cm_scores: The countermeasure's score for each row.
        asv_scores: The speaker verifier's score for each row.
        sasv_scores: The fused score for each row.
    """
    ids = {"spk": trials["spk"], "filename": trials["filename"]}
    _write_table(scores_path, ids | {"cm-score": cm_scores, "asv-score": asv_scores, "sasv-score": sasv_scores})
    cm_labels = np.where(trials["asv_label"] == "spoof", "spoof", "bonafide")
    _write_table(keys_path, ids | {"cm-label": cm_labels, "asv-label": trials["asv_label"]})


def match_paths(paths: Sequence[str], names: Sequence[str], relative_paths: Sequence[str]) -> NDArray[np.intp]:
    """Find the line of a score file that names each file, although its directories or extension may differ.

    Args:
        paths: The files to look up.
        names: The names in the score file. The longest path suffix that is unique on both sides decides.
        relative_paths: Each of `paths` below its dataset's directory. A name may not contradict those directories.

    Returns:
        For each path an index into `names`, or -1.
    """
    from audio_airealnet import AUDIO_SUFFIXES  # `metrics` needs the decoder's import only on this path.

    extension = rf"(?i)(?:{'|'.join(AUDIO_SUFFIXES)})$".replace(".", r"\.")
    texts = pc.replace_substring(pa.array([*paths, *names], pa.string()), "\\", "/")
    max_depth = min(part.max() for part in np.split(pc.count_substring(texts, "/").to_numpy(), [len(paths)]))
    indices = np.full(len(paths), -1)
    for depth in range(max_depth, -1, -1):
        suffixes = pc.replace_substring_regex(texts, rf"^.*/((?:[^/]*/){{{depth}}}[^/]*)$", r"\1")
        for keys in (suffixes, pc.replace_substring_regex(suffixes, extension, "")):
            matches = _match_unique_keys(keys, len(paths))
            is_new = (indices < 0) & (matches >= 0) & ~np.isin(matches, indices)
            for row in np.flatnonzero(is_new).tolist() if max_depth else ():
                is_new[row] = _have_compatible_directories(relative_paths[row], names[matches[row]])
            indices[is_new] = matches[is_new]
        if (indices >= 0).all():
            break
    return indices


def _match_unique_keys(keys: pa.StringArray, query_count: int) -> NDArray[np.intp]:
    """For each of the first `query_count` keys, return its index among the others if it is unique in both, or -1."""
    queries, candidates = np.split(keys.dictionary_encode().indices.to_numpy(), [query_count])
    indices = np.full(len(keys), -1)
    indices[candidates] = np.arange(len(candidates))
    is_unique = (np.bincount(queries, minlength=len(keys)) == 1) & (np.bincount(candidates, minlength=len(keys)) == 1)
    return np.where(is_unique, indices, -1)[queries]


def _have_compatible_directories(first: str, second: str) -> bool:
    parents = (reversed(path.replace("\\", "/").split("/")[:-1]) for path in (first, second))
    return all(first_name == second_name for first_name, second_name in zip(*parents, strict=False))


def _read_trial_table(
    path: str | Path, aliases: Mapping[str, Sequence[str]], layouts: Mapping[str, str], examples: str
) -> Table:
    try:
        return read_table(path, ["filename"], aliases, layouts)
    except MissingColumnsError as error:
        raise TableError(f"{error}. Without a header, its first line must have the form {examples}") from None


def _read_score_table(path: str | Path) -> Table:
    examples = "`id score`, `id label score`, `id score label` or `id attack key score`"
    table = _read_trial_table(path, SCORE_ALIASES | {"log_odds": (), "p_clone": ()}, SCORE_LAYOUTS, examples)
    if "first_number" not in table:
        return table
    columns = [table.columns["first_number"], table.columns["second_number"]]
    is_label = [_list_words(column) <= set(LABEL_NUMBERS) for column in columns]
    if sum(is_label) != 1:
        raise TableError(
            f"{path} has two numeric columns, and it is unclear which is the score; "
            "add a header such as `filename score label`"
        )
    labels, scores = columns if is_label[0] else columns[::-1]
    return replace(table, columns={"filename": table.columns["filename"], "cm_label": labels, "cm_score": scores})


def _read_keys(path: str | Path) -> Table:
    table = _read_trial_table(path, KEY_ALIASES, KEY_LAYOUTS, "`id label`, `path subset label` or an ASVspoof protocol")
    if list(table.columns) != ["spk", "filename", "asv_label"]:
        return table
    first, second, labels = table.columns.values()
    if _list_words(labels) & {"target", "nontarget"}:
        return table
    if len(second.unique()) > len(first.unique()):
        return replace(table, columns={"spk": first, "filename": second, "cm_label": labels})
    return replace(table, columns={"filename": first, "subset": second, "cm_label": labels})


def _list_words(cells: pa.StringArray, max_count: int = 100) -> set[str]:
    return set(map(normalize_word, cells.unique()[:max_count].to_pylist()))


def _pair_track1(scores: Table, keys: Table) -> Track1Trials:
    _require_columns(1, (scores, ["cm_score"]), (keys, ["cm_label"]))
    has_key_file = keys is not scores
    indices, warnings = _find_score_indices(scores, keys, "filename")
    if "subset" in keys:
        is_included, warning = _select_subsets(keys, has_score=indices >= 0)
        keys = keys.filter_rows(is_included)
        indices = indices[is_included]
        warnings += warning
    _require_scores(scores, keys, indices, "filename")
    values = scores.parse_numbers("cm_score")[indices]
    bonafide, spoof = _split_by_class(values, keys.parse_choices("cm_label", LABELS), ["bonafide", "spoof"], keys)
    if not has_key_file and bonafide[0] > spoof[-1]:
        warnings.append(
            "the score file's own labels separate its scores perfectly; if they are the system's decisions and not "
            "the keys, name a key file"
        )
    return Track1Trials(bonafide, spoof, scores, tuple(warnings))


def _select_subsets(keys: Table, has_score: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], list[str]]:
    subsets = keys.columns["subset"]
    if "trim" in keys:
        # ASVspoof 2021's keys list three subsets, and its published results are on one of them.
        names = ["eval"]
    else:
        # Only a whole split may be left out. An attack or a speaker without scores is an error.
        is_split = all(map(parse_split_name, subsets.unique().to_pylist()))
        names = (subsets.filter(has_score) if is_split and has_score.any() else subsets).unique().to_pylist()
    is_included = np.asarray(pc.is_in(subsets, pa.array(names, pa.string())))
    if is_included.all():
        return is_included, []
    excluded_count = (~is_included).sum()
    return is_included, [
        f"only the {' and '.join(names)} subset counts; {excluded_count:,} trials of other subsets are left out"
    ]


def _pair_track2(scores: Table, keys: Table) -> Track2Trials:
    _require_columns(2, (scores, ["spk", "sasv_score"]), (keys, ["spk", "asv_label"]))
    labels = keys.parse_choices("asv_label", TRIAL_CLASSES)
    if "cm_label" in keys:
        is_consistent = keys.parse_choices("cm_label", LABELS) == (labels == TRIAL_CLASSES["spoof"])
        keys.require(is_consistent, "contradicts the asv-label", "cm_label")
    indices, warnings = _find_score_indices(scores, keys, "spk", "filename")
    _require_scores(scores, keys, indices, "spk", "filename")

    def split_column(name: str) -> list[Floats]:
        return _split_by_class(scores.parse_numbers(name)[indices], labels, list(TRIAL_CLASSES), keys)

    def split_optional_column(name: str) -> list[Floats] | None:
        is_absent = name not in scores or scores.columns[name].unique()[:2].to_pylist() in ([""], ["-"])
        return None if is_absent else split_column(name)

    sasv = split_column("sasv_score")
    cm = split_optional_column("cm_score")
    return Track2Trials(sasv, cm, split_optional_column("asv_score"), scores, tuple(warnings))


def _require_columns(track: int, *requirements: tuple[Table, list[str]]) -> None:
    for table, names in requirements:
        for name in names:
            if name not in table:
                raise TableError(
                    f"{table.path} has no {name.replace('_', '-')} column, which track {track} needs; "
                    f"it has {', '.join(table.columns)}"
                )


def _find_score_indices(scores: Table, keys: Table, *id_columns: str) -> tuple[NDArray[np.intp], list[str]]:
    """Return the score row of each key, or -1, and a warning if some scores have no key."""
    score_ids = scores.join_columns(*id_columns)
    key_ids = keys.join_columns(*id_columns)
    indices = pc.index_in(key_ids, score_ids).fill_null(-1).to_numpy()
    if len(scores) == len(keys) and indices.min() >= 0 and np.bincount(indices).max() == 1:
        return indices, []
    scores.require_unique(*id_columns)
    keys.require_unique(*id_columns)
    if indices.min() < 0:
        # In track 2 the speaker precedes the path, so only extensions may differ.
        separator = "/" if len(id_columns) == 1 else "|"
        paths, names = (
            pc.replace_substring_regex(ids, r"[/\\]", separator).to_pylist() for ids in (key_ids, score_ids)
        )
        root_length = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
        indices = match_paths(paths, names, [path[root_length:] for path in paths])
    has_key = np.zeros(len(scores), bool)
    has_key[indices[indices >= 0]] = True
    if has_key.all():
        return indices, []
    example = score_ids[has_key.argmin()].as_py().replace("\t", " ")
    return indices, [
        f"left out {(~has_key).sum():,} of {len(scores):,} scores, whose trials the keys lack, such as {example!r}"
    ]


def _require_scores(scores: Table, keys: Table, indices: NDArray[np.intp], *id_columns: str) -> None:
    if (indices < 0).any():
        trials = replace(keys, columns={"trial": pc.replace_substring(keys.join_columns(*id_columns), "\t", " ")})
        example = scores.join_columns(*id_columns)[0].as_py().replace("\t", " ")
        trials.require(indices >= 0, f"is missing from {scores.path}, whose trials are like {example!r}", "trial")


def _split_by_class(values: Floats, labels: NDArray, names: list[str], keys: Table) -> list[Floats]:
    classes = [np.sort(values[labels == label]) for label in range(len(names))]
    for name, scores in zip(names, classes, strict=True):
        if not len(scores):
            raise TableError(f"{keys.path} has no {name} trials, and the metrics need every class")
    return classes


def _check_order(column: str, high_class: str, high_scores: Floats, low_class: str, low_scores: Floats) -> list[str]:
    if not metrics.looks_inverted(high_scores, low_scores):
        return []
    return [
        f"{column} looks inverted: {low_class} trials mostly outscore {high_class} ones, but higher must mean "
        f"{high_class}. Negate the scores, or check the labels"
    ]


def _write_labels(path: Path, scores: Table, names: list[str], threshold: float, labels: tuple[str, str]) -> None:
    """The last of `names` is the score column. The trials keep the score file's order."""
    *id_columns, score_column = names
    values = scores.parse_numbers(score_column)
    columns: dict[str, ArrayLike] = {
        name: np.array(list(map(escape_cell, scores.columns[name].to_pylist())), object) for name in id_columns
    }
    columns |= {score_column.replace("_", "-"): values, "label": np.where(values > threshold, *labels)}
    _write_table(path, columns, "," if path.suffix.lower() == ".csv" else "\t")


def _write_table(path: str | Path, columns: dict[str, ArrayLike], separator: str = "\t") -> None:
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*(np.asarray(cells, object) for cells in columns.values()), strict=True))
