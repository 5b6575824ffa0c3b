from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from real_or_clone.training.settings import read_settings
from real_or_clone.training.validation import calibrate_model, join_clips_by_voice


def create_data(voice_count, clips_per_voice, voice_deviation, clip_deviation):
    rng = np.random.default_rng(0)
    voice = np.arange(voice_count).repeat(clips_per_voice)
    rows = pd.DataFrame({"label": voice % 2, "source": "corpus", "generator": "", "speaker": voice.astype(str)})
    margin = 2 * rows.label - 1 + rng.normal(0, voice_deviation, voice_count)[voice]
    scores = pd.DataFrame({"margin": margin + rng.normal(0, clip_deviation, len(rows)), "is_clone": rows.label == 1})
    constants = {"is_whole": True, "is_unaugmented": True, "speech_s": 6.0, "narrowband": False, "degradation": 0.0}
    return scores.assign(clip=rows.index, **constants), rows


def calibrate(scores, rows):
    config = SimpleNamespace(
        calibration=None, aggregate="mean", threshold=0.5, real_below=None, clone_above=None, voice_calibration=None
    )
    return config, calibrate_model(config, scores, rows, read_settings(), "validation")


def test_only_clips_of_one_identified_voice_are_joined():
    scores, rows = create_data(3, 4, 1, 1)
    rows.loc[8:, "speaker"] = ""
    joined = join_clips_by_voice(scores, rows)
    assert joined.speech_s.tolist() == [24, 24]
    assert joined.margin.tolist() == pytest.approx([scores.margin[:4].mean(), scores.margin[4:8].mean()])


@pytest.mark.parametrize(("voice_deviation", "clip_deviation", "expected_power"), [(1, 0, 0), (0, 1, 0.5)])
def test_more_speech_adds_evidence_only_if_errors_are_independent(voice_deviation, clip_deviation, expected_power):
    config, _ = calibrate(*create_data(400, 4, voice_deviation, clip_deviation))
    assert config.calibration["length_power"] == pytest.approx(expected_power, abs=0.05)


def test_interval_is_wider_when_errors_cluster_by_speaker():
    records = [calibrate(*create_data(24, 50, *deviations))[1] for deviations in ((0, 1), (1, 0))]
    independent_width, clustered_width = (np.ptp(record["eer_interval"]) for record in records)
    assert clustered_width > 3 * independent_width
