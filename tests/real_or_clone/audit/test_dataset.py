import json
import re

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
from typer.testing import CliRunner

from audio_airealnet import SAMPLE_RATE_HZ
from builders.schema import validate_rows
from real_or_clone.audit import duplicates
from real_or_clone.audit.cues import CueTester
from real_or_clone.audit.dataset import find_speaker_leaks
from real_or_clone.audit.duplicates import compute_fingerprint, compute_power_spectra
from real_or_clone.audit.run import audit
from real_or_clone.audit.tables import build_summary_tables
from real_or_clone.augmentation.codecs import apply_codec
from real_or_clone.augmentation.conditions import Condition
from real_or_clone_app.cli import app
from tests.support.scored_clips import write_clips
from tests.support.voices import synthesize_speech

CLIP_COUNT = 120
SPLITS = ["train"] * 60 + ["test"] * 60
LABELS = ["real", "clone"] * 60


@pytest.fixture(scope="module")
def voices():
    """Alternating labels are independent of the audio."""
    rng = np.random.default_rng(0)
    return [
        synthesize_speech(index, rng.uniform(3, 4)) * np.float32(rng.uniform(0.8, 1.25)) for index in range(CLIP_COUNT)
    ]


def build_clean_columns():
    generators = [f"{split}-tts" if label == "clone" else "" for split, label in zip(SPLITS, LABELS, strict=True)]
    speakers = [f"voice{index // 2}" for index in range(CLIP_COUNT)]
    return {"label": LABELS, "split": SPLITS, "speaker": speakers, "generator": generators, "source": "web"}


def list_findings(record):
    return {(finding["kind"], finding["subject"]) for finding in record["findings"]}


def fingerprint_waveform(waveform):
    return compute_fingerprint(waveform, compute_power_spectra(waveform)[0])


def test_clean_data_has_no_findings(voices, tmp_path):
    manifest = write_clips(tmp_path / "data", voices, **build_clean_columns())
    result = CliRunner().invoke(app, ["audit", str(manifest), "--output", str(tmp_path / "out")])
    assert result.exit_code == 0
    assert "Nothing was flagged." in result.stdout
    record = json.loads((tmp_path / "out/audit.json").read_text())
    assert record["findings"] == record["not_checked"] == record["dataset"]["duplicates"]["groups"] == []
    eers = {cue["cue"]: cue["held_out"]["eer"] for cue in record["dataset"]["cues"]}
    assert eers["codec"] == eers["sample rate"] == eers["source"] == 0.5
    assert all(0.35 < eer < 0.65 for eer in eers.values())


def test_planted_leaks_are_the_only_findings(voices, tmp_path):
    waveforms = list(voices)
    columns = build_clean_columns()
    waveforms[60] = Condition("opus12").apply(voices[0][5000:-3000] * 0.3)
    waveforms[63] = apply_codec(voices[2][777:], "mp3")
    waveforms[5] = voices[7]
    columns["speaker"][70] = "Voice3"
    columns["generator"][1] = "Test_TTS"
    manifest = write_clips(tmp_path / "data", waveforms, **columns)
    with manifest.open("a") as file:
        file.write("clip10.wav,real,test,other,,web\ngone.wav,real,test,other,,web\n")
    record, directory = audit(manifest, output=tmp_path / "out")

    assert list_findings(record) == {
        ("leak", "speakers"), ("copies", "duplicates"), ("leak", "duplicates"), ("labels", "duplicates"),
    }  # fmt: skip
    dataset = record["dataset"]
    assert dataset["speakers"]["crossing"] == [{"name": "voice3", "train": 2, "validation": 0, "test": 1}]
    assert dataset["generators"]["affected"] == {"validation": 0, "test": 30}
    groups = {
        tuple(clip["id"] for clip in group["clips"]): (group["crosses_splits"], group["mixed_labels"])
        for group in dataset["duplicates"]["groups"]
    }
    assert groups == {
        ("clip0", "clip60"): (True, False),
        ("clip2", "clip63"): (True, True),
        ("clip10", "clip10 (2)"): (True, False),
        ("clip5", "clip7"): (False, False),
    }
    assert [clip["id"] for clip in dataset["unreadable"]] == ["gone"]
    messages = {(finding["kind"], finding["subject"]): finding["message"] for finding in record["findings"]}
    assert (
        "clip2.wav (train) = clip63.wav (test); clip0.wav (train) = clip60.wav (test)" in messages["leak", "duplicates"]
    )
    assert messages["copies", "duplicates"].endswith("Files: clip5.wav (train) = clip7.wav (train).")
    assert messages["labels", "duplicates"].endswith("Files: clip2.wav (real) = clip63.wav (clone).")
    assert messages["leak", "speakers"].endswith("Speakers: voice3.")
    assert "clip63" in (directory / "audit.html").read_text()
    assert str(tmp_path) not in (directory / "audit.json").read_text()


