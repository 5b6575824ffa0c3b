"""The corpora's layouts, over empty audio files. Lines written here are synthetic; those from excerpts are real."""

import hashlib
import itertools
import shutil

import pytest
from typer.testing import CliRunner

from builders import asvspoof5, x_voice
from builders.asvspoof import read_trial_list
from builders.corpora import CORPORA, register_directory
from real_or_clone_app.cli import app
from tests.conftest import SHARED, needs_shared

EXCERPTS = SHARED / "formats/excerpts"
DERIVED = SHARED / "formats/derived"
ASVSPOOF5 = {
    "train": "T_0001 T_0000000001 F - - - AC3 A05 spoof -\nT_0002 T_0000000002 M - - - - bonafide bonafide -\n",
    "dev.track_1": "D_0001 D_0000000003 F - - - AC1 A11 spoof -\n",
    "eval.track_1": (
        "E_0001 E_0000000004 M C05 2 E_0000000009 AC1 A26 spoof -\nE_0002 E_0000000005 F - 0 - - bonafide bonafide -\n"
    ),
}


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_corpus(text, protocol, audio_directory, suffix=".flac"):
    write_file(protocol, text)
    for line in text.splitlines():
        write_file(audio_directory / f"{line.split()[1]}{suffix}")


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("protocols", "audio"),
    [
        ("asvspoof5", ["asvspoof5/flac_T", "asvspoof5/flac_D", "asvspoof5/flac_E_eval"]),
        (
            "ASVspoof5/protocols",
            [f"ASVspoof5/ASVspoof5_{end}" for end in ("train/flac_T", "dev/flac_D", "eval/flac_E")],
        ),
        ("ASVspoof5_protocols", ["flac_T", "flac_D_aa/flac_D", "flac_E_eval"]),
    ],
)
def test_asvspoof5_in_the_layouts_that_users_have(tmp_path, protocols, audio):
    for (part, text), directory in zip(ASVSPOOF5.items(), audio, strict=True):
        write_corpus(text, tmp_path / protocols / f"ASVspoof5.{part}.tsv", tmp_path / directory)
    rows = CORPORA["asvspoof5"].read().set_index("id")
    assert rows.split.value_counts().to_dict() == {"validation": 1, "train": 2, "test": 2}
    expected = {
        "path": str(tmp_path / audio[2] / "E_0000000004.flac"),
        "label": 1,
        "speaker": "E_0001",
        "gender": "male",
        "generator": "asvspoof5/A26",
        "method": "voice conversion",
        "codec": "C05",
        "condition": "mp3",
        "codec_quality": "2",
        "unseen": True,
    }
    assert rows.loc["E_0000000004", list(expected)].to_dict() == expected
    assert rows.loc["E_0000000005", ["label", "generator", "method", "codec"]].tolist() == [0, "", "", "none"]


@needs_shared
def test_partial_asvspoof5_states_its_coverage(tmp_path):
    text = (DERIVED / "asvspoof5/eval.track_1.fields_without_gender.txt").read_text()
    write_corpus(text, tmp_path / "ASVspoof5.eval.track_1.tsv", tmp_path / "flac_E_eval")
    shutil.copy(EXCERPTS / "asvspoof5/ASVspoof5.train.tsv", tmp_path)
    (tmp_path / "flac_E_eval/E_0009023753.flac").unlink()
    write_file(tmp_path / "a_copy/E_0004271541.flac")
    rows = CORPORA["asvspoof5"].read(tmp_path)
    assert rows.path[0] == str(tmp_path / "flac_E_eval/E_0004271541.flac")
    assert rows.label.sum() == text.count(" spoof ")
    assert (rows.generator.nunique(), rows.condition.nunique()) == (17, 12)
    assert "train is partial: 0 of 182,357" in rows.attrs["notes"][0]
    assert "test is partial: 258 of 680,774" in rows.attrs["notes"][2]


def test_asvspoof5_reports_download_errors(tmp_path):
    corpus = CORPORA["asvspoof5"]
    directory = tmp_path / "asvspoof5"
    with pytest.raises(FileNotFoundError, match=r"zenodo.*--from DIRECTORY"):
        corpus.read()
    write_file(directory / "flac_T_aa.tar")
    with pytest.raises(FileNotFoundError, match=r"no ASVspoof5.train.tsv.*Unpack.*flac_T_aa.tar"):
        corpus.read()
    older_line = "T_0001 T_0000000000 F - A05 spoof\n"
    write_file(directory / "ASVspoof5.train.metadata.txt", older_line)
    with pytest.raises(FileNotFoundError, match="none of its audio"):
        corpus.read()
    write_file(directory / "flac_T/T_0000000000.wav")
    assert corpus.read().attack.tolist() == ["A05"]
    write_file(directory / "ASVspoof5.train.metadata.txt", older_line + "T_0002 T_0000000001 M - A07 spo")
    with pytest.raises(ValueError, match="line 2: cm_label 'spo'"):
        corpus.read()


