"""`evaluate`: from datasets and models to a directory of results."""

import hashlib
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from real_or_clone.augmentation.conditions import NO_CONDITION, Condition, select_conditions
from real_or_clone.augmentation.registry import register_effects
from real_or_clone.batch import Shards
from real_or_clone.clips import Clips, load_clips
from real_or_clone.evaluation import score_export
from real_or_clone.evaluation.estimates import validate_breakdown_columns
from real_or_clone.evaluation.report import EXCERPT_DIRECTORY, LATEX_FILE, REPORT_FILE, write_report
from real_or_clone.evaluation.scoring import (
    ModelRun,
    System,
    group_files_by_system,
    hash_clips,
    read_precomputed_scores,
    score_clips,
)
from real_or_clone.evaluation.spans import FakeSpans, read_fake_spans
from real_or_clone.evaluation.speakers import SpeakerTests, VoiceEmbedder, plan_speaker_tests, summarize_similarity
from real_or_clone.evaluation.summary import build_record
from real_or_clone.external.fake_label import LabelPrompt
from real_or_clone.external.function import FUNCTION_PREFIX
from real_or_clone.intervals import Mask, find_clusters
from real_or_clone.models import Detector, ModelOptions, PrecisionName, get_model_names, load_models
from real_or_clone.records import EVALUATION_FILE, EvaluationRecord
from real_or_clone.reporting.directories import build_run_directory
from real_or_clone.utils.files import read_toml, write_if_changed
from real_or_clone.utils.locks import lock_directory

CACHE_DIRECTORY = ".scores"
OFFICIAL_DIRECTORY = "asvspoof"
OUTPUT_PATTERNS = (
    EVALUATION_FILE, REPORT_FILE, LATEX_FILE, "clips.csv", f"{OFFICIAL_DIRECTORY}/*", f"{EXCERPT_DIRECTORY}/*",
)  # fmt: skip
# In evaluation.json, a value at this depth, such as a breakdown's row, takes one line.
JSON_LINE_DEPTH = 5


@dataclass(frozen=True)
class EvaluationPlan:
    """What an evaluation covers, apart from its models."""

    clips: Clips
    conditions: list[Condition]
    """`NO_CONDITION` comes first."""
    breakdown_columns: list[str]
    fake_spans: FakeSpans
    channel_sample: Mask
    """The clips that are scored under the other conditions."""


