from contextlib import closing

import numpy as np
import pytest

from audio_airealnet import SAMPLE_RATE_HZ, TrackBlock
from real_or_clone_app.web.playback import Playback


def build_block(level, seconds, track=None):
    """Return a constant signal that fills each of the whole `seconds`."""
    positions = np.concatenate([np.arange(SAMPLE_RATE_HZ) + second * SAMPLE_RATE_HZ for second in seconds])
    return TrackBlock(np.full((1, len(positions)), level, np.float32), positions, track)


def read_levels(buffer):
    return np.concatenate(list(buffer.read_blocks())).reshape(-1, SAMPLE_RATE_HZ).mean(axis=1).tolist()


def test_timestamp_gaps_are_played_as_silence():
    with closing(Playback()) as playback:
        playback.write(build_block(0.1, [1, 3]))
        playback.write(build_block(0.05, [5]))
        assert read_levels(playback.buffers[None]) == pytest.approx([0, 0.9, 0, 0.9, 0, 0.45], abs=1e-4)
        assert playback.compute_envelope(6)[15::30] == pytest.approx([0, 0.9, 0, 0.9, 0, 0.45], abs=1e-4)


def test_tracks_are_kept_apart_on_one_time_axis():
    with closing(Playback()) as playback:
        playback.write(build_block(0.5, [0], track=0))
        playback.write(build_block(0.02, [2], track=1))
        assert read_levels(playback.buffers[0]) == pytest.approx([0.9], abs=1e-4)
        assert read_levels(playback.buffers[1]) == pytest.approx([0, 0, 0.9], abs=1e-4)
        assert playback.compute_envelope(3)[30::60] == pytest.approx([0.9, 0, 0.9], abs=1e-4)
