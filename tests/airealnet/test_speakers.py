"""Diarization, verdicts by speaker, and grouping, on synthetic voice embeddings."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from airealnet.speakers import decode_viterbi, locate_speaker_changes
from airealnet.voices import VoiceCalibration, create_voices, group_voices, normalize_embeddings
from tests.support.marker_runner import create_marker_engine, synthesize_person
from tests.support.raw_scores import build_chunks, decide_chunks, list_spans, synthesize_embeddings


def decide_turns(turns, seed=0, **options):
    """Each turn is a person, its seconds and its margin. Turns are separated by pauses of 0.5 s."""
    people, seconds, margins = np.array(turns).T
    counts = seconds.astype(int)
    starts_s = np.arange(counts.sum()) + 0.5 * np.arange(len(turns)).repeat(counts)
    people = people.astype(int).repeat(counts).tolist()
    return decide_chunks(build_chunks(margins.repeat(counts), starts_s=starts_s, people=people, seed=seed), **options)


def list_verdicts(result):
    return [speaker.verdict for speaker in result.speakers]


def build_voice_dicts(people):
    embeddings = normalize_embeddings(synthesize_embeddings(people, noise=0.4)).tolist()
    return [{"embedding": row, "speech_seconds": 8, "narrowband": 0, "degradation": 0, "norm": 1} for row in embeddings]


def test_alternating_speakers_get_separate_verdicts_and_turns():
    result = decide_turns([(0, 2, -1), (1, 3, 5)] * 4)
    assert (result.verdict, list_verdicts(result)) == ("clone", ["uncertain", "clone"])
    turns = [[(turn.start_s, turn.end_s) for turn in speaker.turns] for speaker in result.speakers]
    assert turns == [[(0, 2), (6, 8), (12, 14), (18, 20)], [(2.5, 5.5), (8.5, 11.5), (14.5, 17.5), (20.5, 23.5)]]
    assert sorted(list_spans(result)) == turns[1]
    assert [speaker.speech_seconds for speaker in result.speakers] == [8, 12]
    assert [window.speaker for window in result.timeline] == [0, 0, 1, 1, 1] * 4


@pytest.mark.parametrize("seconds", [1, 4, 8, 60, 1200])
def test_one_speaker_is_one_entry_with_unchanged_score(seconds):
    margins = np.random.default_rng(0).normal(-3, 3, seconds)
    result = decide_chunks(build_chunks(margins, people=[0] * seconds))
    without_voices = decide_chunks(build_chunks(margins))
    assert (len(result.speakers), without_voices.speakers) == (1, [])
    assert (result.log_odds, list_spans(result)) == (without_voices.log_odds, list_spans(without_voices))


def test_synthetic_guest_is_clone_however_small_the_fraction():
    result = decide_turns([(0, 900, -6), (1, 6, 8), (0, 900, -6)])
    assert (result.verdict, list_verdicts(result), list_spans(result)) == ("clone", ["real", "clone"], [(900.5, 906.5)])


def test_real_meeting_is_real_and_speakers_persist_across_batches():
    result = decide_turns([(person, 4, -3) for person in range(6)] * 50)
    assert (result.verdict, list_verdicts(result), result.suspect) == ("real", ["real"] * 6, [])
    assert [len(speaker.turns) for speaker in result.speakers] == [50] * 6


def test_one_outlier_among_many_speakers_is_not_clone():
    result = decide_turns([(person, 6, 12 if person == 3 else -6) for person in range(80)])
    assert (result.verdict, result.reason) == ("uncertain", "partly_fake")
    assert (result.speakers[3].verdict, result.speakers[3].reason) == ("uncertain", "many_speakers")


def test_span_follows_voice_where_one_turn_has_misleading_scores():
    turns = [(0, 3, -4), (1, 3, 5)] * 3 + [(0, 3, 1.5), (1, 3, 5), (0, 3, -2), (1, 3, -1.5)]
    result = decide_turns(turns)
    assert sorted(list_spans(result)) == [(turn.start_s, turn.end_s) for turn in result.speakers[1].turns]


def test_false_alarm_does_not_spread_to_similar_speech_of_a_real_speaker():
    # The speaker's other windows are too few to be a voice of their own, so they resemble only the suspect ones.
    result = decide_turns([(1, 30, -6), (0, 3, 2.5), (0, 3, -3)])
    assert list_spans(result) == [(30.5, 33.5)]


def test_splice_in_speakers_own_voice_does_not_spread_to_their_real_speech():
    result = decide_turns([(1, 8, -3), (0, 10, -2), (0, 5, 7), (0, 10, -2), (1, 8, -3)])
    assert (list_verdicts(result), list_spans(result)) == (["real", "clone"], [(19, 24)])


def test_speakers_are_numbered_across_sides_and_tracks():
    first = build_chunks([-6] * 12, channel=1, track=0, people=[0] * 6 + [1] * 6)
    second = build_chunks([6] * 4, track=1, starts_s=np.arange(4) + 2, people=[2] * 4)
    result = decide_chunks(first + second)
    actual = [(speaker.speaker, speaker.track, speaker.channel, speaker.verdict) for speaker in result.speakers]
    assert actual == [(0, 0, 1, "real"), (1, 1, None, "clone"), (2, 0, 1, "real")]


@pytest.mark.parametrize(("later_fractions", "expected_s"), [((0, 1), 0), ((0.3, 1), -0.3), ((0, 0.6), 0.4)])
def test_speaker_change_inside_window_is_interpolated(later_fractions, expected_s):
    fractions = np.array([*[0] * 200, *later_fractions, *[1] * 200])
    windows = create_voices(np.ones((402, 2)), 1)._replace(embeddings=np.stack([1 - fractions, fractions], 1))
    shifts_s = locate_speaker_changes(windows, np.zeros(402, bool), np.arange(402) // 201)
    assert shifts_s == {201: pytest.approx(expected_s, abs=0.01)}


def test_engine_keeps_spans_off_real_speaker():
    turns = [synthesize_person(seed % 2, seed, 3, is_clone=seed % 2) for seed in range(6)]
    result = create_marker_engine(has_voices=True).check(np.concatenate(turns))
    assert list_verdicts(result) == ["real", "clone"]
    assert np.ravel(sorted(list_spans(result))) == pytest.approx([3, 6, 9, 12, 15, 18], abs=0.4)


def test_embedding_is_returned_only_on_request():
    engine = create_marker_engine(has_voices=True)
    notes = [synthesize_person(person, seed, 3) for seed, person in enumerate([2, 0, 2])]
    assert "embedding" not in json.dumps(engine.check(notes[0], references=notes[2]).to_dict())
    results = engine.check_many([*notes, np.zeros(16_000)], return_voice=True)
    voices = [json.loads(json.dumps(result.to_dict())).get("voice") for result in results]
    assert engine.group_voices(voices) == [0, 1, 0, None]


def test_recording_is_grouped_by_its_clone_rather_than_its_main_speaker():
    call = decide_turns([(0, 30, -6), (1, 8, 8)], return_voice=True)
    notes = [decide_turns([(person, 8, 0)], seed=1, return_voice=True) for person in (0, 1)]
    assert group_voices([result.voice for result in [*notes, call]], VoiceCalibration()) == [0, 1, 1]


def test_grouping_is_exact_across_batches_in_linear_memory():
    peaks = []
    for count in (1_000, 3_000):
        people = (np.arange(count) % (count // 4)).tolist()
        voices = build_voice_dicts(people)
        tracemalloc.start()
        assert group_voices(voices, VoiceCalibration(scale=40)) == people
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 3 * peaks[0]


def test_large_inbox_is_grouped_under_cautious_calibration():
    people = (np.arange(1_000) % 250).tolist()
    groups = group_voices(build_voice_dicts(people), VoiceCalibration(scale=15, threshold=0.64))
    # No group mixes people, and the noise splits at most a few people.
    assert len(set(zip(groups, people, strict=True))) == len(set(groups)) < 260


def test_similar_strangers_do_not_merge_into_one_group():
    # Any two have a cosine of about 0.5, and the means of two large groups of them have nearly 1.
    people = list(range(100))
    embeddings = synthesize_embeddings(people, noise=0) + synthesize_embeddings([999], noise=0)
    voices = [voice | {"embedding": row} for voice, row in zip(build_voice_dicts(people), embeddings, strict=True)]
    assert 1 < np.bincount(group_voices(voices, VoiceCalibration(threshold=0.58))).max() < 10


def test_threshold_rises_with_norm_and_with_energy_in_leading_dimensions():
    def compute_llr(dimension, norm):
        voice = create_voices(np.eye(8)[[dimension]], 6, voice_norm=norm)
        return calibration.compare_voices(voice, voice).item()

    calibration = VoiceCalibration(scale=10, noise_s=0, norm_shift=0.2, min_norm=20, leading_shift=0.1)
    assert [compute_llr(2, norm) for norm in (0, 20, 20 * np.e)] == pytest.approx([5, 5, 1])
    assert compute_llr(1, 20) == pytest.approx(3)


def test_voice_norm_is_that_of_the_pooled_run():
    # Each window has one of two tones, so its norm is 1, and that of their mean is 0.71.
    waveform = np.concatenate([synthesize_person(person, person, 2) for person in (0, 1)])
    voice = create_marker_engine(has_voices=True).score(waveform).pool_voice()
    assert voice.voice_norm.item() == pytest.approx(0.71, abs=0.05)


def test_voice_note_with_two_speakers_imports_no_clustering_library():
    script = (
        "import sys\nfrom tests.support.raw_scores import *\n"
        "assert len(decide_chunks(build_chunks([-3] * 9 + [3] * 9, people=[0] * 9 + [1] * 9)).speakers) == 2\n"
        "assert not {'networkx', 'scipy', 'numpy.ma', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@given(arrays(float, st.tuples(st.integers(1, 5), st.just(3)), elements=st.floats(-6, 6)), st.floats(0, 4))
def test_viterbi_path_is_optimal(scores, switch_cost):
    switch_costs = switch_cost * (1 + np.arange(len(scores)) % 2)

    def score_path(states):
        return scores[np.arange(len(scores)), states].sum() - switch_costs[1:] @ (np.diff(states) != 0)

    best_score = max(score_path(list(states)) for states in np.ndindex((3,) * len(scores)))
    assert score_path(decode_viterbi(scores, switch_costs)) == pytest.approx(best_score, abs=1e-9)
