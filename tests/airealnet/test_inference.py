"""From audio to result, with a runner whose outputs are known."""

import dataclasses

import numpy as np
import pytest
import soxr

from audio_airealnet import SAMPLE_RATE_HZ as RATE
from audio_airealnet import AudioError, LiveAudio, load_audio
from real_or_clone.augmentation.effects import convolve
from real_or_clone.augmentation.synthetic_sounds import generate_room_response
from tests.support.marker_runner import create_marker_engine, synthesize_clone
from tests.support.voices import synthesize_speech


@pytest.fixture
def engine():
    return create_marker_engine()


def generate_noise_floor(seconds):
    return 1e-4 * np.random.default_rng(0).standard_normal(seconds * RATE)


def test_suspect_spans_locate_clone_and_exclude_pause(engine):
    result = engine.check(
        np.concatenate(
            [
                synthesize_speech(0, 6),
                synthesize_clone(1, 3),
                generate_noise_floor(5),
                synthesize_clone(2, 3),
                synthesize_speech(3, 4),
            ]
        )
    )
    assert result.verdict == "clone"
    edges = sorted((span.start_s, span.end_s) for span in result.suspect)
    assert np.ravel(edges) == pytest.approx([6, 9, 14, 17], abs=0.55)
    assert max(window.end_s - window.start_s for window in result.timeline) < 1.8


@pytest.mark.parametrize("clone_channel", [0, 1])
@pytest.mark.parametrize("clone_start_s", [0, 9, 70])
def test_call_channels_are_scored_separately(engine, clone_channel, clone_start_s):
    real = synthesize_speech(0, max(clone_start_s, 6))
    clone = np.concatenate([generate_noise_floor(clone_start_s), 0.3 * synthesize_clone(1, 6)])
    channels = [np.concatenate([real, generate_noise_floor(6)])[: len(clone)], clone]
    result = engine.check(np.stack(channels if clone_channel else channels[::-1]))
    assert {side.channel: side.verdict for side in result.sides} == {clone_channel: "clone", 1 - clone_channel: "real"}
    assert (result.verdict, {span.channel for span in result.suspect}) == ("clone", {clone_channel})
    assert min(span.start_s for span in result.suspect) == pytest.approx(clone_start_s, abs=0.5)


def test_echo_is_not_attributed_to_other_channel(engine):
    left = np.concatenate([synthesize_speech(0, 4), generate_noise_floor(12)])
    right = np.concatenate([generate_noise_floor(4), synthesize_clone(1, 12)])
    result = engine.check(np.stack([left + 0.03 * right, right + 0.03 * left]))
    assert [side.verdict for side in result.sides] == ["real", "clone"]
    assert result.speech_seconds < 17


@pytest.mark.parametrize("first_s", [3.9, 4.0, 4.1])
def test_pause_at_context_boundary_is_in_no_span(engine, first_s):
    result = engine.check(
        np.concatenate([synthesize_clone(1, 5)[: round(first_s * RATE)], np.zeros(30 * RATE), synthesize_clone(2, 4)])
    )
    assert len(result.suspect) == 2
    assert max(span.end_s - span.start_s for span in result.suspect + result.timeline) < 4.5


def simulate_two_microphones(speech):
    rng = np.random.default_rng(0)
    return [convolve(np.roll(speech, delay), generate_room_response(rng)) for delay in (0, 25)]


STEREO_LAYOUTS = {
    "the same": lambda speech: [speech, speech],
    "panned": lambda speech: [speech, 0.1 * speech],
    "one silent": lambda speech: [0 * speech, speech],
    "one hissing": lambda speech: [speech, 30 * generate_noise_floor(9)],
    "opposite": lambda speech: [speech, -speech],
    "two microphones": simulate_two_microphones,
}


@pytest.mark.parametrize("layout", STEREO_LAYOUTS)
def test_ordinary_stereo_keeps_mono_score_and_cost(engine, layout):
    stereo = soxr.resample(np.stack(STEREO_LAYOUTS[layout](synthesize_speech(0, 9)), 1), RATE, 44_100)
    source = {"array": stereo, "sampling_rate": 44_100}
    result = engine.check(source)
    stereo_cost = engine.runner.sample_count
    assert dataclasses.replace(result, source_rate_hz=RATE) == engine.check(load_audio(source))
    assert (result.sides, engine.runner.sample_count) == ([], 2 * stereo_cost)


def test_live_audio_has_running_verdict(engine):
    waveform = np.concatenate([synthesize_speech(0, 8), synthesize_clone(1, 4), synthesize_speech(2, 8)]).astype(
        np.float32
    )
    results = [result for _, result in engine.listen(LiveAudio(np.array_split(waveform, 90), RATE))]
    assert [result.verdict for result in results] == ["real", "real", "clone", "real", "real"]
    assert [result.running["verdict"] for result in results] == ["real", "real", "clone", "clone", "clone"]
    assert all(result.running["calibrated"] for result in results)
    assert "running" not in engine.check(waveform).to_dict()


def test_live_call_channels_are_scored_separately(engine):
    call = np.stack(
        [
            np.concatenate([synthesize_speech(0, 8), generate_noise_floor(4)]),
            np.concatenate([generate_noise_floor(8), synthesize_clone(1, 4)]),
        ]
    )
    *_, (start_s, last) = engine.listen(LiveAudio(np.array_split(call, 60, axis=1), RATE))
    assert (start_s, last.running["verdict"], {span.channel for span in last.suspect}) == (8, "clone", {1})


def test_non_finite_model_output_is_an_error(engine, monkeypatch):
    monkeypatch.setattr(engine.runner, "run", lambda jobs: [np.full((len(job.fractions), 3), np.nan) for job in jobs])
    with pytest.raises(AudioError, match="not a finite number"):
        engine.check(synthesize_speech(0))
