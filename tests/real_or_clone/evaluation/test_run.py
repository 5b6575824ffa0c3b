import csv
import json
import os
import re

import numpy as np
import pandas as pd
import pytest
import soundfile

from real_or_clone import metrics
from real_or_clone.audit.run import audit
from real_or_clone.evaluation.run import evaluate
from real_or_clone.score_files import read_trials
from real_or_clone.utils.locks import lock_directory
from real_or_clone.utils.logging import logger
from tests.real_or_clone.evaluation.conftest import CLIPS, get_breakdown, run_evaluate, write_dataset
from tests.support.scored_clips import (
    RuleDetector,
    decode_score_from_waveform,
    encode_score_as_waveform,
    patch_models,
    write_clips,
)


def test_metrics_and_breakdowns_have_the_expected_values(manifest, detector, output_directory):
    record, _ = evaluate(manifest, output=output_directory)
    real = [4, 3, 2, -2]
    clone = [-4, -3, -0.5, 2.5]
    assert record["data"] == {
        "name": "data/manifest.csv", "split": "test", "clips": 8, "real": 4, "clone": 4, "notes": [],
    }  # fmt: skip
    assert record["models"][0]["metrics"] == pytest.approx({
        "eer": 0.25, "eer_unseen": 0.5, "min_dcf": 0.5, "act_dcf": 1.9 * 0.25 + 0.5,
        "cllr": metrics.cllr(real, clone), "false_alarm_rate": 0.25, "miss_rate": 0.25,
        "real_called_clone": 0.25, "clone_called_real": 0.25, "uncertain": 0.125,
    })  # fmt: skip
    assert get_breakdown(record, "real_source", "real_called_clone") == {"books": 0, "calls": 0.5}
    assert get_breakdown(record, "generator", "eer") == {"new": 0.5, "old": 0}
    assert get_breakdown(record, "generator", "unseen") == {"new": True, "old": False}
    assert get_breakdown(record, "seen_or_unseen", "miss_rate") == {"seen": 0, "unseen": 0.5}
    assert get_breakdown(record, "lang", "eer") == {"en": 0, "fr": 0.75, "(unknown)": None}
    assert get_breakdown(record, "length", "eer") == {"under 1.5 s": 0, "1.5 to 3 s": 1}
    assert json.loads((output_directory / "evaluation.json").read_text()) == record

    official = read_trials(
        output_directory / "asvspoof/rule/track1_scores.tsv", output_directory / "asvspoof/rule/track1_keys.tsv"
    )
    actual = {name: record["models"][0]["metrics"][name] for name in ("eer", "min_dcf", "act_dcf", "cllr")}
    assert official.metrics() == pytest.approx(actual)
    assert "EER \\% & 25.00 [" in (output_directory / "table.tex").read_text()


def test_unseen_generators_follow_the_training_record(manifest, detector, output_directory, tmp_path):
    no_train_split = write_dataset(tmp_path / "test-only", CLIPS[:8])
    assert evaluate(no_train_split, output=output_directory)[0]["models"][0]["metrics"]["eer_unseen"] is None
    detector.training_data = {"generators": ["NEW"]}
    assert get_breakdown(evaluate(manifest, output=output_directory)[0], "generator", "unseen") == {
        "new": False,
        "old": True,
    }


def test_generator_spelling_does_not_make_it_unseen(detector, output_directory, tmp_path):
    detector.training_data = {"generators": ["asvspoof2019-a07", "chatterbox"]}
    generators = [*[""] * 4, "asvspoof2019/A07", "Chatterbox-Turbo", "asvspoof5/A07", "unknown", ""]
    record, _ = evaluate(write_dataset(tmp_path / "data", generator=generators), output=output_directory)
    assert get_breakdown(record, "generator", "unseen") == {
        "asvspoof2019/A07": False, "Chatterbox-Turbo": False, "asvspoof5/A07": True, "(unknown)": None,
    }  # fmt: skip
    assert get_breakdown(record, "seen_or_unseen", "clone") == {"seen": 2, "unseen": 1, "(unknown)": 1}


def test_split_and_breakdown_options(manifest, detector, output_directory):
    record, _ = evaluate(manifest, output=output_directory, split="all", by=["split"])
    assert get_breakdown(record, "split", "clone") == {"test": 4, "train": 1}
    detector.scored_count = 0
    with pytest.raises(ValueError, match="no 'validation' split; choose from train, test, all"):
        evaluate(manifest, output=output_directory, split="validation")
    with pytest.raises(ValueError, match="no column 'mood'"):
        evaluate(manifest, output=output_directory, by=["mood"], channels=["g711"])
    assert detector.scored_count == 0


