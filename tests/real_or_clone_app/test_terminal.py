import re

import pytest

from airealnet.result import Chunk, Result, Side
from real_or_clone_app.terminal import WindowFormatter, format_result

LABEL = {"declares_ai": True, "kind": "c2pa", "by": "ElevenLabs", "signature": "valid"}
HIGH_CHUNKS = [Chunk(start_s, start_s + 1, 0.99) for start_s in range(9)]


def build_row(verdict="uncertain", **fields):
    return {"path": "a.mp3", **Result(verdict, 0.25, -1.1, 120.0, **fields).to_dict()}


def split_plain_lines(text):
    return re.sub(r"\x1b\[\d+m", "", text).splitlines()


def test_result_lists_label_verdict_sides_and_spans_in_order():
    sides = [Side(0, "no_speech", None, None), Side(1, "uncertain", 0.6, "poor_audio")]
    suspect = [Chunk(60, 70, 0.9, 1), Chunk(2, 3.5, 0.8, 1)]
    row = build_row(reason="declares_ai", provenance=LABEL, sides=sides, suspect=suspect)
    assert split_plain_lines(format_result(row)) == [
        "a.mp3: This file says that ElevenLabs' AI made it.",
        "a.mp3: uncertain, 25% probability of a clone (it sounds human, but the file says that AI made it)",
        "  left channel: no_speech (there is no speech to judge)",
        "  right channel: uncertain, 60% probability of a clone (noise, echo or processing hides the evidence)",
        "  most suspect: 1:00.0-1:10.0 (right), 0:02.0-0:03.5 (right)",
    ]


def test_suspect_spans_come_only_from_the_result():
    assert "suspect" not in format_result(build_row("clone", chunks=HIGH_CHUNKS, timeline=HIGH_CHUNKS))
    assert "most suspect: 0:00.0-0:01.0" in format_result(build_row("real", suspect=HIGH_CHUNKS[:1]))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"signature": "invalid"}, "its signature is damaged or forged"),
        ({"signature": "invalid", "kind": "aigc"}, "the tag is damaged"),
        ({"declares_ai": False}, "no claim of AI"),
        ({"by": None}, "says that AI made it"),
    ],
)
def test_label_variants_are_described(change, expected):
    assert expected in split_plain_lines(format_result(build_row(provenance=LABEL | change)))[0]


def test_control_characters_are_escaped():
    row = build_row(warnings=[{"code": "truncated", "message": "cut \x1b[2J"}]) | {"path": "a\x1b[2J\nb"}
    assert format_result(row).startswith("a\\x1b[2J\\nb: ")
    assert "\x1b[2J" not in format_result(row) + format_result({"path": "a", "error": "bad member \x1b[2J"})


def test_uncalibrated_scores_are_never_shown_as_probabilities():
    running = {"verdict": "clone", "p_clone": 0.97, "reason": None}
    row = build_row(calibrated=False, sides=[Side(1, "clone", 0.9, None)], chunks=HIGH_CHUNKS, running=running)
    text = format_result(row) + WindowFormatter().format_window(row | {"start_s": 0, "end_s": 4})
    assert "probability" not in text and "%" not in text


def test_window_shows_running_verdict_and_a_late_label_once():
    formatter = WindowFormatter()
    window = build_row("real") | {"start_s": 4, "end_s": 8}
    [line] = split_plain_lines(formatter.format_window(window))
    assert "so far" not in line
    window |= {"provenance": LABEL, "running": {"verdict": "clone", "p_clone": 0.97, "reason": None}}
    label, line = split_plain_lines(formatter.format_window(window))
    assert "ElevenLabs" in label
    assert "real, 25%" in line and "so far: clone, 97%" in line
    assert split_plain_lines(formatter.format_window(window)) == [line]