def evaluate(
    data: str | Path | Sequence[str | Path],
    models: Sequence[str | Path | Callable[[Waveform], float]] = (),
    output: str | Path | None = None,
    *,
    scores: Sequence[str] = (),
    split: str | None = None,
    channels: Sequence[str] = (),
    channel_clips: int | None = None,
    sounds: Path | None = None,
    settings: str | Path | None = None,
    by: Sequence[str] = (),
    precision: PrecisionName = "auto",
    device: str | None = None,
    fake_labels: Sequence[str] = (),
    trust_remote_code: bool = False,
    ask_label: LabelPrompt | None = None,
    verifier: str | None = None,
    asv_scores: Path | None = None,
    asv_trials: Path | None = None,
    embed_audio: bool = False,
) -> tuple[EvaluationRecord, Path] | None:
    """Score labelled clips with one or more models, and write the metrics, a report and the per-clip scores.

    All arguments are validated before the first clip is scored. A repeated call resumes from the cached scores.

    Args:
        data: One or more of a config name, `NAME=DIRECTORY`, a manifest, or a directory with `real/` and `clone/`.
        models: Each is `default`, a directory, a Hub id, `python:MODULE:CALLABLE`, or a function from a 16 kHz
            waveform to a score that is higher for a clone. With none, the default detector is evaluated.
        output: The output directory. The default is named for the run, under `evaluations/`.
        scores: Other systems' score files, each as `NAME=FILE`.
        split: `train`, `validation`, `test` or `all`. The default is the first of test, validation and all to exist.
        channels: The conditions under which every clip is scored again, or `all`. Any registered effect is one.
        channel_clips: The maximum number of clips to score under each channel. The default is all of them.
        sounds: A manifest or directory of recorded backgrounds and impulse responses for `channels`.
        settings: A settings file whose `[effects]` table defines further channels.
        by: Further manifest columns to break the metrics down by.
        precision: `fp32` turns the fast path off.
        device: Where the models run. The default is a GPU if one works.
        fake_labels: For external models, the labels that mean fake, each as `LABEL` or `MODEL=LABEL`.
        trust_remote_code: Whether external models may run their own code or load pickles.
        ask_label: Called to choose the fake label of a model whose label names are ambiguous.
        verifier: An `AutoModelForAudioXVector` model for track 2 and speaker similarity, or `none` to skip both.
            The default is our own voice embedding.
        asv_scores: A speaker verifier's precomputed scores for track 2.
        asv_trials: Track 2's trial list, if it is not ASVspoof 5's own.
        embed_audio: Whether the report holds the audio of the most confident errors.

    Returns:
        The content of `evaluation.json` and the output directory, or None in all processes but the first.

    Raises:
        ValueError: If the data, a model or an option is invalid.
        FileExistsError: If `output` has files of the same names that `evaluate` did not write, or is in use.
    """
    data = [data] if isinstance(data, str | Path) else data
    plan = plan_evaluation(
        data, split=split, channels=channels, channel_clips=channel_clips, sounds=sounds, settings=settings, by=by
    )
    paths = plan.clips.rows["path"].tolist()
    score_files = group_files_by_system(scores)
    precomputed = [read_precomputed_scores(name, files, plan.clips) for name, files in score_files.items()]
    speaker_tests = plan_speaker_tests(plan.clips, verifier, asv_scores, asv_trials)

    shards = Shards()
    options = ModelOptions(
        precision=precision,
        device=shards.select_device(device),
        fake_labels=fake_labels,
        trust_remote_code=trust_remote_code,
        ask_label=ask_label if shards.count == 1 else None,
    )
    detectors = load_models(models, options)
    if conflicts := {detector.name for detector in detectors} & set(score_files):
        raise ValueError(f"--scores {min(conflicts)} has the name of a model; give it another")
    embedder = _load_embedder(verifier, detectors, options) if speaker_tests.needs_verifier else None
    systems: list[System] = [*detectors, *precomputed]
    if output is None:
        names = "+".join(system.name for system in systems) + ("_fp32" if precision == "fp32" else "")
        inputs = [*data, *models, *(file for files in score_files.values() for file in files)]
        output = build_run_directory("evaluations", data, [plan.clips.split, names], inputs)
    output = Path(output)
    cache_directory = output / CACHE_DIRECTORY

    with lock_directory(output, CACHE_DIRECTORY, OUTPUT_PATTERNS) if shards.is_main else nullcontext():
        ids_checksum = zlib.crc32(plan.clips.rows["id"].str.cat(sep="\n").encode())
        # A callable has a random fingerprint in each process.
        fingerprints = [detector.fingerprint for detector in detectors if not detector.name.startswith(FUNCTION_PREFIX)]
        shards.require_same((ids_checksum, fingerprints))
        results = [
            {
                condition.name: score_clips(detector, paths, condition, plan.channel_sample, cache_directory, shards)
                for condition in plan.conditions
            }
            for detector in detectors
        ]
        results += [{NO_CONDITION: system.results} for system in precomputed]
        if embedder:
            speaker_tests = speaker_tests.run(embedder, plan.clips.rows["path"], cache_directory, shards)
        elif speaker_tests.needs_verifier:
            speaker_tests = speaker_tests.skip_verification("the detector has no voice embedding; pass --verifier")
        hashes = hash_clips(systems, paths, cache_directory, shards)
        shards.close()
        if not shards.is_main:
            return None
        runs = [ModelRun.from_results(system, tables, hashes) for system, tables in zip(systems, results, strict=True)]
        return write_results(output, plan, runs, speaker_tests, embed_audio), output


def plan_evaluation(
    data: Sequence[str | Path],
    *,
    split: str | None = None,
    channels: Sequence[str] = (),
    channel_clips: int | None = None,
    sounds: Path | None = None,
    settings: str | Path | None = None,
    by: Sequence[str] = (),
) -> EvaluationPlan:
    """Load the clips and validate the conditions and breakdowns. The arguments are those of `evaluate`."""
    for option, value in {"--sounds": sounds, "--settings": settings, "--channel-clips": channel_clips}.items():
        if value and not channels:
            raise ValueError(f"{option} has no effect without --channel; name a channel, or use --channel all")
    if channel_clips is not None and channel_clips < 2:
        raise ValueError(f"channel_clips must be at least 2, got {channel_clips}")
    if settings:
        register_effects(read_toml(Path(settings)).get("effects", {}))
    clips = _select_clips(data, split)
    columns = [column for column in by if column in clips.rows or not (column == "channel" and channels)]
    validate_breakdown_columns(clips.rows, columns)
    conditions = select_conditions(channels, sounds, clips.list_real_files()) if channels else []
    # A condition that cannot run would otherwise fail only after the earlier ones, which may take hours.
    noise = np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE_HZ // 2).astype(np.float32)
    for condition in conditions:
        condition.apply(noise)
    sample = _sample_clips(clips, channel_clips) if channel_clips else np.ones(len(clips.rows), bool)
    return EvaluationPlan(clips, [Condition(NO_CONDITION), *conditions], columns, read_fake_spans(clips.rows), sample)


