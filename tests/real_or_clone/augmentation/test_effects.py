import numpy as np
import pytest
from scipy import signal

from audio_airealnet import SAMPLE_RATE_HZ, load_audio
from real_or_clone.augmentation import codecs, effects
from tests.support.media import EXAMPLE
from tests.support.signals import generate_tone, measure_level_db


@pytest.fixture(scope="module")
def speech():
    clip = effects.trim_silence(load_audio(EXAMPLE))
    return effects.set_level(clip[:30_011], -24)


FFMPEG_CODECS = [name for name, codec in codecs.CODECS.items() if isinstance(codec, codecs.FfmpegCodec)]


@pytest.mark.parametrize("rate_hz", [8_000, 16_000, 48_000])
@pytest.mark.parametrize("codec", FFMPEG_CODECS)
def test_codec_distorts_but_keeps_length_level_or_timing(speech, codec, rate_hz):
    coded = codecs.apply_codec(speech, codec, rate_hz=rate_hz)
    lag = signal.correlate(coded, speech).argmax() - (len(speech) - 1)
    assert (coded.dtype, coded.shape) == (np.float32, speech.shape)
    assert abs(lag) <= 2
    assert measure_level_db(coded) == pytest.approx(-24, abs=2)
    assert -70 < measure_level_db(coded - speech) < -27
    assert np.array_equal(coded, codecs.apply_codec(speech, codec, rate_hz=rate_hz))


@pytest.mark.parametrize("codec", FFMPEG_CODECS)
def test_codec_keeps_the_length_of_very_short_input(speech, codec):
    for sample_count in (1, 319, 320, 1025):
        assert len(codecs.apply_codec(speech[:sample_count], codec, rate_hz=8_000)) == sample_count


def test_lower_bitrate_distorts_more(speech):
    low, high = (measure_level_db(codecs.apply_codec(speech, "opus", bps) - speech) for bps in (6_000, 64_000))
    assert low > high + 6


@pytest.mark.parametrize(("color", "db_per_octave"), [("white", 0), ("pink", -3), ("brown", -6)])
def test_noise_has_the_requested_snr_and_color(speech, color, db_per_octave):
    noise = effects.add_noise(speech, 12, np.random.default_rng(0), color) - speech
    hz, power = signal.welch(noise, SAMPLE_RATE_HZ, nperseg=1024)
    band = (hz > 200) & (hz < 3000)
    assert measure_level_db(speech) - measure_level_db(noise) == pytest.approx(12, abs=0.01)
    assert np.polyfit(np.log2(hz[band]), 10 * np.log10(power[band]), 1)[0] == pytest.approx(db_per_octave, abs=0.5)


def test_reverb_decays_30_db_in_half_its_rt60():
    click = np.zeros(SAMPLE_RATE_HZ, np.float32)
    click[0] = 1
    wet = effects.add_reverb(click, 0.5, np.random.default_rng(0))
    assert measure_level_db(wet[:800]) - measure_level_db(wet[4000:4800]) == pytest.approx(30, abs=1.5)


@pytest.mark.parametrize(("hz", "gain_db"), [(75, -24.1), (300, -3), (1000, 0), (3400, -3), (6000, -19.4)])
def test_telephone_band(hz, gain_db):
    assert measure_level_db(effects.apply_telephone_band(generate_tone(hz))) - measure_level_db(
        generate_tone(hz)
    ) == pytest.approx(gain_db, abs=0.3)


def test_only_edges_more_than_40_db_down_are_trimmed():
    frame = generate_tone(1000)[:320]
    waveform = np.concatenate([frame * 10 ** (db / 20) for db in (-80, -41, -39, 0, -80, -10, -41)])
    assert np.array_equal(effects.trim_silence(waveform), waveform[2 * 320 : 6 * 320])
