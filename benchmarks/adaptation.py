"""What `train --init-from default` gains on one generator, and loses on the others.

    python -m benchmarks.adaptation MANIFEST GENERATOR [--split test]

It adapts to 30 of the generator's clips and 30 real ones, and is scored on the split's other clips. The adapted
model is discarded.
"""

import tempfile
from pathlib import Path

import pandas as pd

from airealnet.result import Result
from benchmarks.harness import COMMAND, create_parser, print_header, print_row, run_command
from builders.rows import load_rows
from builders.schema import CLONE, REAL
from real_or_clone.metrics import eer
from real_or_clone.models import load_detector

CLIPS_PER_CLASS = 30


def compute_scores(model: Path | None, rows: pd.DataFrame) -> list[float]:
    return [-result.log_odds for result in load_detector(model).check_many(rows["path"]) if isinstance(result, Result)]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("generator", help="Any generator whose name contains this text.")
    parser.add_argument("--split", default="test")
    parser.add_argument("--max-clips", type=int, default=400, help="The maximum number of clips of each kind to score.")
    arguments = parser.parse_args()
    rows = load_rows(arguments.data).query("split == @arguments.split").sample(frac=1, random_state=0)
    is_target = rows["generator"].str.contains(arguments.generator, case=False, regex=False)
    real = rows[rows["label"] == REAL]
    target_clones = rows[is_target]
    other_clones = rows[(rows["label"] == CLONE) & ~is_target]
    with tempfile.TemporaryDirectory() as temporary:
        manifest = Path(temporary, "clips.csv")
        adapted = Path(temporary, "adapted")
        pd.concat([real[:CLIPS_PER_CLASS], target_clones[:CLIPS_PER_CLASS]])[["path", "label"]].assign(
            split="train"
        ).to_csv(manifest)
        training_s = run_command(
            COMMAND, "train", "--init-from", "default", "--data", manifest, "--output", adapted
        ).seconds
        held_out = [
            part[: arguments.max_clips]
            for part in (real[CLIPS_PER_CLASS:], target_clones[CLIPS_PER_CLASS:], other_clones)
        ]
        print_header(
            ["model", f"EER %, {len(held_out[1])} of the generator's", f"EER %, {len(held_out[2])} other clones"]
        )
        for name, model in (("default", None), (f"adapted in {training_s:.0f} s", adapted)):
            real_scores, *clone_score_sets = (compute_scores(model, part) for part in held_out)
            print_row(name, *(f"{100 * eer(real_scores, clone_scores):.1f}" for clone_scores in clone_score_sets))


if __name__ == "__main__":
    main()
