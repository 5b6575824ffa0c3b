"""The accuracy cost of the fast path: the default detector on one split, beside itself in fp32."""

import numpy as np

from benchmarks.harness import print_header, print_row
from builders.rows import load_rows
from builders.schema import CLONE
from real_or_clone.metrics import eer
from real_or_clone.models import Score, load_detector


def measure_agreement(data: str, scale: float, split: str = "test") -> None:
    rows = load_rows(data).query("split == @split").sample(frac=min(scale, 1), random_state=0)
    is_clone = (rows["label"] == CLONE).to_numpy()
    print_header(["precision", "clips", "EER, %", "same verdict as fp32, %", "mean change in log-odds"])
    reference_scores: list[Score] = []
    for precision in ("fp32", "auto"):
        detector = load_detector(precision=precision)
        scores = list(detector.score_clips(rows["path"]))
        reference_scores = reference_scores or scores
        pairs = list(zip(scores, reference_scores, strict=True))
        agreement = np.mean([score.verdict == reference.verdict for score, reference in pairs])
        mean_change = np.mean([abs(score.log_odds - reference.log_odds) for score, reference in pairs])
        log_odds = np.array([score.log_odds for score in scores])
        error_rate = eer(-log_odds[~is_clone], -log_odds[is_clone])
        print_row(
            detector.precision, len(rows), f"{100 * error_rate:.2f}", f"{100 * agreement:.1f}", f"{mean_change:.3f}"
        )