def test_asvspoof5_track2(tmp_path):
    write_file(tmp_path / "ASVspoof5.dev.track_2.enroll.tsv", "D_0001 D_A01,D_A02,D_A03\nD_0002 D_A04\n")
    clip = write_file(tmp_path / "flac_D/D_A02.flac")
    enrolment = asvspoof5.read_enrolment(split="validation")
    assert enrolment.spk.tolist() == ["D_0001"] * 3 + ["D_0002"]
    assert enrolment[enrolment.path != ""].to_numpy().tolist() == [["D_0001", "D_A02", str(clip)]]

    lines = ["D_0062 D_0000000001 F A11 spoof", "D_0063 D_0000000001 F bonafide nontarget"]
    write_file(tmp_path / "ASVspoof5.dev.track_2.trial.tsv", "\n".join(lines))
    trials = asvspoof5.read_track2_trials(tmp_path, "validation")
    assert trials.to_numpy().tolist() == [line.split() for line in lines]
    with pytest.raises(FileNotFoundError, match=r"eval\.track_2\.trial"):
        asvspoof5.read_track2_trials(tmp_path)


def test_registered_directory_is_used_by_every_reader(tmp_path):
    directory = tmp_path / "elsewhere"
    write_corpus(ASVSPOOF5["train"], directory / "ASVspoof5.train.tsv", directory / "flac_T")
    write_file(directory / "ASVspoof5.eval.track_2.trial.tsv", "E_0001 E_0000000001 F A17 spoof\n")
    register_directory("asvspoof5", directory)
    assert len(CORPORA["asvspoof5"].read()) == 2
    assert asvspoof5.read_track2_trials().spk.tolist() == ["E_0001"]
    assert "ASVspoof5.train.tsv" in CliRunner().invoke(app, ["verify", "asvspoof5"]).stdout


@needs_shared
def test_real_trial_and_enrolment_lists(tmp_path):
    for part in ("dev", "eval"):
        shutil.copy(EXCERPTS / f"asvspoof5/ASVspoof5.{part}.track_2.enroll.tsv", tmp_path)
    enrolment = asvspoof5.read_enrolment(tmp_path, "validation")
    assert (len(enrolment), enrolment.spk.nunique()) == (1184, 398)
    (tmp_path / "ASVspoof5.dev.track_2.enroll.tsv").unlink()
    assert sum(line.startswith("ok  ") for line in asvspoof5.verify(tmp_path)) == 1
    path = EXCERPTS / "asvspoof2019_la/ASVspoof2019.LA.asv.eval.gi.trl.txt"
    assert read_trial_list(path).asv_label.tolist() == [line.split()[3] for line in path.read_text().splitlines()]


def test_verify_distinguishes_intact_from_corrupt(tmp_path, monkeypatch):
    monkeypatch.setitem(asvspoof5.PUBLISHED_MD5, "flac_T_aa.tar", hashlib.md5(b"whole").hexdigest())
    assert len(asvspoof5.PUBLISHED_MD5) == 18 + 1 + 7
    archive = write_file(tmp_path / "ASVspoof5_train/flac_T_aa.tar", "whole")
    result = CliRunner().invoke(app, ["verify", "asvspoof5"])
    assert (result.exit_code, result.stdout.count("ok  ")) == (0, 1)
    assert "not checked: flac_T_ab.tar" in result.stdout
    archive.write_text("who")
    result = CliRunner().invoke(app, ["verify", "asvspoof5", "--from", str(tmp_path)])
    assert "DAMAGED ASVspoof5_train/flac_T_aa.tar" in result.stdout
    assert str(result.exception).endswith("download again: flac_T_aa.tar")


