import html
import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from real_or_clone.reporting import words
from real_or_clone.reporting.case_report import (
    CONDITION_DESCRIPTIONS,
    LENGTH_GROUPS,
    find_nearest_conditions,
    render_case_report,
)
from real_or_clone.reporting.finding import MAX_TICK_COUNT, build_lanes, compute_ticks
from tests.conftest import CHECKOUT
from tests.support.results import (
    CLONE,
    INCOMPLETE,
    INTERVIEW,
    NO_SPEECH,
    PARTLY_FAKE,
    REAL,
    SPLICED_CALL,
    TWO_TRACKS,
    WEAK_SEGMENT,
    add_matches,
    build_match,
)

SHA256 = "ab" * 32
EXTERNAL_DETECTOR = SimpleNamespace(fingerprint="external-1", directory=None)


def extract_text(page):
    return " ".join(html.unescape(re.sub(r"<style>.*</style>|<[^>]+>", " ", page, flags=re.DOTALL)).split())


def render_text(result, detector=EXTERNAL_DETECTOR, file_name="a.wav", **options):
    page = render_case_report(result.to_dict(), file_name=file_name, sha256=SHA256, detector=detector, **options)
    return extract_text(page)


def create_detector(directory, evaluation):
    (directory / "evaluation.json").write_text(evaluation)
    return SimpleNamespace(fingerprint="0123-fp32", directory=directory)


def build_evaluation(fingerprint="0123-int8", conditions=("amr", "ambience", "replayed")):
    def build_row(group, uncertain):
        rates = {"real_called_clone": 0.002, "clone_called_real": uncertain / 10, "uncertain": uncertain}
        return {"group": group, **rates, "intervals": {}}

    uncertain_rates = {"amr": 0.44, "ambience": 0.36, "replayed": 0.7}
    model = {
        "fingerprint": fingerprint,
        "metrics": {"real_called_clone": 0.0, "clone_called_real": 0.021, "uncertain": None},
        "intervals": {"real_called_clone": [0.0, 0.0], "clone_called_real": [0.003, 0.044]},
        "breakdowns": {
            "channel": [build_row(name, uncertain_rates[name]) for name in conditions],
            "generator": [build_row(name, 0.1) for name in ("xtts", "piper", "(unknown)")],
            "length": [build_row("1.5 to 3 s", 0.13), build_row("6 to 12 s", 0.09)],
        },
    }
    data = {"name": "Smith, J (case 12)/calls.csv", "split": "test", "real": 1444, "clone": 584}
    return json.dumps({"format_version": 1, "data": data, "bootstrap": {"confidence": 0.95}, "models": [model]})


def test_report_is_self_contained_and_escapes_the_result():
    name = "<script>alert(1)<script> {{ 7 * 7 }} \udce9.opus"
    page = render_case_report(SPLICED_CALL.to_dict(), file_name=name, sha256=SHA256, detector=EXTERNAL_DETECTOR)
    assert not re.search(rb"<script|<b>|<button|src=|href=|url\(", page.encode())
    for expected in (
        f"{datetime.now(UTC):%Y-%m-%d}",
        r"<script>alert(1)<script> {{ 7 * 7 }} \udce9.opus",
        SHA256,
        "external-1",
        "Part of it may be AI a part of it may be AI-generated",
        "Left channel: sounds like a human voice (3% probability of a clone)",
        "0:10.0-0:17.0 (right) · 96%",
        "This file says that <b>Acme</b>'s AI made it.",
        "Its error rates are not known. It is another maker's model",
    ):
        assert expected in extract_text(page)


@pytest.mark.parametrize("path", ["/Users/o'brien/Smith, J (case 12)/a.wav", r"C:\o'brien\Smith, J (case 12)\a.wav"])
def test_report_names_no_directory(tmp_path, path):
    detector = create_detector(tmp_path, build_evaluation())
    text = render_text(add_matches(REAL, "same"), detector, path, reference_names=[path])
    assert all(name in text for name in ("File a.wav", "Compared with a.wav"))
    assert not re.search("brien|Smith|calls.csv", text)


