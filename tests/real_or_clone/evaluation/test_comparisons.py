"""Several datasets, other systems' score files, and clips that a model was trained on."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

from real_or_clone import metrics
from real_or_clone.evaluation.run import evaluate
from real_or_clone.score_files import read_trials
from real_or_clone.utils.files import compute_file_sha256
from tests.real_or_clone.evaluation.conftest import CLIPS, run_evaluate, write_dataset
from tests.support.scored_clips import (
    RuleDetector,
    decode_score_from_waveform,
    encode_score_as_waveform,
    patch_models,
    write_clips,
)


def write_corpus(directory, clip_count, distance, labels=(0, 1)):
    """Return the manifest, and the labels and log-odds of its clips."""
    labels = np.resize(labels, clip_count)
    log_odds = np.random.default_rng(clip_count).normal(distance * (labels - 0.5), 1).astype(np.float32)
    manifest = write_clips(directory, list(map(encode_score_as_waveform, log_odds)), label=labels)
    return manifest.rename(directory / "clips.csv"), labels, log_odds


def test_cross_corpus_table_has_each_dataset_the_average_and_the_pool(detector, output_directory, tmp_path):
    corpora = [
        write_corpus(tmp_path / "easy", 120, 3),
        write_corpus(tmp_path / "hard", 40, 1),
        write_corpus(tmp_path / "real", 12, 1, [0]),
    ]
    options = []
    for index, (_, _, log_odds) in enumerate(corpora):
        noisy = np.random.default_rng(0).normal(-log_odds, 4)
        (tmp_path / f"{index}.txt").write_text("".join(f"clip{index} {score}\n" for index, score in enumerate(noisy)))
        options += ["--scores", f"noisy={tmp_path / f'{index}.txt'}"]
    result = run_evaluate(*(manifest for manifest, *_ in corpora), "--output", output_directory, *options)
    first, second = json.loads((output_directory / "evaluation.json").read_text())["models"]
    eers = [metrics.eer(-log_odds[labels == 0], -log_odds[labels == 1]) for _, labels, log_odds in corpora[:2]]
    assert {row["group"]: row["eer"] for row in first["datasets"]} == {
        "easy/clips.csv": eers[0], "hard/clips.csv": eers[1], "real/clips.csv": None,
    }  # fmt: skip
    assert first["average"]["eer"] == pytest.approx(np.mean(eers))
    assert (first["average"]["datasets"]["eer"], first["average"]["datasets"]["false_alarm_rate"]) == (2, 3)
    assert first["metrics"]["eer"] != pytest.approx(first["average"]["eer"], abs=0.01)
    for row in (*first["datasets"][:2], first["average"]):
        assert row["intervals"]["eer"][0] < row["eer"] < row["intervals"]["eer"][1]
    assert second["intervals"]["eer_minus_first"][0] > 0
    assert second["datasets"][0]["intervals"]["eer_minus_first"][0] > 0
    assert "eer_minus_first" in second["average"]["intervals"]

    for text in (
        result.stdout,
        (output_directory / "table.tex").read_text(),
        (output_directory / "report.html").read_text(),
    ):
        assert re.search(
            rf"easy/clips.csv.*{100 * eers[0]:.2f}.*real/clips.csv.*false alarms.*average.*pooled", text, re.S
        )
    table = pd.read_csv(output_directory / "clips.csv")
    assert table.loc[120, ["id", "dataset", "path"]].tolist() == ["hard/clip0", "hard/clips.csv", "clip0.wav"]
    single_dataset_model = evaluate(corpora[0][0], output=output_directory)[0]["models"][0]
    assert single_dataset_model["intervals"] == first["datasets"][0]["intervals"]


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("", lambda index, log_odds: f"clip{index} {-log_odds}"),
        ("", lambda index, log_odds: f"clip{index}.flac;{-log_odds:.2f}".replace(".", ",").replace(",flac", ".flac")),
        ("path,score\n", lambda index, log_odds: f"D:\\theirs\\data\\clip{index}.wav,{-log_odds}"),
        ("id,log_odds\n", lambda index, log_odds: f"clip{index},{log_odds}"),
        ("path,p_clone,error\n", lambda index, log_odds: f"data/clip{index}.wav,{1 / (1 + np.exp(-log_odds))},"),
    ],
)
def test_score_file_gives_the_same_metrics_as_its_model(header, line, manifest, detector, output_directory, tmp_path):
    lines = [line(*pair) for pair in enumerate(CLIPS["log_odds"])]
    (tmp_path / "scores.txt").write_text(header + "\n".join(reversed(lines)))
    first, second = evaluate(
        manifest, output=output_directory, scores=[f"twin={tmp_path / 'scores.txt'}"], channels=["g711"]
    )[0]["models"]
    for name in ("eer", "cllr", "miss_rate"):
        assert second["metrics"][name] == pytest.approx(first["metrics"][name])
    assert [row["eer"] for row in second["breakdowns"]["length"]] == [0, 1]
    assert "channel" not in second["breakdowns"]


def test_ambiguous_score_file_is_rejected_before_scoring(manifest, detector, output_directory, tmp_path):
    (scores := tmp_path / "scores.txt").write_text("".join(f"clip{index} 1\n" for index in range(7)))
    with pytest.raises(ValueError, match=r"1 of 8 clips have no unambiguous score.*'clip7'"):
        evaluate(manifest, output=output_directory, scores=[f"x={scores}"])
    with pytest.raises(ValueError, match="16 of 16 clips have no unambiguous score"):
        evaluate([manifest, write_dataset(tmp_path / "more")], output=output_directory, scores=[f"x={scores}"])
    with pytest.raises(FileNotFoundError, match="NAME=FILE"):
        evaluate(manifest, output=output_directory, scores=["x=gone.txt"])
    assert detector.scored_count == 0


def test_score_is_not_matched_to_a_same_named_file_in_another_directory(detector, output_directory, tmp_path):
    for name in ("real/1.wav", "clone/2.wav"):
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        soundfile.write(tmp_path / "data" / name, np.ones(800), 16_000)
    (scores := tmp_path / "scores.txt").write_text("/their/disk/real/1.wav 1\n/their/disk/real/2.wav 2\n")
    with pytest.raises(ValueError, match="1 of 2 clips have no unambiguous score"):
        evaluate(tmp_path / "data", output=output_directory, scores=[f"x={scores}"])


def hash_clips(manifest, indices):
    return [compute_file_sha256(manifest.parent / f"clip{index}.wav")[:16] for index in indices]


def test_training_clips_are_excluded_from_the_headline_of_every_model(
    manifest, output_directory, tmp_path, monkeypatch
):
    trained = RuleDetector(decode_score_from_waveform, "trained")
    other = RuleDetector(decode_score_from_waveform, "other")
    trained.training_data = {
        "clip_sha256": hash_clips(manifest, [0, 1, 4]),
        "calibration_sha256": hash_clips(manifest, [2, 5]),
    }
    patch_models(monkeypatch, "evaluation", trained, other)
    copy = manifest.parent.rename(tmp_path / "renamed")
    result = run_evaluate(copy, "--output", output_directory)
    record = json.loads((output_directory / "evaluation.json").read_text())
    assert [record["data"][key] for key in ("real", "clone", "trained_on")] == [2, 3, 3]
    assert [model["counts"]["false_alarm_rate"] for model in record["models"]] == [[1, 2], [1, 2]]
    assert [model["trained_on"] for model in record["models"]] == [3, None]
    [training_row] = record["models"][0]["breakdowns"]["trained_on"]
    assert (training_row["real"], training_row["clone"], training_row["eer"]) == (2, 1, 0)
    assert "trained: It was trained on 3 of the clips" in result.stderr
    assert "trained: It was calibrated on 2 of the clips" in result.stderr
    assert pd.read_csv(output_directory / "clips.csv").query("trained_on")["id"].tolist() == ["clip0", "clip1", "clip4"]
    official = read_trials(
        output_directory / "asvspoof/other/track1_scores.tsv", output_directory / "asvspoof/other/track1_keys.tsv"
    )
    assert official.metrics()["eer"] == record["models"][1]["metrics"]["eer"]


def test_training_set_gives_no_headline_metrics(manifest, detector, output_directory, tmp_path):
    detector.training_data = {"clip_sha256": hash_clips(manifest, range(9)), "generators": ["old"]}
    for data in ([manifest], [manifest, shutil.copytree(manifest.parent, tmp_path / "copy")]):
        result = run_evaluate(*data, "--output", output_directory, "--channel", "g711")
        [model] = json.loads((output_directory / "evaluation.json").read_text())["models"]
        assert set(model["metrics"].values()) == {None}
        assert re.search(r"trained on \*? +\d +\d +25.00", result.stdout)


def test_default_output_directory_is_unique_to_the_inputs(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("expA/v1", "expB/v1"):
        write_corpus(tmp_path / directory, 4, 1)
    runs = [("expA/v1/clips.csv", []), ("expB/v1/clips.csv", []), ("expA/v1/clips.csv", ["expA/v1"])]
    runs += [("expA/v1/clips.csv", ["expB/v1"]), (tmp_path / "expA/v1/clips.csv", [])]
    directories = [evaluate(data, models)[1] for data, models in runs]
    assert len(set(directories)) == 4
    assert directories[-1] == directories[0]


def test_python_callables_get_every_channel_breakdown_and_paired_test(output_directory, tmp_path, monkeypatch):
    manifest, labels, log_odds = write_corpus(tmp_path / "data", 40, 2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inverted_system.py").write_text("def score(waveform):\n    return -16 * float(waveform[0])\n")
    models = [decode_score_from_waveform, "python:inverted_system:score"]
    record, _ = evaluate(manifest, models, output_directory, channels=["g711"], by=["label"])
    first, second = record["models"]
    assert first["metrics"]["eer"] == metrics.eer(-log_odds[labels == 0], -log_odds[labels == 1])
    assert second["intervals"]["eer_minus_first"][0] > 0
    for model in (first, second):
        unprocessed, telephone = model["breakdowns"]["channel"]
        assert (telephone["real"], telephone["clone"]) == (20, 20)
        assert telephone["cllr"] != pytest.approx(unprocessed["cllr"])
        assert {"label", "length"} <= set(model["breakdowns"])


def test_callable_with_changed_state_is_scored_again(manifest, output_directory):
    offsets = [0]

    def score(waveform):
        return decode_score_from_waveform(waveform) + offsets[0]

    for offsets[0], expected in ((0, 0.25), (10, 1)):
        record, _ = evaluate(manifest, [score], output_directory)
        assert record["models"][0]["metrics"]["false_alarm_rate"] == expected


def test_scores_that_match_no_clip_are_counted(manifest, detector, output_directory, tmp_path):
    (scores := tmp_path / "scores.txt").write_text("".join(f"clip{index} {index}\n" for index in range(10)))
    system = evaluate(manifest, output=output_directory, scores=[f"x={scores}"])[0]["models"][-1]
    assert "2 of its scores match none of the clips, and are left out." in system["warnings"]
