"""Times `real-or-clone metrics` on a million trials, and the loading of ASVspoof 5's largest protocol.

The peer is what a researcher would otherwise write: pandas to read and join, and scikit-learn for the EER
alone. Commands are timed from start to exit, imports included. The files are synthetic, in the real layouts.
Install scikit-learn first.

    python -m benchmarks.metrics [--trials N] [--protocol-lines N]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from real_or_clone.score_files import write_track1, write_track2

OUR_COMMAND = "from real_or_clone_app.cli import main; main()"
PEER_COMMAND = """
import sys, pandas as pd
from sklearn.metrics import roc_curve
trials = pd.read_csv(sys.argv[1], sep="\\t").merge(pd.read_csv(sys.argv[2], sep="\\t"), validate="1:1")
false_alarm, hit, _ = roc_curve(trials["cm-label"] == "bonafide", trials["cm-score"], drop_intermediate=False)
point = abs(1 - hit - false_alarm).argmin()
print((1 - hit[point] + false_alarm[point]) / 2)
"""
OUR_LOADER = """
import sys
from builders.corpora import CORPORA
print(len(CORPORA["asvspoof5"].read(sys.argv[1])))
"""
PEER_LOADER = """
import sys, pathlib, pandas as pd
directory = pathlib.Path(sys.argv[1])
rows = pd.read_csv(directory / "ASVspoof5.eval.track_1.tsv", sep=" ", header=None)
print(sum((directory / "flac_E_eval" / f"{name}.flac").exists() for name in rows[1]))
"""


def write_trials(directory: Path, count: int, track: int) -> list[str]:
    """Scores at full precision, in another order than their keys: the slowest kind to read."""
    rng = np.random.default_rng(0)
    labels = rng.choice(["target", "nontarget", "spoof"], count, p=[0.1, 0.1, 0.8])
    ids = [f"E_{index:010}" for index in range(count)]
    cm = rng.normal(np.where(labels == "spoof", -2, 2), 2)
    scores = directory / f"scores{track}.tsv"
    keys = directory / f"keys{track}.tsv"
    if track == 1:
        write_track1(scores, keys, ids, cm, labels != "spoof")
    else:
        asv = rng.normal(np.where(labels == "nontarget", -3, 2), 1.5)
        speakers = [f"E_{index % 367:04}" for index in range(count)]
        trials = pd.DataFrame({"spk": speakers, "filename": ids, "asv_label": labels})
        write_track2(scores, keys, trials, cm, asv, cm + asv)
    header, *lines = keys.read_text().splitlines(keepends=True)
    keys.write_text(header + "".join(lines[row] for row in rng.permutation(count)))
    return [str(scores), str(keys)]


def write_corpus(directory: Path, count: int) -> str:
    audio = directory / "flac_E_eval"
    audio.mkdir(parents=True)
    with (directory / "ASVspoof5.eval.track_1.tsv").open("w") as protocol:
        for index in range(count):
            name = f"E_{index:010}"
            attack = f"AC1 A{17 + index % 16} spoof" if index % 5 else "- bonafide bonafide"
            protocol.write(f"E_{index % 737:04} {name} F C{1 + index % 11:02} 2 {name} {attack} -\n")
            # Links, since a file system may have fewer inodes than the corpus has clips.
            if index % 1000 == 0:
                (original := audio / f"{name}.flac").touch()
            else:
                os.link(original, audio / f"{name}.flac")
    return str(directory)


def time_command(repeats: int, code: str, *arguments: str) -> tuple[float, float, str]:
    """Wall seconds, CPU seconds and output of the median run."""
    runs = []
    for _ in range(repeats):
        start_s = time.perf_counter()
        start_cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
        cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s
        runs.append((time.perf_counter() - start_s, cpu_s, output))
    return sorted(runs)[repeats // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--protocol-lines", type=int, default=680_774)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def print_row(job: str, our_run: tuple[float, float, str], peer: tuple[float, float, str]) -> None:
        print(f"{job:<44}{our_run[0]:>8.2f}{our_run[1]:>8.2f}{peer[0]:>8.2f}{peer[1]:>10.2f}", flush=True)

    print(f"{'seconds':<44}{'ours':>8}{'CPU':>8}{'peer':>8}{'peer CPU':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        for track in (1, 2):
            files = write_trials(Path(scratch), options.trials, track)
            our_run = time_command(options.repeats, OUR_COMMAND, "metrics", *files, "--json")
            peer = time_command(options.repeats, PEER_COMMAND, *files)
            if track == 1 and not np.isclose(json.loads(our_run[2])["eer"], float(peer[2]), atol=1e-3):
                sys.exit(f"the EERs differ: {our_run[2]} and {peer[2]}")
            print_row(f"track {track} metrics, {options.trials:,} trials", our_run, peer)
        corpus = write_corpus(Path(scratch, "asvspoof5"), options.protocol_lines)
        our_run, peer = (time_command(options.repeats, code, corpus) for code in (OUR_LOADER, PEER_LOADER))
        if our_run[2] != peer[2]:
            sys.exit(f"the numbers of clips differ: {our_run[2]} and {peer[2]}")
        print_row(f"protocol and audio files, {options.protocol_lines:,} lines", our_run, peer)


if __name__ == "__main__":
    main()
