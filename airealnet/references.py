"""Known recordings of one person: screens them, and compares a recording's speakers with them."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from airealnet.result import ReferenceMatch, Result, Speaker
from airealnet.voices import (
    MIN_MATCH_SPEECH_S,
    Verifier,
    VoiceCalibration,
    Voices,
    compute_cosines,
    concatenate_voices,
)
from audio_airealnet import AUDIO_SUFFIXES
from audio_airealnet.reading import get_file_name

MIN_REFERENCE_S = 2.0
PROBLEM_MESSAGES = {
    "reference_too_short": f"has less than {MIN_REFERENCE_S:g} s of speech",
    "reference_clone": "sounds cloned itself",
    "reference_several_speakers": "has more than one speaker",
    "reference_other_voice": "sounds like a different person from the other references",
}


@dataclass(frozen=True)
class References:
    """The pooled voice of one person's known recordings, from `InferenceEngine.load_references`.

    Attributes:
        voice: A batch of one; None if no reference has speech.
        is_usable: False if every reference was rejected. `voice` then pools them all, and no verdict is firm.
        warnings: The rejected references, each with a `code`, a `message` and the `reference`'s file name.
        calibration: That of the model which made the embedding, if it has one.
        verifier: The external model which made the embedding, if any.
    """

    voice: Voices | None = field(repr=False)
    is_usable: bool
    warnings: list[dict[str, str]]
    calibration: VoiceCalibration | None
    verifier: Verifier | None = None

    @property
    def fingerprint(self) -> str:
        """A digest that changes with anything that changes a match. The embedding cannot be recovered from it."""
        state = (self.voice and self.voice.to_dict(), self.is_usable, self.warnings, self.calibration)
        return hashlib.sha256(repr(state).encode()).hexdigest()[:16]

    def match_voice(self, voice: Voices, speaker: int, is_complete: bool) -> ReferenceMatch:
        """Compare the pooled `voice` of one speaker. Unless the recording `is_complete`, none is `different`."""
        if self.voice is None:
            return ReferenceMatch("uncertain", None, None, "bad_references", speaker, self.warnings)
        similarity = compute_cosines(voice, self.voice).item()
        if self.calibration is None:
            return ReferenceMatch("uncertain", similarity, None, "uncalibrated", speaker, self.warnings)
        llr = self.calibration.compare_voices(voice, self.voice).item()
        verdict = "same" if llr > self.calibration.same_above else "different"
        reason: str | None
        if not self.is_usable:
            reason = "bad_references"
        elif voice.speech_s.item() < MIN_MATCH_SPEECH_S:
            reason = "too_short"
        elif self.calibration.different_below <= llr <= self.calibration.same_above:
            reason = "borderline"
        else:
            reason = "incomplete" if verdict == "different" and not is_complete else None
        return ReferenceMatch("uncertain" if reason else verdict, similarity, llr, reason, speaker, self.warnings)

    def match_recording(self, speakers: Sequence[Speaker]) -> ReferenceMatch:
        """Return the closest speaker's match, corrected for the number of speakers. A matching clone comes first."""
        matches = [speaker.reference_match for speaker in speakers if speaker.reference_match]
        if not matches:
            return ReferenceMatch("uncertain", None, None, "no_speech", None, self.warnings)

        def correct_match(match: ReferenceMatch) -> ReferenceMatch:
            if self.calibration is None or match.log_likelihood_ratio is None:
                return match
            llr = match.log_likelihood_ratio - math.log(len(matches))
            if match.verdict == "same" and llr <= self.calibration.same_above:
                match = dataclasses.replace(match, verdict="uncertain", reason="borderline")
            return dataclasses.replace(match, log_likelihood_ratio=llr)

        def rank_match(match: ReferenceMatch) -> tuple[bool, bool, bool, float]:
            is_same = match.verdict == "same"
            is_clone = speakers[match.speaker or 0].verdict == "clone"
            score = match.log_likelihood_ratio or match.similarity or 0
            return is_same and is_clone, is_same, match.verdict != "different", score

        return max(map(correct_match, matches), key=rank_match)


def build_references(
    recordings: Sequence[tuple[str, Result, Voices | None]],
    calibration: VoiceCalibration | None,
    verifier: Verifier | None = None,
) -> References:
    """Pool the usable references and name the others. Each recording is its name, its result and its pooled voice."""
    problems = {index: _find_problem(result) for index, (_, result, _) in enumerate(recordings)}
    # A copy of a recording adds no evidence.
    distinct = {voice.embeddings.tobytes(): (index, voice) for index, (*_, voice) in enumerate(recordings) if voice}
    voices = dict(distinct.values())
    usable = [index for index in voices if not problems[index]]
    while calibration and len(usable) > 1:
        batch = concatenate_voices([voices[index] for index in usable])
        others = [batch.select(np.arange(len(usable)) != row).pool() for row in range(len(usable))]
        llrs = calibration.compare_voices(batch, concatenate_voices(others)).diagonal()
        if llrs.min() >= calibration.different_below:
            break
        # Of two references that disagree, either may be the wrong one.
        outliers = usable if len(usable) == 2 else [usable[llrs.argmin()]]
        problems |= dict.fromkeys(outliers, "reference_other_voice")
        usable = [index for index in usable if index not in outliers]
    warnings = [
        {"code": code, "message": f"The reference {name} {PROBLEM_MESSAGES[code]}.", "reference": name}
        for (name, _, _), code in zip(recordings, problems.values(), strict=True)
        if code
    ]
    pooled = concatenate_voices([voices[index] for index in usable or voices]).pool() if voices else None
    return References(pooled, bool(usable), warnings, calibration, verifier)


def _find_problem(result: Result) -> str | None:
    if result.speech_seconds < MIN_REFERENCE_S:
        return "reference_too_short"
    if result.verdict == "clone" or (result.provenance and result.provenance["declares_ai"]):
        return "reference_clone"
    return "reference_several_speakers" if len(result.speakers) > 1 else None


def list_reference_sources(sources: Any) -> list[tuple[str, Any]]:
    """Expand directories, and name each source without its directory, which may be private.

    Raises:
        ValueError: If there is no source, or a directory has no audio file.
    """
    named_sources = []
    for source in [sources] if is_single_recording(sources) else sources:
        if isinstance(source, str | os.PathLike) and Path(source).is_dir():
            paths = _list_audio_files(Path(source))
            if not paths:
                raise ValueError(f"the reference directory {Path(source).name} has no audio files")
            named_sources += [(path.name, path) for path in paths]
        else:
            name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
            is_named = isinstance(name, str | os.PathLike)
            file_name = get_file_name(str(name)) if is_named else f"number {len(named_sources) + 1}"
            named_sources.append((file_name, source))
    if not named_sources:
        raise ValueError("references must have at least one recording")
    return named_sources


def _list_audio_files(directory: Path) -> list[Path]:
    """Return the audio files at any depth, except those that are hidden or in a hidden directory such as `.Trash`."""
    return [
        path
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in AUDIO_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]


def is_single_recording(inputs: object) -> bool:
    """Return whether `inputs` is one audio source, as opposed to a collection of them."""
    if isinstance(inputs, list):
        return bool(inputs) and isinstance(inputs[0], Number)
    if hasattr(inputs, "dtype"):
        return getattr(inputs.dtype, "kind", "f") not in "OUS"  # an array or a column of paths is a collection
    if isinstance(inputs, str | bytes | bytearray | memoryview | Mapping):
        return True
    is_collection = isinstance(inputs, Iterable) or hasattr(inputs, "__len__")
    return not is_collection or hasattr(inputs, "read") or hasattr(inputs, "get_all_samples")
