"""Constructed results, for tests of the code that displays them."""

from dataclasses import replace

from airealnet.result import Chunk, ReferenceMatch, Result, Side, Speaker, Turn


def build_windows(start_s, end_s, p_clone, channel=None, **fields):
    return [Chunk(second, second + 1, p_clone, channel, **fields) for second in range(start_s, end_s)]


def build_match(verdict, speaker=0, reason=None, warnings=()):
    return ReferenceMatch(verdict, 0.5, 0.0, reason, speaker, list(warnings))


def add_matches(result, *verdicts, closest_speaker=0, warnings=()):
    """Return `result` as if it was compared with references, with one of `verdicts` for each speaker."""
    matches = [build_match(verdict, index, warnings=warnings) for index, verdict in enumerate(verdicts)]
    speakers = [replace(speaker, reference_match=matches[speaker.speaker]) for speaker in result.speakers]
    return replace(result, speakers=speakers, reference_match=matches[closest_speaker])


REAL = Result("real", 0.004, -5.5, 8.0, 8.0, timeline=build_windows(0, 8, 0.02))
CLONE = Result("clone", 0.999, 6.9, 8.0, 8.0, timeline=build_windows(0, 8, 0.98), suspect=[Chunk(0, 8, 0.999)])
NO_SPEECH = Result("no_speech", None, 0.0, 8.0)
WEAK_SEGMENT = replace(REAL, verdict="uncertain", p_clone=0.15, log_odds=-1.7, reason="weak_segment", lean="real")
PARTLY_FAKE = replace(REAL, verdict="uncertain", p_clone=0.94, log_odds=2.8, reason="partly_fake", lean="clone")
INCOMPLETE = replace(
    REAL,
    verdict="uncertain",
    reason="incomplete",
    lean="real",
    warnings=[{"code": "undecodable_audio", "message": "8.5 s of <b>audio</b> could not be decoded."}],
)
# The right channel has a suspect span with a pause in it. The left has one high window that is not suspect.
SPLICED_CALL = Result(
    "uncertain",
    0.7,
    0.85,
    20.0,
    18.0,
    timeline=[
        *build_windows(0, 2, 0.05, 0), *build_windows(2, 3, 0.99, 0), *build_windows(3, 12, 0.1, 0),
        *build_windows(10, 13, 0.97, 1), *build_windows(15, 17, 0.95, 1), *build_windows(17, 20, 0.2, 1),
    ],
    reason="partly_fake",
    lean="clone",
    suspect=[Chunk(10, 17, 0.96, 1)],
    sides=[Side(0, "real", 0.03, None), Side(1, "uncertain", 0.7, "partly_fake", lean="clone")],
    provenance={"declares_ai": True, "kind": "c2pa", "by": "<b>Acme</b>", "signature": "valid"},
)  # fmt: skip
TWO_TRACKS = replace(
    CLONE,
    timeline=[Chunk(0, 1, 0.1, track=0), Chunk(3, 4, 0.99, track=1)],
    suspect=[Chunk(3, 4, 0.99, track=1)],
    sides=[Side(None, "real", 0.1, None, track=0), Side(None, "clone", 0.99, None, track=1)],
)
# A human host and a synthetic guest in one channel.
INTERVIEW = Result(
    "clone",
    0.995,
    5.3,
    12.0,
    12.0,
    timeline=[
        *build_windows(0, 3, 0.05, speaker=0), *build_windows(3, 4, 0.97, speaker=1),
        *build_windows(4, 9, 0.1, speaker=0), *build_windows(9, 10, 0.99, speaker=1),
        *build_windows(10, 12, 0.1, speaker=0),
    ],
    suspect=[Chunk(3, 10, 0.995, speaker=1)],
    speakers=[
        Speaker(0, "real", 0.02, None, 10.0, [Turn(0, 3), Turn(4, 9), Turn(10, 12)]),
        Speaker(1, "clone", 0.995, None, 2.0, [Turn(3, 4), Turn(9, 10)]),
    ],
)  # fmt: skip
