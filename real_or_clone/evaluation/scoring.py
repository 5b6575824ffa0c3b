"""Each system's scores, from a detector under each condition or from a `--scores` file, and its training clips."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from airealnet.inference import map_with_prefetch
from audio_airealnet import AudioError, Waveform, load_audio
from builders.schema import CLONE, normalize_generator_names, validate_rows
from real_or_clone.augmentation.conditions import NO_CONDITION, Condition
from real_or_clone.batch import ResultCache, Shards, map_files
from real_or_clone.clips import Clips
from real_or_clone.evaluation.estimates import ScoredClips
from real_or_clone.intervals import Indices, Mask
from real_or_clone.metrics import Floats
from real_or_clone.models import UNREADABLE, Detector, Score
from real_or_clone.records import CALIBRATED_ON, TRAINED_ON, compute_clip_hash
from real_or_clone.score_files import match_paths, read_scores

NOT_SAMPLED = "not_sampled"

type Transform = Callable[[Waveform], Waveform]
type System = Detector | PrecomputedScores


@dataclass
class PrecomputedScores:
    """A system that is known only by its score file."""

    name: str
    fingerprint: str
    results: pd.DataFrame
    """A `Score` for each clip."""
    precision: str = "as given"
    verdict_bounds: dict[str, float] | None = None
    training_data: dict[str, list[str]] = field(default_factory=dict)
    unused_score_count: int = 0


def group_files_by_system(options: Sequence[str]) -> dict[str, list[Path]]:
    """Parse `--scores` options. Each is `NAME=FILE`, or a file whose stem names the system."""
    files: dict[str, list[Path]] = {}
    for option in map(str, options):
        name, separator, file = option.partition("=")
        if not separator or Path(option).is_file():
            name = Path(option).stem
            file = option
        if not name or not Path(file).expanduser().is_file():
            raise FileNotFoundError(f"--scores takes NAME=FILE, and {option} names no {'file' if name else 'system'}")
        files.setdefault(name, []).append(Path(file).expanduser())
    return files


def read_precomputed_scores(name: str, files: Sequence[Path], clips: Clips) -> PrecomputedScores:
    """Read a score for each clip.

    Args:
        name: The system's name.
        files: One file for all datasets, or one for each in their order. Further lines are counted and ignored.
        clips: The clips, with ids.

    Returns:
        The system.

    Raises:
        ValueError: If the file count is wrong, or a clip has no unambiguous line.
    """
    if len(files) not in (1, len(clips.names)):
        raise ValueError(f"--scores {name} needs one file, or one for each dataset; it has {len(files)}")
    scores = np.empty(len(clips.rows))
    unused_score_count = 0
    for index, file in enumerate(files):
        mask = clips.dataset_indices == index if len(files) > 1 else np.ones(len(scores), bool)
        scores[mask], unused_count = _align_scores(clips.select(mask), file)
        unused_score_count += unused_count
    results = pd.DataFrame([Score(0.0, np.nan)] * len(scores)).assign(log_odds=0.0 - scores)
    fingerprint = hashlib.sha256(scores.tobytes()).hexdigest()[:16]
    return PrecomputedScores(name, fingerprint, results, unused_score_count=unused_score_count)


def _align_scores(clips: Clips, file: Path) -> tuple[Floats, int]:
    """Match by id, and the remaining clips by path. Also return the number of scores that match no clip."""
    names, scores = read_scores(file)
    rows = clips.rows
    indices = pd.Index(names).get_indexer(rows["id"])
    if (indices < 0).any():
        paths = rows["path"].tolist()
        # Directories above a dataset's own may differ, as on another machine.
        relative_paths = [
            Path(path).as_posix().removeprefix(f"{clips.directories[dataset].as_posix()}/")
            for path, dataset in zip(paths, clips.dataset_indices, strict=True)
        ]
        matches = match_paths(paths, names, relative_paths)
        indices = np.where((indices < 0) & ~np.isin(matches, indices), matches, indices)
    if (is_missing := indices < 0).any():
        raise ValueError(
            f"{file}: {is_missing.sum():,} of {len(rows):,} clips have no unambiguous score, such as "
            f"{rows['id'][is_missing].iloc[0]!r}; its names are like {names[0]!r}"
        )
    return scores[indices], len(scores) - len(np.unique(indices))


@dataclass(frozen=True)
class ModelRun:
    """One system's results on the clips of an evaluation."""

    system: System
    results: dict[str, pd.DataFrame]
    """For each condition, `NO_CONDITION` first, a table with a `Score` for each clip."""
    is_trained_on: Mask
    is_calibrated_on: Mask

    @classmethod
    def from_results(cls, system: System, results: dict[str, pd.DataFrame], hashes: pd.Series) -> ModelRun:
        """Build a run, looking up each clip's hash in the system's training record."""
        masks = (hashes.isin(system.training_data.get(key, [])).to_numpy() for key in (TRAINED_ON, CALIBRATED_ON))
        return cls(system, results, *masks)

    @property
    def has_verdicts(self) -> bool:
        """False for a score file, a function or an uncalibrated external model."""
        return self.system.verdict_bounds is not None

    def select(self, mask: Mask) -> ModelRun:
        """Return the run on the clips where `mask` is true."""
        results = {condition: table[mask].reset_index(drop=True) for condition, table in self.results.items()}
        return ModelRun(self.system, results, self.is_trained_on[mask], self.is_calibrated_on[mask])

    def get_scored_clips(
        self, clips: Clips, clusters: Indices | None = None, condition: str = NO_CONDITION
    ) -> ScoredClips:
        """Join the results under `condition` with the labels of `clips`."""
        return ScoredClips.from_results(
            clips.rows["label"], self.results[condition], self.find_unseen_generators(clips)[1], clusters
        )

    def find_unseen_generators(self, clips: Clips) -> tuple[str | None, Mask | None]:
        """Return whose training rows define "unseen" (`model`, `data` or None), and the mask of the unseen clips."""
        generators = clips.rows["generator"]
        if seen_names := self.system.training_data.get("generators"):
            codes, names = pd.factorize(generators)
            splits = ["train"] * len(seen_names) + ["test"] * len(names)
            rows = pd.DataFrame({"path": "-", "label": CLONE, "split": splits, "generator": [*seen_names, *names]})
            return "model", validate_rows(rows)["unseen"].to_numpy()[len(seen_names) :][codes]
        if clips.has_train_split:
            return "data", ((normalize_generator_names(generators) != "") & clips.rows["unseen"]).to_numpy()
        return None, None


