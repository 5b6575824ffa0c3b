"""From a recording's raw scores to calibrated probabilities and verdicts: by speaker, by side, and overall."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from airealnet.calibration import FULL_EVIDENCE_S, Calibration, ContextScores, Floats, ScoredSpan, sigmoid
from airealnet.config import ModelConfig
from airealnet.references import References
from airealnet.result import Chunk, Result, Side, Speaker
from airealnet.segments import (
    Window,
    find_segments,
    list_turns,
    list_windows,
    pool_voice,
    pool_windows,
    refine_segments,
    split_by_speaker,
)
from airealnet.voices import VoiceCalibration, Voices, concatenate_voices
from audio_airealnet.provenance import Provenance

AGGREGATES = ("mean", "max", "fusion")
MIN_FIRM_VERDICT_S = 1.0
POOR_AUDIO_DEGRADATION = 0.35
# About one real voice in 400 scores as high as any clone, so no single part of a recording proves longer odds.
MAX_SEGMENT_LOG_ODDS = 6.0
# The prior odds that part of a speaker's speech is cloned, relative to all of it.
PARTLY_FAKE_ODDS = 2.0


class ChunkScores(NamedTuple):
    """The contexts of one chunk. `channel` and `track` are None unless they were analyzed separately."""

    parts: list[ContextScores]
    channel: int | None = None
    track: int | None = None


@dataclass(frozen=True)
class RecordingScores:
    """A recording's raw scores, before calibration. The other fields are those of `Result`."""

    chunks: list[ChunkScores]
    seconds: float
    truncated: bool = False
    provenance: Provenance | None = None
    warnings: list[dict[str, str]] = field(default_factory=list)
    codec: str | None = None
    source_rate_hz: int | None = None

    def list_windows_by_side(self) -> dict[tuple[int | None, int | None], list[Window]]:
        """Return the windows of each (track, channel), in that order."""
        chunks_by_side = defaultdict(list)
        for chunk in self.chunks:
            chunks_by_side[chunk.track, chunk.channel].append(chunk.parts)
        sides = sorted(chunks_by_side, key=lambda side: [index or 0 for index in side])
        return {side: list_windows(chunks_by_side[side]) for side in sides}

    def pool_voice(self, from_verifier: bool = False) -> Voices | None:
        """Return the voice of all of the speech together, or None without speech."""
        batches = [pool_voice(windows, from_verifier) for windows in self.list_windows_by_side().values()]
        return concatenate_voices(batches).pool() if batches else None


@dataclass(frozen=True)
class Decision:
    """The verdict on some windows of one side: one speaker's, or all of them."""

    windows: Sequence[Window]
    pooled: ScoredSpan
    segments: Sequence[Sequence[Window]]
    log_odds: float
    verdict: str
    reason: str | None

    @property
    def p_clone(self) -> float:
        """The probability of a clone, with equal priors."""
        return float(sigmoid(self.log_odds))

    @property
    def lean(self) -> str | None:
        """The class that the evidence favors, if the verdict is `uncertain`."""
        # A file that declares AI but sounds human has evidence on both sides.
        if self.verdict != "uncertain" or self.reason == "declares_ai":
            return None
        return "clone" if self.log_odds > 0 else "real"

    def withhold_verdict(self, verdict: str, reason: str | None) -> Self:
        """Replace `verdict` with `uncertain`, if there is a `reason` to."""
        if self.verdict != verdict or reason is None:
            return self
        return dataclasses.replace(self, verdict="uncertain", reason=reason)


class SpeakerDecision(NamedTuple):
    """A speaker's decision, the segments to list as suspect, and the side that the speaker is on."""

    decision: Decision
    suspect_segments: Sequence[Sequence[Window]]
    track: int | None
    channel: int | None