@pytest.mark.parametrize(
    ("result", "expected_pattern", "absent_text"),
    [
        (REAL, "Probably a human voice .* who is speaking, and an edit of a word or two", "Where to listen"),
        (CLONE, "Probably an AI voice .* >99% .* never accuse", "can fool the detector"),
        (
            replace(PARTLY_FAKE, reason="borderline"),
            "Can't tell, leans AI .* it leans AI.* 94%",
            "no reason to suspect",
        ),
        (PARTLY_FAKE, "Part of it may be AI .* leans AI.* never accuse .* can fool", "no reason to suspect"),
        (WEAK_SEGMENT, "Can't tell, leans human .* 15%", "may be AI"),
        (INCOMPLETE, "Not fully checked .* the checked part leans human.* Warning: 8.5 s of <b>", "Probably"),
        (replace(CLONE, warnings=INCOMPLETE.warnings), "Probably an AI voice .* Warning: 8.5 s", "Not fully"),
        (replace(NO_SPEECH, warnings=INCOMPLETE.warnings), "Not fully checked", "No speech found"),
        (NO_SPEECH, "No speech found .* That the recording is genuine", "Chance of AI"),
        (replace(CLONE, prior=0.001, p_clone_given_prior=0.5), r"If 0.1% of such recordings .* is 50%\.", "None"),
    ],
)
def test_each_verdict_has_its_own_text_and_cautions(result, expected_pattern, absent_text):
    assert re.search(expected_pattern, render_text(result))
    assert absent_text not in render_text(result)


def test_ai_label_comes_first_whatever_the_reason_for_uncertain():
    label = {"declares_ai": True, "kind": "c2pa", "by": "Acme", "signature": "valid"}
    borderline = replace(PARTLY_FAKE, reason="borderline", provenance=label)
    text = render_text(borderline)
    assert text.index("Acme's AI made it") < text.index("The file says that it is AI")
    human_sounding = replace(borderline, reason="declares_ai", lean=None, p_clone=0.01, log_odds=-4.6)
    ranks = [words.compute_suspicion_rank(result.to_dict()) for result in (WEAK_SEGMENT, human_sounding, borderline)]
    assert ranks == sorted(ranks)


@pytest.mark.parametrize("result", [SPLICED_CALL, INTERVIEW])
def test_uncalibrated_scores_are_never_percentages(result):
    text = render_text(replace(result, calibrated=False))
    assert "uncalibrated" in text
    assert not re.search("%|[Cc]hance|probability of", text)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (add_matches(REAL, "same"), "It sounds like the reference voice, and sounds human."),
        (add_matches(REAL, "different"), "It does not sound like the reference voice, and sounds human."),
        (
            add_matches(CLONE, "same"),
            "It sounds like the reference voice, and sounds AI-generated. It may be a clone of that person.",
        ),
        (
            replace(PARTLY_FAKE, reference_match=build_match("uncertain", reason="too_short")),
            "It may or may not be the reference voice (there is too little speech to compare), "
            "and may or may not be AI-generated (it leans AI).",
        ),
        # The recording is `clone`, but not because of the speaker who matches.
        (add_matches(INTERVIEW, "same", "different"), "Speaker 1 sounds like the reference voice, and sounds human."),
        (
            add_matches(INTERVIEW, "same", "same", closest_speaker=1),
            "Speaker 2 sounds like the reference voice, and sounds AI-generated. It may be a clone of that person.",
        ),
        (add_matches(INTERVIEW, "different", "different"), "None of the speakers sounds like the reference voice."),
        (add_matches(NO_SPEECH, "uncertain"), "There is no speech to compare with the reference voice."),
    ],
)
def test_reference_match_has_two_parts_and_is_no_identification(result, expected):
    assert words.describe_reference_match(result.to_dict()) == expected
    assert expected in render_text(result)
    assert "not an identification" in render_text(result)


def test_speakers_are_listed_with_their_verdicts_and_turns():
    text = render_text(INTERVIEW)
    assert "Speaker 1: sounds like a human voice (2% probability of a clone)" in text
    assert re.search("Speaker 2: sounds AI-generated.* 0:02 of speech in 2 turns: 0:03.0-0:04.0, 0:09.0-0:10.0", text)
    assert "Speaker" not in render_text(replace(INTERVIEW, speakers=INTERVIEW.speakers[:1]))