def test_default_split_falls_back_to_validation(detector, output_directory, tmp_path):
    data = evaluate(write_dataset(tmp_path / "data", split=["dev"] * 7 + ["", "train"]), output=output_directory)[0][
        "data"
    ]
    assert (data["split"], data["clips"]) == ("validation", 7)
    assert data["notes"] == ["Left out 1 clips that have no split."]


def test_dataset_without_splits_is_scored_whole_beside_a_test_split(detector, output_directory, tmp_path):
    datasets = [write_dataset(tmp_path / "corpus", CLIPS[4:]), write_dataset(tmp_path / "mine", CLIPS[:4], split="")]
    record, _ = evaluate(datasets, output=output_directory)
    assert [record["data"][key] for key in ("split", "real", "clone", "notes")] == ["test + all", 4, 4, []]
    assert record["models"][0]["metrics"]["eer"] == 0.25
    with pytest.raises(ValueError, match=r"mine/manifest\.csv has no 'test' split"):
        evaluate(datasets, output=output_directory, split="test")


def test_by_option_prints_a_built_in_breakdown_unchanged(manifest, detector, output_directory):
    expected, _ = evaluate(manifest, output=output_directory)
    result = run_evaluate(
        manifest, "--output", output_directory, "--by", "generator", "--by", "length", "--precision", "auto"
    )
    assert re.search(r"new \* +unseen +2 +50.00", result.stdout)
    assert "By length" in result.stdout
    assert json.loads((output_directory / "evaluation.json").read_text()) == expected


@pytest.mark.parametrize(("label", "rate"), [("real", "false_alarm_rate"), ("clone", "miss_rate")])
def test_single_class_data_gets_its_error_rate(label, rate, detector, tmp_path, output_directory):
    result = run_evaluate(
        write_dataset(tmp_path / "data", CLIPS[CLIPS.label == label]), "--output", output_directory, "--json"
    )
    [model] = json.loads(result.stdout)["models"]
    assert (model["metrics"][rate], model["metrics"]["eer"]) == (0.25, None)
    assert model["intervals"][rate][0] < 0.25 < model["intervals"][rate][1]
    assert (output_directory / "report.html").read_text().count("<figure") == 1


def test_unscored_clips_are_counted_and_listed(manifest, detector, output_directory, tmp_path):
    (manifest.parent / "clip0.wav").write_text("not audio")
    (manifest.parent / "clip1.wav").unlink()
    soundfile.write(manifest.parent / "clip4.wav", np.zeros(800), 16_000)
    result = run_evaluate(manifest, "--output", output_directory, "--channel", "g711")
    assert result.exit_code == 1
    [model] = json.loads((output_directory / "evaluation.json").read_text())["models"]
    assert model["clips"] == {"scored": 5, "no_speech": 1, "unreadable": 2}
    unscored_clips = [(clip["id"], clip["status"]) for clip in model["unscored"]]
    assert unscored_clips == [("clip0", "unreadable"), ("clip1", "unreadable"), ("clip4", "no_speech")]
    assert (model["metrics"]["false_alarm_rate"], model["metrics"]["miss_rate"]) == (0.5, 0.5)
    assert [(row["real"], row["unscored"]) for row in model["breakdowns"]["channel"]] == [(2, 3), (2, 3)]
    for text in (result.stdout, (output_directory / "report.html").read_text()):
        assert all(word in text for word in ("clip0", "clip1", "clip4", "unreadable", "no speech"))
    assert len(pd.read_csv(output_directory / "clips.csv")) == 16
    assert not [
        path for path in output_directory.rglob("*.*") if path.is_file() and bytes(tmp_path) in path.read_bytes()
    ]


def test_report_is_written_if_no_clip_is_readable(manifest, detector, output_directory):
    for path in manifest.parent.glob("*.wav"):
        path.write_text("not audio")
    assert evaluate(manifest, output=output_directory)[0]["models"][0]["clips"]["unreadable"] == 8


