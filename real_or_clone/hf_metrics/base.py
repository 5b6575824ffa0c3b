"""Turns `predictions` and `references` into the arguments of the functions in `real_or_clone.metrics`.

The scripts import this module and not its classes: `evaluate.load` takes the first class that it finds.
"""

import warnings
from collections.abc import Mapping, Sequence

import datasets
import evaluate
import numpy as np

from builders.schema import LABEL_NAMES, LABELS, REAL, TRIAL_CLASSES
from real_or_clone import metrics
from real_or_clone.metrics import Floats
from real_or_clone.tables.cells import normalize_word

CITATION = "Wang et al., ASVspoof 5, 2024. doi:10.21437/ASVspoof.2024-1"
CM_CLASSES = LABELS | {"target": REAL, "nontarget": REAL}

type Labels = Sequence[str] | Sequence[int]


class _Metric(evaluate.Metric):
    key: str
    """The function in `real_or_clone.metrics`, and the result's name."""
    inputs: str
    score_names: tuple[str, ...] = ("predictions",)

    def _info(self) -> evaluate.MetricInfo:
        scores = dict.fromkeys(self.score_names, datasets.Value("float64"))
        features = [datasets.Features(scores | {"references": datasets.Value(kind)}) for kind in ("string", "int64")]
        description = getattr(metrics, self.key).__doc__.splitlines()[0]
        return evaluate.MetricInfo(description, CITATION, features, inputs_description=self.inputs)


class Countermeasure(_Metric):
    """A metric of bona fide and spoof scores."""

    inputs = """
    predictions: scores, higher for real speech; natural-log likelihood ratios for act_dcf and cllr.
    references: 0 or "real" or "bonafide"; 1 or "clone" or "spoof".
    higher_is: "clone" if higher scores mean clone instead.
    """

    def _compute(self, predictions: Sequence[float], references: Labels, higher_is: str = "real") -> dict[str, float]:
        if higher_is not in LABEL_NAMES:
            raise ValueError(f"higher_is must be real or clone, not {higher_is!r}")
        scores = np.asarray(predictions) if higher_is == "real" else np.negative(predictions)
        bonafide, spoof = _split_by_class(scores, references, CM_CLASSES)
        if metrics.looks_inverted(bonafide, spoof):
            warnings.warn(f"the scores look inverted: is higher_is={higher_is!r} right?", stacklevel=3)
        return {self.key: getattr(metrics, self.key)(bonafide, spoof)}


class SingleScore(_Metric):
    """A metric of one fused score for each verification trial."""

    inputs = """
    predictions: scores, higher for the claimed speaker's real speech.
    references: "target", "nontarget" or "spoof".
    """

    def _compute(self, predictions: Sequence[float], references: Labels) -> dict[str, float]:
        return {self.key: getattr(metrics, self.key)(*_split_by_class(predictions, references, TRIAL_CLASSES))}


class Tandem(_Metric):
    """A metric of a countermeasure score and a verifier score for each trial."""

    inputs = """
    predictions: the countermeasure's scores, higher for real speech.
    asv_scores: the speaker verifier's scores, higher for the claimed speaker.
    references: "target", "nontarget" or "spoof".
    """
    score_names = ("predictions", "asv_scores")

    def _compute(
        self, predictions: Sequence[float], asv_scores: Sequence[float], references: Labels
    ) -> dict[str, float]:
        asv = _split_by_class(asv_scores, references, TRIAL_CLASSES)
        return {self.key: getattr(metrics, self.key)(*_split_by_class(predictions, references, CM_CLASSES), *asv)}


def _split_by_class(scores: Sequence[float] | Floats, references: Labels, classes: Mapping[str, int]) -> list[Floats]:
    indices_by_word = {normalize_word(word): index for word, index in classes.items()}
    unique_references, inverse = np.unique(references, return_inverse=True)
    words = [normalize_word(str(reference)) for reference in unique_references]
    if unknown_words := [word for word in words if word not in indices_by_word]:
        raise ValueError(f"reference {unknown_words[0]!r} is not one of: {', '.join(classes)}")
    labels = np.array([indices_by_word[word] for word in words])[inverse]
    return [np.asarray(scores)[labels == index] for index in sorted(set(classes.values()))]
