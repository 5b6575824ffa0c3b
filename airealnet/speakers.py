"""Speaker diarization: assigns each window of one channel to a speaker, by its voice embedding."""

from functools import partial

import numpy as np

from airealnet.calibration import Floats
from airealnet.voices import (
    CLUSTER_BATCH_SIZE,
    Labels,
    Mask,
    Voices,
    cluster_voices,
    compute_cosines,
    compute_mean_cosines,
    normalize_embeddings,
    renumber_labels,
)

# The embeddings of shorter windows resemble each other more than they resemble their speakers.
MIN_CLUSTERED_WINDOW_S = 0.4
# A cluster with less speech is more often a laugh or a noise than a person.
MIN_SPEAKER_S = 2.5
NEIGHBOR_COUNT = 4
# Fewer windows are clustered as well by merging alone, which spares a voice note the import of networkx.
MIN_GRAPH_WINDOW_COUNT = 40
# The Viterbi penalty for a change of speaker, in cosine times seconds: within continuous speech, and at a pause.
SPEAKER_SWITCH_COST = 0.1
SPEAKER_SWITCH_COST_AT_PAUSE = 0.03
# In resegmentation: the log-odds per unit of cosine, and the Viterbi penalty in log-odds times seconds.
VOICE_WEIGHT = 6.0
RESEGMENTATION_SWITCH_COST = 0.5
# A speaker's suspect or other speech is a voice of its own from this duration on. Less is often an error.
MIN_GROUP_S = 4.0


def diarize(windows: Voices, follows_pause: Mask, threshold: float) -> Labels:
    """Cluster consecutive windows into speakers, then assign each window by Viterbi decoding.

    Args:
        windows: Their unit-length embeddings, in time order.
        follows_pause: For each window, whether a pause precedes it.
        threshold: Clusters whose windows have a lower mean cosine are different speakers.

    Returns:
        Each window's speaker, numbered from 0 in order of first appearance.
    """
    one_speaker = np.zeros(len(follows_pause), np.intp)
    clustered = windows.select(windows.speech_s >= MIN_CLUSTERED_WINDOW_S)
    if not _may_have_two_speakers(clustered, threshold):
        return one_speaker
    partition = partial(_find_communities, threshold=threshold)
    speakers = clustered.pool(cluster_voices(clustered, compute_mean_cosines, threshold, partition))
    speakers = speakers.select(speakers.speech_s >= MIN_SPEAKER_S)
    if len(speakers.speech_s) < 2:
        return one_speaker
    scores = compute_cosines(windows, speakers) * np.minimum(windows.speech_s, 1)[:, None]
    switch_costs = np.where(follows_pause, SPEAKER_SWITCH_COST_AT_PAUSE, SPEAKER_SWITCH_COST)
    return renumber_labels(decode_viterbi(scores, switch_costs))


def resegment_suspects(windows: Voices, log_odds: Floats, speakers: Labels, is_suspect: Mask) -> Mask:
    """Decide again which windows are suspect, by Viterbi decoding of their log-odds and their voices together.

    A window gains log-odds if its voice is closer to suspect speech than to the other speech, and loses them if it is
    not. Where both have one voice, as in a splice of a person's own clone, only its own log-odds count. A speaker who
    sounds human on average can lose suspect windows, but gains none.

    Args:
        windows: Their unit-length embeddings, in time order.
        log_odds: Each window's calibrated log-odds of a clone.
        speakers: Each window's speaker.
        is_suspect: The first decision, from the log-odds alone. It must have windows of both kinds.

    Returns:
        The new decision, or `is_suspect` if no window would remain suspect.
    """
    # The mean holds the channel, which makes all voices of a telephone call similar.
    centered = windows._replace(embeddings=normalize_embeddings(windows.embeddings - windows.pool().embeddings))
    cosines = _compute_held_out_cosines(centered, is_suspect.astype(np.intp))
    groups = renumber_labels(2 * speakers + is_suspect)
    group_cosines = _compute_held_out_cosines(centered, groups)
    is_large = np.bincount(groups, windows.speech_s) >= MIN_GROUP_S
    group_states = np.bincount(groups, is_suspect) > 0
    for state in (0, 1):
        closest = group_cosines.max(1, where=is_large & (group_states == state), initial=-1)
        cosines[:, state] = np.maximum(cosines[:, state], closest)
    scores = VOICE_WEIGHT * cosines
    scores[:, 1] += log_odds
    scores *= np.minimum(windows.speech_s, 1)[:, None]
    states = decode_viterbi(scores, np.full(len(scores), RESEGMENTATION_SWITCH_COST))
    sounds_cloned = np.bincount(speakers, log_odds * windows.speech_s) > 0
    new_is_suspect = (states == 1) & (is_suspect | sounds_cloned[speakers])
    return new_is_suspect if new_is_suspect.any() else is_suspect


