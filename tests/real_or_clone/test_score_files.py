import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from real_or_clone import metrics
from real_or_clone.score_files import read_asv_scores, read_scores, read_trials, write_track1, write_track2
from real_or_clone_app.cli import app
from tests.conftest import SHARED, needs_shared
from tests.support.metric_vectors import TRACK1, TRACK2, generate_scores, rename_official_values, split_classes

SCORES = "filename\tcm-score\nE_1\t1.5\nE_2\t-0.25\nE_3\t-3\n"
KEYS = "filename\tcm-label\nE_3\tspoof\nE_1\tbonafide\nE_2\tbonafide\n"
TRACK2_KEYS = "spk filename cm-label asv-label\nA E_1 bonafide target\nB E_1 bonafide nontarget\nA E_3 spoof spoof\n"


@pytest.fixture
def files(tmp_path):
    return tmp_path / "scores.tsv", tmp_path / "keys.tsv"


@pytest.fixture
def read(files):
    def write_and_read(scores=SCORES, keys=KEYS):
        for path, text in zip(files, (scores, keys), strict=True):
            path.write_bytes(text.encode())
        return read_trials(*files)

    return write_and_read


def write_vector(files, vector):
    """In the official layout, with the keys in the opposite order."""
    if "sasv" in vector:
        labels = np.repeat(["target", "nontarget", "spoof"], list(map(len, split_classes(vector["sasv"]))))
        indices = np.arange(len(labels))
        trials = pd.DataFrame({"spk": indices % 2, "filename": indices // 2, "asv_label": labels})
        columns = [
            np.concatenate(split_classes(vector[kind])) if kind in vector else ["-"] * len(labels)
            for kind in ("cm", "asv", "sasv")
        ]
        write_track2(*files, trials, *columns)
    else:
        scores = vector["bonafide"] + vector["spoof"]
        indices = np.arange(len(scores))
        write_track1(*files, [f"E_{index}" for index in indices], scores, indices < len(vector["bonafide"]))
    header, *lines = files[1].read_text().splitlines(keepends=True)
    files[1].write_text(header + "".join(reversed(lines)))


@pytest.mark.parametrize("vector", TRACK1 + TRACK2)
def test_command_prints_the_official_values(files, vector):
    write_vector(files, vector)
    result = CliRunner().invoke(app, ["metrics", *map(str, files), "--json"])
    report = json.loads(result.stdout)
    expected = rename_official_values(vector["expected"])
    assert report.keys() == {*expected, "format_version", "thresholds", "track", "trials", "warnings"}
    assert {name: report[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert ("looks inverted" in result.stderr) == (vector["name"] == "inverted")
    assert ("like a probability" in result.stderr) == (vector["name"] in ("probabilities_not_llrs", "all_equal"))


def run_metrics(*arguments):
    return CliRunner().invoke(app, ["metrics", *map(str, arguments)], catch_exceptions=False)


def test_command_prints_a_table_and_decides_track_2_at_its_threshold(files, tmp_path):
    write_vector(files, scores := generate_scores())
    assert files[0].read_text().startswith("spk\tfilename\tcm-score\tasv-score\tsasv-score\n")
    assert files[1].read_text().startswith("spk\tfilename\tcm-label\tasv-label\n")
    lines = run_metrics(*files, "--labels", tmp_path / "labels.tsv").stdout.splitlines()
    a_dcf, threshold = metrics.a_dcf_with_threshold(*split_classes(scores["sasv"]))
    assert lines[:2] == [
        "Track 2: 30 target, 50 nontarget, 1,200 spoof",
        f"a-DCF   {a_dcf:.5f}   at threshold {threshold:g}",
    ]
    accepted = pd.read_csv(tmp_path / "labels.tsv", sep="\t")["label"] == "accept"
    cost = 0.9405 * (1 - accepted[:30].mean()) + 0.095 * accepted[30:80].mean() + 0.5 * accepted[80:].mean()
    assert cost / 0.595 == pytest.approx(a_dcf)


def test_command_reports_thresholds_and_writes_labels(read, files, tmp_path):
    read(SCORES + "=E_4\t0\n", KEYS + "=E_4\tspoof\n")
    thresholds = json.loads(run_metrics(*files, "--json").stdout)["thresholds"]
    assert thresholds == pytest.approx({"eer": -0.25, "min_dcf": -3, "act_dcf": -np.log(1.9)})
    labels = tmp_path / "labels.csv"
    for options, accepted in (
        ([], "E_1 E_2 '=E_4"),
        (["--threshold", "eer"], "E_1 '=E_4"),
        (["--threshold", 1], "E_1"),
    ):
        run_metrics(*files, "--labels", labels, *options)
        assert pd.read_csv(labels).query("label == 'bonafide'")["filename"].tolist() == accepted.split()
    with pytest.raises(ValueError, match="a number or one of min_dcf, eer, act_dcf"):
        run_metrics(*files, "--labels", labels, "--threshold", "best")
    with pytest.raises(ValueError, match="which is an input"):
        run_metrics(*files, "--labels", files[1])


@pytest.mark.parametrize(
    "keys", ["E_1,real\nE_2,Real\nE_3,clone", "E_3;Fake\nE_1;human\nE_2;human", "E_1 0\nE_2 0\nE_3 1"]
)
def test_keys_without_a_header(read, keys):
    trials = read("E_1;1,5\nE_2;-0,25\nE_3;-3", keys)
    assert (trials.bonafide.tolist(), trials.spoof.tolist()) == ([-0.25, 1.5], [-3])


@pytest.mark.parametrize(
    "scores",
    [
        "E_1 1.5\nE_2   -0.25\nE_3 -3e0",
        "# exported on day 12\nE_1,1.5\nE_2,-0.25\nE_3,-3",
        "E_1;1,5\nE_2;-0,25\nE_3;-3",
        "E_1 1,5\nE_2 -0,25\nE_3 -3",
        "my clips/E_1.wav,1.5\nmy clips/E_2.wav,-0.25\nmy clips/E_3.wav,-3",
        "E_2;\N{MINUS SIGN}0,25\nE_1;1,5\nE_3;-3",
        "E_1\t1,5\nE_2\t-0,25\nE_3\t-3",
        "Trial scores\nRun 2024\n\n" + SCORES,
        "\ufeffScore;File Name;\r\n1,5;E_1;\r\n\N{MINUS SIGN}0,25;E_2;\r\n-3;E_3;\r\n;;\r\n",
    ],
)
def test_score_file_dialects_give_the_same_scores(read, scores):
    trials = read(scores)
    assert (trials.bonafide.tolist(), trials.spoof.tolist()) == ([-0.25, 1.5], [-3])


@pytest.mark.parametrize(
    ("scores", "keys", "message"),
    [
        (SCORES + "E_1\t2\n", KEYS, r"scores.tsv, line 5: duplicate of 'E_1' on line 2"),
        (SCORES.replace("E_2", "E_1"), KEYS, r"scores.tsv, line 3: duplicate"),
        (SCORES + "E_1\t2\n", KEYS + "E_1\tspoof\n", "duplicate"),
        (SCORES, KEYS + "\nE_3\tspoof\n", r"keys.tsv, line 6: duplicate of 'E_3'"),
        (
            "E_1 spoof n/a",
            KEYS,
            "begins 'E_1 spoof n/a'. Without a header, its first line must have the form `id score`",
        ),
        ("E_1 1 0\nE_2 0 1\nE_3 1 1", KEYS, "unclear which is the score"),
        ("E_1.wav 1\nE_1.flac 2\nE_2 0\nE_3 0", KEYS, "trial 'E_1' is missing"),
        ("real/1.wav 1\nreal/2.wav 2", "real/1.flac real\nfake/2.flac fake", "trial 'fake/2.flac' is missing"),
        ("E_1 1\nE_3 0", "E_1 - bonafide\nE_2 A08 spoof\nE_3 A07 spoof", "trial 'E_2' is missing"),
        (SCORES, KEYS + "E_4\tspoof\n", r"keys.tsv, line 5: trial 'E_4' is missing from .*scores.tsv"),
        (SCORES.replace("1.5", "nan"), KEYS, "line 2: cm_score 'nan' is not a finite number"),
        (SCORES.replace("-3", ""), KEYS, "line 4: cm_score '' is not a number"),
        (SCORES.replace("-3", "1,234"), KEYS, "line 4: cm_score '1,234' is ambiguous"),
        ("filename\tscore\nE_1\t1,234\nE_2\t5\nE_3\t7\n", KEYS, "line 2: cm_score '1,234' is ambiguous"),
        ("filename,score\nE_1,1,5\nE_2,5\nE_3,7\n", KEYS, "line 2: there are more than 2 cells"),
        (SCORES, KEYS.replace("spoof", "bonafide"), "has no spoof trials"),
        (SCORES, KEYS.replace("spoof", "attack"), "line 2: cm_label 'attack' is not one of"),
        (KEYS, SCORES, "wrong order"),
        (SCORES, TRACK2_KEYS, "no spk column, which track 2 needs"),
        ("A E_1 - - 1\nB E_1 - - 0\nA E_3 - - 0", KEYS, "keys.tsv has no spk column"),
        ("A E_1 1 - 1\nB E_1 - - 0\nA E_3 0 - 0", TRACK2_KEYS, "line 2: cm_score '-' is not a number"),
        ("A E_1 - - 1", TRACK2_KEYS.replace("spoof spoof", "spoof target"), "line 4: .* contradicts"),
    ],
)
def test_errors_name_the_cause(read, scores, keys, message):
    with pytest.raises(ValueError, match=message):
        read(scores, keys)


def test_each_inverted_column_of_track2_is_named(read):
    warnings = read("A E_1 3 -1 5\nB E_1 2 1 0\nA E_3 0 0 0", TRACK2_KEYS).list_warnings()
    assert [warning.split(":")[0] for warning in warnings] == ["asv-score looks inverted"]


@needs_shared
@pytest.mark.parametrize(
    "name", ["asvspoof5/ASVspoof5.dev.track_1.tsv", "asvspoof2019_la/ASVspoof2019.LA.cm.eval.trl.txt"]
)
def test_a_protocol_serves_as_keys(read, name):
    protocol = (SHARED / "formats/excerpts" / name).read_text()
    lines = [line.split() for line in protocol.splitlines()]
    trials = read("".join(f"{cells[1]} {-2 if 'spoof' in cells else 2}\n" for cells in lines), protocol)
    assert trials.count_trials()["spoof"] == protocol.count("spoof")
    assert trials.metrics()["eer"] == 0


def test_only_the_eval_subset_of_2021_keys_counts(read):
    keys = "".join(
        f"LA_0009 E_{number} alaw ita_tx {end}\n"
        for number, end in enumerate(
            ["bonafide bonafide notrim eval", "A07 spoof notrim progress", "A07 spoof notrim eval"], 1
        )
    )
    trials = read(keys=keys)
    assert (trials.bonafide.tolist(), trials.spoof.tolist()) == ([1.5], [-3])
    assert "only the eval subset" in trials.list_warnings()[0]


def test_asv_scores_are_aligned_with_the_trials(tmp_path):
    path = tmp_path / "asv.csv"
    trials = pd.DataFrame({"spk": ["007", "NA"], "filename": ["E_1", "E_1"]})
    for text in ("Speaker;File;Score\nNA;E_1;-0,5\n7;E_1;9\n007;E_1;2\n", "NA E_1 -0.5\n007 E_1 2\n"):
        path.write_text(text)
        assert read_asv_scores(path, trials).tolist() == [2, -0.5]
    for text, message in (
        ("007 E_1 2\n", "1 of 2 trials are missing, such as 'NA E_1'"),
        ("NA E_1 2\n" * 2, "line 2: duplicate"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_asv_scores(path, trials)


TRIALS = [("E_3", "A07", "spoof", -3), ("E_1", "-", "bonafide", 1.5), ("E_2", "-", "bonafide", -0.25)]


def format_lines(template):
    return "".join(
        template.format(id=trial_id, attack=attack, key=key, score=score, digit=int(key == "spoof")) + "\n"
        for trial_id, attack, key, score in TRIALS
    )


@pytest.mark.parametrize(
    "template",
    [
        "{id} {attack} {key} {score}",
        "{id} {key} {score}",
        "{id},{score},{key}",
        "{id} {digit} {score}",
        "{id}\t{score}\t{digit}",
        "LA_0001 {id} - {attack} {key} {score}",
    ],
)
def test_score_file_with_labels_needs_no_key_file(read, files, template):
    for trials in (read(format_lines(template)), read_trials(files[0])):
        assert (trials.bonafide.tolist(), trials.spoof.tolist()) == ([-0.25, 1.5], [-3])
    assert read_scores(files[0])[1].tolist() == [-3, 1.5, -0.25]
    result = run_metrics(files[0], "--json")
    assert json.loads(result.stdout)["eer"] == 0
    assert "if they are the system's decisions" in result.stderr


def test_score_file_without_labels_asks_for_a_key_file(read, files):
    read()
    with pytest.raises(ValueError, match="has no label column; name a key or protocol file"):
        read_trials(files[0])


def test_key_file_overrides_the_labels_in_a_score_file(read):
    assert read("E_1 spoof 1.5\nE_2 spoof -0.25\nE_3 bonafide -3").spoof.tolist() == [-3]


def test_sasv_2022_score_file_needs_no_key_file(files):
    files[0].write_text("A E_3 A07 spoof 0.6\nA E_1 bonafide target 0.5\nB E_1 bonafide nontarget 0.1\n")
    assert read_trials(files[0]).metrics() == pytest.approx({"a_dcf": 0.5 / 0.595})


@pytest.mark.parametrize("score_id", ["{id}", "{id}.flac", "/mnt/a/flac/{id}.WAV", "D:\\flac\\{id}.flac"])
@pytest.mark.parametrize(
    "key_line",
    ["{id} {key}", "{id}.flac eval {key}", "/data/flac/{id}.flac,eval,{key}", "LA_1 {id} {key}", "{id} {attack} {key}"],
)
def test_trial_ids_match_across_extensions_and_directories(read, score_id, key_line):
    trials = read(format_lines(score_id + " {score}"), format_lines(key_line))
    assert (trials.bonafide.tolist(), trials.spoof.tolist(), trials.list_warnings()) == ([-0.25, 1.5], [-3], [])


def test_track_2_ids_match_across_extensions_but_not_across_speakers(read):
    scores = "A E_1.flac - - 5\nB E_1.flac - - 0\nA E_3.flac - - 1"
    assert [values.tolist() for values in read(scores, TRACK2_KEYS).sasv] == [[5], [0], [1]]
    with pytest.raises(ValueError, match="trial 'A E_3' is missing"):
        read(scores.replace("A E_3", "B E_3"), TRACK2_KEYS)


def test_scores_without_a_key_are_counted_and_left_out(read):
    trials = read(SCORES + "E_4\t9\n")
    assert trials.bonafide.tolist() == [-0.25, 1.5]
    assert trials.list_warnings() == ["left out 1 of 4 scores, whose trials the keys lack, such as 'E_4'"]


def test_key_subset_without_any_score_is_left_out(read):
    keys = "T_1 train spoof\n" + format_lines("{id} eval {key}")
    assert read(keys=keys).list_warnings() == ["only the eval subset counts; 1 trials of other subsets are left out"]
    with pytest.raises(ValueError, match="trial 'E_9' is missing"):
        read(keys=keys + "E_9 eval spoof")
