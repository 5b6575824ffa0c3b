"""Speaker verification in an evaluation: track 2's trials, and each clip's similarity to its cloning prompt."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from builders import asvspoof5
from builders.asvspoof import read_trial_list
from builders.paths import resolve_paths
from builders.schema import REAL, TRIAL_CLASSES
from real_or_clone import score_files
from real_or_clone.batch import ResultCache, Shards, compute_file_key, map_files, track_progress
from real_or_clone.clips import Clips, get_text_column
from real_or_clone.intervals import MIN_CLIP_COUNT, Z, compute_effective_count, find_clusters
from real_or_clone.metrics import Floats
from real_or_clone.records import UNKNOWN_GROUP, SimilarityRow

PROMPT_COLUMN = "prompt_path"
ALL_LANGUAGES = "all"
NO_VERIFIER = "none"


class VoiceEmbedder(NamedTuple):
    """A detector's own voice embedding, or an external speaker model."""

    name: str
    fingerprint: str
    embed: Callable[[Iterable[str]], Iterator[NDArray | None]]
    """Yields a unit vector for each file, or None if its audio is unusable."""


@dataclass(frozen=True)
class SpeakerTests:
    """The comparisons that the data allows, and their results once `run` has computed them."""

    trials: pd.DataFrame | None = None
    """Track 2's trials, each with its clip's `row`, and an `asv_score` once that is known."""
    enrollment: dict[str, list[str]] = field(default_factory=dict)
    """Each claimed speaker's files, if the trials are still to be scored."""
    prompts: pd.Series = field(default_factory=pd.Series)
    """The prompt file of each clip that has one, by row index."""
    notes: list[str] = field(default_factory=list)
    similarity: Floats | None = None
    """The cosine between each clip and its prompt, or NaN."""
    verifier: dict[str, str] | None = None
    """The name and fingerprint of the model that ran."""

    @property
    def needs_verifier(self) -> bool:
        """Whether any trial or prompt is still to be scored."""
        return bool(self.enrollment) or not self.prompts.empty

    def skip_verification(self, reason: str) -> SpeakerTests:
        """Return the tests that need no verifier, with a note that gives `reason`."""
        note = f"Speaker verification was skipped: {reason}."
        return SpeakerTests(None if self.enrollment else self.trials, notes=[*self.notes, note])

    def run(self, embedder: VoiceEmbedder, paths: pd.Series, cache_directory: Path, shards: Shards) -> SpeakerTests:
        """Return these tests with their scores. `paths` has the file of each row."""
        cache = ResultCache(cache_directory, ["verifier", embedder.fingerprint])
        tests = replace(self, verifier={"name": embedder.name, "fingerprint": embedder.fingerprint})
        if self.trials is not None and self.enrollment:
            pairs = list(zip(paths[self.trials["row"]], self.trials["spk"], strict=True))
            scores = _compute_cosines(embedder, pairs, self.enrollment, cache, shards)
            trials = self.trials.assign(asv_score=scores).dropna(subset="asv_score")
            tests = replace(tests, trials=trials, notes=tests.notes + _describe_unscored(scores, "trials"))
        if not self.prompts.empty:
            pairs = list(zip(paths[self.prompts.index], self.prompts, strict=True))
            scores = _compute_cosines(embedder, pairs, {path: [path] for path in self.prompts}, cache, shards)
            similarity = pd.Series(scores, self.prompts.index).reindex(paths.index).to_numpy()
            notes = tests.notes + _describe_unscored(scores, "clips with a prompt")
            tests = replace(tests, similarity=similarity, notes=notes)
        return tests


def plan_speaker_tests(
    clips: Clips, verifier: str | None, asv_scores: Path | None, asv_trials: Path | None
) -> SpeakerTests:
    """Read every list that speaker verification needs, so that a bad one fails before any clip is scored.

    Args:
        clips: The clips, with ids.
        verifier: An external model, `NO_VERIFIER`, or None for our own voice embedding.
        asv_scores: A verifier's precomputed scores for track 2.
        asv_trials: The trial list, if it is not ASVspoof 5's own.

    Returns:
        The tests. Without any of the three options, these are whichever the data allows.

    Raises:
        ValueError: If an option was given that the data cannot serve.
    """
    can_verify = verifier != NO_VERIFIER
    is_requested = can_verify and verifier is not None
    prompts = _resolve_prompt_paths(clips) if can_verify else pd.Series()
    corpus = None
    if asvspoof5.CORPUS.name in clips.names:
        index = clips.names.index(asvspoof5.CORPUS.name)
        corpus = (clips.directories[index], clips.splits[index])
    if is_requested and asv_scores and prompts.empty:
        raise ValueError("give either --asv-scores or --verifier")
    if asv_scores is None and not (can_verify and corpus):
        if asv_trials is not None:
            raise ValueError("--asv-trials needs --asv-scores, or a verifier and ASVspoof 5's enrolment lists")
        if is_requested and prompts.empty:
            raise ValueError(
                f"--verifier needs ASVspoof 5's enrolment lists, or clips with a {PROMPT_COLUMN} column, as X-Voice has"
            )
        return SpeakerTests(prompts=prompts)
    try:
        return replace(_plan_track2(clips, corpus, asv_scores, asv_trials), prompts=prompts)
    except FileNotFoundError, ValueError:
        if is_requested or asv_scores or asv_trials:
            raise
        note = "Track 2 was skipped: it needs this split's trial and enrolment lists, and audio for every trial class."
        return SpeakerTests(prompts=prompts, notes=[note])