def write_results(
    directory: Path, plan: EvaluationPlan, runs: Sequence[ModelRun], speaker_tests: SpeakerTests, embed_audio: bool
) -> EvaluationRecord:
    """Compute the metrics from per-clip scores, and write every output file.

    Args:
        directory: The output directory, which must exist.
        plan: The clips, conditions and breakdowns.
        runs: Each system's scores.
        speaker_tests: The results of speaker verification, if any.
        embed_audio: Whether the report holds the audio of the most confident errors.

    Returns:
        The content of `evaluation.json`.
    """
    is_held_out = ~np.any([run.is_trained_on for run in runs], axis=0)
    clips = replace(plan.clips, notes=plan.clips.notes + speaker_tests.notes)
    record = build_record(clips, runs, is_held_out, plan.breakdown_columns, plan.fake_spans)
    if conditions := plan.conditions[1:]:
        record["channels"] = {condition.name: condition.describe() for condition in conditions}
        if not plan.channel_sample.all():
            record["data"]["channel_clips"] = int((plan.channel_sample & is_held_out).sum())
    if speaker_tests.verifier:
        record["verifier"] = speaker_tests.verifier
    if speaker_tests.similarity is not None:
        record["speaker_similarity"] = summarize_similarity(clips.rows, speaker_tests.similarity)
    score_export.write_clip_table(directory / "clips.csv", clips, runs, speaker_tests.similarity)
    score_export.write_official_files(
        directory / OFFICIAL_DIRECTORY, clips, runs, is_held_out, speaker_tests.trials, record["models"]
    )
    write_if_changed(directory / EVALUATION_FILE, f"{_format_json(record)}\n".encode())
    write_report(directory, record, clips.select(is_held_out), [run.select(is_held_out) for run in runs], embed_audio)
    return record


def _select_clips(data: Sequence[str | Path], split: str | None) -> Clips:
    all_clips, is_selected = load_clips(data, split)
    clips = all_clips.select(is_selected).assign_ids()
    if (is_duplicate := clips.rows["path"].duplicated()).any():
        raise ValueError(f"{clips.rows['path'][is_duplicate].iloc[0]} is listed more than once, and would count twice")
    if unsplit_count := int((all_clips.rows["split"][~is_selected] == "").sum()):
        return replace(clips, notes=[*clips.notes, f"Left out {unsplit_count:,} clips that have no split."])
    return clips


def _sample_clips(clips: Clips, size: int) -> Mask:
    """Take clips from each class in turn, and within it from each cluster in turn. Samples are nested."""
    table = clips.rows[["label"]].assign(
        cluster=find_clusters(clips.rows).indices,
        key=[hashlib.sha256(path.encode()).hexdigest() for path in clips.get_relative_paths()],
    )
    table = table.sort_values("key", kind="stable")
    for columns in (["label", "cluster"], ["label"]):
        table = table.assign(rank=table.groupby(columns).cumcount()).sort_values("rank", kind="stable")
    return clips.rows.index.isin(table.index[:size])


def _load_embedder(verifier: str | None, detectors: Sequence[Detector], options: ModelOptions) -> VoiceEmbedder | None:
    """Without `verifier`, use the first model that has a voice embedding, or else the default detector."""
    if verifier is not None:
        from real_or_clone.external.network import Verifier  # Imports transformers.

        model = Verifier(str(verifier), device=options.device, trust_remote_code=options.trust_remote_code)
        return VoiceEmbedder(get_model_names([str(verifier)])[0], model.fingerprint, model.embed)
    if not any(detector.has_voices for detector in detectors):
        detectors = load_models([None], replace(options, fake_labels=()))
    detector = next((detector for detector in detectors if detector.has_voices), None)
    return VoiceEmbedder(detector.name, detector.fingerprint, detector.embed_many) if detector else None


def _format_json(value: object, depth: int = 0) -> str:
    """Indent the outer levels only, which keeps the file small and gives each table row one line in a diff."""
    indent = "\n" + " " * depth
    if depth < JSON_LINE_DEPTH and value and isinstance(value, Mapping):
        items = (f"{indent} {json.dumps(key)}: {_format_json(item, depth + 1)}" for key, item in value.items())
        return "{" + ",".join(items) + indent + "}"
    if depth < JSON_LINE_DEPTH and value and isinstance(value, list) and isinstance(value[0], Mapping | str):
        return "[" + ",".join(f"{indent} {_format_json(item, depth + 1)}" for item in value) + indent + "]"
    return json.dumps(value, allow_nan=False, separators=(",", ":"))
