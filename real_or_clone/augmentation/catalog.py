"""The built-in effects: conditions with fixed parameters, and effects with random parameters for training."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from real_or_clone.augmentation import codecs, denoisers, edits, effects
from real_or_clone.augmentation.noise_corpus import BACKGROUNDS
from real_or_clone.augmentation.registry import Effect, EffectContext, EffectFunction

DEFAULT_SNR_DB = 12
LOUD_SNR_DB = 3
SNR_RANGE_DB = (0.0, 24.0)
HARMLESS_SNR_DB = 28.0
DEGRADATION_PER_DB = 0.025
DEGRADATION_PER_TEMPO = 0.55
ROOM_DEGRADATION = 0.4
DENOISER_DEGRADATION = 0.1
LOUDSPEAKER_DRIVE_DBFS = (-30.0, -14.0)
MICROPHONE_SNR_DB = (30.0, 50.0)
CODEC_INPUT_DBFS = (-34.0, -20.0)
TELEPHONE_FILTER_PROBABILITY = 0.6
VOCODER_FRAME_SAMPLES = (256, 512, 512, 1024)


class Uniform:
    """An argument that is drawn uniformly from [low, high) for each clip."""

    def __init__(self, low: float, high: float) -> None:
        self.bounds = (low, high)


class Choice:
    """An argument that is drawn from `values` for each clip."""

    def __init__(self, *values: Any) -> None:
        self.values = values


# Placeholders for arguments that come from the context.
RNG = object()
BACKGROUND = object()
CONTEXT = object()


def _bind(function: Callable[..., Waveform], *arguments: Any, **options: Any) -> EffectFunction:
    def apply(waveform: Waveform, context: EffectContext) -> Waveform:
        def resolve(argument: Any) -> Any:
            if isinstance(argument, Uniform):
                return context.rng.uniform(*argument.bounds)
            if isinstance(argument, Choice):
                return argument.values[context.rng.integers(len(argument.values))]
            if argument is BACKGROUND:
                is_aligned = context.background is not None and len(context.background) == len(waveform)
                return context.background if is_aligned else np.zeros_like(waveform)
            return context.rng if argument is RNG else context if argument is CONTEXT else argument

        return function(waveform, *map(resolve, arguments), **options)

    return apply


def _chain(name: str, background: Effect, processing: Effect) -> Effect:
    def apply(waveform: Waveform, context: EffectContext) -> Waveform:
        return processing.function(background.apply(waveform, context), context)

    return replace(processing, name=name, function=apply, sounds=background.sounds, snr_db=background.snr_db)


def _create_denoiser(name: str, function: Callable[..., Waveform], *arguments: Any) -> Effect:
    return Effect(name, _bind(function, *arguments), DENOISER_DEGRADATION)


def _add_background(waveform: Waveform, context: EffectContext, kind: str, snr_db: float) -> Waveform:
    if kind in BACKGROUNDS:
        background = context.noise_corpus.draw_background(kind, len(waveform), context.rng)
        noisy = effects.add_background(waveform, background, snr_db)
    else:
        color: Literal["white", "pink"] = "white" if context.rng.random() < 0.5 else "pink"
        noisy = effects.add_noise(waveform, snr_db, context.rng, color)
    context.background = noisy - waveform
    context.add_degradation((HARMLESS_SNR_DB - snr_db) * DEGRADATION_PER_DB)
    return noisy


def _create_background(name: str, kind: str, snr_db: float | Uniform) -> Effect:
    fixed_snr_db = None if isinstance(snr_db, Uniform) else snr_db
    sounds = (kind,) if kind in BACKGROUNDS else ()
    return Effect(name, _bind(_add_background, CONTEXT, kind, snr_db), sounds=sounds, snr_db=fixed_snr_db)


def _apply_response(waveform: Waveform, context: EffectContext, kind: str) -> Waveform:
    return effects.convolve(waveform, context.noise_corpus.draw_response(kind, context.rng))


def _mix_room(waveform: Waveform, context: EffectContext) -> Waveform:
    wet_fraction = context.rng.uniform(0.2, 1)
    context.add_degradation(wet_fraction * ROOM_DEGRADATION)
    return (1 - wet_fraction) * waveform + wet_fraction * _apply_response(waveform, context, "room")


def _simulate_replay(waveform: Waveform, context: EffectContext) -> Waveform:
    driven = np.tanh(effects.set_level(waveform, context.rng.uniform(*LOUDSPEAKER_DRIVE_DBFS)))
    reverberant = _apply_response(_apply_response(driven, context, "device"), context, "room")
    return effects.add_noise(reverberant, context.rng.uniform(*MICROPHONE_SNR_DB), context.rng, "pink")


def _change_tempo(waveform: Waveform, context: EffectContext, factor: float, uses_vocoder: bool = False) -> Waveform:
    context.add_degradation(abs(factor - 1) * DEGRADATION_PER_TEMPO)
    return edits.stretch_with_vocoder(waveform, factor) if uses_vocoder else edits.change_tempo(waveform, factor)


def _shift_pitch(waveform: Waveform, context: EffectContext) -> Waveform:
    rng = context.rng
    semitones = rng.choice([-1, 1]) * rng.uniform(0.3, 4.5)
    frame_samples = int(rng.choice(VOCODER_FRAME_SAMPLES)) if rng.random() < 0.65 else None
    shifted = edits.shift_pitch(waveform, semitones, frame_samples)
    return edits.shift_formants(shifted, -semitones) if rng.random() < 0.25 else shifted


def _create_codec(name: str, codec: str, bitrates_kbps: Sequence[float], is_narrowband: bool, loss: float) -> Effect:
    def apply(waveform: Waveform, context: EffectContext) -> Waveform:
        waveform = effects.set_level(waveform, context.rng.uniform(*CODEC_INPUT_DBFS))
        bitrate_bps = round(1000 * context.rng.choice(bitrates_kbps))
        if is_narrowband and context.rng.random() < TELEPHONE_FILTER_PROBABILITY:
            waveform = effects.apply_telephone_band(waveform)
        rate_hz = codecs.TELEPHONE_RATE_HZ if is_narrowband else SAMPLE_RATE_HZ
        return codecs.apply_codec(waveform, codec, bitrate_bps, rate_hz)

    return Effect(name, apply, loss, find_missing_requirement=codecs.find_missing_amr if codec == "amr" else str)


def _filter_at_nominal_level(waveform: Waveform, name: str, options: str) -> Waveform:
    return effects.apply_ffmpeg_filter(effects.set_level(waveform), name, options)


_music, _ambience, _chatter = (_create_background(kind, kind, DEFAULT_SNR_DB) for kind in BACKGROUNDS)
_opus12 = Effect("opus12", _bind(codecs.apply_telephone_codec, "opus", 12_000, low_complexity=False), 0.3)
_rnnoise = replace(
    _create_denoiser("rnnoise", denoisers.apply_rnnoise), find_missing_requirement=denoisers.find_missing_rnnoise
)

# The default augmentation has no counterpart of these, so they measure generalization to unseen processing.
HELD_OUT_CONDITIONS = (
    _chain("denoised-nlm", _ambience, _create_denoiser("nlm", denoisers.apply_nonlocal_means)),
    Effect("g722", _bind(codecs.apply_codec, "g722"), 0.1),
    Effect("normalized", _bind(_filter_at_nominal_level, "speechnorm", "e=25:r=0.001:l=1"), 0.05),
    Effect("excited", _bind(_filter_at_nominal_level, "aexciter", "amount=4:freq=3000"), 0.05),
    Effect("phaser", _bind(_filter_at_nominal_level, "aphaser", "decay=0.4:speed=0.5"), 0.15),
)
EVALUATION_SUITE = (
    Effect("opus16", _bind(codecs.apply_codec, "opus", 16_000, low_complexity=False), 0.15),
    _opus12,
    Effect("aac32", _bind(codecs.apply_codec, "aac", 32_000, low_complexity=False), 0.1),
    Effect("g711", _bind(codecs.apply_telephone_codec, "mulaw"), 0.15),
    Effect("gsm", _bind(codecs.apply_telephone_codec, "gsm"), 0.35),
    Effect("amr", _bind(codecs.apply_telephone_codec, "amr"), 0.35, find_missing_requirement=codecs.find_missing_amr),
    _music,
    _ambience,
    _chatter,
    _chain("denoised", _ambience, _rnnoise),
    _chain("denoised-fft", _ambience, _create_denoiser("fft", denoisers.apply_fft_denoiser)),
    Effect("1.5x", _bind(_change_tempo, CONTEXT, 1.5)),
    _chain("music-denoised", _music, _rnnoise),
    _chain("music-opus12", _music, _opus12),
    Effect("replayed", _simulate_replay, 0.6, sounds=("device", "room")),
    Effect("2x", _bind(_change_tempo, CONTEXT, 2)),
    *(_create_background(f"loud-{kind}", kind, LOUD_SNR_DB) for kind in BACKGROUNDS),
    Effect("clipped", _bind(edits.clip_peaks, 24), 0.3),
    Effect("limited", _bind(edits.limit_peaks, 20), 0.05),
    Effect("pitch-up", _bind(edits.shift_pitch, 2, 512), 0.25, changes_voice=True),
    Effect("pitch-down", _bind(edits.shift_pitch, -2), 0.25, changes_voice=True),
    Effect("formant", _bind(edits.shift_formants, 2), 0.15, changes_voice=True),
    Effect("equalized", _bind(effects.apply_random_equalizer, 8, RNG)),
    Effect("packet-loss", _bind(edits.drop_packets, 0.1, True, RNG), 0.1),
    Effect("looped", _bind(edits.loop_excerpt, 1.2, RNG), 0.3),
    Effect("cut", _bind(edits.cut_and_shuffle, 0.6, RNG), 0.05),
    *HELD_OUT_CONDITIONS,
)
TRAINING_EFFECTS = (
    Effect("random-tempo", _bind(_change_tempo, CONTEXT, Uniform(0.85, 2.15), Choice(False, False, False, True))),
    Effect("random-speed", _bind(edits.change_speed, Uniform(0.82, 1.25)), 0.05, changes_voice=True),
    Effect("random-pitch", _shift_pitch, 0.25, changes_voice=True),
    Effect("random-formant", _bind(edits.shift_formants, Uniform(-3.5, 3.5)), 0.15, changes_voice=True),
    Effect("random-loop", _bind(edits.loop_excerpt, Uniform(0.8, 2.5), RNG), 0.25),
    Effect("random-cuts", _bind(edits.cut_and_shuffle, Uniform(0.4, 2), RNG), 0.05),
    Effect("random-room", _mix_room, sounds=("room",)),
    Effect("random-device", _bind(_apply_response, CONTEXT, "device"), 0.1, sounds=("device",)),
    Effect("random-echo", _bind(edits.add_echo, Uniform(0.02, 0.3), Uniform(-25, -8)), 0.15),
    *(_create_background(f"random-{kind}", kind, Uniform(*SNR_RANGE_DB)) for kind in (*BACKGROUNDS, "noise")),
    _rnnoise,
    _create_denoiser("neural-denoiser", denoisers.simulate_neural_denoiser, BACKGROUND, RNG),
    _create_denoiser("mask-denoiser", denoisers.apply_noisy_mask, BACKGROUND, RNG),
    _create_denoiser("wiener-filter", denoisers.apply_wiener_filter, RNG),
    _create_denoiser("spectral-gate", denoisers.apply_spectral_gate, RNG),
    _create_denoiser("noise-gate", denoisers.apply_noise_gate, RNG),
    _create_denoiser("fft-denoiser", denoisers.apply_fft_denoiser, Uniform(10, 30), Uniform(-45, -22), Choice(0, 1)),
    _create_denoiser("wavelet-denoiser", denoisers.apply_wavelet_denoiser, Uniform(-50, -33)),
    Effect("random-clipping", _bind(edits.clip_peaks, Uniform(3, 36), Choice(False, False, False, True)), 0.25),
    Effect("random-limiter", _bind(edits.limit_peaks, Uniform(3, 26), Uniform(10, 200)), 0.05),
    Effect("random-compressor", _bind(edits.compress_dynamics, Uniform(-55, -30), Uniform(2, 12), Uniform(30, 300))),
    Effect("random-equalizer", _bind(effects.apply_random_equalizer, Uniform(2, 10), RNG, Uniform(-3, 3))),
    Effect("random-bandwidth", _bind(edits.limit_bandwidth, Choice(8000, 8000, 11_025, 12_000, 14_000)), 0.1),
    Effect("random-bit-depth", _bind(edits.reduce_bit_depth, Choice(6, 7, 8, 8, 10)), 0.15),
    _create_codec("random-opus", "opus", (10, 12, 16, 16, 20, 24), False, 0.15),
    _create_codec("random-aac", "aac", (20, 24, 32, 48), False, 0.1),
    _create_codec("random-mp3", "mp3", (16, 24, 32, 48), False, 0.1),
    _create_codec("random-narrowband-opus", "opus", (8, 12, 12, 16), True, 0.3),
    _create_codec("random-mulaw", "mulaw", (64,), True, 0.15),
    _create_codec("random-alaw", "alaw", (64,), True, 0.15),
    _create_codec("random-gsm", "gsm", (13,), True, 0.35),
    _create_codec("random-amr", "amr", (4.75, 5.9, 7.4, 7.4, 12.2, 12.2), True, 0.35),
    Effect("random-packet-loss", _bind(edits.drop_packets, Uniform(0.02, 0.2), Choice(False, True), RNG), 0.1),
)
BUILTIN_EFFECTS = {effect.name: effect for effect in (*EVALUATION_SUITE, *TRAINING_EFFECTS)}
