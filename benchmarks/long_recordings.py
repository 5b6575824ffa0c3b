"""Verdicts on recordings that are joined from labeled clips, with and without a cloned part.

    python -m benchmarks.long_recordings MANIFEST [--split validation] [--trials 40] [--long-minutes 30]

The clips are drawn at random, whatever their own verdicts. Each control has another person's real speech in place of
the clone. The minute has nine different real speakers, and the long recording has hundreds.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from airealnet.result import Result
from airealnet.scoring import DecisionPolicy
from benchmarks.harness import VERDICTS, create_parser, print_header, print_row
from benchmarks.mixtures import Excerpt, Mixture, Placement, join_excerpts, list_excerpts, score_mixtures
from builders.rows import load_rows
from builders.schema import LABEL_NAMES, REAL
from real_or_clone.models import load_detector

CLIP_S = 6.0
HOST_COUNT = 9
SHORT_PARTS_S = (2.0, 1.0, 0.5)
GUEST = 1
LONG_KIND = "Many real speakers"

type Key = tuple[str, str, int]
"""The kind of recording, the label of its inserted part, and the trial."""


def plan_kinds(hosts: list[Excerpt], guest: Excerpt) -> Iterator[tuple[str, Mixture]]:
    """Yield each kind of recording that inserts `guest` among the real clips `hosts`."""
    host = hosts[0]
    yield "6 s alone", join_excerpts([guest])
    yield "6 s of real speech, then 4 s", join_excerpts([host, guest._replace(duration_s=4)])
    yield "6 s inside a minute", join_excerpts([*hosts[: HOST_COUNT // 2], guest, *hosts[HOST_COUNT // 2 :]])
    yield "The right side of a call", Mixture([Placement(host, 0, channel=0), Placement(guest, 0, channel=1)])
    for part_s in SHORT_PARTS_S[: None if guest.is_clone else 1]:
        part = guest._replace(offset_s=1, duration_s=part_s)
        remainder = host._replace(offset_s=2, duration_s=CLIP_S - 2 - part_s)
        yield f"{part_s:g} s inside 6 s", join_excerpts([host._replace(duration_s=2), part, remainder])


def plan_mixtures(rows: pd.DataFrame, trial_count: int, long_minutes: float) -> dict[Key, Mixture]:
    """Plan `trial_count` recordings of each kind and label, and one of real speech that lasts `long_minutes`."""
    rng = np.random.default_rng(0)
    full_rows = rows[rows["seconds"] >= CLIP_S]
    real_clips = list_excerpts(full_rows[full_rows["label"] == REAL])
    mixtures = {}
    for label, label_name in enumerate(LABEL_NAMES):
        guest_rows = full_rows[full_rows["label"] == label].sample(frac=1, random_state=0).head(trial_count)
        for trial, guest in enumerate(list_excerpts(guest_rows, GUEST)):
            others = [clip for clip in real_clips if clip.path != guest.path]
            hosts = [others[index] for index in rng.permutation(len(others))[:HOST_COUNT]]
            mixtures |= {(kind, label_name, trial): mixture for kind, mixture in plan_kinds(hosts, guest)}
    shuffled = rows[rows["label"] == REAL].sample(frac=1, random_state=1)
    if long_clips := list_excerpts(shuffled[shuffled["seconds"].cumsum() <= 60 * long_minutes]):
        mixtures[LONG_KIND, LABEL_NAMES[REAL], 0] = join_excerpts(long_clips)
    return mixtures


def compute_edge_errors_s(result: Result, mixture: Mixture) -> list[float]:
    """Return the errors of the two outer edges of the suspect spans that overlap the guest, if any do."""
    for guest in (placement for placement in mixture.placements if placement.excerpt.person == GUEST):
        if spans := [span for span in result.suspect if span.start_s < guest.end_s and span.end_s > guest.start_s]:
            start_s = min(span.start_s for span in spans)
            end_s = max(span.end_s for span in spans)
            return [abs(start_s - guest.start_s), abs(end_s - guest.end_s)]
    return []


def print_report(mixtures: Mapping[Key, Mixture], results: Mapping[Key, Result]) -> None:
    """Print the verdicts on each kind of recording, and how precisely the inserted part is marked."""
    verdicts = defaultdict[tuple[str, str], Counter[str]](Counter)
    errors_s = defaultdict(list)
    for key, result in results.items():
        verdicts[key[:2]][result.verdict] += 1
        errors_s[key[:2]] += compute_edge_errors_s(result, mixtures[key])
    print_header(["recording", "that part is", *VERDICTS, "part marked", "median edge error, s"])
    for group, counts in verdicts.items():
        median = f"{np.median(errors_s[group]):.2f}" if errors_s[group] else ""
        print_row(*group, *(counts[verdict] for verdict in VERDICTS), len(errors_s[group]) // 2, median)
    if result := results.get((LONG_KIND, LABEL_NAMES[REAL], 0)):
        print(f"\n{LONG_KIND}, {result.seconds / 60:.0f} minutes: {result.verdict} ({result.reason}),")
        print(f"with p_clone {result.p_clone:.3f} and {len(result.suspect)} suspect spans.")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--long-minutes", type=float, default=30)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    rows = load_rows(arguments.data)
    mixtures = plan_mixtures(rows[rows["split"] == arguments.split], arguments.trials, arguments.long_minutes)
    detector = load_detector(arguments.model)
    policy = DecisionPolicy.from_config(detector.config)
    scores = score_mixtures(detector, mixtures)
    print_report(mixtures, {key: policy.build_result(scores[key]) for key in mixtures})


if __name__ == "__main__":
    main()
