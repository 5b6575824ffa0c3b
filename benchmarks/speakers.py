"""Speaker verification and diarization, on recordings made from clips whose speaker is known.

    python -m benchmarks.speakers MANIFEST [--sounds DIRECTORY] [--split test] [--trials 40] [--model M]
    python -m benchmarks.speakers MANIFEST --verifier M --fit > fitted.json

With `--verifier`, that model's embeddings are compared. `--fit` prints a calibration for them, fitted on speakers that
the report does not use.
"""

import json
import time
import tracemalloc
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from airealnet.result import Chunk, Result
from airealnet.scoring import DecisionPolicy, RecordingScores
from airealnet.segments import pool_voice
from airealnet.speakers import diarize
from airealnet.voices import Verifier, VoiceCalibration, Voices, concatenate_voices, create_voices, group_voices
from benchmarks.harness import VERDICTS, create_parser, print_header, print_row
from benchmarks.mixtures import Excerpt, Mixture, Placement, join_excerpts, list_excerpts, score_mixtures
from builders.rows import load_rows
from builders.schema import CLONE, REAL
from real_or_clone.augmentation.conditions import NO_CONDITION
from real_or_clone.metrics import eer
from real_or_clone.models import load_detector
from real_or_clone.training.voice_calibration import (
    MAX_SPEAKER_CLIPS,
    MIN_SPEAKER_CLIPS,
    VoiceClip,
    build_trials,
    compute_trial_llrs,
    fit_voice_calibration,
)

PROBE_S = 5.0
VERIFICATION_CONDITIONS = (NO_CONDITION, "opus12", "ambience", "g711")
TURN_RANGE_S = (2.0, 4.0)
PAUSES_S = (0.5, 0.0)
LONG_MEETING_S = 600.0
# No speaker has minutes of speech, so a long meeting reuses clips, each time at another speed in this range.
SPEED_RANGE = (0.97, 1.03)
GRID_S = 0.01

type Key = tuple[str, str | int]
"""The kind of recording, and its clip or trial."""