def test_only_speech_in_a_suspect_span_of_the_same_lane_is_marked():
    def list_marked_seconds(result):
        return {lane.name: re.findall(r"M(\d+)", lane.suspect_path) for lane in build_lanes(result.to_dict())}

    assert list_marked_seconds(SPLICED_CALL) == {"Left channel": [], "Right channel": ["10", "11", "12", "15", "16"]}
    assert list_marked_seconds(INTERVIEW) == {"Speaker 1": [], "Speaker 2": ["3", "9"]}
    assert list_marked_seconds(TWO_TRACKS) == {"Track 1": [], "Track 2": ["3"]}
    assert "Track 2: sounds AI-generated" in render_text(TWO_TRACKS)


@given(st.floats(0, 10) | st.floats(0, 10**6))
def test_axis_labels_are_distinct_and_within_the_recording(duration_s):
    ticks = compute_ticks(duration_s)
    assert len(set(map(words.format_duration, ticks))) == len(ticks) <= MAX_TICK_COUNT
    assert ticks[-1] <= duration_s
    assert len(ticks) > 1 or duration_s < 1


def test_error_rates_are_those_of_the_same_weights(tmp_path):
    detector = create_detector(tmp_path, build_evaluation())
    text = render_text(CLONE, detector)
    assert "1,444 human and 584 AI clips from 2 voice generators (split: test)" in text
    assert "with no added noise or compression none in this test 2.1% 0.3% to 4.4% not measured" in text
    assert not re.search("own settings|not tested", text)
    assert re.search("threshold 0.0 .* own settings", render_text(CLONE, detector, threshold=0.0))


@pytest.mark.parametrize(
    ("changes", "expected_pattern"),
    [
        ({"codec": "amrnb"}, r"\(AMR\) 0.2% 4.4% 44.0% The ranges"),
        ({"poor_audio": True}, "12 dB below the voice 0.2% 3.6% 36.0% .* reached 0.2%, 7.0% and 70.0%"),
        ({"codec": "gsm"}, r"no added noise.* more like clips sent .* \(GSM\), which were not tested"),
        ({"speech_seconds": 2}, r"as short as this speech \(1.5 to 3 s\).* 13.0%"),
        (
            {"speech_seconds": 720},
            "12:00 of speech, a length that was not tested. The test clips lasted 1.5 to 3 s or 6 to",
        ),
    ],
)
def test_error_rates_are_those_of_the_nearest_condition(tmp_path, changes, expected_pattern):
    detector = create_detector(tmp_path, build_evaluation())
    assert re.search(expected_pattern, render_text(replace(REAL, **changes), detector))


@pytest.mark.parametrize(
    ("codec", "rate_hz", "expected"),
    [
        ("pcm_s16le", 44_100, "none"),
        (None, None, "none"),
        ("pcm_s16le", 8_000, "g711"),
        ("pcm_mulaw", 8_000, "g711"),
        ("mp3float", 8_000, "g711"),
        ("mp3float", 44_100, "aac32"),
        ("opus", 48_000, "opus16"),
        ("silk", 24_000, "opus12"),
        ("gsm_ms", 8_000, "gsm"),
        ("amr_nb", 8_000, "amr"),
    ],
)
def test_codec_selects_its_condition(codec, rate_hz, expected):
    assert find_nearest_conditions(replace(REAL, codec=codec, source_rate_hz=rate_hz).to_dict()) == [expected]


def test_default_detector_was_evaluated_in_every_selectable_condition():
    evaluation = json.loads((CHECKOUT / "real_or_clone/default_detector/evaluation.json").read_text())
    breakdowns = evaluation["models"][0]["breakdowns"]
    assert {row["group"] for row in breakdowns["channel"]} >= CONDITION_DESCRIPTIONS.keys()
    assert {row["group"] for row in breakdowns["length"]} & LENGTH_GROUPS.keys()


@pytest.mark.parametrize("evaluation", [build_evaluation("4567-fp32"), "{corrupt"], ids=["stale", "corrupt"])
def test_no_rates_are_quoted_from_an_inapplicable_record(tmp_path, evaluation):
    text = render_text(CLONE, create_detector(tmp_path, evaluation))
    assert "not known. It comes with no evaluation of these weights" in text
    assert "2.1%" not in text
