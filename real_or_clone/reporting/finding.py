"""One result as HTML, identical on the web page and in the case report. It makes no decision of its own."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from real_or_clone.reporting import words
from real_or_clone.reporting.pages import render_page
from real_or_clone.reporting.words import ResultData

STYLE_FILE = Path(__file__).with_name("templates") / "finding.css"
# The height of a bar at p_clone 0, as a fraction of its lane, so that human speech does not look like a pause.
MIN_BAR_HEIGHT = 0.08
MAX_TICK_COUNT = 6
TICK_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
LANE_KEYS = ("speaker", "track", "channel")


class Lane(NamedTuple):
    """The timeline of one speaker or side, as SVG paths in a box that is 1 high and has one unit per second."""

    name: str
    track: int | None
    speech_path: str
    suspect_path: str


def render_finding(
    result: ResultData,
    *,
    reference_names: Sequence[str] = (),
    envelope: Sequence[float] = (),
    playable: bool = False,
    speaker_samples: Mapping[int, str] | None = None,
) -> str:
    """Render a result as an HTML fragment that is styled by `STYLE_FILE`.

    Args:
        result: The output of `Result.to_dict()`.
        reference_names: The file names of the reference recordings.
        envelope: The waveform's peaks over equal intervals, each from 0 to 1.
        playable: Whether to add the player and the buttons that the web page's scripts bind.
        speaker_samples: Base64-encoded MP3 audio to embed, by speaker index.

    Returns:
        HTML in which all text from the file is escaped.
    """
    speakers = _get_distinct_speakers(result)
    speaker_sides = sorted(map(words.get_side_name, speakers))
    sides_repeat_speakers = speaker_sides == sorted(map(words.get_side_name, result["sides"]))
    return render_page(
        __package__,
        "finding.html",
        result=result,
        words=words,
        speakers=speakers,
        sides=[] if sides_repeat_speakers else result["sides"],
        lanes=build_lanes(result),
        ticks=compute_ticks(result["seconds"]),
        reference_names=reference_names,
        envelope=envelope,
        playable=playable,
        speaker_samples=speaker_samples or {},
    )


def render_summary(result: ResultData) -> str:
    """Render the headline, score, warning and reference match that stand for `result` in a list."""
    return render_page(__package__, "finding_summary.html", result=result, words=words)


def build_lanes(result: ResultData) -> list[Lane]:
    """Return a lane for each speaker, or for each side if there is one voice. Only `suspect` spans are marked."""
    keys = LANE_KEYS if _get_distinct_speakers(result) else LANE_KEYS[1:]
    windows_by_lane = defaultdict(list)
    for window in sorted(result["timeline"], key=lambda window: window["start_s"]):
        windows_by_lane[tuple((key, window[key]) for key in keys if key in window)].append(window)
    lanes = []
    for lane_key, windows in sorted(windows_by_lane.items()):
        source = dict(lane_key)
        spans = [span for span in result["suspect"] if all(span.get(key, value) == value for key, value in lane_key)]
        names = [words.get_speaker_name(source) if "speaker" in source else "", words.get_side_name(source)]
        name = ", ".join(filter(None, names)).capitalize()
        lanes.append(
            Lane(name, source.get("track"), _build_bar_path(windows), _build_bar_path(_clip_windows(windows, spans)))
        )
    return lanes


def compute_ticks(duration_s: float) -> list[int]:
    """Return at most `MAX_TICK_COUNT` round times in seconds for the axis, all with different labels."""
    steps_s = (step_s for step_s in TICK_STEPS_S if duration_s < step_s * MAX_TICK_COUNT)
    step_s = next(steps_s, 3600 * math.ceil(duration_s / 3600 / (MAX_TICK_COUNT - 1)))
    return list(range(0, int(duration_s) + 1, step_s))


def _get_distinct_speakers(result: ResultData) -> Sequence[ResultData]:
    """A single speaker would only repeat the result."""
    return result["speakers"] if len(result["speakers"]) > 1 else []


def _clip_windows(windows: Sequence[ResultData], spans: Iterable[ResultData]) -> Iterator[ResultData]:
    """Yield the parts of the sorted `windows` that lie inside `spans`."""
    for span in spans:
        start_index = bisect_right(windows, span["start_s"], key=lambda window: window["end_s"])
        end_index = bisect_left(windows, span["end_s"], key=lambda window: window["start_s"])
        for window in windows[start_index:end_index]:
            start_s = max(window["start_s"], span["start_s"])
            yield {**window, "start_s": start_s, "end_s": min(window["end_s"], span["end_s"])}


def _build_bar_path(windows: Iterable[ResultData]) -> str:
    return "".join(
        f"M{window['start_s']:.2f} 1V{(1 - MIN_BAR_HEIGHT) * (1 - window['p_clone']):.2f}H{window['end_s']:.2f}V1z"
        for window in windows
    )
