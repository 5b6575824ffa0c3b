"""Every chart: an evaluation's DET curve, calibration plots and score histograms, and a training run's curves."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.special import expit, ndtr, ndtri

from real_or_clone.intervals import MIN_CLIP_COUNT
from real_or_clone.metrics import Floats, error_curve

SERIES_COLORS = ("#5b3fb5", "#0f8a6a", "#c2397f", "#8a6d00", "#444c56", "#1a9bbd")
CLASS_COLORS = {"real": "#1f6fc4", "clone": "#d9620f"}
GUIDE_STYLE: dict[str, Any] = {"color": "#8c959f", "linestyle": "--", "linewidth": 1}
DET_TICKS = (0.0001, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8)
HISTOGRAM_BIN_COUNT = 40
CALIBRATION_BIN_COUNT = 10


class ClassScores(NamedTuple):
    """One model's scores of each class. Higher means real."""

    real: Floats
    clone: Floats


class Chart(NamedTuple):
    """A plot with its captions. Users' names stay in the captions, where the page escapes and wraps them."""

    title: str
    note: str
    legend: dict[str, str]
    """The color of each series."""
    axes: Axes

    def encode_data_url(self) -> str:
        """Render the plot as an SVG data URL, which is identical for identical data."""
        svg = io.BytesIO()
        with mpl.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
            self.axes.figure.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def build_charts(models: Mapping[str, ClassScores]) -> list[Chart]:
    """Return the DET curve and calibration plots of the models that scored both classes, then every histogram."""
    colors = {name: SERIES_COLORS[index % len(SERIES_COLORS)] for index, name in enumerate(models)}
    two_class_models = {name: scores for name, scores in models.items() if all(map(len, scores))}
    charts = [_build_det_chart(two_class_models, colors)] if two_class_models else []
    charts += [_build_calibration_chart(name, scores, colors[name]) for name, scores in two_class_models.items()]
    return charts + [_build_histogram(name, scores) for name, scores in models.items() if any(map(len, scores))]


def write_training_curves(history: Sequence[Mapping[str, float]], output_directory: Path) -> None:
    """Write `loss.png` and `accuracy.png`, unless `history` is empty."""
    if not history:
        return
    steps = [entry["step"] for entry in history]
    for metric in ("loss", "accuracy"):
        axes = _create_axes("step", f"{metric}, classes weighted equally", width_inches=6)
        axes.set_prop_cycle(color=SERIES_COLORS)
        for label, key in {"train": metric, "validation": f"validation_{metric}"}.items():
            if key in history[0]:
                axes.plot(steps, [entry[key] for entry in history], ".-", label=label)
        if metric == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
        axes.figure.figure.savefig(output_directory / f"{metric}.png", dpi=100)


def _create_axes(x_label: str, y_label: str, width_inches: float = 4) -> Axes:
    figure = Figure(figsize=(width_inches, 3.5))
    axes = figure.add_axes((0.16, 0.14, 0.8, 0.82), xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(color="#e4e8ec")
    axes.spines[:].set_color("#d8dee4")
    axes.tick_params(length=0, pad=5)
    return axes


def _build_det_chart(models: Mapping[str, ClassScores], colors: Mapping[str, str]) -> Chart:
    max_class_size = max(max(map(len, scores)) for scores in models.values())
    tick_rates = [rate for rate in DET_TICKS if rate >= min(0.3 / max_class_size, 0.01)]
    ticks = ndtri(tick_rates)
    limits = (ticks[0] - 0.05, ticks[-1])
    labels = [f"{100 * rate:g}" for rate in tick_rates]
    axes = _create_axes("false alarms, %", "misses, %")
    axes.set(xlim=limits, ylim=limits, xticks=ticks, yticks=ticks, xticklabels=labels, yticklabels=labels)
    # The points where the curve crosses a fine grid draw the same line as a million points would.
    grid = ndtr(np.linspace(ticks[0], ticks[-1], 150))
    for name, scores in models.items():
        rejection_rates, acceptance_rates, _ = error_curve(*scores)
        crossings = np.concatenate([rejection_rates.searchsorted(grid), (-acceptance_rates).searchsorted(-grid)])
        points = np.unique(np.concatenate([crossings - 1, crossings]))
        rates = np.clip([rejection_rates[points], acceptance_rates[points]], tick_rates[0], 1 - 1e-9)
        axes.plot(*ndtri(rates), color=colors[name], zorder=3)
    axes.plot(limits, limits, **GUIDE_STYLE)
    note = (
        "Both error rates at every threshold. Lower left is better, and the EER lies on the diagonal. "
        "Rates below the scale are drawn on its edge."
    )
    return Chart("DET curve", note, {name: colors[name] for name in models}, axes)


def _build_calibration_chart(name: str, scores: ClassScores, color: str) -> Chart:
    is_clone = np.repeat([False, True], list(map(len, scores)))
    weights = 1 / np.where(is_clone, len(scores.clone), len(scores.real))
    p_clone = expit(-np.concatenate(scores))
    bins = np.minimum((p_clone * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    totals = np.bincount(bins, weights)
    is_filled = totals > 0
    predicted = np.bincount(bins, weights * p_clone)[is_filled] / totals[is_filled]
    observed = np.bincount(bins, weights * is_clone)[is_filled] / totals[is_filled]
    counts = np.bincount(bins)[is_filled]
    axes = _create_axes("p_clone", "fraction of clones")
    axes.set(xlim=(-0.07, 1.07), ylim=(-0.04, 1.09))
    axes.plot(predicted, observed, color=color)
    axes.plot([0, 1], [0, 1], **GUIDE_STYLE)
    axes.scatter(
        predicted, observed, 28, np.where(counts < MIN_CLIP_COUNT, "#ffffff", color), edgecolors=color, zorder=3
    )
    for count, x, y in zip(counts, predicted, observed, strict=True):
        axes.annotate(f"{count:,}", (x, y), (0, 6), textcoords="offset points", ha="center", fontsize=8)
    note = (
        "A calibrated p_clone lies on the diagonal. Both classes have equal weight. "
        f"Each point shows its clip count, and is hollow if that is under {MIN_CLIP_COUNT}."
    )
    return Chart(f"Calibration of {name}", note, {}, axes)


def _build_histogram(name: str, scores: ClassScores) -> Chart:
    low, high = np.quantile(-np.concatenate(scores), [0.001, 0.999])
    edges = np.linspace(min(low, -0.01), max(high, 0.01), HISTOGRAM_BIN_COUNT + 1)
    axes = _create_axes("log-odds of clone", "% of the class")
    legend = {}
    for (label, color), class_scores in zip(CLASS_COLORS.items(), scores, strict=True):
        if len(class_scores):
            legend[label] = color
            percentages = 100 * np.histogram((-class_scores).clip(edges[0], edges[-1]), edges)[0] / len(class_scores)
            axes.stairs(percentages, edges, fill=True, color=color, alpha=0.5)
    axes.axvline(0, **GUIDE_STYLE)
    return Chart(f"Scores of {name}", "The dashed line is p_clone = 0.5.", legend, axes)
