"""A detector that decodes its input, and returns a fixed result that depends on the recording's duration."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from airealnet.voices import VoiceCalibration, group_voices
from audio_airealnet import open_audio
from audio_airealnet.limits import require_length
from tests.support import results
from tests.support.media import encode_with_soundfile

RATE_HZ = 8_000
TIMEOUT_S = 60
# By whole seconds. The page's example lasts 8.5 s. Any other duration gives `REAL`.
RESULTS_BY_DURATION = {
    8: results.CLONE,
    9: results.NO_SPEECH,
    12: results.INTERVIEW,
    13: results.WEAK_SEGMENT,
    14: results.PARTLY_FAKE,
    15: results.INCOMPLETE,
    16: results.TWO_TRACKS,
    20: results.SPLICED_CALL,
}
SHORT_REFERENCE_S = 2


def encode_recording(seconds, format="WAV"):
    return encode_with_soundfile(0.01 * np.sin(np.arange(round(seconds * RATE_HZ)) / 3), RATE_HZ, format)


class FakeDetector:
    """Recordings with an even number of whole seconds have one voice, and those with an odd number another.

    Between `pause` and `resume` it makes no progress through a recording, as if that were very long.
    """

    fingerprint = "fake-fp32"
    directory = None
    has_voices = True
    config = SimpleNamespace(aggregate="fusion", real_below=0.2, clone_above=0.9, threshold=0.5, calibration=None)

    def __init__(self):
        self.calls = []
        self.paused_streams = set()
        self._is_running = threading.Event()
        self.resume()

    def pause(self, after_s=0):
        self._pause_after_s = after_s
        self._is_running.clear()

    def resume(self):
        self._is_running.set()

    def load_references(self, sources, **options):
        return {source.name: self._decode(source, **options).seconds for source in sources}

    def group_voices(self, voices):
        return group_voices(voices, VoiceCalibration())

    def check(self, source, *, on_block, max_seconds, allow_urls, references, return_voice=False, **options):
        self.calls.append(options)
        stream = self._decode(source, on_block=on_block, max_seconds=max_seconds, allow_urls=allow_urls)
        result = RESULTS_BY_DURATION.get(int(stream.seconds), results.REAL)
        voice_index = int(stream.seconds) % 2
        if return_voice and result.verdict != "no_speech":
            voice = {
                "embedding": [voice_index, 1 - voice_index],
                "speech_seconds": 20,
                "narrowband": 0,
                "norm": 1,
                "degradation": 0,
            }
            result = replace(result, voice=voice)
        if references:
            verdict = "same" if voice_index == int(max(references.values())) % 2 else "different"
            warnings = [
                {"code": "reference_too_short", "message": f"The reference {name} is too short.", "reference": name}
                for name, seconds in references.items()
                if seconds < SHORT_REFERENCE_S
            ]
            result = results.add_matches(result, verdict, "different", warnings=warnings)
        return replace(result, seconds=round(stream.duration_s, 3), truncated=stream.truncated)

    def _decode(self, source, *, on_block, max_seconds, allow_urls):
        stream = open_audio(source, allow_urls=allow_urls, max_seconds=max_seconds)
        try:
            for block in stream.iter_tracks():
                require_length(stream.seconds, max_seconds)
                on_block(block)
                while not self._is_running.is_set() and stream.seconds > self._pause_after_s:
                    self.paused_streams.add(stream)
                    self._is_running.wait(0.02)
                    on_block(block._replace(samples=block.samples[:, :0], positions=block.positions[:0]))
        finally:
            self.paused_streams.discard(stream)
        return stream