def list_people(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the real clips of each speaker who has at least MIN_SPEAKER_CLIPS."""
    groups = rows[(rows["label"] == REAL) & (rows["speaker"] != "")].groupby(["source", "speaker"])
    return [clips.head(MAX_SPEAKER_CLIPS) for _, clips in groups if len(clips) >= MIN_SPEAKER_CLIPS]


def list_synthetic_voices(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the clips of each generator and origin. Where the speaker is unknown they may hold several voices."""
    groups = rows[rows["label"] == CLONE].groupby(["origin", "generator", "speaker"])
    return [clips.head(MIN_SPEAKER_CLIPS) for _, clips in groups if len(clips) >= MIN_SPEAKER_CLIPS]


def draw_people(people: Sequence[pd.DataFrame], count: int, rng: np.random.Generator) -> list[pd.DataFrame]:
    """Draw different people from one corpus, so that the microphone does not tell them apart."""
    sources = pd.Series([clips["source"].iloc[0] for clips in people])
    source = rng.choice(sorted(sources[sources.map(sources.value_counts()) >= count].unique()))
    return [people[index] for index in rng.choice(sources.index[sources == source], count, replace=False)]


def cut_turns(clips: pd.DataFrame, person: int, rng: np.random.Generator, speed: float = 1.0) -> list[Excerpt]:
    """Cut clips into turns whose durations are in TURN_RANGE_S."""
    min_turn_s, max_turn_s = TURN_RANGE_S
    turns = []
    for clip in list_excerpts(clips, person):
        clip = clip._replace(duration_s=clip.duration_s / speed, speed=speed)
        if clip.duration_s > max_turn_s:
            cut_s = rng.uniform(min_turn_s, min(max_turn_s, clip.duration_s - min_turn_s))
            turns += [
                clip._replace(duration_s=cut_s),
                clip._replace(offset_s=cut_s, duration_s=clip.duration_s - cut_s),
            ]
        elif clip.duration_s >= min_turn_s:
            turns.append(clip)
    return turns


def plan_verification(rows: pd.DataFrame) -> Iterator[tuple[Key, Mixture]]:
    """Plan the first PROBE_S of each known speaker's clips in each condition, and of the clones of those speakers."""
    real_rows = pd.concat(list_people(rows))
    is_imitation = (rows["label"] == CLONE) & rows["speaker"].isin(real_rows["speaker"])
    imitations = rows[is_imitation].groupby("speaker").head(MAX_SPEAKER_CLIPS)
    for clip in list_excerpts(pd.concat([real_rows, imitations])):
        probe = clip._replace(duration_s=min(clip.duration_s, PROBE_S))
        for condition in VERIFICATION_CONDITIONS[: 1 if clip.is_clone else None]:
            yield (condition, clip.path), join_excerpts([probe], condition=condition)


def plan_dialogues(rows: pd.DataFrame, trial_count: int) -> Iterator[tuple[Key, Mixture]]:
    """Plan a real and a synthetic speaker who take turns."""
    rng = np.random.default_rng(0)
    people = list_people(rows)
    synthetic_voices = list_synthetic_voices(rows)
    trial = 0
    while trial < trial_count:
        speakers = [*draw_people(people, 1, rng), synthetic_voices[rng.integers(len(synthetic_voices))]]
        turns = [cut_turns(speakers[person], int(person), rng) for person in rng.permutation(2)]
        if min(map(len, turns)) < MIN_SPEAKER_CLIPS:
            continue
        alternating = [turn for pair in zip(*turns, strict=False) for turn in pair]
        for condition in (NO_CONDITION, "g711"):
            for pause_s in PAUSES_S:
                yield (f"{condition}, {pause_s:g} s pauses", trial), join_excerpts(alternating, pause_s, condition)
        trial += 1


def plan_meetings(rows: pd.DataFrame, trial_count: int, long_trial_count: int) -> Iterator[tuple[Key, Mixture]]:
    """Plan two to six real people who take turns: with each clip once, and for LONG_MEETING_S."""
    rng = np.random.default_rng(0)
    people = list_people(rows)
    for trial in range(trial_count + long_trial_count):
        is_long = trial >= trial_count
        speakers = draw_people(people, 2 + trial % 5, rng)
        turns: list[Excerpt] = []
        while not turns or (is_long and sum(turn.duration_s + PAUSES_S[0] for turn in turns) < LONG_MEETING_S):
            speed = rng.uniform(*SPEED_RANGE) if turns else 1.0
            new_turns = [turn for person, clips in enumerate(speakers) for turn in cut_turns(clips, person, rng, speed)]
            turns += [new_turns[index] for index in rng.permutation(len(new_turns))]
        yield ("ten minutes" if is_long else "each clip once", trial), join_excerpts(turns, PAUSES_S[0])


def plan_monologues(rows: pd.DataFrame, clip_count: int) -> Iterator[tuple[Key, Mixture]]:
    """Plan each known speaker's clips joined together, and single clips of both labels."""
    for index, clips in enumerate(list_people(rows)):
        yield ("joined clips", index), join_excerpts(list_excerpts(clips), PAUSES_S[0])
    for clip in list_excerpts(rows.sample(frac=1, random_state=0).head(clip_count)):
        yield ("one clip", clip.path), join_excerpts([clip])


def select_fit_rows(rows: pd.DataFrame) -> pd.Series:
    """Mark the speakers of the calibration: those of `train`, and half of the callers, who are all in `validation`."""
    is_even = rows["speaker"].map(lambda speaker: zlib.crc32(speaker.encode()) % 2 == 0)
    is_training_speaker = rows["speaker"].isin(rows["speaker"][(rows["split"] == "train") & (rows["label"] == REAL)])
    return is_training_speaker | ((rows["note"] == "call") & is_even)


def list_clips(
    rows: pd.DataFrame, scores: Mapping[Key, RecordingScores], condition: str, window_count: int | None = None
) -> list[VoiceClip]:
    """Return the voice of each row that was scored in `condition`, from its first `window_count` windows."""
    clips = []
    for path, corpus, speaker in zip(rows["path"], rows["source"], rows["speaker"], strict=True):
        if (condition, path) in scores:
            for windows in scores[condition, path].list_windows_by_side().values():
                voice = pool_voice(windows[:window_count], windows[0].context.verifier_voices is not None)
                clips.append(VoiceClip(voice, corpus, speaker, path))
    return clips


def fit_calibration(rows: pd.DataFrame, scores: Mapping[Key, RecordingScores]) -> dict[str, float]:
    """Return a `voice_calibration` that is fitted on the speakers of `select_fit_rows`."""
    rows = rows[select_fit_rows(rows) & (rows["label"] == REAL)]
    trials = []
    for condition in VERIFICATION_CONDITIONS:
        probes = list_clips(rows, scores, condition) + list_clips(rows, scores, condition, window_count=2)
        for reference_condition in dict.fromkeys([NO_CONDITION, condition]):
            references = list_clips(rows, scores, reference_condition)
            trials += [build_trials(probes, references, reference_count) for reference_count in (1, 3)]
    return fit_voice_calibration(pd.concat(trials), list_clips(rows, scores, NO_CONDITION, window_count=1))


def format_percent(values: Sequence[bool] | np.ndarray) -> str:
    """Return the fraction of true `values` as a percentage."""
    return f"{np.mean(values):.1%}"


def format_verification_metrics(trials: pd.DataFrame, calibration: VoiceCalibration) -> list[str]:
    """Return the cells of one row of `report_verification`, from the speaker count on."""
    llrs = compute_trial_llrs(calibration, trials)
    target_llrs = llrs[trials["is_same"]]
    nontarget_llrs = llrs[~trials["is_same"]]
    rates = [target_llrs > calibration.same_above, target_llrs < calibration.different_below]
    rates.append(nontarget_llrs > calibration.same_above)
    return [str(trials["speaker"].nunique()), f"{eer(target_llrs, nontarget_llrs):.1%}", *map(format_percent, rates)]


def report_verification(
    rows: pd.DataFrame, scores: Mapping[Key, RecordingScores], calibration: VoiceCalibration
) -> None:
    """Print the error rates of matching by condition and by corpus, the matches of clones, and grouping."""
    rows = rows[~select_fit_rows(rows)]
    real_rows = rows[rows["label"] == REAL]
    is_call = real_rows["note"] == "call"
    print_header(["speech", "probe", "references", "speakers", "EER", "right: same", "right: different", "other: same"])
    for name, selected_rows, conditions in [
        ("read", real_rows[~is_call], VERIFICATION_CONDITIONS),
        ("calls", real_rows[is_call], [NO_CONDITION]),
    ]:
        references = list_clips(selected_rows, scores, NO_CONDITION)
        for condition in conditions:
            for reference_count in (3, 1)[: None if condition == NO_CONDITION else 1]:
                trials = build_trials(list_clips(selected_rows, scores, condition), references, reference_count)
                print_row(name, condition, reference_count, *format_verification_metrics(trials, calibration))
    references = list_clips(real_rows[~is_call], scores, NO_CONDITION)
    for corpus, trials in build_trials(references, references, 3).groupby("corpus"):
        if not trials["is_same"].all():
            print_row(corpus, NO_CONDITION, 3, *format_verification_metrics(trials, calibration))

    references = list_clips(real_rows, scores, NO_CONDITION)
    llrs = []
    for clone in list_clips(rows[rows["label"] == CLONE], scores, NO_CONDITION):
        if voices := [reference.voice for reference in references if reference.speaker == clone.speaker][:3]:
            llrs.append(calibration.compare_voices(clone.voice, concatenate_voices(voices).pool()).item())
    same = format_percent(np.array(llrs) > calibration.same_above)
    different = format_percent(np.array(llrs) < calibration.different_below)
    print(f"\nOf {len(llrs)} clones, {same} are `same` as the person imitated, and {different} `different`.")

    groups = pd.Series(group_voices([clip.voice.to_dict() for clip in references], calibration), dtype=float).to_numpy()
    speakers = np.array([clip.speaker for clip in references])
    pairs = np.triu_indices(len(speakers), 1)
    is_grouped, is_same = ((labels[:, None] == labels)[pairs] for labels in (groups, speakers))
    precision = format_percent(is_same[is_grouped])
    recall = format_percent(is_grouped[is_same])
    print(
        f"Grouping {len(speakers)} clips of {len(set(speakers))} people: pair precision {precision}, recall {recall}."
    )


def measure_marked_seconds(result: Result, mixture: Mixture) -> np.ndarray:
    """Return [real, synthetic] x [marked, total] seconds of speech, where speech is what the timeline covers."""
    times_s = np.arange(0, mixture.seconds, GRID_S)

    def rasterize(spans: Sequence[Chunk] | Sequence[Placement]) -> np.ndarray:
        return sum(((times_s >= span.start_s) & (times_s < span.end_s) for span in spans), np.zeros_like(times_s)) > 0

    is_marked = rasterize(result.suspect)
    seconds = []
    for is_clone in (False, True):
        turns = [placement for placement in mixture.placements if placement.excerpt.is_clone == is_clone]
        is_speech = rasterize(turns) & rasterize(result.timeline)
        seconds.append([(is_speech & is_marked).sum(), is_speech.sum()])
    return np.array(seconds) * GRID_S


def group_by_kind(results: Mapping[Key, Result]) -> dict[str, dict[Key, Result]]:
    """Split `results` by the first item of their keys."""
    return {kind: {key: result for key, result in results.items() if key[0] == kind} for kind, _ in results}


def report_dialogues(mixtures: Mapping[Key, Mixture], results: Mapping[Key, Result]) -> None:
    """Print the fractions of synthetic and of real speech that suspect spans cover."""
    print_header(["dialogue", "synthetic marked", "real marked", *VERDICTS, "two or more speakers"])
    for kind, group in group_by_kind(results).items():
        real, synthetic = sum(measure_marked_seconds(result, mixtures[key]) for key, result in group.items())
        verdicts = Counter(result.verdict for result in group.values())
        is_split = format_percent([len(result.speakers) > 1 for result in group.values()])
        marked = (f"{marked_s / total_s:.1%}" for marked_s, total_s in (synthetic, real))
        print_row(kind, *marked, *(verdicts[verdict] for verdict in VERDICTS), is_split)


def report_meetings(mixtures: Mapping[Key, Mixture], results: Mapping[Key, Result]) -> None:
    """Print the verdicts on real meetings, and how often their speakers are counted right."""
    print_header(["real people", *VERDICTS, "speaker count exact", "too high"])
    for kind, group in group_by_kind(results).items():
        verdicts = Counter(result.verdict for result in group.values())
        counts = [len({placement.excerpt.person for placement in mixtures[key].placements}) for key in group]
        errors = np.array([len(result.speakers) for result in group.values()]) - counts
        print_row(kind, *(verdicts[verdict] for verdict in VERDICTS), *map(format_percent, [errors == 0, errors > 0]))


def report_monologues(policy: DecisionPolicy, scores: Mapping[Key, RecordingScores]) -> None:
    """Print how often one speaker has one entry, and the verdict that a model without voices would give."""
    print_header(["one speaker", "recordings", "one entry", "same verdict as without diarization"])
    results = {key: policy.build_result(recording) for key, recording in scores.items() if recording.chunks}
    for kind, group in group_by_kind(results).items():
        is_single = [len(result.speakers) == 1 for result in group.values()]
        agrees = [
            result.verdict == policy.build_result(drop_voices(scores[key])).verdict for key, result in group.items()
        ]
        print_row(kind, len(group), format_percent(is_single), format_percent(agrees))


def drop_voices(scores: RecordingScores) -> RecordingScores:
    """Return `scores` as a model without a voice projection would give them."""
    chunks = [chunk._replace(parts=[replace(part, voices=None) for part in chunk.parts]) for chunk in scores.chunks]
    return replace(scores, chunks=chunks)


def synthesize_voices(count: int, person_count: int, run_length: int, speech_s: float) -> Voices:
    """Return random embeddings whose person changes after every `run_length`."""
    rng = np.random.default_rng(0)
    people = rng.integers(person_count, size=count // run_length).repeat(run_length)
    embeddings = (
        rng.standard_normal((person_count, 128))[people] + rng.standard_normal((count, 128)) / (2 * speech_s) ** 0.5
    )
    return create_voices(embeddings, speech_s)


def report_overhead(policy: DecisionPolicy, scores: Sequence[RecordingScores], scoring_cpu_s: float) -> None:
    """Print the CPU time of checking recordings that took `scoring_cpu_s` to score, with and without speakers."""
    totals_s = []
    for recordings in (scores, list(map(drop_voices, scores))):
        start_s = time.process_time()
        for recording in recordings:
            policy.build_result(recording)
        totals_s.append(scoring_cpu_s + time.process_time() - start_s)
    print(f"\nCPU time: {totals_s[0]:.2f} s with speakers, and {totals_s[1]:.2f} s without.")


def report_cost(calibration: VoiceCalibration) -> None:
    """Print how the time and memory of diarization and grouping grow."""
    print_header(["work", "CPU seconds", "peak MB"])

    def print_cost(name: str, function: Callable[[], object]) -> None:
        tracemalloc.start()
        function()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        start_s = time.process_time()
        function()
        print_row(name, f"{time.process_time() - start_s:.2f}", round(peak_bytes / 1e6))

    for minutes in (20, 60, 180):
        windows = synthesize_voices(60 * minutes, 6, 4, 1.0)
        follows_pause = np.zeros(60 * minutes, bool)
        print_cost(
            f"Diarizing {minutes} minutes", partial(diarize, windows, follows_pause, calibration.speaker_threshold)
        )
    for count in (1_250, 2_500, 5_000):
        batch = synthesize_voices(count, count // 2, 1, 10.0)
        voices = [batch.select([index]).to_dict() for index in range(count)]
        print_cost(f"Grouping {count:,} recordings", partial(group_voices, voices, calibration))


def load_verifier(location: str) -> Verifier:
    """Load an external speaker verifier. Only this needs transformers."""
    from real_or_clone.external import network

    return network.Verifier(location)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--sounds", type=Path)
    parser.add_argument("--split", default="test", help="The rows of the dialogues, meetings and monologues.")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--model")
    parser.add_argument("--verifier", type=load_verifier)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    rows = load_rows(arguments.data)
    rows = rows.sort_values("path", key=lambda paths: paths.map(lambda path: Path(path).name))
    detector = load_detector(arguments.model)
    # The training clips of a few single-speaker corpora, and the clones, are in the fit of the voice projection.
    known_rows = rows[(rows["split"] != "train") | ((rows["label"] == REAL) & (rows["source"] != "LJSpeech"))]
    selected_rows = known_rows[select_fit_rows(known_rows) == arguments.fit]
    scores = score_mixtures(detector, dict(plan_verification(selected_rows)), arguments.sounds, arguments.verifier)
    if arguments.fit:
        print(json.dumps({"voice_calibration": fit_calibration(known_rows, scores)}, indent=2))
        return
    calibration = VoiceCalibration(**(arguments.verifier or detector.config).voice_calibration)
    report_verification(known_rows, scores, calibration)
    if arguments.verifier:
        return

    policy = DecisionPolicy.from_config(detector.config)
    rows = rows[rows["split"] == arguments.split]
    trial_count = arguments.trials
    for mixtures, report in [
        (dict(plan_dialogues(rows, trial_count)), report_dialogues),
        (dict(plan_meetings(rows, trial_count * 3 // 4, trial_count // 4)), report_meetings),
    ]:
        start_s = time.process_time()
        scores = score_mixtures(detector, mixtures)
        scoring_cpu_s = time.process_time() - start_s
        report(mixtures, {key: policy.build_result(scores[key]) for key in mixtures})
        report_overhead(policy, list(scores.values()), scoring_cpu_s)
    report_monologues(policy, score_mixtures(detector, dict(plan_monologues(rows, 5 * trial_count))))
    report_cost(calibration)


if __name__ == "__main__":
    main()
