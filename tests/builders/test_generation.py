"""`generate`, with tiny random codecs, a fake Chatterbox, a stub transcriber and the real Piper."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from transformers import AutoConfig, AutoModel
from typer.testing import CliRunner

from builders.generation import run
from builders.generation.models import NeuralCodec
from builders.generation.run import generate_fakes
from builders.rows import load_rows
from real_or_clone_app.cli import app
from tests.support.fake_chatterbox import add_chatterbox_weights, install_fake_chatterbox
from tests.support.fake_sources import add_piper_voices, compute_digests, serve_sources
from tests.support.voices import synthesize_speech

CODEC_CONFIGS = {
    "mimi": {
        "hidden_size": 16, "num_filters": 2, "num_hidden_layers": 1, "intermediate_size": 16, "head_dim": 8,
        "num_attention_heads": 2, "num_key_value_heads": 2, "codebook_size": 16, "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8, "num_quantizers": 4, "upsample_groups": 16,
    },
    "encodec": {"hidden_size": 8, "num_filters": 2, "num_lstm_layers": 1, "target_bandwidths": [1.5, 3.0]},
    "dac": {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "n_codebooks": 4, "codebook_size": 16},
}  # fmt: skip
SPEAKERS = ("ann", "bob", "cy", "dee", "eve")


def save_codec(directory, model_type):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(model_type, **CODEC_CONFIGS[model_type]))
    for name, buffer in model.named_buffers():
        if name.endswith(("embed", "embed_sum")):
            buffer.normal_()
    model.save_pretrained(directory)
    return str(directory)


def write_speech(path, seed, seconds=1.5):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, synthesize_speech(seed, seconds), 16_000)


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return save_codec(tmp_path_factory.mktemp("codec") / "tiny-mimi", "mimi")


@pytest.fixture
def source(tmp_path):
    for index in range(10):
        write_speech(tmp_path / "speech" / "wavs" / SPEAKERS[index // 2] / "session" / f"{index}.flac", index)
    return tmp_path / "speech"


@pytest.fixture
def transcribed_langs(monkeypatch):
    """Replaces Whisper, and collects the language that each call was given."""
    langs = []

    class StubTranscriber:
        def __init__(self, *_):
            pass

        def transcribe(self, waveform, lang):
            langs.append(lang)
            return "Good morning.", lang or "en"

    monkeypatch.setattr(run, "Transcriber", StubTranscriber)
    return langs


@pytest.mark.parametrize("model_type", CODEC_CONFIGS)
def test_codec_keeps_the_length_and_applies_the_codebook_count(tmp_path, model_type):
    codec = NeuralCodec(save_codec(tmp_path, model_type))
    waveform = synthesize_speech(0, 1.003)
    coarse, fine = (codec.resynthesize(waveform, count) for count in (2, 4))
    assert len(coarse) == len(fine) == len(waveform)
    assert not np.array_equal(coarse, fine)
    with pytest.raises(ValueError, match=r"codebooks must be one of .* got 5"):
        codec.resynthesize(waveform, 5)


def test_command_writes_labelled_pairs_with_speaker_disjoint_splits(source, codec, tmp_path):
    result = CliRunner().invoke(app, ["generate", str(source), "--output", str(tmp_path / "out"), "--codec", codec])
    assert result.exit_code == 0, result.exception
    assert "Speakers: 5." in result.stdout
    rows = load_rows(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert rows.attrs["notes"] == []
    assert rows.groupby(["split", "generator", "label"]).size().to_dict() == {
        ("test", "", 0): 2, ("test", "tiny-mimi", 1): 2, ("train", "", 0): 8, ("train", "tiny-mimi", 1): 8,
    }  # fmt: skip
    assert rows.groupby("speaker")["split"].nunique().to_dict() == dict.fromkeys(SPEAKERS, 1)
    assert rows["source_path"].str.fullmatch(r"wavs/\w+/session/\d\.flac").all()
    for _, paths in rows.groupby("pair")["path"]:
        real, fake = (soundfile.read(path)[0] for path in paths)
        assert len(real) == len(fake) and not np.array_equal(real, fake)
        assert np.mean(real**2) == pytest.approx(np.mean(fake**2), rel=0.01)
        assert {(info.samplerate, info.subtype) for info in map(soundfile.info, paths)} == {(16_000, "PCM_16")}


def test_interrupted_run_resumes_with_identical_output(source, codec, tmp_path, monkeypatch):
    generate_fakes(source, tmp_path / "reference", codecs=[codec])
    resynthesize = NeuralCodec.resynthesize
    calls = []

    def interrupt_fifth_call(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return resynthesize(*arguments)

    monkeypatch.setattr(NeuralCodec, "resynthesize", interrupt_fifth_call)
    with pytest.raises(KeyboardInterrupt):
        generate_fakes(source, source / "fakes", codecs=[codec])
    generate_fakes(source, source / "fakes", codecs=[codec])
    assert len(calls) == 11
    assert compute_digests(source / "fakes") == compute_digests(tmp_path / "reference")


def test_rerun_adds_recordings_and_generators_without_changing_splits(source, codec, tmp_path):
    first = generate_fakes(source, tmp_path / "out", codecs=[codec])
    for index in range(10, 14):
        write_speech(source / "wavs" / "abe" / f"{index}.wav", index)
    second = generate_fakes(source, tmp_path / "out", codecs=[codec], codebooks=[2])
    assert second["generator"].value_counts().to_dict() == {"": 14, "tiny-mimi-2-codebooks": 14, "tiny-mimi": 10}
    assert second.set_index("path")["split"][first["path"]].tolist() == first["split"].tolist()


def test_long_recordings_are_segmented_and_unusable_files_are_listed(codec, tmp_path):
    source = tmp_path / "speech"
    write_speech(source / "long.wav", 0, seconds=31)
    write_speech(source / "short.wav", 1, seconds=0.5)
    write_speech(source / "fake" / "known.wav", 2)
    shutil.copy(source / "long.wav", source / "long copy.wav")
    soundfile.write(source / "silent.wav", np.zeros(32_000), 16_000)
    (source / "text.wav").write_text("not audio")
    rows = generate_fakes(source, tmp_path / "out", codecs=[codec])
    assert rows["seconds"].tolist() == pytest.approx([15.5] * 4, abs=0.1)
    assert set(rows["split"]) == {"train"}
    skipped = pd.read_csv(tmp_path / "out/skipped.csv", index_col="source_path")["reason"]
    assert set(skipped.index) == {"long.wav", "short.wav", "silent.wav", "text.wav"}
    assert skipped["long.wav"] == "duplicate of long copy.wav"
    notes = " ".join(rows.attrs["notes"])
    assert "1 files that are labelled as clones" in notes and "one voice may be in two splits" in notes


def test_manifest_gives_speakers_splits_and_other_columns(source, codec, tmp_path):
    paths = sorted(path.relative_to(source) for path in source.rglob("*.flac"))[:4]
    columns = {"speaker": ["x", "X", "y", "-"], "split": ["dev", "", "", ""], "transcription": "Hi", "accent": "Irish"}
    pd.DataFrame({"file_name": paths, **columns}).to_csv(source / "metadata.csv", index=False)
    rows = generate_fakes(source, tmp_path / "out", codecs=[codec], lang="EN").query("label == 1")
    assert rows["speaker"].tolist() == ["x", "X", "y", ""]
    assert rows["split"].tolist()[:2] == ["validation"] * 2
    assert rows[["text", "accent", "lang"]].drop_duplicates().to_numpy().tolist() == [["Hi", "Irish", "en"]]


def test_split_directories_are_kept_and_are_not_speakers(codec, tmp_path):
    for index, name in enumerate(["train-clean/19", "train-clean/26", "test-clean/61", "test-clean/19"]):
        write_speech(tmp_path / "speech" / name / "a.wav", index)
    rows = generate_fakes(tmp_path / "speech", tmp_path / "out", codecs=[codec])
    assert set(zip(rows["split"], rows["speaker"], strict=True)) == {
        ("train", "19"), ("train", "26"), ("test", "61"), ("test", "19"),
    }  # fmt: skip
    assert "put 1 speakers in more than one split" in rows.attrs["notes"][-1]


def test_invalid_requests_are_rejected_before_any_clip_is_written(source, codec, tiny_encoder, tmp_path):
    output = tmp_path / "out"
    for options, message in (
        ({"engines": ["xtts"]}, "engine must be one of chatterbox, piper"),
        ({"engines": ["chatterbox"]}, "real-or-clone setup-cloner"),
        ({"engines": ["piper"], "codebooks": [8]}, "applies only to codecs"),
        ({"codecs": [str(tiny_encoder)]}, "has model_type 'wav2vec2'"),
        ({"codecs": [str(tmp_path / "typo")]}, "neither a directory nor"),
        ({"codecs": [codec], "codebooks": [2, 9]}, "got 9"),
    ):
        with pytest.raises((ValueError, OSError), match=message):
            generate_fakes(source, output, **options)
    assert not list(output.rglob("*.wav"))


def test_existing_files_are_never_overwritten(source, codec, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/manifest.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="would be overwritten"):
        generate_fakes(source, tmp_path / "mine", codecs=[codec])
    with pytest.raises(ValueError, match="must not contain the source"):
        generate_fakes(source, source, codecs=[codec])
    generate_fakes(source / "wavs/ann", tmp_path / "out", codecs=[codec])
    before = compute_digests(tmp_path / "out")
    with pytest.raises(FileExistsError, match="generated from other recordings"):
        generate_fakes(source / "wavs/bob", tmp_path / "out", codecs=[codec])
    assert compute_digests(tmp_path / "out") == before


def test_engines_speak_each_transcript_and_training_gets_watermarked_real_clips(
    tmp_path, monkeypatch, transcribed_langs
):
    def add_weights(hub):
        add_chatterbox_weights(hub)
        add_piper_voices(hub)

    source = tmp_path / "speech"
    for index, name in enumerate(["train/ann/a", "train/ann/b", "train/bob/c", "test/cy/d"]):
        write_speech(source / f"{name}.wav", index, seconds=4)
    (source / "train/ann/a.txt").write_bytes("The café is\r\nclosed.".encode("utf-16"))
    (source / "train/bob/c.lab").write_text("...")
    count_calls = install_fake_chatterbox(tmp_path, monkeypatch)
    options = {"engines": ["chatterbox", "piper"], "lang": "en-GB", "transcriber": str(tmp_path)}
    with serve_sources(tmp_path, add_weights):
        rows = generate_fakes(source, tmp_path / "out", **options)
    assert (transcribed_langs, count_calls()) == (["en", "en"], 3)
    fakes = rows.query("label == 1")
    assert fakes[["source_path", "generator", "text"]].to_numpy().tolist() == [
        ["test/cy/d.wav", "chatterbox", "Good morning."],
        ["test/cy/d.wav", "piper-en_US-john-medium", "Good morning."],
        ["train/ann/a.wav", "chatterbox", "The café is closed."],
        ["train/ann/a.wav", "piper-en_US-ljspeech-medium", "The café is closed."],
        ["train/ann/b.wav", "chatterbox", "Good morning."],
        ["train/ann/b.wav", "piper-en_US-ljspeech-medium", "Good morning."],
    ]
    assert {soundfile.info(path).samplerate for path in rows["path"]} == {16_000}
    watermarked = rows.query("condition == 'watermarked'")
    assert watermarked[["label", "split"]].to_numpy().tolist() == [[0, "train"]] * 2
    assert Path(tmp_path / "out/skipped.csv").read_text().count("the transcript has no words") == 2


def test_engine_that_rejects_every_clip_is_an_error(source, tmp_path, transcribed_langs):
    with serve_sources(tmp_path, add_piper_voices), pytest.raises(ValueError, match="piper: its voices speak only en"):
        generate_fakes(source / "wavs/ann", tmp_path / "out", engines=["piper"], lang="de", transcriber=str(tmp_path))
