"""ASVspoof 2019 LA: clean VCTK speech and 19 attacks. https://datashare.ed.ac.uk/handle/10283/3336"""

from pathlib import Path

import pandas as pd

from builders.asvspoof import create_missing_protocol_error, filter_rows_with_audio, read_protocol
from builders.corpora import CORPORA
from builders.paths import scan_corpus
from real_or_clone.tables import protocols

CORPUS = CORPORA["asvspoof2019-la"]
PROTOCOLS = {
    "train": "ASVspoof2019.LA.cm.train.trn.txt",
    "validation": "ASVspoof2019.LA.cm.dev.trl.txt",
    "test": "ASVspoof2019.LA.cm.eval.trl.txt",
}
PUBLISHED_CLIPS = {"train": 25_380, "validation": 24_844, "test": 71_237}


def read(directory: Path) -> pd.DataFrame:
    """Return the rows of every split whose protocol is in or below `directory`."""
    # The 2021 edition has ids of the same form for other recordings.
    listing = scan_corpus(directory, skip=("ASVspoof2021", "asvspoof2021", "ASVspoof2019_PA"))
    parts = [
        read_protocol(path, protocols.ASVSPOOF2019, "asvspoof2019").assign(split=split)
        for split, name in PROTOCOLS.items()
        for path in listing.find(name)[:1]
    ]
    if not parts:
        raise create_missing_protocol_error(listing, "ASVspoof2019.LA.cm.*.txt")
    rows = pd.concat(parts, ignore_index=True).assign(source=CORPUS.name, lang="en", licence=CORPUS.license)
    return filter_rows_with_audio(rows, listing, "ASVspoof 2019 LA", PUBLISHED_CLIPS)
