"""The default detector's score is independent of level and pauses. fp32 keeps int8's rounding out of the bounds."""

import numpy as np
import pytest

from audio_airealnet import SAMPLE_RATE_HZ, load_audio
from real_or_clone import load_detector

SILENCE = np.zeros(3 * SAMPLE_RATE_HZ, np.float32)


@pytest.fixture(scope="module")
def measure_shifts(recorded_rows):
    """A function that returns how far an edit moves the log-odds of one real clip and one clone."""
    rows = recorded_rows.query("split == 'validation' and seconds >= 5 and source == 'LibriTTS'")
    clips = [load_audio(path) for path in rows.groupby("label").head(1)["path"]]
    detector = load_detector(precision="fp32")
    expected = np.array([detector.check(clip).log_odds for clip in clips])
    return lambda edit: np.abs([detector.check(edit(clip)).log_odds for clip in clips] - expected)


def test_score_is_independent_of_level(measure_shifts):
    assert measure_shifts(lambda clip: 0.013 * clip).max() < 0.2


def test_score_is_independent_of_surrounding_silence(measure_shifts):
    assert measure_shifts(lambda clip: np.concatenate([SILENCE, clip, SILENCE])).max() < 0.3


def test_score_is_independent_of_inserted_pause(measure_shifts):
    assert measure_shifts(lambda clip: np.insert(clip, len(clip) // 2, SILENCE)).mean() < 0.4