def test_clips_without_a_split_are_reported_as_unchecked(voices, tmp_path):
    manifest = write_clips(tmp_path, [*voices[:2], voices[1]], label="real", split=["train", "test", ""])
    record, _ = audit(manifest, output=tmp_path / "out")
    assert record["not_checked"][0].startswith("Leaks through 1 clips that have no split")
    with pytest.raises(ValueError, match="--watermarked needs a model"):
        audit(manifest, output=tmp_path / "out", watermarked=manifest)


def test_shared_generators_are_only_a_remark(voices, tmp_path):
    columns = {name: cells[40:80] for name, cells in build_clean_columns().items() if name != "source"}
    manifest = write_clips(tmp_path, voices[:40], **columns | {"generator": ["", "tts"] * 20})
    record, directory = audit(manifest, output=tmp_path / "out")
    assert (record["findings"], record["conclusion"]["status"]) == ([], "clean")
    assert "clips of 1 generator (10 test clips)" in record["remarks"][0]
    assert 'class="good"' in (directory / "audit.html").read_text()


def test_audit_with_duplicates_or_too_few_clips_is_not_clean(voices, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = write_clips(tmp_path / "a/data", voices[:2], label=[0, 1], split=["train", "test"], speaker=["x", "y"])
    second = write_clips(tmp_path / "b/data", voices[1:3], label=[1, 0], split="test")
    third = write_clips(tmp_path / "c/data", [voices[5]] * 2, label="real", split="test")
    outcomes = [audit(data) for data in (first, [first, second], third)]
    assert [list_findings(record) for record, _ in outcomes] == [
        set(),
        {("leak", "datasets")},
        {("copies", "duplicates")},
    ]
    assert outcomes[0][0]["conclusion"]["status"] == "incomplete"
    assert "1 clip in test" in outcomes[2][0]["findings"][0]["message"]
    pages = [path.read_text() for path in tmp_path.glob("audits/*/audit.html")]
    assert len(pages) == 3
    assert not any('class="good"' in page or "Nothing was flagged" in page for page in pages)


SHORTCUTS = {
    "length": lambda waveform: np.tile(waveform, 2),
    "leading silence": lambda waveform: np.pad(waveform[:-8000], (8000, 0)),
    "trailing silence": lambda waveform: np.pad(waveform[:-8000], (0, 8000)),
    "loudness": lambda waveform: waveform / 3,
    "bandwidth": lambda waveform: soxr.resample(soxr.resample(waveform, 16, 7), 7, 16),
}

EXPECTED_MESSAGES = {
    "length": r"Clones are 3\.\d s longer.*same lengths",
    "leading silence": r"Clones start with 0\.50 s more silence.*Trim",
    "trailing silence": r"Clones end with 0\.[45]\d s more silence.*Trim",
    "loudness": r"Clones are (9|10) dB quieter.*Level both classes",
    "bandwidth": r"Clones end [\d,]+ Hz lower.*same band",
}


@pytest.mark.parametrize("cue", SHORTCUTS)
def test_planted_acoustic_shortcut_is_the_only_finding(cue, voices, tmp_path):
    waveforms = [SHORTCUTS[cue](voice) if index % 2 else voice for index, voice in enumerate(voices[:80])]
    record, _ = audit(write_clips(tmp_path, waveforms, label=LABELS[:80]), output=tmp_path / "out")
    assert list_findings(record) == {("shortcut", cue)}
    assert re.search(EXPECTED_MESSAGES[cue], record["findings"][0]["message"])


def test_shortcuts_in_file_formats_and_columns_are_flagged(voices, tmp_path):
    columns = {"source": ["books", "podcasts"] * 20, "year": [2000, 1990, 2000, 2010] * 10}
    manifest = write_clips(tmp_path, voices[:40], label=LABELS[:40], **columns)
    for index in range(1, 40, 2):
        upsampled = soxr.resample(voices[index], SAMPLE_RATE_HZ, 24_000)
        soundfile.write(tmp_path / f"clip{index}.wav", upsampled, 24_000, "PCM_16")
    record, _ = audit(manifest, output=tmp_path / "out", cues=["year"])
    assert {subject for _, subject in list_findings(record)} >= {"sample rate", "codec", "source", "year"}
    assert any("fewer than two" in message for message in record["not_checked"])


def test_strongest_shortcut_comes_first_and_absorbs_its_side_effects(voices, tmp_path):
    waveforms = [np.pad(voice, (48_000 * (index % 2), 0)) for index, voice in enumerate(voices[:80])]
    microphones = ["headset", "studio"] * 35 + ["studio", "headset"] * 5
    manifest = write_clips(tmp_path, waveforms, label=LABELS[:80], microphone=microphones)
    record, _ = audit(manifest, output=tmp_path / "out", cues=["microphone"])
    assert [finding["subject"] for finding in record["findings"]] == ["leading silence", "microphone"]
    assert "It also explains their difference in length and loudness." in record["findings"][0]["message"]
    assert build_summary_tables(record)[1].rows[0][0] == "leading silence"


def test_independent_shortcuts_are_separate_findings(voices, tmp_path):
    waveforms = [np.pad(voice / 4, (48_000, 0)) if index % 2 else voice for index, voice in enumerate(voices[:80])]
    record, _ = audit(write_clips(tmp_path, waveforms, label=LABELS[:80]), output=tmp_path / "out")
    assert {finding["subject"] for finding in record["findings"]} == {"leading silence", "loudness"}


COPIES = {
    "quiet excerpt": lambda waveform: waveform[9001 : 9001 + 2 * SAMPLE_RATE_HZ] / 50,
    "resampled": lambda waveform: soxr.resample(soxr.resample(waveform[123:], 16, 8), 8, 16),
    "after silence": lambda waveform: np.pad(waveform, (12_345, 0)),
    "opus16": lambda waveform: Condition("opus16").apply(waveform[3100:]),
    "opus12": lambda waveform: Condition("opus12").apply(waveform[3100:]),
    "aac32": lambda waveform: Condition("aac32").apply(waveform[3100:]),
    "g711": lambda waveform: Condition("g711").apply(waveform[3100:]),
}


@pytest.mark.parametrize("copy", COPIES)
def test_transformed_copies_match_their_originals(copy, voices):
    clips = voices[:20] + [COPIES[copy](voice) for voice in voices[:20]]
    matches = duplicates.find_matches([fingerprint_waveform(clip) for clip in clips])
    assert [match[:2] for match in matches] == [(index, index + 20) for index in range(20)]


def test_tones_noise_and_silence_match_only_exact_copies():
    rng = np.random.default_rng(0)
    time_s = np.arange(32_000, dtype=np.float32) / SAMPLE_RATE_HZ
    tones = [np.sin(2 * np.pi * hz * time_s) for hz in (440, 441)]
    noises = [rng.standard_normal(length, np.float32) for length in (32_000, 32_000, 3)]
    clips = [*tones, *noises, time_s * 0, time_s[1:] * 0, noises[2]]
    assert [match[:2] for match in duplicates.find_matches([fingerprint_waveform(clip) for clip in clips])] == [(4, 7)]


def test_candidate_count_is_linear_when_every_clip_is_a_copy(voices):
    copies = [fingerprint_waveform(voices[0])._replace(checksum=(index, 0)) for index in range(400)]
    assert len(duplicates.find_candidates(copies)) < 2.1 * len(duplicates.find_candidates(copies[:200]))
    assert len(set(duplicates.assign_groups(duplicates.find_matches(copies), 400))) == 1
    assert len(duplicates.find_candidates([fingerprint_waveform(voice) for voice in voices])) < CLIP_COUNT // 10


def create_cue_tester(labels, **columns):
    rows = validate_rows(pd.DataFrame({"path": "x", "label": labels, **columns}))
    return CueTester(rows)


def test_non_monotonic_cue_is_flagged():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    values = rng.normal(0, 1, 400) + labels * rng.choice([-6, 6], 400)
    result = create_cue_tester(labels).test_cue("cue", pd.Series(values))
    assert result["flagged"]
    assert result["held_out"]["eer"] < 0.06


def test_cue_with_a_unique_value_for_each_clip_is_at_chance():
    result = create_cue_tester(np.arange(400) % 2).test_cue("cue", pd.Series(range(400)).astype("str"))
    assert result["held_out"]["eer"] == 0.5


def test_categorical_cue_gets_its_true_eer():
    values = ["a", "a", "a", "b"] * 250 + ["b", "b", "b", "a"] * 250
    result = create_cue_tester([0] * 1000 + [1] * 1000).test_cue("cue", pd.Series(values, dtype="str"))
    assert result["held_out"]["eer"] == pytest.approx(0.25, abs=0.02)


def test_cue_that_reverses_in_the_test_split_shows_in_both_tests():
    labels = np.arange(500) % 2
    splits = np.array(["train"] * 400 + ["test"] * 100)
    result = create_cue_tester(labels, split=splits).test_cue("cue", pd.Series(labels ^ (splits == "test")))
    assert (result["held_out"]["eer"], result["train_to_test"]["eer"]) == (pytest.approx(0.2, abs=0.05), 1.0)


@pytest.mark.parametrize("clip_count", [12, 40, 200])
def test_random_cue_is_not_flagged_in_small_data(clip_count):
    rng = np.random.default_rng(clip_count)
    tester = create_cue_tester(np.arange(clip_count) % 2)
    results = [tester.test_cue("cue", pd.Series(rng.normal(size=clip_count))) for _ in range(60)]
    assert not any(result["flagged"] for result in results)
    assert clip_count > 40 or min(result["held_out"]["eer"] for result in results) < 0.4


def test_speaker_trait_is_not_flagged_as_a_label_cue():
    rng = np.random.default_rng(0)
    speakers = np.repeat(np.arange(20), 50)
    values = pd.Series(rng.normal(size=20)[speakers] + rng.normal(0, 0.01, 1000))
    assert create_cue_tester(speakers % 2).test_cue("cue", values)["flagged"]
    assert not create_cue_tester(speakers % 2, speaker=speakers).test_cue("cue", values)["flagged"]


def test_shortcut_is_flagged_when_all_clones_share_one_speaker_and_origin():
    labels = np.arange(200) % 2
    tester = create_cue_tester(labels, speaker=np.where(labels, "tts", np.arange(200).astype(str)), origin=labels)
    result = tester.test_cue("rate", pd.Series(np.where(labels, 24_000, [16_000, 0, 44_100, 0] * 50)))
    assert result["flagged"]
    assert result["most_telling"] == {"value": "24000", "real": 0, "clone": 100}


def test_speaker_leaks_include_source_speakers_but_not_flags_or_numeric_ids_of_other_corpora():
    rows = pd.DataFrame({
        "path": "x", "label": 1, "split": ["train", "test"] * 3, "source": ["a", "b"] * 3,
        "speaker": ["19", "19", "None", "None", "ana", "bea"], "source_speaker": ["", "", "", "", "", "ana"],
        "unseen_speaker": [False] * 4 + [True] * 2, "native_speaker": "Yes",
    })  # fmt: skip
    assert [row["name"] for row in find_speaker_leaks(validate_rows(rows))["crossing"]] == ["ana"]
