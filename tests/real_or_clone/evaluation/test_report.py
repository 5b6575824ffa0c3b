"""The content of the report: errors, intervals, breakdowns, channels and fake spans."""

import base64
import json
import re

import numpy as np
import pandas as pd
import pytest
import soundfile

from audio_airealnet import load_audio
from real_or_clone.augmentation import registry
from real_or_clone.augmentation.conditions import CONDITIONS
from real_or_clone.augmentation.registry import get_effect, register_effect
from real_or_clone.evaluation.run import evaluate
from real_or_clone.evaluation.spans import read_fake_spans
from real_or_clone.reporting.evaluation_tables import build_breakdown_tables, build_headline_table
from tests.conftest import CHECKOUT
from tests.real_or_clone.evaluation.conftest import CLIPS, get_breakdown, run_evaluate, write_dataset
from tests.support.scored_clips import encode_score_as_waveform, write_clips
from tests.support.voices import synthesize_speech


def list_audio_urls(directory):
    return re.findall(r'<audio [^>]*src="([^"]*)"', (directory / "report.html").read_text())


def test_most_confident_errors_get_mp3_excerpts(detector, output_directory, tmp_path):
    durations_s = [0.5, 1, 0.5, 31, 0.5, 1.5, 0.5, 2, 0.5]
    clips = CLIPS.assign(log_odds=[-4, 1, -2, 3, 4, -6, 0.5, -2.5, 1], length_s=durations_s)
    manifest = write_dataset(tmp_path / 'a #1 "100%"', clips)
    # Browsers do not play CAF.
    soundfile.write(manifest.parent / "clip1.wav", encode_score_as_waveform(1, 1), 16_000, format="CAF")
    expected_s = pytest.approx([30, 1, 1.5, 2], abs=0.1)
    evaluate(manifest, output=output_directory)
    excerpts = [soundfile.info(output_directory / url) for url in list_audio_urls(output_directory)]
    assert [excerpt.duration for excerpt in excerpts] == expected_s
    assert {excerpt.format for excerpt in excerpts} == {"MP3"}
    assert "clip3" not in (output_directory / "evaluation.json").read_text()

    run_evaluate(manifest, "--output", output_directory, "--embed-audio")
    payloads = [url.removeprefix("data:audio/mpeg;base64,") for url in list_audio_urls(output_directory)]
    assert [len(load_audio(base64.b64decode(payload))) / 16_000 for payload in payloads] == expected_s
    assert not list(output_directory.glob("report_audio/*"))


def test_breakdown_rows_have_intervals_and_are_sorted_by_error(detector, output_directory, tmp_path):
    log_odds = [-3] * 12 + [-3] * 8 + [3] * 4 + [-3, 3]
    sources = ["books"] * 12 + ["calls"] * 12 + ["radio"] * 2
    record, _ = evaluate(
        write_clips(tmp_path, list(map(encode_score_as_waveform, log_odds)), label="real", source=sources),
        output=output_directory,
    )
    assert [row[:3] for row in build_breakdown_tables(record)["real_source"].rows] == [
        ["radio *", "2", "50.00 [9.45, 90.55]"],
        ["calls", "12", "33.33 [13.81, 60.94]"],
        ["books", "12", "0.00 [0.00, 24.25]"],
    ]


def test_record_of_the_first_release_gives_its_tables():
    record = json.loads((CHECKOUT / "tests/released/v1/evaluation.json").read_text())
    [model] = record["models"]
    assert build_headline_table(record).rows[0][1].startswith(f"{100 * model['metrics']['eer']:.2f} [")
    assert len(build_breakdown_tables(record)["generator"].rows) == len(model["breakdowns"]["generator"])


def test_channel_column_and_channels_get_separate_breakdowns(detector, output_directory, tmp_path):
    manifest = write_dataset(tmp_path / "data", channel=["web", "phone"] * 4 + ["web"])
    result = run_evaluate(manifest, "--output", output_directory, "--by", "channel", "--channel", "g711")
    record = json.loads((output_directory / "evaluation.json").read_text())
    assert get_breakdown(record, "channel", "real") == {"none": 4, "g711": 4}
    assert get_breakdown(record, "channel column", "real") == {"phone": 2, "web": 2}
    assert "phone" in result.stdout
    page = (output_directory / "report.html").read_text()
    assert page.index("g711") < page.index("errors</h2>")