@pytest.mark.parametrize("lines", ["synthetic", pytest.param("real", marks=needs_shared)])
def test_asvspoof2019(tmp_path, lines):
    for part, kind, attacks in (("train", "trn", range(1, 7)), ("dev", "trl", [1]), ("eval", "trl", range(7, 20))):
        name = f"ASVspoof2019.LA.cm.{part}.{kind}.txt"
        keys = ["- bonafide", *(f"A{number:02} spoof" for number in attacks)]
        text = "".join(f"LA_{part} LA_{part[0].upper()}_{n} - {key}\n" for n, key in enumerate(keys))
        if lines == "real":
            text = (EXCERPTS / "asvspoof2019_la" / name).read_text()
        write_corpus(
            text, tmp_path / "LA/ASVspoof2019_LA_cm_protocols" / name, tmp_path / f"LA/ASVspoof2019_LA_{part}/flac"
        )
    rows = CORPORA["asvspoof2019-la"].read()
    test = rows[rows.split == "test"]
    assert test.label.tolist() == [line.endswith("spoof") for line in text.splitlines()]
    assert set(test.attack) == {"", *(f"A{number:02}" for number in range(7, 20))}
    assert set(test.attack[~test.unseen]) == {"A16", "A19"}
    assert not rows[(rows.split == "validation") & (rows.label == 1)].unseen.any()


@pytest.mark.parametrize("spoofs", ["synthetic", pytest.param("real", marks=needs_shared)])
def test_asvspoof2021_tracks_side_by_side_with_2019(tmp_path, spoofs):
    synthetic_spoofs = {
        "LA": "".join(
            f"LA_0001 LA_E_1{n} alaw loc_tx A07 spoof notrim {subset}\n"
            for n, subset in enumerate(["eval"] * 5 + ["progress"])
        ),
        "DF": (
            "LA_0001 DF_E_11 nocodec asvspoof A14 spoof notrim progress traditional_vocoder - - - -\n"
            "TEM1 DF_E_12 low_m4a vcc2020 Task1-team20 spoof notrim eval unknown Task1 team20 MM E\n"
            "TFM1 DF_E_13 mp3m4a vcc2020 Task2-team12 spoof notrim eval unknown Task2 team12 MM F\n"
        ),
    }
    synthetic = {
        "LA": "LA_0009 LA_E_1 none - bonafide bonafide notrim eval\nLA_0009 LA_E_2 gsm - A08 spoof trim hidden\n",
        "DF": "TEF2 DF_E_1 nocodec vcc2020 - bonafide notrim eval bonafide - - - -\n",
    }
    for track, lines in synthetic.items():
        excerpt = EXCERPTS / f"asvspoof2021_{track.lower()}/trial_metadata.txt"
        text = (excerpt.read_text() if spoofs == "real" else synthetic_spoofs[track]) + lines
        write_corpus(
            text, tmp_path / f"keys/{track}/CM/trial_metadata.txt", tmp_path / f"ASVspoof2021_{track}_eval/flac"
        )
    write_file(tmp_path / "ASVspoof2019_LA_eval/flac/LA_E_1.flac")

    la = CORPORA["asvspoof2021-la"].read()
    assert la.split.tolist() == ["test"] * 5 + ["validation", "test"]
    assert la.iloc[0][["label", "generator", "codec"]].tolist() == [1, "asvspoof2019/A07", "alaw"]
    assert la.iloc[-1][["label", "path"]].tolist() == [0, str(tmp_path / "ASVspoof2021_LA_eval/flac/LA_E_1.flac")]
    assert "hidden subset, 1 clips" in la.attrs["notes"][-1]
    df = CORPORA["asvspoof2021-df"].read()
    assert df.generator.tolist() == ["asvspoof2019/A14", "vcc2020/Task1-team20", "vcc2020/Task2-team12", ""]
    assert df.codec.tolist() == ["none", "low_m4a", "mp3m4a", "none"]


def generate_habla_stems():
    speakers = [f"{accent}_{number:05}" for accent in ("arf", "clm", "pef") for number in range(6)]
    stems = [f"{speaker}_001{ending}" for speaker in speakers for ending in ("", "_TTS")]
    methods = itertools.cycle(["CycleGAN", "Diff", "StarGAN", "TTS-Diff", "TTS-StarGAN"])
    stems += [f"{next(methods)}-{source}_001-{target}_002" for source, target in itertools.pairwise(speakers)]
    return [*stems, "CycleGAN-com_03034_01046005923-vef_02484_001538"]


