import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from audio_airealnet import AudioError, LiveAudio, load_audio, open_audio
from audio_airealnet.samples import Reblocker
from tests.support.media import encode_with_soundfile, load_example_pcm


def test_all_array_types_give_the_same_waveform():
    import torch

    pcm = load_example_pcm()
    floats = pcm / 32768
    for source in (
        pcm,
        pcm.astype(">i2"),
        pcm.astype(np.int32),
        pcm.astype(np.int32) << 8,
        pcm.astype(np.int32) << 16,
        (pcm.astype(np.int32) + 32768).astype(np.uint16),
        pcm.tolist(),
        floats,
        floats[None, None],
        np.stack([floats, floats]),
        np.stack([floats, floats], axis=1),
        torch.tensor(floats, requires_grad=True),
        torch.tensor(pcm)[:, None],
        {"raw": floats, "sampling_rate": np.int64(16_000)},
        {"array": floats.tolist(), "sampling_rate": 16_000.0, "path": "gone.wav"},
    ):
        waveform = load_audio(source)
        assert waveform.dtype == np.float32
        np.testing.assert_array_equal(waveform, floats)
    np.testing.assert_allclose(load_audio(torch.tensor(floats).bfloat16()), floats, atol=0.004)
    np.testing.assert_allclose(load_audio((pcm // 256 + 128).astype(np.uint8)), floats, atol=1 / 128)


def test_blocks_do_not_share_memory_with_input():
    samples = np.ones(100, np.float32)
    assert not np.shares_memory(next(iter(open_audio(samples))), samples)


def test_datasets_audio_decodes_like_its_file():
    decoders = pytest.importorskip("torchcodec.decoders", exc_type=(ImportError, RuntimeError, OSError))
    wav = encode_with_soundfile(np.outer(load_example_pcm(44_100), (1, -1)).astype(np.int16), 44_100)
    decoder = decoders.AudioDecoder(wav)
    for _ in range(2):
        np.testing.assert_array_equal(load_audio(decoder), load_audio(wav))
    assert open_audio(decoder).codec == "pcm_s16le"


def test_dict_may_name_a_file(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encode_with_soundfile(load_example_pcm()))
    np.testing.assert_array_equal(load_audio({"bytes": None, "path": str(path)}), load_example_pcm() / 32768)


@given(st.lists(st.integers(3, 66_150), min_size=1, max_size=8), st.sampled_from([1, 2]), st.booleans())
def test_live_waveform_is_independent_of_block_boundaries(boundaries, channels, channels_first):
    pcm = np.stack([load_example_pcm(22_050), -np.roll(load_example_pcm(22_050), 1)][:channels], axis=1)
    blocks = [block.T if channels_first else block for block in np.split(pcm, sorted(boundaries))]
    blocks = [block for block in blocks if block.shape != (2, 2)]
    concatenated = np.concatenate(blocks, axis=int(channels_first))
    expected = load_audio({"array": concatenated, "sampling_rate": 22_050})
    np.testing.assert_array_equal(load_audio(LiveAudio(iter(blocks), 22_050)), expected)


def test_live_audio_is_lazy_and_has_no_length_limit():
    block_counter = itertools.count()
    stream = open_audio(LiveAudio((load_example_pcm()[:1600] for _ in block_counter), 16_000), max_seconds=1)
    assert len(list(itertools.islice(stream, 50))) == 50
    assert (next(block_counter), stream.seconds, stream.live) == (50, 5, True)


def test_load_audio_rejects_endless_stream():
    with pytest.raises(AudioError, match="too long"):
        load_audio(LiveAudio(itertools.repeat(load_example_pcm()), 16_000), max_seconds=60)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.array([0.1, np.nan] * 99), "NaN"),
        (np.array([0.1, -np.inf] * 99), "infinite"),
        (np.full(99, 1e300), "larger than"),
        (encode_with_soundfile(np.array([0.1, np.nan] * 99), subtype="FLOAT"), "NaN"),
        (np.zeros(0), "no samples"),
        (np.zeros((2, 0)), "no samples"),
        (np.zeros(99, complex), "not complex128"),
        (np.zeros(99, bool), "not bool"),
        (np.zeros((2, 2, 99)), r"shape \(2, 2, 99\)"),
        (np.zeros((80, 3000)), "80 channels"),
        (np.broadcast_to(np.float32(0), 16_000 * 7 * 3600), "limit is 6 hours"),
        ([[0.1], [0.1, 0.2]], "differ in length"),
        ({"array": np.zeros(99)}, "needs 'sampling_rate'"),
        ({"array": np.zeros(99), "sampling_rate": 16}, "16 Hz"),
        ({"array": np.zeros(99), "sampling_rate": "fast"}, "number of Hz"),
        ({"raw": b"\0\0", "sampling_rate": 16_000}, "not bytes"),
        ({"audio": "a.wav"}, "a dict needs"),
        (None, "NoneType is not audio"),
        (LiveAudio([], 16_000), "no samples"),
        (LiveAudio([[1, 2, 3]], 16_000), "int64"),
        (LiveAudio([np.zeros((99, 2)), np.zeros((99, 3))], 16_000), "follows blocks of 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_samples_error_names_the_cause(source, cause):
    with pytest.raises(AudioError, match=cause):
        load_audio(source)


@given(st.lists(st.integers(0, 50), max_size=10), st.integers(1, 20), st.integers(0, 5))
def test_reblocker_preserves_samples_in_fixed_size_blocks(lengths, size, min_remainder):
    values = np.arange(sum(lengths))
    reblocker = Reblocker(size, min_remainder)
    parts = np.split(values, np.cumsum(lengths, dtype=int))
    blocks = [block for part in parts for block in reblocker.push(part, np.stack([part, -part]))]
    assert [len(block[0]) for block in blocks] == [size] * max(0, (len(values) - min_remainder) // size)
    blocks += reblocker.flush()
    assert [value for block in blocks for value in block[0]] == values.tolist()
    assert all((block[1] == [block[0], -block[0]]).all() for block in blocks)
