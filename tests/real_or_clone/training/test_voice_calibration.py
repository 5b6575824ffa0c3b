import numpy as np
import pandas as pd
import pytest

from airealnet.voices import VoiceCalibration, create_voices, normalize_embeddings
from real_or_clone.training.voice_calibration import (
    VoiceClip,
    build_trials,
    compute_trial_llrs,
    fit_speaker_threshold,
    fit_voice_calibration,
)


def synthesize_clips(seed, speaker_count=60):
    """Three clips a speaker in two corpora, with noise that falls with the duration."""
    rng = np.random.default_rng(seed)
    clips = []
    for speaker, direction in enumerate(rng.standard_normal((speaker_count, 32))):
        for index, speech_s in enumerate(rng.uniform(1.5, 8, 3)):
            embedding = normalize_embeddings(direction + rng.standard_normal(32) * np.sqrt(4 / speech_s))
            voice = create_voices([embedding], speech_s)
            clips.append(VoiceClip(voice, f"corpus{speaker % 2}", str(speaker), f"{speaker}-{index}"))
    return clips


def test_trials_exclude_probe_from_references_and_stay_within_corpus():
    clips = synthesize_clips(0, speaker_count=4)
    trials = build_trials(clips, clips, reference_count=3)
    assert trials["is_same"].value_counts().to_dict() == {True: 12, False: 12}
    totals_s = pd.Series([clip.voice.speech_s.item() for clip in clips]).groupby([clip.speaker for clip in clips]).sum()
    same = trials[trials["is_same"]]
    assert (same["probe_speech_s"] + same["reference_speech_s"]).tolist() == pytest.approx(
        totals_s[same["speaker"]].tolist()
    )


def test_fitted_calibration_holds_on_new_speakers():
    fit_trials, trials = (build_trials(clips, clips, 1) for clips in map(synthesize_clips, (0, 1)))
    calibration = VoiceCalibration(**fit_voice_calibration(fit_trials))
    llrs = compute_trial_llrs(calibration, trials)
    target_llrs = llrs[trials["is_same"]]
    nontarget_llrs = llrs[~trials["is_same"]]
    assert (
        np.mean(nontarget_llrs > calibration.same_above) < 0.015
        and np.mean(target_llrs < calibration.different_below) < 0.03
    )
    assert np.mean(target_llrs > calibration.same_above) > 0.6
    # A calibrated likelihood ratio has the expectation 1 over the trials of different speakers.
    assert np.exp(np.minimum(nontarget_llrs, 5)).mean() == pytest.approx(0.8, abs=0.4)


def test_too_few_trials_are_rejected():
    clips = synthesize_clips(0, speaker_count=4)
    with pytest.raises(ValueError, match="got 12 same and 12 different"):
        fit_voice_calibration(build_trials(clips, clips, 1))


def test_speaker_threshold_follows_consistency_across_clips():
    def create_window(speaker, clip, angle):
        voice = create_voices([[np.cos(angle), np.sin(angle)]], 1)
        return VoiceClip(voice, "corpus", str(speaker), f"{speaker}-{clip}")

    cosines = np.linspace(0, 1, 101)
    windows = [
        create_window(speaker, clip, clip * np.arccos(cosine))
        for speaker, cosine in enumerate(cosines)
        for clip in (0, 0, 1)
    ]
    assert fit_speaker_threshold(windows) == pytest.approx(0.03)


def test_offset_of_one_studio_neither_matches_its_impostors_nor_sets_the_threshold():
    rng = np.random.default_rng(0)
    offset = 2 * rng.standard_normal(64)
    clips = []
    for speaker, direction in enumerate(rng.standard_normal((90, 64))):
        corpus = "studio" if speaker < 30 else "field"
        for index in range(3):
            embedding = direction + 0.8 * rng.standard_normal(64) + offset * (corpus == "studio")
            voice = create_voices([embedding], 6, voice_norm=np.linalg.norm(embedding))
            clips.append(VoiceClip(voice, corpus, str(speaker), f"{speaker}-{index}"))
    trials = build_trials(clips, clips, 2)
    medians = trials.groupby(["corpus", "is_same"])["similarity"].median()
    assert medians["studio", False] > medians["field", True] - 0.1
    calibration = VoiceCalibration(**fit_voice_calibration(trials))
    is_accepted = pd.Series(compute_trial_llrs(calibration, trials) > calibration.same_above)
    rates = is_accepted.groupby([trials["corpus"], trials["is_same"]]).mean()
    assert rates["field", True] > 0.75 and rates["studio", False] < 0.03