def test_table_of_all_channels_fits_a_terminal(detector, output_directory, tmp_path):
    manifest = write_clips(tmp_path / "data", [synthesize_speech(index, 1.0) for index in range(2)], label=[0, 1])
    result = run_evaluate(manifest, "--output", output_directory, "--channel", "all")
    names = set(get_breakdown(json.loads((output_directory / "evaluation.json").read_text()), "channel", "eer"))
    assert names == {"none", *(name for name in CONDITIONS if not get_effect(name).find_missing_requirement())}
    lines = [line.rstrip() for line in result.stdout.splitlines() if line.partition(" * ")[0] in names]
    assert len(lines) == len(names)
    assert max(map(len, lines)) <= 80


def test_channels_use_and_report_recorded_sounds(detector, output_directory, tmp_path):
    manifest = write_clips(tmp_path / "data", [synthesize_speech(0, 1.0)], label="clone")
    shifts = []
    for level in (1, -1):
        write_clips(tmp_path / "sounds/music", [encode_score_as_waveform(level, 2)]).unlink()
        detector.rule = lambda waveform: 100 * waveform.mean()
        evaluate(manifest, output=output_directory, channels=["music"], sounds=tmp_path / "sounds")
        shifts.append(pd.read_csv(output_directory / "clips.csv")["log_odds"].diff()[1])
    assert shifts[0] > 0.5 > -0.5 > shifts[1]
    record, _ = evaluate(
        manifest, output=output_directory, channels=["music", "loud-ambience"], sounds=tmp_path / "sounds"
    )
    assert [(entry["sounds"], entry["snr_db"]) for entry in record["channels"].values()] == [
        ({"music": "recorded"}, 12), ({"ambience": "generated"}, 3),
    ]  # fmt: skip
    page = (output_directory / "report.html").read_text()
    assert "recorded music at 12 dB SNR" in page
    assert "generated ambience at 3 dB SNR" in page
    detector.scored_count = 0
    with pytest.raises(ValueError, match="chatter channel requires real speech"):
        evaluate(manifest, output=output_directory, channels=["g711", "chatter"])
    with pytest.raises(ValueError, match=r"channel 'phone'; choose from .*opus16"):
        run_evaluate(manifest, "--channel", "phone")
    assert detector.scored_count == 0


@pytest.mark.parametrize(
    "text", ["1.5-3.2; 7-9", "7 \N{EN DASH} 9;1,5-3,2;", "1.5s-3.2s, 0:07-0:09", "1.5-2.5 | 2-3.2 | 7 to 9"]
)
def test_fake_span_notations_are_parsed(text):
    rows = pd.DataFrame({"path": "a.wav", "label": 1, "fake_spans": ["", text]})
    assert read_fake_spans(rows) == {1: [(1.5, 3.2), (7, 9)]}


@pytest.mark.parametrize(
    ("label", "text", "message"), [(1, "3-1", "in seconds"), (1, "1-2,3-4", "in seconds"), (0, "1-2", "labelled real")]
)
def test_invalid_fake_spans_are_rejected(label, text, message):
    with pytest.raises(ValueError, match=rf"a\.wav.*{message}"):
        read_fake_spans(pd.DataFrame({"path": ["a.wav"], "label": label, "fake_spans": text}))


def test_span_metrics_are_the_same_after_resuming(detector, output_directory, tmp_path):
    suspects = {1: ((7.5, 9.0), (1.0, 3.0)), 2: ((0.0, 0.5),), 3: ((0.0, 10.0),), -1: ((4.0, 5.0),), -2: ()}
    detector.find_suspect_spans = lambda waveform: suspects[round(16 * waveform[0])]
    waveforms = [encode_score_as_waveform(log_odds, 10) for log_odds in suspects]
    spans = ["1.5-3; 7-9", "0-2", "", "", ""]
    manifest = write_clips(tmp_path / "data", waveforms, label=[1, 1, 1, 0, 0], fake_spans=spans)
    for _ in range(2):
        result = run_evaluate(manifest, "--output", output_directory)
        actual = json.loads((output_directory / "evaluation.json").read_text())["models"][0]["spans"]
        assert actual["counts"] == {"found": [2, 3], "real_with_suspect": [1, 2]}
        assert (actual["recall"], actual["precision"]) == pytest.approx((3.5 / 5.5, 3.5 / 5))
        assert actual["median_edge_error_s"] == 0.25
        assert re.search("fake spans found +2 of 3", result.stdout)
    assert detector.scored_count == 5


