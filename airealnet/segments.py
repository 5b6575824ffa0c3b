"""Sequences of scored windows: pools them, and finds the segments that sound cloned."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from airealnet.calibration import Calibration, ContextScores, ScoredSpan, merge_spans
from airealnet.result import Turn
from airealnet.speakers import decode_viterbi, diarize, locate_speaker_changes, resegment_suspects
from airealnet.voices import Labels, Mask, Voices, create_voices, renumber_labels

# The Viterbi penalty for starting or ending a segment, in log-odds. It keeps one outlier window from doing either.
SWITCH_COST = 1.5
# More windows offer more positions for a segment by chance. Beyond this count, its prior falls in proportion.
SWITCH_COST_WINDOW_COUNT = 6
SHORT_PAUSE_S = 0.2
LONG_PAUSE_S = 1.0
# The time of a speaker change without a pause is an estimate, so this much on either side is in neither turn.
CHANGE_MARGIN_S = 0.2
# A turn gives up less than half of itself at one edge, so it keeps a positive duration.
MAX_CUT_FRACTION = 0.49


class Window(NamedTuple):
    """About 1 s of speech: number `offset` of its context, and number `position` of its channel.

    `start_shift_s` and `end_shift_s` move its edges to where its speaker's turn is estimated to start or end.
    """

    context: ContextScores
    offset: int
    position: int
    chunk_index: int
    start_shift_s: float = 0.0
    end_shift_s: float = 0.0

    @property
    def span(self) -> ScoredSpan:
        """The scores of this window alone."""
        return self.context.runs[self.offset, self.offset + 1]


def list_windows(chunks: Iterable[Sequence[ContextScores]]) -> list[Window]:
    """List the windows of one channel, given the contexts of each of its chunks."""
    positions = itertools.count()
    return [
        Window(context, offset, next(positions), chunk_index)
        for chunk_index, contexts in enumerate(chunks)
        for context in contexts
        for offset in range(context.window_count)
    ]


def pool_windows(windows: Sequence[Window]) -> ScoredSpan:
    """Score windows together. Each consecutive run within a context was pooled by the model itself."""
    groups = itertools.groupby(enumerate(windows), lambda item: (id(item[1].context), item[1].position - item[0]))
    runs = ([window for _, window in group] for _, group in groups)
    return merge_spans([run[0].context.runs[run[0].offset, run[-1].offset + 1] for run in runs])


def collect_voices(windows: Sequence[Window], from_verifier: bool = False) -> Voices:
    """Return the windows' unit-length voice embeddings, from the model or from the external verifier."""
    tables = [window.context.verifier_voices if from_verifier else window.context.voices for window in windows]
    embeddings = [table[window.offset] for table, window in zip(tables, windows, strict=True) if table is not None]
    spans = [window.span for window in windows]
    columns = np.array([(span.speech_s, span.narrowband, span.degradation, span.voice_norm) for span in spans]).T
    return create_voices(embeddings, *columns)


def pool_voice(windows: Sequence[Window], from_verifier: bool = False) -> Voices:
    """Return the unit-length voice of the windows together, as a batch of one."""
    span = pool_windows(windows)
    # The calibration was fitted on whole excerpts, whose norms exceed those of single windows.
    voice_norm = 0.0 if from_verifier else span.voice_norm
    embeddings = collect_voices(windows, from_verifier).pool().embeddings
    return create_voices(embeddings, span.speech_s, span.narrowband, span.degradation, voice_norm)


def list_turns(windows: Sequence[Window]) -> list[Turn]:
    """Join windows into time ranges. One ends at a long pause, and where a window that is not among them intervenes."""
    runs = [[windows[0]]]
    for previous, window in itertools.pairwise(windows):
        if window.position > previous.position + 1 or window.span.start_s - previous.span.end_s > LONG_PAUSE_S:
            runs.append([])
        runs[-1].append(window)
    return [_build_turn(run[0], run[-1]) for run in runs]


