"""A runner with known outputs, for tests of the engine: speech with a marker tone in it is a clone."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np

from airealnet.inference import InferenceEngine
from airealnet.vad import VoiceActivityDetector
from audio_airealnet import SAMPLE_RATE_HZ
from tests.support.raw_scores import CONFIG
from tests.support.voices import synthesize_speech

CLONE_TONE_HZ = 7_000
# A second tone identifies the person.
PERSON_TONES_HZ = np.array([7_200, 7_400, 7_600, 7_800])
FRAME_SAMPLES = 320


class MarkerRunner:
    capacity = 2

    def __init__(self, voice_size=0):
        self.voice_size = voice_size
        self.sample_count = 0

    def run(self, jobs):
        return [self.submit(job).result() for job in jobs]

    def submit(self, job):
        self.sample_count += len(job.waveform)
        has_tone = detect_tones(job.waveform, [CLONE_TONE_HZ, *PERSON_TONES_HZ[: self.voice_size]])
        means = [has_tone[start:stop].mean(0) for start, stop in np.round(job.fractions * len(has_tone)).astype(int)]
        future = Future()
        future.set_result(np.array([[0, 16 * mean[0] - 8, 0, *mean[1:]] for mean in means], np.float32))
        return future


def detect_tones(waveform, tones_hz):
    frames = waveform[: len(waveform) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    spectra = np.abs(np.fft.rfft(frames * np.hanning(FRAME_SAMPLES)))
    return spectra[:, np.array(tones_hz) * FRAME_SAMPLES // SAMPLE_RATE_HZ] > 8


def create_marker_engine(has_voices=False):
    voice_size = len(PERSON_TONES_HZ) if has_voices else 0
    voice_calibration = {"threshold": 0.5} if has_voices else None
    config = SimpleNamespace(**vars(CONFIG), voice_size=voice_size, voice_calibration=voice_calibration)
    return InferenceEngine(config, MarkerRunner(voice_size), VoiceActivityDetector())


def add_tone(waveform, tone_hz):
    return waveform + 0.015 * np.sin(2 * np.pi * tone_hz * np.arange(len(waveform)) / SAMPLE_RATE_HZ)


def synthesize_clone(seed, seconds):
    return add_tone(synthesize_speech(seed, seconds), CLONE_TONE_HZ)


def synthesize_person(person, seed, seconds, is_clone=False):
    return add_tone((synthesize_clone if is_clone else synthesize_speech)(seed, seconds), PERSON_TONES_HZ[person])