@pytest.fixture(params=["synthetic", pytest.param("real", marks=needs_shared)])
def habla_methods(tmp_path, request):
    """Unpacks file names, and returns the method of each."""
    methods = {}
    stems_path = DERIVED / "habla/file_stems.txt"
    for stem in stems_path.read_text().split() if request.param == "real" else generate_habla_stems():
        method = stem[: stem.index("_") - 3].rstrip("-") or ("TTS" if stem.endswith("_TTS") else "")
        directory = f"TTS-VC/{method}" if method.startswith("TTS-") else method or "Real"
        write_file(
            tmp_path / f"Latin_America_Spanish_anti_spoofing_dataset/FinalDataset_16khz/{directory}/x/{stem}.wav"
        )
        methods[stem] = method
    return methods


def test_habla(habla_methods):
    rows = CORPORA["habla"].read().set_index("id")
    assert rows.method.to_dict() == habla_methods
    assert rows.method.nunique() == 7
    assert rows.label.tolist() == (rows.method != "").tolist()
    converted = rows.loc["CycleGAN-com_03034_01046005923-vef_02484_001538"]
    assert converted[["speaker", "accent", "gender"]].tolist() == ["vef_02484", "Venezuela", "female"]
    assert converted[["source_speaker", "source_accent", "source_gender"]].tolist() == ["com_03034", "Colombia", "male"]
    assert f"{len(rows)} of 80,816" in rows.attrs["notes"][0]


def test_habla_text_to_speech_is_never_labelled_real(tmp_path):
    for name in ("Real/arf_00295_1", "TTS/Chile/arf_00295_1", "TTS-arf_00295_2", "Diff/arf_00295_3", "Real/other"):
        write_file(tmp_path / f"habla/{name}.wav")
    rows = CORPORA["habla"].read()
    assert dict(zip(rows.id, rows.label, strict=True)) == {"arf_00295_1": 0, "TTS-arf_00295_1": 1, "TTS-arf_00295_2": 1}
    assert "left out 2 files" in rows.attrs["notes"][1]


def test_habla_split_keeps_both_speakers_of_a_conversion_together(habla_methods):
    rows = CORPORA["habla-split"].read()
    voices = rows.melt("split", ["speaker", "source_speaker"]).query("value != ''")
    assert voices.groupby("value").split.nunique().max() == 1
    assert set(rows.split) == {"train", "validation", "test"}
    assert f"left out {len(habla_methods) - len(rows)} conversions" in rows.attrs["notes"][-1]


def test_x_voice_pairs_generated_clips_by_language_and_id(tmp_path):
    root = tmp_path / "X-Voice-TestSet"
    for language in ("id", "zh"):
        directory = root / "zero_shot" / language
        write_file(directory / "text", "uttid_1 你好 “世界”\nuttid_2\ttwo\nuttid_3 not downloaded\n")
        write_file(directory / "prompt_wav.scp", f"uttid_1 data/zero_shot//{language}/waveform/prompt_audio_1.wav\n")
        write_file(directory / "gt_wav.scp", "uttid_2 /authors/machine/second.wav\n")
        for name in ("ground_truth/gt_1.wav", "ground_truth/second.wav", "waveform/prompt_audio_1.wav"):
            write_file(directory / name)
    real = CORPORA["x-voice"].read()
    assert real.id.tolist() == ["id/uttid_1", "id/uttid_2", "zh/uttid_1", "zh/uttid_2"]
    assert (real.label.sum(), real.text[0]) == (0, "你好 “世界”")
    assert real.prompt_path[2] == str(root / "zero_shot/zh/waveform/prompt_audio_1.wav")

    for name in ("f5/zh/wavs/uttid_1.wav", "xtts/id/uttid_2.flac", "xtts/id/uttid_9.wav", "xtts/uttid_1.wav"):
        write_file(root / "generated" / name)
    rows = CORPORA["x-voice"].read(root / "zero_shot")
    clones = rows[rows.label == 1]
    assert clones[["generator", "pair", "lang"]].to_numpy().tolist() == [
        ["f5", "zh/uttid_1", "zh"],
        ["xtts", "id/uttid_2", "id"],
    ]
    assert "left out 2 generated clips" in rows.attrs["notes"][-1]
    assert x_voice.read(root, generated=root / "generated/f5").id.tolist() == [*real.id, "f5/zh/uttid_1"]


def test_custom_config_reads_the_users_data(tmp_path):
    clip = write_file(tmp_path / "custom/real/a.wav")
    assert CORPORA["custom"].read().path.tolist() == [str(clip)]
    manifest = write_file(tmp_path / "list.csv", "path,label\ncustom/real/a.wav,fake\n")
    assert CORPORA["custom"].read(manifest).label.tolist() == [1]
