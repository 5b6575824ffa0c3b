"""Fits the calibration of voice comparisons on clips whose speaker is known."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from airealnet.calibration import Floats
from airealnet.voices import (
    MIN_FIRM_LLR,
    MIN_MATCH_SPEECH_S,
    VoiceAttributes,
    VoiceCalibration,
    Voices,
    compute_cosines,
    concatenate_voices,
)

FIELD_BOUNDS = {
    "scale": (1.0, 100.0),
    "threshold": (-2.0, 1.5),
    "noise_s": (0.05, 10.0),
    "degradation_noise_s": (0.0, 20.0),
    "reliability_power": (0.5, 3.0),
    "narrowband_shift": (-0.5, 0.5),
    "mismatch_shift": (-0.5, 0.5),
    "norm_shift": (0.0, 2.0),
    "leading_shift": (0.0, 2.0),
}
# Half of the rate that the docs promise, because new speakers and microphones differ from those of the fit.
DEFAULT_ERROR_RATE = 0.005
MIN_TRIAL_COUNT = 20
# Lower norms than this quantile of the references' earn no lower threshold, which the trials could not support.
MIN_NORM_QUANTILE = 0.05
# The approximate fraction of speakers whom diarization may split in two.
SPLIT_RATE = 0.03
MIN_SPEAKER_CLIPS = 3
MAX_SPEAKER_CLIPS = 5


class VoiceClip(NamedTuple):
    """The pooled voice of one clip. Every version of a clip, cropped or processed, has the same `clip`."""

    voice: Voices
    corpus: str
    speaker: str
    clip: str


def build_trials(probes: Sequence[VoiceClip], references: Sequence[VoiceClip], reference_count: int) -> pd.DataFrame:
    """Compare each probe with every speaker of its corpus.

    Args:
        probes: The clips to verify.
        references: One version of each clip that may serve as a reference.
        reference_count: How many of a speaker's clips are pooled, if there are enough beside the probe.

    Returns:
        A row for each trial: `is_same`, `similarity`, the probe's `corpus`, `speaker` and `clip`, and the fields
        of `VoiceAttributes` with the prefixes `probe_` and `reference_`.
    """
    tables = []
    for (corpus, speaker), clips in _group_by_speaker(references).items():
        # Impostors meet the same enrollments as the speaker does: each leaves one clip out.
        for index, held_out in enumerate(clips if len(clips) > 1 else []):
            enrolled = (clips[index + 1 :] + clips[:index])[:reference_count]
            selected = [
                probe
                for probe in probes
                if probe.corpus == corpus and (probe.clip == held_out.clip or (probe.speaker != speaker and index == 0))
            ]
            if selected:
                tables.append(_compare_probes(selected, speaker, _stack_voices(enrolled).pool()))
    return pd.concat(tables, ignore_index=True)


def _group_by_speaker(clips: Iterable[VoiceClip]) -> dict[tuple[str, str], list[VoiceClip]]:
    clips_by_speaker: dict[tuple[str, str], list[VoiceClip]] = {}
    for clip in clips:
        clips_by_speaker.setdefault((clip.corpus, clip.speaker), []).append(clip)
    return clips_by_speaker


def _stack_voices(clips: Iterable[VoiceClip]) -> Voices:
    return concatenate_voices([clip.voice for clip in clips])


def _compare_probes(probes: Sequence[VoiceClip], speaker: str, reference: Voices) -> pd.DataFrame:
    voices = _stack_voices(probes)
    table = pd.DataFrame([probe[1:] for probe in probes], columns=VoiceClip._fields[1:])
    return table.assign(
        is_same=table["speaker"] == speaker,
        similarity=compute_cosines(voices, reference)[:, 0],
        **{f"probe_{name}": column for name, column in voices.compute_attributes()._asdict().items()},
        **{f"reference_{name}": column.item() for name, column in reference.compute_attributes()._asdict().items()},
    )


def compute_trial_llrs(calibration: VoiceCalibration, trials: pd.DataFrame) -> Floats:
    """Return the log-likelihood ratio of each row of `build_trials`."""
    probes = _get_attributes(trials, "probe")
    return calibration.compute_llr(trials["similarity"].to_numpy(), probes, _get_attributes(trials, "reference"))


def _get_attributes(trials: pd.DataFrame, side: str) -> VoiceAttributes:
    return VoiceAttributes(*(trials[f"{side}_{name}"].to_numpy() for name in VoiceAttributes._fields))


def fit_speaker_threshold(windows: Sequence[VoiceClip]) -> float:
    """Return the mean cosine between windows of different clips that all but SPLIT_RATE of the speakers exceed."""
    means = []
    for clips in _group_by_speaker(windows).values():
        voices = _stack_voices(clips)
        names = np.array([clip.clip for clip in clips])
        if (is_other_clip := names[:, None] != names).any():
            means.append(compute_cosines(voices, voices)[is_other_clip].mean())
    return float(np.quantile(means, SPLIT_RATE)) if means else VoiceCalibration.speaker_threshold


def fit_voice_calibration(
    trials: pd.DataFrame, windows: Sequence[VoiceClip] = (), error_rate: float = DEFAULT_ERROR_RATE
) -> dict[str, float]:
    """Fit `VoiceCalibration` by logistic regression, with both classes weighted equally.

    Args:
        trials: Rows of `build_trials`. They should vary in duration, noise and bandwidth.
        windows: Unaugmented excerpts of about 1 s, for the threshold of diarization.
        error_rate: The fraction of each class that may get the wrong firm verdict.

    Returns:
        The value of `voice_calibration` in the model's config.

    Raises:
        ValueError: If either class has fewer than MIN_TRIAL_COUNT trials.
    """
    trials = trials[trials["probe_speech_s"] >= MIN_MATCH_SPEECH_S]
    is_same = trials["is_same"].to_numpy(bool)
    counts = np.bincount(is_same, minlength=2)
    if counts.min() < MIN_TRIAL_COUNT:
        raise ValueError(
            f"trials needs {MIN_TRIAL_COUNT} rows of each class, got {counts[1]} same and {counts[0]} different"
        )
    weights = 1 / counts[is_same.astype(int)]
    # Platt's targets keep the scale finite when the classes separate completely.
    targets = np.where(is_same, (counts[1] + 1) / (counts[1] + 2), 1 / (counts[0] + 2))
    # An external verifier's embeddings have no `voice_norm`.
    min_norm = float(trials["reference_voice_norm"].quantile(MIN_NORM_QUANTILE)) or VoiceCalibration.min_norm

    def build_calibration(values: Floats) -> VoiceCalibration:
        return VoiceCalibration(**dict(zip(FIELD_BOUNDS, values.tolist(), strict=True)), min_norm=min_norm)

    def compute_loss(values: Floats) -> float:
        llrs = compute_trial_llrs(build_calibration(values), trials)
        return float(weights @ (np.logaddexp(0, llrs) - targets * llrs))

    initial_values = [getattr(VoiceCalibration(), name) for name in FIELD_BOUNDS]
    calibration = build_calibration(minimize(compute_loss, initial_values, bounds=list(FIELD_BOUNDS.values())).x)
    llrs = compute_trial_llrs(calibration, trials)
    same_above = max(MIN_FIRM_LLR, float(np.quantile(llrs[~is_same], 1 - error_rate)))
    different_below = min(-MIN_FIRM_LLR, float(np.quantile(llrs[is_same], error_rate)))
    thresholds = {"same_above": same_above, "different_below": different_below}
    return asdict(calibration) | thresholds | {"speaker_threshold": fit_speaker_threshold(windows)}