def score_clips(
    detector: Detector, paths: list[str], condition: Condition, sample: Mask, cache_directory: Path, shards: Shards
) -> pd.DataFrame:
    """Return a `Score` for each file, reusing cached ones. A channel scores only the files in `sample`."""
    indices = np.flatnonzero(sample | (condition.name == NO_CONDITION))
    cache = ResultCache(
        cache_directory, [detector.fingerprint, detector.precision, detector.verdict_bounds, condition.key]
    )
    scores = map_files(
        detector.score_clips
        if condition.name == NO_CONDITION
        else partial(score_transformed, detector, condition.apply),
        [paths[index] for index in indices],
        cache,
        shards,
        f"{detector.name}, channel {condition.name}",
        is_cacheable=lambda score: score.verdict != UNREADABLE,
    )
    table = pd.DataFrame(map(tuple, scores), indices, Score._fields).reindex(range(len(paths)))
    return table.fillna({"verdict": NOT_SAMPLED})


def score_transformed(detector: Detector, transform: Transform, paths: Iterable[str]) -> Iterator[Score]:
    """Score each file after `transform`, lazily and in order, while the next ones are decoded and transformed."""
    errors: dict[int, AudioError] = {}

    def prepare_waveform(entry: tuple[int, str]) -> Waveform:
        index, path = entry
        try:
            return transform(load_audio(path))
        except AudioError as error:
            errors[index] = error
            return np.zeros(1, np.float32)  # This placeholder keeps the scores aligned with the paths.

    for index, score in enumerate(detector.score_clips(map_with_prefetch(prepare_waveform, enumerate(paths)))):
        yield Score.from_error(errors.pop(index)) if index in errors else score


def hash_clips(systems: Sequence[System], paths: list[str], cache_directory: Path, shards: Shards) -> pd.Series:
    """Return each file's hash as training records store it. If no system has such a record, no file is read."""
    if not any(TRAINED_ON in system.training_data or CALIBRATED_ON in system.training_data for system in systems):
        return pd.Series("", range(len(paths)))
    compute = partial(map_with_prefetch, compute_clip_hash)
    return pd.Series(
        map_files(compute, paths, ResultCache(cache_directory, "hashes"), shards, "hashes", is_cacheable=bool)
    )