def test_user_defined_effects_are_channels_in_the_reported_order(
    manifest, detector, output_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "_user_effects", {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "polarity_effect.py").write_text("def invert(waveform, context):\n    return -waveform\n")
    (tmp_path / "effects.toml").write_text('[effects]\ninvert = "polarity_effect:invert"\n')
    register_effect("halve", lambda waveform, _context: waveform / 2)
    options = ["--settings", "effects.toml", "--channel", "halve", "--channel", "invert"]
    run_evaluate(manifest, "--output", output_directory, *options)
    record = json.loads((output_directory / "evaluation.json").read_text())
    assert get_breakdown(record, "channel", "eer") == {"none": 0.25, "halve": 0.25, "invert": 0.75}
    table = build_breakdown_tables(record)["channel"]
    assert [row[0] for row in table.rows] == ["none *", "invert *", "halve *"]
    assert "The first row has the unprocessed clips. The others are sorted by EER, highest first." in table.note


def test_intervals_state_their_assumption_and_use_one_method(detector, output_directory, tmp_path):
    labels = np.arange(120) % 2
    log_odds = np.random.default_rng(0).normal(2 * labels - 1)
    speakers = [f"voice{index // 12}" for index in range(96)] + [""] * 24
    waveforms = list(map(encode_score_as_waveform, log_odds))
    manifest = write_clips(tmp_path, waveforms, label=labels, speaker=speakers)
    record, _ = evaluate(manifest, output=output_directory, channels=["g711"])
    assert (
        "Assumed independent: 8 speakers and 24 single clips with no speaker id." in build_headline_table(record).note
    )
    [model] = record["models"]
    [whole_group] = model["breakdowns"]["length"]
    for row in (whole_group, model["breakdowns"]["channel"][0]):
        assert [row["intervals"][name] for name in ("eer", "miss_rate")] == [
            model["intervals"][name] for name in ("eer", "miss_rate")
        ]


def test_group_of_one_speaker_counts_as_one_observation(detector, output_directory, tmp_path):
    speakers = ["ana"] * 12 + [f"voice{index}" for index in range(12)]
    sources = ["interview"] * 12 + ["web"] * 12
    manifest = write_clips(
        tmp_path, [encode_score_as_waveform(-3)] * 24, label="real", speaker=speakers, source=sources
    )
    table = build_breakdown_tables(evaluate(manifest, output=output_directory)[0])["real_source"]
    assert [row[:3] for row in table.rows] == [
        ["interview \N{DAGGER}", "12", "0.00 [0.00, 79.35]"],
        ["web", "12", "0.00 [0.00, 24.25]"],
    ]
    assert "count as one observation" in table.note


def test_group_of_one_origin_is_clustered_by_speaker(detector, output_directory, tmp_path):
    columns = {
        "source": ["meetings"] * 12 + ["web"] * 12,
        "origin": ["meetings"] * 12 + [f"site{index}" for index in range(12)],
        "speaker": [f"voice{index}" for index in range(12)] + [""] * 12,
    }
    manifest = write_clips(tmp_path, [encode_score_as_waveform(-3)] * 24, label="real", **columns)
    table = build_breakdown_tables(evaluate(manifest, output=output_directory)[0])["real_source"]
    assert table.rows[0][:3] == ["meetings \N{DOUBLE DAGGER}", "12", "0.00 [0.00, 24.25]"]
    assert "holds for that origin alone" in table.note


def test_docs_list_every_channel():
    table = (CHECKOUT / "docs/evaluation.md").read_text().partition("| name | what happens")[2].partition("\n\n")[0]
    names = [name for line in table.splitlines()[2:] for name in re.findall("`(.*?)`", line.split("|")[1])]
    assert sorted(names) == sorted(CONDITIONS)


def test_channel_sample_is_balanced_and_nested(detector, output_directory, tmp_path):
    labels = [0] * 10 + [1] * 30
    origins = [f"site{index % 5}" for index in range(10)] + [f"lab{min(index, 4)}" for index in range(30)]
    waveforms = [encode_score_as_waveform(4 * label - 2) for label in labels]
    manifest = write_clips(tmp_path / "data", waveforms, label=labels, origin=origins)
    for size in (14, 10):
        run_evaluate(manifest, "--output", output_directory, "--channel", "g711", "--channel-clips", size)
        assert detector.scored_count == 40 + 14
    record = json.loads((output_directory / "evaluation.json").read_text())
    assert (record["data"]["clips"], record["data"]["channel_clips"]) == (40, 10)
    for key in ("real", "clone", "clusters"):
        assert get_breakdown(record, "channel", key) == {"none": 5, "g711": 5}
    assert pd.read_csv(output_directory / "clips.csv")["channel"].value_counts().to_dict() == {"none": 40, "g711": 10}
    assert "one sample of 10 clips" in (output_directory / "report.html").read_text()
