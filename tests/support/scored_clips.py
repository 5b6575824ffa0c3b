"""Small labelled datasets, and models whose scores are known, for the evaluation and audit tests."""

import numpy as np
import pandas as pd
import soundfile

from audio_airealnet import SAMPLE_RATE_HZ, AudioError, load_audio
from real_or_clone.models import Score


class RuleDetector:
    """A stub model whose log-odds are `rule(waveform)`. It counts the clips that it scores."""

    precision = "auto"
    verdict_bounds = None
    has_voices = False

    def __init__(self, rule, name="rule"):
        self.rule = rule
        self.name = name
        self.fingerprint = name
        self.find_suspect_spans = lambda _: ()
        self.scored_count = 0
        self.interrupt_after = None
        self.training_data = {}

    def score_clips(self, sources):
        for source in sources:
            if self.scored_count == self.interrupt_after:
                raise KeyboardInterrupt
            self.scored_count += 1
            try:
                waveform = load_audio(source)
            except AudioError as error:
                yield Score.from_error(error)
                continue
            seconds = len(waveform) / SAMPLE_RATE_HZ
            if not waveform.any():
                yield Score(0.0, seconds, "no_speech")
                continue
            log_odds = float(self.rule(waveform))
            verdict = "clone" if log_odds > 1 else "real" if log_odds < -1 else "uncertain"
            suspect = self.find_suspect_spans(waveform)
            yield Score(log_odds, seconds, verdict if self.verdict_bounds else "", suspect=suspect)


def patch_models(monkeypatch, package, *detectors):
    monkeypatch.setattr(f"real_or_clone.{package}.run.load_models", lambda *_, **__: list(detectors))


def write_clips(directory, waveforms, **columns):
    """Write each waveform and a manifest with `columns`, and return the manifest's path."""
    directory.mkdir(parents=True, exist_ok=True)
    names = [f"clip{index}.wav" for index in range(len(waveforms))]
    for name, waveform in zip(names, waveforms, strict=True):
        soundfile.write(directory / name, waveform, SAMPLE_RATE_HZ, "FLOAT")
    pd.DataFrame({"path": names, **columns}).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


def encode_score_as_waveform(log_odds, seconds=0.05):
    return np.full(round(seconds * SAMPLE_RATE_HZ), log_odds / 16, np.float32)


def decode_score_from_waveform(waveform):
    return waveform[0] * 16