def summarize_similarity(rows: pd.DataFrame, similarity: Floats) -> list[SimilarityRow]:
    """Return each generator's mean similarity, over all languages and in each, with the real clips as a baseline."""
    generators = rows["generator"].replace("", UNKNOWN_GROUP).where(rows["label"] != REAL, "real")
    table = pd.DataFrame(
        {"generator": generators, "lang": rows["lang"], "cosine": similarity, "cluster": find_clusters(rows).indices}
    ).dropna()
    by_language = table[table["lang"] != ""] if table["lang"].nunique() > 1 else None
    table = pd.concat([table.assign(lang=ALL_LANGUAGES), by_language])
    entries: list[SimilarityRow] = []
    for (generator, language), group in table.groupby(["generator", "lang"], sort=False):
        mean = float(group["cosine"].mean())
        sample_size = compute_effective_count(group["cosine"].to_numpy(), group["cluster"].to_numpy())
        half_width = float(Z * group["cosine"].std() / sample_size**0.5)
        interval = [mean - half_width, mean + half_width] if len(group) >= MIN_CLIP_COUNT else None
        entries.append(
            {"generator": generator, "lang": language, "clips": len(group), "mean": mean, "interval": interval}
        )
    return sorted(entries, key=lambda row: (row["lang"] != ALL_LANGUAGES, row["lang"], row["generator"] != "real"))


def _plan_track2(
    clips: Clips, corpus: tuple[Path, str] | None, asv_scores: Path | None, asv_trials: Path | None
) -> SpeakerTests:
    if asv_trials is not None:
        all_trials = read_trial_list(asv_trials)
    elif corpus:
        all_trials = asvspoof5.read_track2_trials(*corpus)
    else:
        raise ValueError("--asv-scores needs --asv-trials, the list of trials, for data other than asvspoof5")
    all_trials = all_trials.assign(row=pd.Index(clips.rows["id"]).get_indexer(all_trials["filename"]))
    trials = all_trials[all_trials["row"] >= 0]
    requirement = "a clip of this data"
    enrollment: dict[str, list[str]] = {}
    if corpus and asv_scores is None:
        enrollment = asvspoof5.read_enrolment(*corpus).query("path != ''").groupby("spk")["path"].agg(list).to_dict()
        trials = trials[trials["spk"].isin(list(enrollment))]
        requirement += " and a speaker with enrolment audio"
    if absent_classes := set(TRIAL_CLASSES) - set(trials["asv_label"].unique()):
        raise ValueError(
            f"no {min(absent_classes)} trial names {requirement}; the clips' ids are like {clips.rows['id'][0]}"
        )
    trials = trials.reset_index(drop=True)
    if asv_scores is not None:
        trials = trials.assign(asv_score=score_files.read_asv_scores(asv_scores, trials))
    note = f"Track 2: {len(trials):,} of {len(all_trials):,} trials name {requirement}."
    return SpeakerTests(trials, enrollment, notes=[note] if len(trials) < len(all_trials) else [])


def _resolve_prompt_paths(clips: Clips) -> pd.Series:
    """A relative path starts at its dataset's directory, as the clips' own paths do."""
    if PROMPT_COLUMN not in clips.rows:
        return pd.Series()
    prompts = get_text_column(clips.rows, PROMPT_COLUMN).copy()
    for index, directory in enumerate(clips.directories):
        if (mask := (clips.dataset_indices == index) & (prompts != "").to_numpy()).any():
            prompts[mask] = resolve_paths(prompts[mask].tolist(), directory)[0]
    return prompts[prompts != ""]


def _compute_cosines(
    embedder: VoiceEmbedder,
    pairs: list[tuple[str, str]],
    references: Mapping[str, Sequence[str]],
    cache: ResultCache,
    shards: Shards,
) -> Floats:
    """Return the cosine, or NaN, for each pair of a file and a key of `references`. No embedding is stored."""
    names_by_path: dict[str, list[str]] = {}
    for path, name in pairs:
        names_by_path.setdefault(path, []).append(name)
    reference_keys = {name: "".join(map(compute_file_key, paths)) for name, paths in references.items()}

    def compare_files(paths: Iterable[str]) -> Iterator[list[float]]:
        paths = list(paths)
        centroids = _compute_centroids(
            embedder, {name: references[name] for path in paths for name in names_by_path[path]}
        )
        for path, embedding in zip(paths, embedder.embed(paths), strict=True):
            yield [
                float(embedding @ centroids[name]) if embedding is not None and name in centroids else np.nan
                for name in names_by_path[path]
            ]

    cosines = map_files(
        compare_files,
        list(names_by_path),
        cache,
        shards,
        "verifier: clips",
        get_key=lambda path: " ".join([compute_file_key(path), *map(reference_keys.__getitem__, names_by_path[path])]),
        is_cacheable=lambda values: not np.isnan(values).any(),
    )
    iterators = dict(zip(names_by_path, map(iter, cosines), strict=True))
    return np.array([next(iterators[path]) for path, _ in pairs])


def _compute_centroids(embedder: VoiceEmbedder, references: Mapping[str, Sequence[str]]) -> dict[str, Floats]:
    files = [(name, path) for name, paths in references.items() for path in paths]
    embeddings = track_progress(embedder.embed(path for _, path in files), len(files), "verifier: references")
    sums: dict[str, Floats] = {}
    for (name, _), embedding in zip(files, embeddings, strict=True):
        if embedding is not None:
            sums[name] = sums.get(name, 0) + embedding.astype(np.float64)
    return {name: total / np.linalg.norm(total) for name, total in sums.items()}


def _describe_unscored(scores: Floats, noun: str) -> list[str]:
    if count := np.isnan(scores).sum():
        return [f"The verifier left out {count:,} of {len(scores):,} {noun}, whose audio it could not use."]
    return []
