"""Raw scores with chosen margins and voices, for tests of the decision rules that run no model."""

import itertools
from types import SimpleNamespace

import numpy as np

from airealnet.calibration import ContextScores, ScoredSpan, merge_spans
from airealnet.scoring import ChunkScores, DecisionPolicy, RecordingScores

CONFIG = SimpleNamespace(
    aggregate="fusion", calibration={"scale": 1.0}, threshold=0.5, real_below=0.2, clone_above=0.9, chunk_s=12.0,
    context_s=6.0, id2label={0: "HumanVoice", 1: "AIVoice"},
)  # fmt: skip
VOICE_SIZE = 128
CONTEXT_WINDOW_COUNT = 6


def synthesize_embeddings(people, seed=0, noise=1.0):
    """Return one embedding for each item of `people`: that person's fixed direction plus Gaussian noise."""
    directions = {person: np.random.default_rng([1, person]).standard_normal(VOICE_SIZE) for person in set(people)}
    errors = noise * np.random.default_rng([2, seed]).standard_normal((len(people), VOICE_SIZE))
    return (np.array([directions[person] for person in people]) + errors).astype(np.float32)


def build_chunks(margins, channel=None, track=None, starts_s=None, window_s=1.0, degradation=0.0, people=None, seed=0):
    """Return one window for each margin, six to a context and two contexts to a chunk."""
    starts_s = np.arange(len(margins)) * window_s if starts_s is None else starts_s
    windows = [
        ScoredSpan(float(start_s), float(start_s + window_s), window_s, 0, float(margin), degradation)
        for start_s, margin in zip(starts_s, margins, strict=True)
    ]
    embeddings = None if people is None else synthesize_embeddings(people, seed)
    contexts = []
    for first in range(0, len(windows), CONTEXT_WINDOW_COUNT):
        indices = slice(first, first + CONTEXT_WINDOW_COUNT)
        spans = windows[indices]
        bounds = itertools.combinations(range(len(spans) + 1), 2)
        runs = {(start, stop): merge_spans(spans[start:stop]) for start, stop in bounds}
        contexts.append(ContextScores(runs, len(spans), None if people is None else embeddings[indices]))
    return [ChunkScores(contexts[first : first + 2], channel, track) for first in range(0, len(contexts), 2)]


def decide_chunks(chunks, aggregate=None, prior=None, references=None, return_voice=False, **fields):
    scores = RecordingScores(chunks, 0.0, **fields)
    return DecisionPolicy.from_config(CONFIG, aggregate).build_result(scores, prior, references, return_voice)


def list_spans(result):
    return [(span.start_s, span.end_s) for span in result.suspect]
