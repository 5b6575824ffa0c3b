"""The published claim that two L1 norms stop a detector from peaking early and then getting worse.

    python -m benchmarks.norms MANIFEST --feature-cache DIRECTORY [--plot norms.png]

Trains a head by gradient steps with each norm and three seeds on the same cached features. Validation only.
"""

import statistics
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import create_parser, print_header, print_row
from real_or_clone.records import TRAINING_FILE
from real_or_clone.training.settings import read_settings
from real_or_clone.training.trainer import train
from real_or_clone.utils.files import read_json

NORM_COLORS = {"l1": "tab:blue", "l2": "tab:orange", "none": "tab:green"}
SEEDS = (0, 1, 2)
CURVES = {"loss": "training loss", "validation_loss": "validation loss", "validation_eer": "validation EER"}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--feature-cache", type=Path, required=True)
    parser.add_argument("--plot", type=Path, default=Path("norms.png"))
    arguments = parser.parse_args()
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = dict(zip(CURVES, figure.subplots(1, len(CURVES)), strict=True))
    print_header(["norm", "best EER, %", "last EER, %", "best loss", "last loss"])
    for norm, color in NORM_COLORS.items():
        seed_metrics = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as output:
                settings = read_settings(norm=norm, seed=seed, validate_every=50)
                train(arguments.data, Path(output), settings, feature_cache=arguments.feature_cache)
                history = read_json(Path(output) / TRAINING_FILE)["history"]
            curves = {key: [entry[key] for entry in history] for key in ("step", *CURVES)}
            for key, panel in panels.items():
                panel.plot(curves["step"], curves[key], color=color, linewidth=1, label=None if seed else norm)
                panel.set(xlabel="step", title=CURVES[key])
            eers = curves["validation_eer"]
            losses = curves["validation_loss"]
            seed_metrics.append((100 * min(eers), 100 * eers[-1], min(losses), losses[-1]))
        columns = zip(*seed_metrics, strict=True)
        print_row(norm, *(f"{statistics.mean(column):.2f} ± {statistics.stdev(column):.2f}" for column in columns))
    panels["loss"].legend()
    figure.savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    main()
