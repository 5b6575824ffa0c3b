"""ASVspoof 2021: LA went through telephone networks, DF through media codecs.

The audio and the keys are separate downloads. https://www.asvspoof.org/index2021.html
"""

from pathlib import Path

import pandas as pd

from builders.asvspoof import create_missing_protocol_error, filter_rows_with_audio, read_protocol, translate_cells
from builders.corpora import CORPORA
from builders.paths import scan_corpus
from builders.schema import REAL
from real_or_clone.tables import protocols

LAYOUTS = {"LA": protocols.ASVSPOOF2021_LA, "DF": protocols.ASVSPOOF2021_DF}
PUBLISHED_TEST_CLIPS = {"LA": 148_176, "DF": 533_928}
SPLITS = {"progress": "validation", "eval": "test"}


def read_la(directory: Path) -> pd.DataFrame:
    """Return the rows of the logical access track."""
    return _read_track(directory, "LA")


def read_df(directory: Path) -> pd.DataFrame:
    """Return the rows of the deepfake track."""
    return _read_track(directory, "DF")


def _read_track(directory: Path, track: str) -> pd.DataFrame:
    corpus = CORPORA[f"asvspoof2021-{track.lower()}"]
    # The 2019 edition has ids of the same form for other recordings.
    listing = scan_corpus(directory, skip=("ASVspoof2019", "asvspoof2019", "ASVspoof2021_PA"))
    candidates = listing.find("CM/trial_metadata.txt", "trial_metadata.txt")
    keys = next((path for path in candidates if _is_track_keys(path, track)), None)
    if keys is None:
        raise create_missing_protocol_error(
            listing, f"keys/{track}/CM/trial_metadata.txt (from {track}-keys-full.tar.gz)"
        )
    # Its attacks are those of 2019, joined in DF by the systems of two voice conversion challenges.
    rows = read_protocol(keys, LAYOUTS[track], "asvspoof2019")
    is_hidden = ~rows["subset"].isin(list(SPLITS))
    rows = rows[~is_hidden]
    if rows.empty:
        raise ValueError(f"{keys} lists no trial of the eval or progress subsets")
    rows["codec"] = translate_cells(rows["codec"], {"nocodec": "none"})
    rows = rows.assign(
        split=translate_cells(rows["subset"], SPLITS),
        source=corpus.name,
        lang="en",
        licence=corpus.license,
        condition=rows["codec"],
    )
    if "subcorpus" in rows:
        is_from_challenge = (rows["subcorpus"] != "asvspoof") & (rows["label"] != REAL)
        rows["generator"] = rows["generator"].mask(is_from_challenge, rows["subcorpus"] + "/" + rows["attack"])
        # Some of VCC 2020's real speakers were recorded in other languages.
        rows.loc[(rows["subcorpus"] == "vcc2020") & (rows["label"] == REAL), "lang"] = ""
    published = {"validation": 0, "test": PUBLISHED_TEST_CLIPS[track]}
    rows = filter_rows_with_audio(rows, listing, f"ASVspoof 2021 {track}", published)
    if is_hidden.any():
        rows.attrs["notes"].append(f"ASVspoof 2021 {track}: left out the hidden subset, {is_hidden.sum():,} clips.")
    return rows


def _is_track_keys(path: Path, track: str) -> bool:
    """The keys of every track, and those for speaker verification, share one file name."""
    with path.open("rb") as file:
        return path.parent.name != "ASV" and f"{track}_E_".encode() in file.readline(1000)