@dataclass(frozen=True)
class DecisionPolicy:
    """The rules that turn raw scores into a result. Without a calibration, margins are taken as log-odds."""

    calibration: Calibration | None
    aggregate: str
    real_below: float
    clone_above: float
    voice_calibration: VoiceCalibration | None = None

    @classmethod
    def from_config(cls, config: ModelConfig, aggregate: str | None = None, threshold: float | None = None) -> Self:
        """Read the rules from a model's config.

        Args:
            config: The model's settings.
            aggregate: Overrides `config.aggregate`.
            threshold: Replaces both `config.real_below` and `config.clone_above`.

        Raises:
            ValueError: If `aggregate` is unknown or `threshold` is outside [0, 1].
        """
        aggregate = aggregate or config.aggregate
        if aggregate not in AGGREGATES:
            raise ValueError(f"aggregate must be one of {', '.join(AGGREGATES)}, got {aggregate!r}")
        if threshold is not None and not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be between 0 and 1, got {threshold}")
        bounds = (config.real_below, config.clone_above) if threshold is None else (threshold, threshold)
        real_below, clone_above = (config.threshold if bound is None else bound for bound in bounds)
        calibration = Calibration(**config.calibration) if config.calibration else None
        voice_fields = getattr(config, "voice_calibration", None)
        voice_calibration = VoiceCalibration(**voice_fields) if voice_fields else None
        return cls(calibration, aggregate, real_below, clone_above, voice_calibration)

    def classify_probability(self, p_clone: float) -> str:
        """Return `real`, `uncertain` or `clone`."""
        if p_clone > self.clone_above:
            return "clone"
        return "real" if p_clone <= self.real_below else "uncertain"

    def build_result(
        self,
        scores: RecordingScores,
        prior: float | None = None,
        references: References | None = None,
        return_voice: bool = False,
    ) -> Result:
        """Decide on a recording. The options are those of `InferenceEngine.check`."""
        validate_prior(prior)
        is_complete = not (scores.warnings or scores.truncated)
        incomplete_reason = None if is_complete else "incomplete"
        sides = {}
        speakers = []
        for side, windows in scores.list_windows_by_side().items():
            side_decision, speaker_decisions = self._decide_side(windows)
            sides[side] = side_decision.withhold_verdict("real", incomplete_reason)
            pairs = zip(speaker_decisions, self._find_suspect_segments(windows, speaker_decisions), strict=True)
            speakers += [SpeakerDecision(decision, segments, *side) for decision, segments in pairs]
        speakers.sort(key=lambda speaker: speaker.decision.pooled.start_s)
        has_voices = any(chunk.parts[0].voices is not None for chunk in scores.chunks)

        timeline = []
        suspect = []
        speaker_results = []
        for index, (decision, segments, track, channel) in enumerate(speakers):
            source = {"channel": channel, "track": track, "speaker": index if has_voices else None}
            timeline += self._build_chunks([window.span for window in decision.windows], source)
            suspect += self._list_suspect_spans(segments, source)
            if has_voices:
                capped = speakers[index]._replace(decision=decision.withhold_verdict("real", incomplete_reason))
                speaker_results.append(_build_speaker(index, capped, references, is_complete))
        chunks = [
            chunk
            for (track, channel), decision in sides.items()
            for chunk in self._build_chunks(_pool_chunks(decision.windows), {"channel": channel, "track": track})
        ]
        result = Result(
            verdict="no_speech",
            p_clone=None,
            log_odds=0.0,
            seconds=round(scores.seconds, 3),
            speech_seconds=round(sum(decision.pooled.speech_s for decision in sides.values()), 3),
            truncated=scores.truncated,
            chunks=sorted(chunks, key=lambda chunk: chunk.start_s),
            timeline=sorted(timeline, key=lambda chunk: chunk.start_s),
            suspect=sorted(suspect, key=lambda chunk: -chunk.p_clone),
            sides=[self._build_side(*side, decision) for side, decision in sides.items() if side != (None, None)],
            provenance=scores.provenance,
            calibrated=bool(self.calibration),
            warnings=scores.warnings,
            speakers=speaker_results,
            reference_match=references.match_recording(speaker_results) if references else None,
            prior=prior,
            codec=scores.codec,
            source_rate_hz=scores.source_rate_hz,
        )
        if not sides and not is_complete:
            # The part that was not analyzed may hold speech, so the odds are even.
            return dataclasses.replace(result, verdict="uncertain", p_clone=0.5, reason=incomplete_reason)
        if not sides:
            return result

        # A recording is as suspect as its worst side, among those with enough speech for a firm verdict.
        worst = max(sides.values(), key=lambda decision: (decision.reason != "too_short", decision.log_odds))
        if scores.provenance and scores.provenance["declares_ai"]:
            worst = worst.withhold_verdict("real", "declares_ai")
        return dataclasses.replace(
            result,
            verdict=worst.verdict,
            p_clone=worst.p_clone,
            log_odds=worst.log_odds,
            reason=worst.reason,
            lean=worst.lean,
            p_clone_given_prior=apply_prior(worst.log_odds, prior) if self.calibration else None,
            poor_audio=worst.pooled.degradation >= POOR_AUDIO_DEGRADATION,
            voice=_pool_main_voice(speakers).to_dict() if return_voice and has_voices else None,
        )

    def _decide_side(self, windows: Sequence[Window]) -> tuple[Decision, list[Decision]]:
        """Return the decision on a side, and those on its speakers."""
        threshold = (self.voice_calibration or VoiceCalibration()).speaker_threshold
        speakers = [self._decide_speaker(speaker_windows) for speaker_windows in split_by_speaker(windows, threshold)]
        if len(speakers) == 1:
            return speakers[0], speakers

        pooled = pool_windows(windows)
        segments = [segment for speaker in speakers for segment in speaker.segments]
        if self.aggregate != "fusion":
            return self._decide(windows, pooled, segments, self._aggregate_chunks(windows)), speakers
        # Each speaker is another chance of a false alarm, so the prior of a clone is divided among them.
        weights = np.array([min(speaker.pooled.speech_s, FULL_EVIDENCE_S) for speaker in speakers])
        log_odds = np.minimum([speaker.log_odds for speaker in speakers], MAX_SEGMENT_LOG_ODDS)
        combined = np.logaddexp.reduce(log_odds + np.log(weights / weights.sum()))
        side = self._decide(windows, pooled, segments, float(max(combined, *self._calibrate([pooled]))))
        reason = None if side.verdict == "clone" else "many_speakers"
        return side, [speaker.withhold_verdict("clone", reason) for speaker in speakers]

    def _decide_speaker(self, windows: Sequence[Window]) -> Decision:
        pooled = pool_windows(windows)
        candidates = find_segments(windows, self.calibration or Calibration())
        segments = [segment for segment in candidates if pool_windows(segment).speech_s >= MIN_FIRM_VERDICT_S]
        is_fusion = self.aggregate == "fusion"
        log_odds = self._fuse_segments(pooled, segments) if is_fusion else self._aggregate_chunks(windows)
        return self._decide(windows, pooled, segments, log_odds * min(1.0, pooled.speech_s / MIN_FIRM_VERDICT_S))

    def _decide(
        self, windows: Sequence[Window], pooled: ScoredSpan, segments: Sequence[Sequence[Window]], log_odds: float
    ) -> Decision:
        verdict = self.classify_probability(float(sigmoid(log_odds)))
        if pooled.speech_s < MIN_FIRM_VERDICT_S:
            verdict = "uncertain"
            reason = "too_short"
        elif verdict != "uncertain":
            reason = None
        elif segments and self.classify_probability(sigmoid(self._calibrate([pooled])).item()) == "real":
            reason = "partly_fake" if log_odds > 0 else "weak_segment"
        else:
            reason = "poor_audio" if pooled.degradation >= POOR_AUDIO_DEGRADATION else "borderline"
        return Decision(windows, pooled, segments, log_odds, verdict, reason)

    def _aggregate_chunks(self, windows: Sequence[Window]) -> float:
        """Return the log-odds of the mean or the maximum of the chunks' probabilities."""
        log_odds = self._calibrate(_pool_chunks(windows))
        if self.aggregate == "max":
            return float(log_odds.max())
        log_p_clone, log_p_real = (np.logaddexp.reduce(-np.logaddexp(0, sign * log_odds)) for sign in (-1, 1))
        return float(log_p_clone - log_p_real)

    def _fuse_segments(self, pooled: ScoredSpan, segments: Sequence[Sequence[Window]]) -> float:
        """Add the odds that all of the speech is cloned to the odds of each segment.

        A long recording has many positions at which a segment can occur by chance, so its prior is proportional to
        its fraction of the speech. The factor `1 - fraction` keeps a full-length segment from counting twice.
        """
        spans = [pool_windows(segment) for segment in segments]
        fractions = np.array([span.speech_s / pooled.speech_s for span in spans])
        log_priors = np.log(np.maximum(PARTLY_FAKE_ODDS * fractions * (1 - fractions), 1e-12))
        segment_log_odds = np.minimum(self._calibrate(spans), MAX_SEGMENT_LOG_ODDS) + log_priors
        return float(np.logaddexp.reduce([*self._calibrate([pooled]), *segment_log_odds]))

    def _find_suspect_segments(
        self, windows: Sequence[Window], speakers: Sequence[Decision]
    ) -> list[list[Sequence[Window]]]:
        """Return the segments to list for each speaker of one side. They have no effect on any verdict."""
        candidates = []
        for speaker in speakers:
            # If the aggregate exceeds `clone_above` but Viterbi decoding found no segment, all windows are one.
            segments = speaker.segments or ([speaker.windows] if speaker.verdict == "clone" else [])
            candidates += self._drop_weak_segments(segments, speaker)
        speaker_windows = [speaker.windows for speaker in speakers]
        refined = refine_segments(windows, speaker_windows, candidates, self.calibration or Calibration())
        return [self._drop_weak_segments(*pair) for pair in zip(refined, speakers, strict=True)]

    def _drop_weak_segments(self, segments: Sequence[Sequence[Window]], speaker: Decision) -> list[Sequence[Window]]:
        p_clones = sigmoid(self._calibrate([pool_windows(segment) for segment in segments]))
        return list(itertools.compress(segments, p_clones > (self.clone_above if speaker.verdict == "real" else 0.5)))

    def _list_suspect_spans(self, segments: Sequence[Sequence[Window]], source: dict[str, int | None]) -> list[Chunk]:
        p_clones = sigmoid(self._calibrate([pool_windows(segment) for segment in segments])).tolist()
        return [
            Chunk(turn.start_s, turn.end_s, p_clone, **source)
            for segment, p_clone in zip(segments, p_clones, strict=True)
            for turn in list_turns(segment)
        ]

    def _build_chunks(self, spans: Sequence[ScoredSpan], source: dict[str, int | None]) -> list[Chunk]:
        pairs = zip(spans, sigmoid(self._calibrate(spans)).tolist(), strict=True)
        return [Chunk(round(span.start_s, 3), round(span.end_s, 3), p_clone, **source) for span, p_clone in pairs]

    def _build_side(self, track: int | None, channel: int | None, side: Decision) -> Side:
        return Side(channel, side.verdict, side.p_clone, side.reason, track, side.lean, bool(self.calibration))

    def _calibrate(self, spans: Sequence[ScoredSpan]) -> Floats:
        return (self.calibration or Calibration()).calibrate_spans(spans)