def _build_turn(first: Window, last: Window) -> Turn:
    max_cut_s = MAX_CUT_FRACTION * (last.span.end_s - first.span.start_s)
    start_s = first.span.start_s + min(first.start_shift_s, max_cut_s)
    end_s = last.span.end_s + max(last.end_shift_s, -max_cut_s)
    return Turn(round(start_s, 3), round(end_s, 3))


def split_by_speaker(windows: Sequence[Window], threshold: float) -> list[list[Window]]:
    """Return each speaker's windows. Without voice embeddings there is one speaker."""
    if windows[0].context.voices is None:
        return [list(windows)]
    voices = collect_voices(windows)
    labels = diarize(voices, _find_pauses(windows), threshold)
    speakers: list[list[Window]] = [[] for _ in range(labels.max() + 1)]
    for window, label in zip(_shift_edges(windows, voices, labels), labels.tolist(), strict=True):
        speakers[label].append(window)
    return speakers


def _find_pauses(windows: Sequence[Window]) -> Mask:
    """Return whether a pause precedes each window."""
    pauses_s = [window.span.start_s - previous.span.end_s for previous, window in itertools.pairwise(windows)]
    return np.array([np.inf, *pauses_s]) > SHORT_PAUSE_S


def _shift_edges(windows: Sequence[Window], voices: Voices, labels: Labels) -> list[Window]:
    """Move the edges between windows of different `labels` to CHANGE_MARGIN_S either side of the estimated change."""
    shifted = list(windows)
    for index, shift_s in locate_speaker_changes(voices, _find_pauses(windows), labels).items():
        shifted[index - 1] = shifted[index - 1]._replace(end_shift_s=shift_s - CHANGE_MARGIN_S)
        shifted[index] = shifted[index]._replace(start_shift_s=shift_s + CHANGE_MARGIN_S)
    return shifted


def find_segments(windows: Sequence[Window], calibration: Calibration) -> list[list[Window]]:
    """Return the runs of `windows` that sound cloned."""
    log_odds = calibration.calibrate_spans(window.span for window in windows)
    switch_cost = SWITCH_COST + math.log(max(1, len(windows) / SWITCH_COST_WINDOW_COUNT)) / 2
    states = decode_viterbi(np.stack([np.zeros_like(log_odds), log_odds], 1), np.full(len(windows), switch_cost))
    return _list_runs(windows, states == 1)


def refine_segments(
    windows: Sequence[Window],
    speakers: Sequence[Sequence[Window]],
    segments: Sequence[Sequence[Window]],
    calibration: Calibration,
) -> list[list[list[Window]]]:
    """Correct the extent of suspect segments by the voices of their windows.

    Args:
        windows: All of the windows of one side.
        speakers: The windows of each of its speakers.
        segments: The suspect segments of all of those speakers.
        calibration: Gives each window's log-odds.

    Returns:
        Each speaker's segments.
    """
    positions = [[window.position for window in speaker] for speaker in speakers]
    labels = np.empty(len(windows), np.intp)
    for label, speaker_positions in enumerate(positions):
        labels[speaker_positions] = label
    is_suspect = np.zeros(len(windows), bool)
    is_suspect[[window.position for segment in segments for window in segment]] = True
    if len(speakers) > 1 and is_suspect.any() and not is_suspect.all():
        voices = collect_voices(windows)
        log_odds = calibration.calibrate_spans(window.span for window in windows)
        is_suspect = resegment_suspects(voices, log_odds, labels, is_suspect)
        windows = _shift_edges(windows, voices, renumber_labels(is_suspect.astype(np.intp)))
    return [_list_runs([windows[index] for index in indices], is_suspect[indices]) for indices in positions]


def _list_runs(windows: Sequence[Window], mask: Mask) -> list[list[Window]]:
    groups = itertools.groupby(zip(windows, mask.tolist(), strict=True), lambda pair: pair[1])
    return [[window for window, _ in group] for is_selected, group in groups if is_selected]
