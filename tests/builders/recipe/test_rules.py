"""The recipe's rules, each against its published values or an independent implementation."""

import hashlib
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

from audio_airealnet import load_audio
from builders import in_the_wild, mlaad
from builders.recipe import voice_notes
from builders.recipe.download import HubRepo
from builders.recipe.lock_file import Lock
from builders.recipe.sources import cap_test_rows, detect_corruption
from builders.schema import find_unseen
from builders.voxpopuli import VoxPopuli
from real_or_clone.augmentation import effects
from real_or_clone.tables.csv_files import read_csv, write_csv
from tests.conftest import SHARED, needs_shared
from tests.support.fake_sources import ITW_SPEAKERS, MLAAD, MLAAD_HEADER, encode_wav, iterate_speech, serve_sources

FORMATS = SHARED / "formats"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


@needs_shared
def test_in_the_wild_is_split_as_published(tmp_path):
    counts = pd.read_csv(FORMATS / "derived/in_the_wild/speaker_counts.csv", index_col="speaker").stack()
    clips = [f"{speaker},{label}" for (speaker, label), n in counts.items() for _ in range(n)]
    lines = [f"{number}.wav,{clip}" for number, clip in enumerate(reversed(clips))]
    write_file(tmp_path / in_the_wild.METADATA, "\n".join(["file,speaker,label", *lines]))
    rows = in_the_wild.InTheWild().read_rows(tmp_path)
    assert rows.query("split == 'test'")["speaker"].nunique() == 16
    assert rows.groupby(["split", "label"]).size().tolist() == [3_724, 3_054, 16_239, 8_762]
    assert rows["path"].tolist() == [f"itw/release_in_the_wild/{n}.wav" for n in range(31_779)]


def test_mlaad_is_sampled_by_one_generator_running_through_french_then_english(tmp_path):
    sizes = {"fr/b": 151, "fr/a": 3, "en/Z (1), x": 130, "en/a": 125, "de/a": 200}
    files = {f"fake/{directory}/{n}.wav": b"" for directory, size in sizes.items() for n in range(size)}
    files |= {"fake/fr/b/meta.csv": b"", "fake/en/notes.txt": b""}
    with serve_sources(tmp_path, lambda hub: hub.add_repo(MLAAD, files)) as hub:
        hub.page_size = 50
        mlaad.Mlaad().select_files(tmp_path, HubRepo(MLAAD), Lock())
    rng = random.Random(13)
    expected = []
    for directory, clip_count in (("fr/a", 3), ("fr/b", 150), ("en/Z (1), x", 120), ("en/a", 120)):
        paths = rng.sample(sorted(f"fake/{directory}/{n}.wav" for n in range(sizes[directory])), clip_count)
        expected += [[*directory.split("/"), path] for path in paths]
    assert pd.read_csv(tmp_path / "mlaad_selected.csv").to_numpy().tolist() == expected


@needs_shared
def test_mlaad_holds_out_commercial_generators_and_a_fifth_of_the_rest(tmp_path):
    directories = pd.read_csv(FORMATS / "derived/mlaad/en_fr_folders.tsv", sep="\t")
    pairs = [*zip(directories["lang"], directories["folder"], strict=True), ("en", "elevenlabs-in-lower-case")]
    selection = [(lang, name, f"fake/{lang}/{name}/a.wav") for lang, name in pairs]
    write_csv(tmp_path / "mlaad_selected.csv", ("lang", "generator", "path"), selection)
    commercial = {
        ("en", name)
        for name in (
            "ElevenLabs-v3", "ElevenLabs-Turbo-v2.5", "ElevenLabs-v2-Multilingual", "OpenAI TTS-1 HD",
            "Cartesia.ai (Sonic-3)", "Gemini-3.1-Flash-TTS", "DeepGram", "minimax_speech-2.6-hd",
            "minimax_speech-02-turbo", "Inworld-TTS-2", "Hume TADA-3B-ML", "Resemble.ai (April 12th, 2025)",
            "Rime-Coda", "Smallest-Lightning-v3.1",
        )
    }  # fmt: skip
    other_pairs = sorted(set(pairs) - commercial)
    test_rows = mlaad.Mlaad().read_rows(tmp_path).query("split == 'test'")
    assert len(other_pairs) == 97
    assert set(test_rows[["lang", "generator"]].itertuples(index=False, name=None)) == commercial | set(
        random.Random(13).sample(other_pairs, 19)
    )


def test_voxpopuli_holds_out_language_and_speaker_pairs_with_none_as_a_speaker(tmp_path):
    speakers = ["None", "007", "10", "9", "NA", "31", "5"]
    for lang in ("en", "fr"):
        rows = [(f"/old/voxpopuli/{lang}/a:{name}.wav", lang, name) for name in speakers]
        write_csv(tmp_path / "voxpopuli" / lang / "meta.csv", ("path", "lang", "speaker"), rows)
    pairs = sorted((lang, name) for lang in ("en", "fr") for name in speakers)
    rows = VoxPopuli().read_rows(tmp_path)
    assert set(rows.query("split == 'test'")["path"]) == {
        f"voxpopuli/{lang}/a:{name}.wav"
        for lang, name in random.Random(13).sample(pairs, 3)  # 2.8, rounded
    }
    assert rows["speaker"].tolist() == 2 * ["", *speakers[1:]]