def validate_prior(prior: float | None) -> None:
    """Raise ValueError unless `prior` is None or in (0, 1)."""
    if prior is not None and not 0 < prior < 1:
        raise ValueError(f"prior must be a fraction above 0 and below 1, got {prior}")


def apply_prior(log_odds: float, prior: float | None) -> float | None:
    """Return the probability of a clone under `prior`, given calibrated `log_odds` with equal priors."""
    return prior and float(sigmoid(log_odds + math.log(prior / (1 - prior))))


def _pool_chunks(windows: Sequence[Window]) -> list[ScoredSpan]:
    return [pool_windows(list(group)) for _, group in itertools.groupby(windows, lambda window: window.chunk_index)]


def _build_speaker(index: int, speaker: SpeakerDecision, references: References | None, is_complete: bool) -> Speaker:
    decision = speaker.decision
    match = None
    if references:
        voice = pool_voice(decision.windows, from_verifier=references.verifier is not None)
        match = references.match_voice(voice, index, is_complete)
    return Speaker(
        speaker=index,
        verdict=decision.verdict,
        p_clone=decision.p_clone,
        reason=decision.reason,
        speech_seconds=round(decision.pooled.speech_s, 3),
        turns=list_turns(decision.windows),
        reference_match=match,
        lean=decision.lean,
        channel=speaker.channel,
        track=speaker.track,
    )


def _pool_main_voice(speakers: Sequence[SpeakerDecision]) -> Voices:
    """Return the voice with the most speech, preferring clones: they are what the notes of one campaign share."""
    decisions = [speaker.decision for speaker in speakers]
    main = max(decisions, key=lambda decision: (decision.verdict == "clone", decision.pooled.speech_s))
    return pool_voice(main.windows)
