"""Matching a recording's speakers against known recordings of one person."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from audio_airealnet import SAMPLE_RATE_HZ, AudioError, LiveAudio
from tests.support.marker_runner import PERSON_TONES_HZ, create_marker_engine, detect_tones, synthesize_person


@pytest.fixture(scope="module")
def engine():
    return create_marker_engine(has_voices=True)


@pytest.fixture(scope="module")
def references(engine):
    return engine.load_references([synthesize_person(0, seed, 4) for seed in (10, 11)])


def encode_wav(waveform, name):
    file = io.BytesIO()
    soundfile.write(file, waveform, SAMPLE_RATE_HZ, format="WAV")
    file.seek(0)
    file.name = name
    return file


@pytest.mark.parametrize("is_clone", [False, True])
@pytest.mark.parametrize(("person", "expected"), [(0, "same"), (1, "different")])
def test_match_and_clone_verdict_are_independent(engine, references, person, expected, is_clone):
    note = synthesize_person(person, 0, 4, is_clone)
    result = engine.check(note, references=references)
    plain = engine.check(note)
    assert (result.reference_match.verdict, result.verdict) == (expected, "clone" if is_clone else "real")
    assert result.reference_match == result.speakers[0].reference_match
    assert (
        (result.reference_match.log_likelihood_ratio > 0) == (result.reference_match.similarity > 0.9) == (not person)
    )
    assert (plain.reference_match, plain.p_clone) == (None, result.p_clone)


def test_matching_speaker_is_found_among_several(engine, references):
    call = np.concatenate([synthesize_person(1, 0, 8), synthesize_person(0, 1, 4, is_clone=True)])
    result = engine.check(call, references=references)
    matches = [speaker.reference_match for speaker in result.speakers]
    assert [match.verdict for match in matches] == ["different", "same"]
    assert (result.reference_match.verdict, result.reference_match.speaker) == ("same", 1)
    assert result.reference_match.log_likelihood_ratio == pytest.approx(matches[1].log_likelihood_ratio - np.log(2))


@pytest.mark.parametrize(
    ("note", "reason"), [(np.zeros(SAMPLE_RATE_HZ), "no_speech"), (synthesize_person(0, 0, 1.2), "too_short")]
)
def test_match_is_uncertain_with_too_little_speech(engine, references, note, reason):
    match = engine.check(note, references=references).reference_match
    assert (match.verdict, match.reason) == ("uncertain", reason)


def test_truncated_recording_is_never_different(engine, references):
    data = encode_wav(synthesize_person(1, 0, 8), "note.wav").getvalue()
    match = engine.check(data[: len(data) // 2], references=references).reference_match
    assert (match.verdict, match.reason) == ("uncertain", "incomplete")


BAD_REFERENCES = {
    "reference_clone": lambda: synthesize_person(0, 1, 4, is_clone=True),
    "reference_too_short": lambda: synthesize_person(0, 1, 1.5),
    "reference_several_speakers": lambda: np.concatenate([synthesize_person(person, person, 5) for person in (0, 1)]),
    "reference_other_voice": lambda: synthesize_person(1, 1, 4),
}


@pytest.mark.parametrize("code", BAD_REFERENCES)
def test_bad_reference_is_named_and_excluded(engine, references, code):
    bad_file = encode_wav(BAD_REFERENCES[code](), "/clients/acme/bad.wav")
    screened = engine.load_references([synthesize_person(0, 10, 4), bad_file, synthesize_person(0, 11, 4)])
    match = engine.check(synthesize_person(0, 0, 4), references=screened).reference_match
    assert [(warning["code"], warning["reference"]) for warning in match.warnings] == [(code, "bad.wav")]
    assert "bad.wav" in match.warnings[0]["message"] and "acme" not in match.warnings[0]["message"]
    assert (match.verdict, screened.voice.to_dict()) == ("same", references.voice.to_dict())
    assert screened.fingerprint != references.fingerprint


@pytest.mark.parametrize(
    "sources",
    [[np.zeros(SAMPLE_RATE_HZ)], [synthesize_person(0, 1, 4, True)], [synthesize_person(n, 1, 4) for n in (0, 1)]],
)
def test_match_is_uncertain_without_usable_reference(engine, sources):
    match = engine.check(synthesize_person(0, 0, 4), references=sources).reference_match
    assert (match.verdict, match.reason, len(match.warnings)) == ("uncertain", "bad_references", len(sources))


def test_directory_is_expanded_and_copies_add_no_evidence(engine, tmp_path):
    (tmp_path / "nested").mkdir()
    for name in ("a.wav", "nested/copy.WAV"):
        soundfile.write(tmp_path / name, synthesize_person(0, 1, 4), SAMPLE_RATE_HZ)
    for name in ("notes.txt", "._a.wav"):
        (tmp_path / name).write_text("not audio")
    assert engine.load_references(tmp_path).fingerprint == engine.load_references(str(tmp_path / "a.wav")).fingerprint


def test_directory_skips_hidden_directories_and_names_files_without_theirs(engine, tmp_path):
    directory = tmp_path / ".known"
    for name, seconds in [("a.wav", 4), ("Smith/short.wav", 1), (".Trash/deleted.wav", 1)]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(directory / name, synthesize_person(0, 1, seconds), SAMPLE_RATE_HZ)
    assert [warning["reference"] for warning in engine.load_references(directory).warnings] == ["short.wav"]


def test_unusable_arguments_raise_before_any_source_is_read(engine, tmp_path):
    with pytest.raises(AudioError, match=r"reference missing\.wav"):
        engine.check_many([], references=[tmp_path / "missing.wav"])
    with pytest.raises(ValueError, match="no audio files"):
        engine.check_many([], references=tmp_path)
    with pytest.raises(ValueError, match="at least one"):
        engine.check_many([], references=[])
    for options in ({"references": [synthesize_person(0, 0, 3)]}, {"return_voice": True}):
        with pytest.raises(ValueError, match="no voice projection"):
            create_marker_engine(has_voices=False).check_many([], **options)


@pytest.mark.parametrize(("calibration", "expected"), [(None, "uncertain"), ({"threshold": 0.5}, "same")])
def test_verifier_replaces_own_embeddings_in_match(engine, calibration, expected):
    def embed_waveform(waveform):
        """Persons 0 and 1 have one voice for this verifier."""
        return detect_tones(waveform / waveform.std(), PERSON_TONES_HZ).mean(0).reshape(2, 2).sum(1)

    verifier = SimpleNamespace(fingerprint="tones", voice_calibration=calibration, embed_waveform=embed_waveform)
    notes = [synthesize_person(person, person, 4) for person in range(3)]
    match = engine.check(notes[1], references=notes[0], verifier=verifier).reference_match
    assert (match.verdict, match.log_likelihood_ratio is None) == (expected, calibration is None)
    assert match.similarity > 0.95
    for model, expected_cosines in [(verifier, [1, 0]), (None, [0, 0])]:
        first, *others, unreadable = engine.embed_many([*notes, b"not audio"], model)
        assert (np.array(others) @ first, unreadable) == (pytest.approx(expected_cosines, abs=0.1), None)


def test_live_audio_is_matched(engine, references):
    waveform = np.concatenate([synthesize_person(person, person, 4) for person in (1, 0)])
    results = engine.listen(LiveAudio([waveform], SAMPLE_RATE_HZ), references=references)
    assert [result.reference_match.verdict for _, result in results] == ["different", "same"]