def test_interrupted_run_resumes_with_the_same_result(manifest, detector, output_directory, tmp_path):
    expected, _ = evaluate(manifest, output=tmp_path / "whole")
    detector.scored_count = 0
    detector.interrupt_after = 5
    with pytest.raises(KeyboardInterrupt):
        evaluate(manifest, output=output_directory)
    [written] = output_directory.glob(".scores/*/*.tsv")
    written.write_bytes(written.read_bytes()[:-4])
    detector.scored_count = 0
    detector.interrupt_after = None
    assert evaluate(manifest, output=output_directory)[0] == expected
    assert detector.scored_count == 4
    assert evaluate(manifest, output=output_directory)[0] == expected
    assert detector.scored_count == 4


@pytest.mark.parametrize(
    "change", [{"fingerprint": "new"}, {"precision": "fp32"}, {"verdict_bounds": {"real_below": 0, "clone_above": 1}}]
)
def test_cache_is_invalidated_by_a_model_change(change, manifest, detector, output_directory):
    evaluate(manifest, output=output_directory)
    vars(detector).update(change)
    evaluate(manifest, output=output_directory)
    assert detector.scored_count == 16


def test_cache_is_invalidated_by_a_code_change(manifest, detector, output_directory, tmp_path, monkeypatch):
    for directory, code, scored_count in (("old", "1", 8), ("moved", "1", 8), ("new", "2", 16)):
        (tmp_path / directory / "airealnet").mkdir(parents=True)
        (tmp_path / directory / "airealnet" / "vad.py").write_text(code)
        monkeypatch.setattr("real_or_clone.utils.files.SOURCE_DIRECTORY", tmp_path / directory)
        evaluate(manifest, output=output_directory)
        assert detector.scored_count == scored_count


def test_cache_is_invalidated_by_a_file_change_with_the_same_size_and_mtime(manifest, detector, output_directory):
    evaluate(manifest, output=output_directory)
    clip = manifest.parent / "clip0.wav"
    before = clip.stat()
    soundfile.write(clip, encode_score_as_waveform(5), 16_000, "FLOAT")
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert clip.stat().st_size == before.st_size
    record, _ = evaluate(manifest, output=output_directory)
    assert (detector.scored_count, record["models"][0]["metrics"]["false_alarm_rate"]) == (9, 0.5)