def test_row_cap_draws_from_one_rng_even_below_the_limit():
    sizes = {"fleurs": 1_323, "mlaad": 4_700, "itw": 6_778, "clones": 300}
    tests = {source: [f"{source}/{n}" for n in range(size)] for source, size in sizes.items()}
    rows = pd.DataFrame(
        [(path, source, split) for source in tests for path in tests[source] for split in ("train", "test")],
        columns=["path", "source", "split"],
    )
    rng = random.Random(0)
    expected = {path for paths in tests.values() for path in rng.sample(paths, min(4_000, len(paths)))}
    kept = cap_test_rows(rows)
    assert set(kept.query("split == 'test'")["path"]) == expected
    assert len(kept.query("split == 'train'")) == sum(sizes.values())


@pytest.mark.parametrize(
    ("source", "generator", "speaker", "unseen"),
    [
        ("mlaad", "kokoro", "", True),
        ("mlaad", "griffin_lim", "", False),
        ("mlaad", "Griffin-Lim", "", False),
        ("mlaad", "tts_models_multilingual_multi-dataset_bark", "", False),
        ("clones", "chatterbox-ours", "", False),
        ("voxpopuli", "real", "96779", False),
        ("voxpopuli", "real", "4344", True),
        ("voxpopuli", "real", "", False),
        ("itw", "itw", "2Pac", True),
        ("fleurs", "real", "", False),
        ("another corpus", "real", "", True),
        ("", "", "", False),
    ],
)
def test_unseen_rows_are_absent_from_training(source, generator, speaker, unseen):
    training = [("mlaad", name, "") for name in ("griffin_lim", "Chatterbox-Turbo", "suno_bark")]
    training += [("voxpopuli", "real", "96779"), ("fleurs", "real", "")]
    rows = pd.DataFrame([*training, (source, generator, speaker)], columns=["source", "generator", "speaker"])
    assert find_unseen(rows.assign(split=[*["train"] * 5, "test"])).tolist() == [*[False] * 5, unseen]


def test_condition_is_independent_of_the_label():
    """On names like the corpora's own, where the label does follow from the path."""
    numbers = np.random.default_rng(0).integers(2**64, size=20_000, dtype="u8")
    clones = [f"mlaad/fake/en/system {n % 100}/jane_eyre_18_f{n // 100:06}.wav" for n in range(20_000)]
    real = [f"fleurs/en_us/train/{number}.wav" for number in numbers]
    counters = [Counter(map(voice_notes.get_clip_condition, paths)) for paths in (real, clones)]
    counts = np.array([[counter[condition] for condition in voice_notes.CONDITIONS] for counter in counters])
    assert stats.chi2_contingency(counts).pvalue > 0.01
    assert counts / counts.sum(axis=1, keepdims=True) == pytest.approx(0.2, abs=0.01)


@pytest.fixture(scope="module")
def long_speech():
    clips = iterate_speech(0)
    return np.concatenate([np.zeros(3_200, np.float32), next(clips), next(clips)])


def find_path_and_key(condition_index):
    for number in range(100):
        key = hashlib.sha1(f"itw/{number}.wav".encode()).hexdigest()[:16]
        if int(key, 16) % 5 == condition_index:
            return f"itw/{number}.wav", key


@pytest.mark.parametrize(("index", "condition"), list(enumerate(("clean", "opus", "phone", "noise", "reverb"))))
def test_voice_note_makes_the_recipes_draws_in_its_order(tmp_path, long_speech, index, condition):
    path, key = find_path_and_key(index)
    write_file(tmp_path / path, encode_wav(long_speech, "FLOAT"))
    voice_notes.make_voice_notes(tmp_path, [path])
    file = tmp_path / "vn" / f"{key}.wav"
    note = load_audio(file)
    info = soundfile.info(file)

    rng = np.random.default_rng(int(key, 16) % 2**32)
    trimmed = effects.trim_silence(long_speech)
    start = rng.integers(0, len(trimmed) - 128_000)
    expected = trimmed[start : start + 128_000].astype(float)
    if condition == "noise":
        snr_db = rng.uniform(8, 25)
        is_brown = rng.random() < 0.5
        noise = np.cumsum(rng.standard_normal(128_000)) if is_brown else rng.standard_normal(128_000)
        expected += (noise - noise.mean()) / noise.std() * expected.std() / 10 ** (snr_db / 20)
    if condition == "reverb":
        rt60_s = rng.uniform(0.2, 0.7)
        time_s = np.arange(int(rt60_s * 16_000)) / 16_000
        room = rng.standard_normal(len(time_s)) * 1000 ** (-time_s / rt60_s)
        expected = signal.fftconvolve(expected, room)[:128_000]
    band = signal.butter(4, (400, 1500), "bandpass", fs=16_000, output="sos")
    correlation = np.corrcoef(signal.sosfilt(band, note), signal.sosfilt(band, expected))[0, 1]
    hz, power = signal.welch(note, 16_000)

    assert voice_notes.get_clip_condition(path) == condition
    assert (info.samplerate, info.channels, info.subtype, info.frames) == (16_000, 1, "PCM_16", 128_000)
    assert voice_notes.read_outcome(tmp_path, path) == 8.0
    assert 10 * np.log10(np.mean(note**2)) == pytest.approx(rng.uniform(-30, -18), abs=0.05)
    assert correlation > 0.9999 if condition == "clean" else 0.8 < correlation < 0.999
    assert (power[hz > 4_500].sum() < 1e-5 * power.sum()) == (condition == "phone")


