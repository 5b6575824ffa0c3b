from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from airealnet.network import Head
from real_or_clone.training.features import Features
from real_or_clone.training.ridge import TARGET_MARGIN, fit_heads, score_features, solve_ridge

WIDTH = 300


def test_solver_matches_the_closed_form_solution():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((600, 20)).astype(np.float16)
    weights = rng.random((600, 2))
    targets = rows @ rng.standard_normal((20, 2)) + 3 + rng.standard_normal((600, 2))
    actual = solve_ridge(torch.from_numpy(rows), *(torch.tensor(array.T).float() for array in (targets, weights)), 2.0)
    design = np.c_[rows, np.ones(600)]
    penalty = np.diag([2.0 * np.square(rows, dtype=float).sum(1).mean()] * 20 + [20])
    for column in range(2):
        weighted = design.T * weights[:, column]
        expected = np.linalg.solve(weighted @ design + penalty, weighted @ targets[:, column])
        assert actual[column].numpy() == pytest.approx(expected, abs=0.03)


class Model:
    """A head on synthetic features, in which clones differ in `columns` and degradation shows in the last ten."""

    def __init__(self, norm="l1", labels=("HumanVoice", "AIVoice")):
        self.config = SimpleNamespace(
            norm=norm, standardize=True, dropout=0.5, projection_size=256, estimates_damage=True,
            id2label=dict(enumerate(labels)), backend=None, voice_size=0,
        )  # fmt: skip
        self.head = Head(self.config, WIDTH).eval().requires_grad_(False)
        self.is_new = True

    def create_features(self, seed, columns, count=200, max_degradation=1):
        rng = np.random.default_rng(seed)
        is_clone = np.arange(count) % 2 == 1
        pooled = rng.standard_normal((count, WIDTH))
        degradation = rng.random(count)
        pooled[:, columns] += 1.5 * is_clone[:, None]
        pooled[:, -10:] += 4 * degradation[:, None]
        pooled = torch.tensor(pooled).float()
        if self.is_new:
            self.head.mean = pooled.mean(0)
            self.head.deviation = 1.1 * pooled.std(0)
        metadata = {"clip": range(count), "is_clone": is_clone, "speech_s": 4.0}
        metadata["degradation"] = degradation * max_degradation
        metadata["true_degradation"] = metadata["degradation"]
        return Features(self.head.embed(pooled).half(), pd.DataFrame(metadata))

    def fit(self, *arguments, **options):
        """Returns the cross-validated scores."""
        features = self.create_features(*arguments, **options)
        folds = np.arange(len(features.metadata)) // 2 % 5
        weights = [1.0 * (folds != fold) for fold in range(6)]
        *fold_heads, self.head = fit_heads(self.head, self.config, features, weights, 0.5, self.is_new)
        self.is_new = False
        return pd.concat(
            score_features(head, self.config, features)[folds == fold] for fold, head in enumerate(fold_heads)
        )

    def score(self, *arguments, **options):
        return score_features(self.head, self.config, self.create_features(*arguments, **options))


def compute_accuracy(scores):
    return ((scores.margin > 0) == scores.is_clone).mean()


@pytest.mark.parametrize("norm", ["l1", "l2", "none"])
@pytest.mark.parametrize("labels", [("HumanVoice", "AIVoice"), ("AIVoice", "HumanVoice")])
def test_head_learns_the_labels_and_the_degradation(norm, labels):
    model = Model(norm, labels)
    assert compute_accuracy(model.fit(0, slice(12))) > 0.9
    scores = model.score(1, slice(12))
    assert compute_accuracy(scores) > 0.9 and 1.5 < scores.margin.abs().mean() < 3
    assert np.corrcoef(scores.degradation, scores.true_degradation)[0, 1] > 0.8


def test_degraded_view_has_a_smaller_target_margin():
    model = Model()
    # With well-separated classes, only the targets distinguish a degraded clone from a clean one.
    model.fit(0, slice(100))
    clones = model.score(0, slice(100)).query("is_clone")
    assert (
        clones.query("true_degradation > 0.75").margin.mean()
        < 0.7 * clones.query("true_degradation < 0.25").margin.mean()
    )


@pytest.mark.parametrize(("count", "expected_fraction"), [(60, 0.5), (600, 0.9)])
def test_correction_of_a_trained_head_grows_with_the_clip_count(count, expected_fraction):
    model = Model()
    model.fit(0, slice(12))
    data = (1, slice(50, 150), count, 0)
    before = model.score(*data).query("is_clone").margin.mean()
    model.fit(*data)
    after = model.score(*data).query("is_clone").margin.mean()
    assert (after - before) / (TARGET_MARGIN - before) == pytest.approx(expected_fraction, abs=0.1)


def test_held_out_scores_expose_a_head_that_fitted_noise():
    model = Model()
    assert compute_accuracy(model.fit(0, slice(0))) < 0.6
    assert compute_accuracy(model.score(0, slice(0))) > 0.9


def test_adapting_learns_a_new_kind_of_clone_and_keeps_the_old():
    model = Model()
    model.fit(0, slice(12))
    assert compute_accuracy(model.score(1, slice(50, 75), 60)) < 0.65
    assert compute_accuracy(model.fit(1, slice(50, 75), 60)) > 0.8
    assert compute_accuracy(model.score(2, slice(12))) > 0.9
