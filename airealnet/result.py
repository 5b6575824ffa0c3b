"""The result of checking a recording. Every interface displays it, and none adds a decision to it."""

from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from airealnet.labels import CLONE_LABEL, NO_SPEECH_LABEL, REAL_LABEL
from audio_airealnet.provenance import Provenance

# `Result.to_dict` omits these keys where their value is None.
OPTIONAL_KEYS = frozenset({"channel", "track", "speaker", "running", "prior", "voice", "voice_group"})


class VoiceRecord(TypedDict):
    """A voice embedding as JSON data, with the attributes of the speech that comparisons are calibrated for."""

    embedding: list[float]
    speech_seconds: float
    narrowband: float
    degradation: float
    norm: float


@dataclass(frozen=True)
class Chunk:
    """A time range with its probability of a clone. `speaker` indexes `Result.speakers`."""

    start_s: float
    end_s: float
    p_clone: float
    channel: int | None = None
    track: int | None = None
    speaker: int | None = None


@dataclass(frozen=True)
class Side:
    """A stereo channel or an audio track that was analyzed separately. `channel` is None for a whole track."""

    channel: int | None
    verdict: str
    p_clone: float | None
    reason: str | None
    track: int | None = None
    lean: str | None = None
    calibrated: bool = True


@dataclass(frozen=True)
class Turn:
    """A time range in which one speaker talks."""

    start_s: float
    end_s: float


@dataclass(frozen=True)
class ReferenceMatch:
    """How a voice compares with the reference recordings. It is evidence of similarity, not an identification.

    Attributes:
        verdict: `same`, `different` or `uncertain`.
        similarity: The cosine of the two voice embeddings; None if either is missing.
        log_likelihood_ratio: The natural logarithm of the evidence for one voice over two; None without a calibration.
        reason: Why the verdict is `uncertain`: `no_speech`, `too_short`, `bad_references`, `uncalibrated`,
            `incomplete` or `borderline`.
        speaker: The index in `Result.speakers` of the voice that was compared.
        warnings: The rejected references, each with a `code`, a `message` and the `reference`'s file name.
    """

    verdict: str
    similarity: float | None
    log_likelihood_ratio: float | None
    reason: str | None = None
    speaker: int | None = None
    warnings: list[dict[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Speaker:
    """One voice of a recording, with a verdict on all of its speech together."""

    speaker: int
    verdict: str
    p_clone: float
    reason: str | None
    speech_seconds: float
    turns: list[Turn]
    reference_match: ReferenceMatch | None = None
    lean: str | None = None
    channel: int | None = None
    track: int | None = None


@dataclass(frozen=True)
class Result:
    """The verdict on one recording, with its evidence.

    Attributes:
        verdict: `real`, `uncertain`, `clone` or `no_speech`.
        p_clone: The probability of a clone with equal priors; None without speech.
        log_odds: The natural logarithm of the odds of a clone.
        seconds: The duration of the recording.
        speech_seconds: The duration of the speech that was scored.
        truncated: Whether the file ends early.
        chunks: Scores of up to 12 s of speech each.
        timeline: Scores of the same speech in windows of about 1 s.
        reason: Why the verdict is `uncertain`: `too_short`, `poor_audio`, `partly_fake`, `weak_segment`,
            `declares_ai`, `incomplete` or `borderline`. A speaker's may also be `many_speakers`.
        suspect: The spans that sound cloned, strongest first.
        sides: The channels and tracks that were analyzed separately.
        provenance: The label in the file's metadata, if any.
        calibrated: False if the model has no calibration, so that every `p_clone` is only a score.
        running: For live audio, the `verdict`, `p_clone`, `reason`, `lean` and `calibrated` of the stream so far.
        lean: The class that the evidence favors, `real` or `clone`, if the verdict is `uncertain`.
        warnings: What was not analyzed, each with a `code` and a `message`. With any, the verdict is never `real`.
        speakers: The voices in order of first appearance. Empty if the model has no voice projection.
        reference_match: The comparison of the closest speaker with `references`; None without them.
        prior: The expected fraction of clones, if one was given.
        p_clone_given_prior: The probability of a clone under `prior`.
        poor_audio: Whether noise or processing has removed much of the evidence, whatever the verdict.
        codec: The codec at the start of the recording.
        source_rate_hz: The sample rate at the start of the recording.
        voice: The main speaker's embedding as JSON data, only with `return_voice=True`. It is biometric data.
        voice_group: The number that `group_voices` gave the recording.
    """

    verdict: str
    p_clone: float | None
    log_odds: float
    seconds: float
    speech_seconds: float = 0.0
    truncated: bool = False
    chunks: list[Chunk] = field(default_factory=list)
    timeline: list[Chunk] = field(default_factory=list)
    reason: str | None = None
    suspect: list[Chunk] = field(default_factory=list)
    sides: list[Side] = field(default_factory=list)
    provenance: Provenance | None = None
    calibrated: bool = True
    running: dict[str, Any] | None = None
    lean: str | None = None
    warnings: list[dict[str, str]] = field(default_factory=list)
    speakers: list[Speaker] = field(default_factory=list)
    reference_match: ReferenceMatch | None = None
    prior: float | None = None
    p_clone_given_prior: float | None = None
    poor_audio: bool = False
    codec: str | None = None
    source_rate_hz: int | None = None
    voice: VoiceRecord | None = None
    voice_group: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON data, as `check --json` prints it."""
        fields = asdict(self, dict_factory=_build_dict)
        return fields | {"sides": [{"channel": None} | side for side in fields["sides"]]}

    def labels(self) -> list[dict[str, Any]]:
        """Return the output of an audio-classification pipeline: best first, and the human label on a tie."""
        if self.p_clone is None:
            scores = {NO_SPEECH_LABEL: 1.0, REAL_LABEL: 0.0, CLONE_LABEL: 0.0}
        else:
            scores = {REAL_LABEL: 1 - self.p_clone, CLONE_LABEL: self.p_clone}
        return [{"score": scores[label], "label": label} for label in sorted(scores, key=lambda name: -scores[name])]


def _build_dict(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: value for key, value in items if value is not None or key not in OPTIONAL_KEYS}