def locate_speaker_changes(windows: Voices, follows_pause: Mask, labels: Labels) -> dict[int, float]:
    """Estimate the time of each change of `labels` that is not at a pause, more finely than the windows are cut.

    A window that straddles a change has an embedding between the two speakers', in proportion to their time in it.

    Returns:
        For the index of each first window of such a turn, the seconds from that window's start to the change.
    """
    centroids = windows.pool(labels).embeddings
    shifts_s = {}
    for index in (np.flatnonzero((np.diff(labels) != 0) & ~follows_pause[1:]) + 1).tolist():
        pair = windows.select([index - 1, index])
        earlier, later = centroids[labels[index - 1 : index + 1]]
        direction = later - earlier
        later_fractions = np.clip((pair.embeddings - earlier) @ direction / (direction @ direction + 1e-12), 0, 1)
        # The change is in only one of the two windows, so the other's deviation is noise.
        shifts_s[index] = max((pair.speech_s * ([0, 1] - later_fractions)).tolist(), key=abs)
    return shifts_s


def _compute_held_out_cosines(windows: Voices, labels: Labels) -> Floats:
    """Return each window's cosine with the mean of the other windows of each label, [windows, labels]."""
    groups = windows.pool(labels)
    cosines = compute_cosines(windows, groups)
    sums = groups.embeddings * groups.speech_s[:, None]
    others = normalize_embeddings(sums[labels] - windows.embeddings * windows.speech_s[:, None])
    has_others = np.bincount(labels)[labels] > 1
    cosines[np.arange(len(labels)), labels] = (windows.embeddings * others).sum(1) * has_others
    return cosines


def _find_communities(windows: Voices, threshold: float) -> Labels:
    """Apply Louvain's method to the graph of each window's nearest neighbors whose cosine exceeds `threshold`."""
    if len(windows.speech_s) < MIN_GRAPH_WINDOW_COUNT:
        return np.arange(len(windows.speech_s))
    import networkx

    weights = compute_mean_cosines(windows, windows) - threshold
    np.fill_diagonal(weights, 0)
    graph = networkx.empty_graph(len(weights))
    for row, neighbors in enumerate(np.argsort(-weights)[:, :NEIGHBOR_COUNT].tolist()):
        graph.add_weighted_edges_from(
            (row, column, weights[row, column]) for column in neighbors if weights[row, column] > 0
        )
    labels = np.empty(len(weights), np.intp)
    for label, members in enumerate(networkx.community.louvain_communities(graph, seed=0)):
        labels[list(members)] = label
    return labels


def _may_have_two_speakers(windows: Voices, threshold: float) -> bool:
    """Test a necessary condition, which spares most voice notes the clustering."""
    count = len(windows.speech_s)
    if windows.speech_s.sum() < 2 * MIN_SPEAKER_S:
        return False
    if count > CLUSTER_BATCH_SIZE:
        return True
    # The smaller speaker has at least two windows, each of which is paired with all of the other speaker's.
    cosines = np.sort(compute_mean_cosines(windows, windows)[np.triu_indices(count, 1)])
    return bool(cosines[: 2 * (count - 2)].mean() < threshold)


def decode_viterbi(scores: Floats, switch_costs: Floats) -> Labels:
    """Return the path with the highest sum of `scores`, [steps, states], less `switch_costs[step]` for each change."""
    totals = scores.copy()
    for step in range(1, len(scores)):
        totals[step] += np.maximum(totals[step - 1], totals[step - 1].max() - switch_costs[step])
    states = totals.argmax(1)
    for step in range(len(scores) - 1, 0, -1):
        previous = totals[step - 1]
        if previous[states[step]] >= previous[states[step - 1]] - switch_costs[step]:
            states[step - 1] = states[step]
    return states