@pytest.mark.parametrize(("sample_count", "kept"), [(16_000, True), (15_680, False)])
def test_clip_under_a_second_is_dropped_after_trimming(tmp_path, sample_count, kept):
    waveform = 0.1 * np.random.default_rng(0).standard_normal(sample_count)
    write_file(tmp_path / "a.wav", encode_wav(np.pad(waveform, 6_400)))
    voice_notes.make_voice_notes(tmp_path, ["a.wav"])
    assert voice_notes.read_outcome(tmp_path, "a.wav") == (1.0 if kept else "under 1 s without its silence")


def test_streamed_wav_without_a_size_is_intact(tmp_path):
    intact = encode_wav(np.zeros(100))
    for content, expected in ((intact, ""), (intact[:100], "cut off"), (b"RIFF\xff\xff\xff\xff" + intact[8:], "")):
        write_file(tmp_path / "a.wav", content)
        assert detect_corruption(tmp_path / "a.wav") == expected


@given(st.lists(st.text("=+-@'\",\n\r\t aé0", min_size=1) | st.sampled_from(["None", "NA", "007"]), min_size=1))
def test_text_in_our_tables_stays_text(tmp_path_factory, cells):
    table = tmp_path_factory.mktemp("table") / "a.csv"
    write_csv(table, ("n", "text"), enumerate(cells))
    assert [row[0] for row in read_csv(table, ["text"])] == cells
    assert not pd.read_csv(table, dtype=str, keep_default_na=False)["text"].str.match(r"[=+\-@]").any()


def test_download_of_in_the_wild_is_read_in_place_with_its_coverage(tmp_path):
    release = tmp_path / "unpacked" / "release_in_the_wild"
    lines = [f"{n}.wav,{ITW_SPEAKERS[n % 7]},{'bona-fide' if n % 3 else 'spoof'}\n" for n in range(20)]
    write_file(release / "meta.csv", "file,speaker,label\n" + "".join(lines))
    metadata = pd.read_csv(release / "meta.csv")[:-7]
    for name in metadata["file"]:
        write_file(release / name, b"")
    rows = in_the_wild.read(tmp_path)
    assert rows["path"].tolist() == [str(release / name) for name in metadata["file"]]
    assert rows["label"].tolist() == (metadata["label"] == "spoof").tolist()
    assert rows["speaker"].tolist() == metadata["speaker"].tolist()
    assert "13 of 31,779" in rows.attrs["notes"][0]


def test_mlaad_download_is_read_with_any_transcripts_and_columns(tmp_path):
    transcripts = ['"An open quote', "a | pipe", "a line\nbreak", 'and " another', "never downloaded"]
    lines = [f"./fake/ja/kokoro/{n}.wav|x|ja|False|{n}.5|None|a/b|vits|{text}" for n, text in enumerate(transcripts)]
    write_file(tmp_path / "fake/ja/kokoro/meta.csv", "\n".join([MLAAD_HEADER, *lines]))
    write_file(tmp_path / "fake/zh-cn/A, b (1)/meta.csv", "reference_speaker|duration|path\nx|7|./fake/x/y/0.wav\n")
    clips = [f"fake/ja/kokoro/{n}.wav" for n in range(4)]
    clips += ["fake/uk/no_table/0.wav", "fake/zh-cn/A, b (1)/0.wav", "original/en/by_book/0.wav"]
    for clip in clips:
        write_file(tmp_path / clip, b"")
    rows = mlaad.read(tmp_path)
    assert rows["path"].tolist() == [str(tmp_path / clip) for clip in clips]
    assert rows["label"].tolist() == [1, 1, 1, 1, 1, 1, 0]
    assert rows["generator"].tolist()[3:] == ["kokoro", "no_table", "A, b (1)", ""]
    assert rows["lang"].tolist()[3:] == ["ja", "uk", "zh", "en"]
    assert rows["seconds"].fillna(0).tolist() == [0.5, 1.5, 2.5, 3.5, 0, 7, 0]
    assert rows["training_data"].tolist()[3:5] == ["None", ""]
    assert "7 of 8" in rows.attrs["notes"][1]
    assert len(mlaad.read(tmp_path / "fake" / "ja")) == 4