def test_channels_transform_the_model_input(tmp_path, output_directory, monkeypatch):
    def has_treble(waveform):
        power = np.abs(np.fft.rfft(waveform)) ** 2
        return 5 if power[len(power) * 5 // 8 :].sum() > 0.01 * power.sum() else -5

    noises = np.random.default_rng(0).normal(0, 0.1, (2, 8000))
    patch_models(monkeypatch, "evaluation", RuleDetector(has_treble))
    options = [word for name in ("opus16", "opus12", "aac32", "g711") for word in ("--channel", name)]
    result = run_evaluate(write_clips(tmp_path, noises, label="clone"), "--output", output_directory, *options)
    misses = get_breakdown(json.loads((output_directory / "evaluation.json").read_text()), "channel", "miss_rate")
    assert misses == {"none": 0, "opus16": 0, "opus12": 1, "aac32": 0, "g711": 1}
    assert re.search(r"g711 \* +2 +100.00", result.stdout)


def test_several_models_are_compared(manifest, output_directory, monkeypatch):
    inverted = RuleDetector(lambda waveform: -decode_score_from_waveform(waveform), "org/inverted")
    patch_models(
        monkeypatch,
        "evaluation",
        RuleDetector(decode_score_from_waveform),
        RuleDetector(decode_score_from_waveform, "twin"),
        inverted,
    )
    result = run_evaluate(manifest, "--output", output_directory)
    assert re.search(r"EER % +25.00 \[.*\] +25.00 \[.*\] +75.00", result.stdout)
    assert result.stderr.count("look inverted") == 1
    assert "warning: org/inverted" in result.stderr
    models = json.loads((output_directory / "evaluation.json").read_text())["models"]
    assert "eer_minus_first" not in models[2]["intervals"]
    assert "4 real clips and 4 clones are too few" in models[0]["warnings"][0]
    assert models[0]["metrics"]["uncertain"] is None
    assert {path.name for path in (output_directory / "asvspoof").iterdir()} == {"rule", "twin", "org-inverted"}


def test_track_2_fuses_precomputed_asv_scores(manifest, detector, output_directory, tmp_path):
    trials = [
        ("ana", "clip0", "bonafide", "target", 0.8),
        ("ana", "clip1", "bonafide", "target", 0.7),
        ("bea", "clip0", "bonafide", "nontarget", 0.1),
        ("bea", "clip2", "bonafide", "nontarget", 0.2),
        ("ana", "clip4", "A17", "spoof", 0.9),
        ("ana", "clip5", "A17", "spoof", 0.75),
        ("ana", "absent", "A17", "spoof", 0.5),
    ]
    (tmp_path / "trials.tsv").write_text(
        "".join(f"{trial[0]} {trial[1]} F {trial[2]} {trial[3]}\n" for trial in trials)
    )
    lines = ["spk;filename;asv-score", *(f"{trial[0]};{trial[1]};{trial[4]}" for trial in reversed(trials))]
    (tmp_path / "asv.csv").write_text("\n".join(lines))
    options = {"asv_scores": tmp_path / "asv.csv", "asv_trials": tmp_path / "trials.tsv"}
    record, _ = evaluate(manifest, output=output_directory, **options)
    assert metrics.a_dcf([0.8, 0.7], [0.1, 0.2], [0.9, 0.75]) > 0.8
    track2 = record["models"][0]["track2"]
    assert (track2["a_dcf"], track2["trials"]) == (0, {"target": 2, "nontarget": 2, "spoof": 2})
    assert record["data"]["notes"] == ["Track 2: 6 of 7 trials name a clip of this data."]
    written = pd.read_csv(output_directory / "asvspoof/rule/track2_scores.tsv", sep="\t")
    assert written["cm-score"].tolist() == [4, 3, 4, 2, -4, -3]

    (tmp_path / "asv.csv").write_text("\n".join(lines[:-1]))
    with pytest.raises(ValueError, match="1 of 6 trials are missing"):
        evaluate(manifest, output=output_directory, **options)
    (output_directory / "asvspoof/rule/track2_my_fusion.tsv").touch()
    detector.name = "next"
    evaluate(manifest, output=output_directory)
    remaining = {f"{path.parent.name}/{path.stem}" for path in output_directory.glob("asvspoof/*/*")}
    assert remaining == {"rule/track2_my_fusion", "next/track1_scores", "next/track1_keys"}


def test_asvspoof_5_supplies_its_ids_and_trial_list(detector, output_directory, tmp_path):
    """The lines are synthetic, in the real layouts."""
    corpus = tmp_path / "corpus"
    (corpus / "flac_E_eval").mkdir(parents=True)
    protocol = []
    trials = []
    asv = []
    for index, kind in enumerate(["target", "nontarget", "spoof"] * 2):
        name = f"E_{index:010}"
        attack, key = ("A17", "spoof") if kind == "spoof" else ("bonafide",) * 2
        log_odds = (1 + index) * (1 if kind == "spoof" else -1)
        soundfile.write(corpus / f"flac_E_eval/{name}.flac", encode_score_as_waveform(log_odds), 16_000)
        protocol.append(f"E_0001 {name} {'FM'[index % 2]} C01 1 - - {attack} {key} -")
        trials.append(f"E_0001 {name} F {attack} {kind}")
        asv.append(f"E_0001 {name} {index / 100 + (kind != 'nontarget')}")
    for name, lines in {"track_1": protocol, "track_2.trial": trials}.items():
        (corpus / f"ASVspoof5.eval.{name}.tsv").write_text("\n".join(lines))
    (tmp_path / "asv.txt").write_text("\n".join(asv))

    result = run_evaluate(f"asvspoof5={corpus}", "--output", output_directory, "--asv-scores", tmp_path / "asv.txt")
    assert re.search(r"a-DCF +0.000", result.stdout)
    assert "680,774" in result.stderr
    record = json.loads((output_directory / "evaluation.json").read_text())
    assert record["data"]["name"] == "asvspoof5"
    assert {"gender", "codec", "method"} <= set(record["models"][0]["breakdowns"])
    assert (output_directory / "asvspoof/rule/track1_keys.tsv").read_text().splitlines()[1] == "E_0000000000\tbonafide"


def test_user_text_is_escaped_in_every_output(tmp_path, output_directory, monkeypatch):
    name = "=1+1<script>alert(1)</script>[red]$x_{$\x1b[2J:smile:"
    patch_models(monkeypatch, "evaluation", RuleDetector(decode_score_from_waveform, name))
    result = run_evaluate(write_dataset(tmp_path / "data", source=[name] + ["books"] * 8), "--output", output_directory)
    assert result.stdout.count(name.replace("\x1b", "\\x1b")) == 2
    page = (output_directory / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search(r'<script|src="(?!report_audio/row-\d\.mp3"|data:image/svg)|href=|url[(]', page)
    with (output_directory / "clips.csv").open() as file:
        actual = next(csv.DictReader(file))
    assert actual["source"] == actual["model"] == f"'{name}"
    assert r"\$x\_\{\$" in (output_directory / "table.tex").read_text()


def test_unrelated_files_in_the_output_directory_are_not_overwritten(manifest, detector, output_directory):
    output_directory.mkdir()
    (output_directory / "report.html").write_text("mine")
    with pytest.raises(FileExistsError, match="another --output"):
        evaluate(manifest, output=output_directory)
    assert [path.read_text() for path in output_directory.iterdir()] == ["mine"]


def test_duplicate_path_is_rejected(manifest, detector, output_directory):
    manifest.write_text(manifest.read_text() + manifest.read_text().splitlines()[1])
    with pytest.raises(ValueError, match=r"clip0\.wav is listed more than once"):
        evaluate(manifest, output=output_directory)


def test_second_run_cannot_write_to_a_directory_in_use(manifest, detector, output_directory):
    with lock_directory(output_directory, ".scores"), pytest.raises(FileExistsError, match="another run"):
        evaluate(manifest, output=output_directory)


@pytest.mark.parametrize("private_name", ["o'brien", "Smith, J (case 12)"])
def test_no_output_names_a_directory_above_the_data(private_name, detector, output_directory, tmp_path):
    clip_directory = tmp_path / private_name / "clients" / "calls"
    rows = pd.read_csv(write_dataset(clip_directory))
    (clip_directory / "clip0.wav").unlink()
    (clip_directory / "clip1.wav").write_text("not audio")
    (manifest := tmp_path / "lists" / "test.csv").parent.mkdir()
    rows.assign(path=[clip_directory / name for name in rows["path"]]).to_csv(manifest, index=False)
    for data in (manifest, clip_directory / "manifest.csv"):
        record, _ = evaluate(data, output=output_directory)
        assert record["data"]["notes"]
        assert record["models"][0]["clips"]["unreadable"] == 2
        audit(data, output=output_directory)
        for path in output_directory.rglob("*.*"):
            assert path.is_dir() or b"clients" not in path.read_bytes(), path


def test_exception_text_of_a_model_is_logged_but_not_written(manifest, output_directory, tmp_path, monkeypatch):
    def score(waveform):
        if len(waveform) > 16_000:
            (tmp_path / "client files" / "weights.pt").read_bytes()
        return decode_score_from_waveform(waveform)

    messages = []
    monkeypatch.setattr(logger, "warning", messages.append)
    record, _ = evaluate(manifest, [score], output_directory)
    reasons = [clip["reason"] for clip in record["models"][0]["unscored"]]
    assert reasons == ["the model failed with FileNotFoundError"] * 2
    assert ["client files" in message for message in messages] == [True]
    assert not [path for path in output_directory.rglob("*") if path.is_file() and b"client" in path.read_bytes()]


def test_clip_table_keeps_a_path_into_a_sibling_directory(detector, output_directory, tmp_path):
    rows = pd.read_csv(write_dataset(tmp_path / "audio"))
    (manifest := tmp_path / "lists" / "test.csv").parent.mkdir()
    rows.assign(path="../audio/" + rows["path"]).to_csv(manifest, index=False)
    evaluate(manifest, output=output_directory)
    assert pd.read_csv(output_directory / "clips.csv")["path"][0] == "../audio/clip0.wav"


def test_file_names_that_are_not_utf_8_are_scored_and_audited(detector, output_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "data_directory"))
    directory = tmp_path / os.fsdecode(b"donn\xe9es")
    for name, log_odds in ((b"real/caf\xe9.wav", 3), (b"clone/b.wav", 2)):
        (path := directory / os.fsdecode(name)).parent.mkdir(parents=True)
        with path.open("wb") as file:
            soundfile.write(file, encode_score_as_waveform(log_odds), 16_000, format="WAV")
    assert run_evaluate(directory, "--output", output_directory).exit_code == 0
    scores = pd.read_csv(output_directory / "clips.csv").set_index("path")["log_odds"]
    assert scores.to_dict() == {"real/caf%E9.wav": 3, "clone/b.wav": 2}
    assert audit(directory, output=output_directory)[0]["dataset"]["unreadable"] == []
