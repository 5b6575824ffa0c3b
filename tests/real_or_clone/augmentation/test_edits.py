import numpy as np
import pytest
from scipy import signal

from audio_airealnet import SAMPLE_RATE_HZ as RATE
from real_or_clone.augmentation import denoisers, edits, effects
from tests.support.signals import find_peak_hz, generate_tone, measure_level_db
from tests.support.voices import synthesize_speech

SPEECH = synthesize_speech(0, 1.5)
DENOISERS = {
    "rnnoise": lambda noisy, noise, rng: denoisers.apply_rnnoise(noisy),
    "mask": denoisers.apply_noisy_mask,
    "neural": denoisers.simulate_neural_denoiser,
    "wiener": lambda noisy, noise, rng: denoisers.apply_wiener_filter(noisy, rng),
    "spectral gate": lambda noisy, noise, rng: denoisers.apply_spectral_gate(noisy, rng),
    "wavelet": lambda noisy, noise, rng: denoisers.apply_wavelet_denoiser(noisy, -25),
}


@pytest.mark.parametrize("name", DENOISERS)
def test_denoiser_attenuates_a_pause_and_keeps_the_speech_aligned(name):
    if name == "rnnoise":
        pytest.importorskip("pyrnnoise")
    rng = np.random.default_rng(0)
    clean = np.pad(SPEECH, (0, RATE))
    noisy = effects.add_noise(clean, 15, rng, "pink")
    # A denoiser's strength is drawn at random, and the weakest draws barely change the signal.
    outputs = [DENOISERS[name](noisy, noisy - clean, child) for child in rng.spawn(5)]
    before, *after = (
        measure_level_db(audio[: len(SPEECH)]) - measure_level_db(audio[-RATE // 2 :]) for audio in (noisy, *outputs)
    )
    assert np.mean(after) > before + 4
    assert all(abs(signal.correlate(output, clean).argmax() - len(clean) + 1) <= 2 for output in outputs)


def test_noise_gate_attenuates_pauses_and_leaves_words_unchanged():
    rng = np.random.default_rng(0)
    time_s = np.arange(RATE) / RATE
    word = 10 * generate_tone(200) * np.minimum(time_s * 10, 1) ** 2 * (1.2 - time_s)
    noisy = effects.add_noise(np.pad(word, (RATE // 6, 0)), 30, rng)
    gated = denoisers.apply_noise_gate(noisy, rng)
    assert measure_level_db(gated[: RATE // 10]) < measure_level_db(noisy[: RATE // 10]) - 10
    assert gated[RATE // 3 : RATE // 2] == pytest.approx(noisy[RATE // 3 : RATE // 2], abs=1e-4)


@pytest.mark.parametrize("change_tempo", [edits.change_tempo, edits.stretch_with_vocoder])
def test_tempo_change_keeps_pitch_and_level(change_tempo):
    faster = change_tempo(generate_tone(200), 2)
    assert len(faster) == pytest.approx(RATE / 2, rel=0.05)
    assert find_peak_hz(faster) == pytest.approx(200, abs=3)
    assert measure_level_db(faster) == pytest.approx(measure_level_db(generate_tone(200)), abs=1)


@pytest.mark.parametrize("frame_samples", [None, 512])
@pytest.mark.parametrize("semitones", [-3, 2])
def test_pitch_shift_keeps_the_duration(semitones, frame_samples):
    shifted = edits.shift_pitch(generate_tone(200), semitones, frame_samples)
    assert len(shifted) == pytest.approx(RATE, rel=0.03)
    assert find_peak_hz(shifted) == pytest.approx(200 * 2 ** (semitones / 12), abs=2)


def test_formant_shift_moves_the_strongest_harmonic():
    pulses = (np.arange(RATE) % 160 == 0).astype(float)
    vowel = signal.lfilter(*signal.iirpeak(1000, 4, RATE), pulses).astype(np.float32)
    assert find_peak_hz(vowel) == 1000
    assert find_peak_hz(edits.shift_formants(vowel, 12 * np.log2(1.3))) == 1300


def test_clipping_flattens_the_expected_fraction_of_a_tone():
    assert (np.abs(edits.clip_peaks(generate_tone(101), 20 * np.log10(2))) == 1).mean() == pytest.approx(
        2 / 3, abs=0.01
    )


def test_limiter_raises_quiet_parts_and_holds_the_peaks():
    limited = edits.limit_peaks(np.r_[generate_tone(200) / 100, generate_tone(200)], 20)
    assert np.abs(limited).max() == pytest.approx(1, abs=0.02)
    assert np.abs(limited[: RATE // 2]).max() == pytest.approx(0.1, abs=0.01)


def test_packet_loss_has_the_requested_rate():
    received = edits.drop_packets(np.ones(200 * RATE, np.float32), 0.1, False, np.random.default_rng(0))
    assert (received == 0).mean() == pytest.approx(0.1, abs=0.015)


def test_loops_and_cuts_only_rearrange_samples():
    rng = np.random.default_rng(0)
    ramp = np.arange(3 * RATE, dtype=np.float32)
    looped = edits.loop_excerpt(ramp, 1, rng)
    assert np.array_equal(looped[:RATE], looped[-RATE:]) and len(set(looped)) == RATE
    shuffled = edits.cut_and_shuffle(ramp, 0.5, rng)
    assert np.array_equal(np.sort(shuffled), ramp) and 2 <= (np.diff(shuffled) != 1).sum() <= 6


@pytest.mark.parametrize("overlap", [2, 4])
def test_inverse_stft_restores_the_waveform(overlap):
    restored = effects.invert_stft(effects.compute_stft(SPEECH, overlap=overlap), overlap)
    assert restored[: len(SPEECH)] == pytest.approx(SPEECH, abs=1e-5)
