"""`check` end to end through the real engine, with a runner that reads the class and the person from marker tones."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from real_or_clone import check_files
from real_or_clone.reporting.words import REAL_CAVEAT, REFERENCE_CAVEAT
from real_or_clone_app.cli import app
from tests.support.labelled_media import AIGC_TAG
from tests.support.marker_runner import create_marker_engine, synthesize_person
from tests.support.media import encode_with_ffmpeg, encode_with_soundfile


@pytest.fixture(autouse=True)
def engine(monkeypatch, tmp_path):
    engine = create_marker_engine(has_voices=True)
    engine.fingerprint = "marker"
    engine.directory = None
    monkeypatch.setattr("real_or_clone.models.open_model", lambda *_, **__: engine)
    monkeypatch.chdir(tmp_path)
    return engine


def write_recording(path, person, seed, seconds=8, is_clone=False):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(encode_with_soundfile(synthesize_person(person, seed, seconds, is_clone)))


def run_check(*arguments, **options):
    result = CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False, **options)
    assert result.exit_code == 0, result.stderr
    return result


def read_table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_reference_gives_two_independent_answers():
    write_recording("her/1.wav", 0, 1)
    write_recording("her/2.wav", 0, 2)
    write_recording("fake-reference.wav", 0, 3, is_clone=True)
    write_recording("clone.wav", 0, 4, is_clone=True)
    write_recording("stranger.wav", 1, 5)
    arguments = ["clone.wav", "stranger.wav", "--reference", "her", "--reference", "fake-reference.wav"]
    result = run_check(*arguments)
    assert "It sounds like the reference voice, and sounds AI-generated." in result.stdout
    assert "It does not sound like the reference voice, and sounds human." in result.stdout
    assert result.stderr.count("fake-reference.wav") == 1
    assert REFERENCE_CAVEAT in result.stderr and REAL_CAVEAT in result.stderr
    for reference, expected in (("her", ["same", "different"]), ("stranger.wav", ["different", "same"])):
        run_check("clone.wav", "stranger.wav", "--reference", reference, "--output", "all.csv")
        assert [row["reference_match"] for row in read_table("all.csv")] == expected


def test_external_verifier_compares_the_voices(tmp_path):
    from transformers import Wav2Vec2ForXVector

    from tests.support.external_models import save_model

    verifier = save_model(tmp_path / "verifier", model_class=Wav2Vec2ForXVector)
    write_recording("a.wav", 0, 1)
    result = run_check("a.wav", "--reference", "a.wav", "--verifier", verifier, "--json")
    match = json.loads(result.stdout)["reference_match"]
    assert match["similarity"] == pytest.approx(1, abs=0.01)
    assert (match["verdict"], match["reason"]) == ("uncertain", "uncalibrated")


def test_voice_groups_sort_the_table_and_store_no_embedding():
    for seed, person in enumerate([0, 1, 0, 1]):
        write_recording(f"in/{seed}.wav", person, seed)
    result = run_check("in", "--group-voices", "--json", "--output", "all.csv")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["voice_group"] for row in rows] == [0, 1, 0, 1]
    assert not any("voice" in row for row in rows)
    assert [row["path"] for row in read_table("all.csv")] == ["in/0.wav", "in/2.wav", "in/1.wav", "in/3.wav"]
    assert "Voice group 0, 2 recordings: in/0.wav, in/2.wav" in result.stderr
    assert not list(Path().rglob("*.tsv"))
    write_recording("later.wav", 2, 9)
    run_check("later.wav", "--group-voices", "--output", "all.csv")
    assert [row["voice_group"] for row in read_table("all.csv")] == ["0", "0", "1", "1", "2"]


def test_speakers_are_listed_with_their_verdicts():
    turns = [synthesize_person(seed % 2, seed, 8, is_clone=bool(seed % 2)) for seed in range(4)]
    Path("call.wav").write_bytes(encode_with_soundfile(np.concatenate(turns)))
    output = run_check("call.wav").stdout
    assert "  speaker 1: real" in output and "  speaker 2: clone" in output
    run_check("call.wav", "--output", "all.csv")
    assert read_table("all.csv")[0]["speakers"] == "speaker 1: real; speaker 2: clone"


def test_prior_is_shown_and_stored():
    write_recording("a.wav", 0, 1, is_clone=True)
    assert "If 0.1% of such recordings are clones" in run_check("a.wav", "--prior", "0.001").stdout
    rows = []
    summary = check_files(Path("a.wav"), output="all.csv", prior=0.001, on_row=rows.append)
    [stored_row] = read_table("all.csv")
    assert summary.counts == {"clone": 1}
    assert float(stored_row["p_clone_given_prior"]) == rows[0]["p_clone_given_prior"] < rows[0]["p_clone"]
    assert stored_row["prior"] == "0.001"


def test_warnings_reach_terminal_json_and_table():
    Path("cut.wav").write_bytes(encode_with_soundfile(synthesize_person(0, 1, 12))[:250_000])
    row = json.loads(run_check("cut.wav", "--json").stdout)
    message = row["warnings"][0]["message"]
    assert row["verdict"] == "uncertain"
    assert f"warning: {message}" in run_check("cut.wav").stdout
    assert "1 file was not analyzed in full" in run_check("cut.wav", "--output", "all.csv").stdout
    assert message in read_table("all.csv")[0]["warnings"]


def test_piped_file_shows_its_label_once():
    samples = np.round(synthesize_person(0, 1, 10) * 20_000).astype(np.int16)[None]
    content = encode_with_ffmpeg("flac", "flac", 16_000, samples=samples, tags={"AIGC": AIGC_TAG})
    assert run_check("-", input=content).stdout.count("AI made it.") == 1
    rows = [json.loads(line) for line in run_check("-", "--json", input=content).stdout.splitlines()]
    assert all(row["provenance"]["declares_ai"] and row["verdict"] != "real" for row in rows)


def test_speech_on_a_third_channel_is_named():
    human = synthesize_person(0, 1, 4, False)
    clone = synthesize_person(1, 2, 4, True)
    channels = [np.r_[human, 0 * clone], np.zeros(len(human) + len(clone)), np.r_[0 * human, clone]]
    Path("call.wav").write_bytes(encode_with_soundfile(np.stack(channels, 1)))
    assert "channel 3" in run_check("call.wav", "--report", "report.html").stdout.lower()
    run_check("call.wav", "--output", "results.csv")
    assert "channel 3: clone" in read_table("results.csv")[0]["sides"]


def test_incomplete_recording_without_speech_is_uncertain():
    Path("cut.wav").write_bytes(encode_with_soundfile(np.zeros(64_000))[:30_000])
    assert "cut.wav: uncertain" in run_check("cut.wav", "--report", "report.html").stdout
    assert json.loads(run_check("cut.wav", "--json").stdout)["reason"] == "incomplete"


def test_case_report_names_reference_files_and_not_their_directory():
    write_recording("Smith, J (case 12)/known.wav", 0, 1)
    write_recording("note.wav", 0, 2)
    run_check("note.wav", "--reference", "Smith, J (case 12)", "--report", "report.html")
    report = Path("report.html").read_text()
    assert "known.wav" in report and "Smith" not in report
