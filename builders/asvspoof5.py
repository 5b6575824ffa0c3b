"""ASVspoof 5: crowdsourced English speech, 32 attacks and 11 codecs. https://zenodo.org/records/14498691"""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from builders.asvspoof import (
    create_missing_protocol_error,
    filter_rows_with_audio,
    find_audio_paths,
    read_protocol,
    read_trial_list,
    translate_cells,
)
from builders.corpora import CORPORA
from builders.paths import scan_corpus
from real_or_clone.tables import protocols
from real_or_clone.tables.reading import read_table
from real_or_clone.utils.directories import DirectoryListing

CORPUS = CORPORA["asvspoof5"]
PARTS = {"train": "train", "validation": "dev", "test": "eval"}
PUBLISHED_CLIPS = {"train": 182_357, "validation": 140_950, "test": 680_774}
GENDERS = {"F": "female", "M": "male", "?": "", "-": ""}
CODECS = {
    "C01": "opus", "C02": "amr", "C03": "speex", "C04": "encodec", "C05": "mp3", "C06": "m4a",
    "C07": "mp3+encodec", "C08": "opus-narrowband", "C09": "amr-narrowband", "C10": "speex-narrowband",
    "C11": "device",
}  # fmt: skip
METHODS = {
    **{f"A{index:02}": "text-to-speech" for index in range(1, 33)},
    **{f"A{index}": "voice conversion" for index in (13, 15, 16, 24, 25, 26)},
    **{f"A{index}": "adversarial" for index in (18, 20, 23, 27, 30, 31, 32)},
}


def read(directory: Path) -> pd.DataFrame:
    """Read track 1's train, dev and eval lists as the splits train, validation and test."""
    listing = scan_corpus(directory)
    parts = []
    for split, part in PARTS.items():
        names = (f"ASVspoof5.{part}.track_1.tsv", f"ASVspoof5.{part}.tsv", f"ASVspoof5.{part}.metadata.txt")
        for path in listing.find(*names)[:1]:
            parts.append(read_protocol(path, protocols.ASVSPOOF5, "asvspoof5").assign(split=split))
    if not parts:
        raise create_missing_protocol_error(listing, "ASVspoof5.train.tsv or ASVspoof5.{dev,eval}.track_1.tsv")
    rows = pd.concat(parts, ignore_index=True)
    for name in rows.columns.intersection(["codec_quality", "codec_seed", "attack_tag"]):
        rows[name] = rows[name].where(rows[name] != "-", "")
    rows["codec"] = translate_cells(rows["codec"], {"-": "none"})
    rows = rows.assign(
        source=CORPUS.name,
        lang="en",
        licence=CORPUS.license,
        gender=translate_cells(rows["gender"], GENDERS),
        condition=translate_cells(rows["codec"], CODECS),
        method=translate_cells(rows["attack"], METHODS),
    )
    return filter_rows_with_audio(rows, listing, "ASVspoof 5", PUBLISHED_CLIPS)


def read_track2_trials(folder: str | Path | None = None, split: str = "test") -> pd.DataFrame:
    """Read every trial of track 2, whether or not its audio was downloaded.

    Args:
        folder: The corpus directory. By default the one that `build --from` registered, or else that in `$DATA_DIR`.
        split: `validation` or `test`.

    Returns:
        The columns `spk`, `filename`, `gender`, `attack` and `asv_label`.

    Raises:
        FileNotFoundError: If the trial list is missing.
    """
    return read_trial_list(_find_track2_file(scan_corpus(CORPUS.locate(folder)), split, "trial"))


def read_enrolment(folder: str | Path | None = None, split: str = "test") -> pd.DataFrame:
    """Read the enrolment clips of track 2.

    Args:
        folder: The corpus directory. By default the one that `build --from` registered, or else that in `$DATA_DIR`.
        split: `validation` or `test`.

    Returns:
        The columns `spk`, `filename` and `path`, which is "" for a clip that was not downloaded.

    Raises:
        FileNotFoundError: If the enrolment list is missing.
    """
    listing = scan_corpus(CORPUS.locate(folder))
    path = _find_track2_file(listing, split, "enroll")
    speakers = read_table(path, ["spk", "filenames"], layouts=protocols.ASVSPOOF5_ENROLMENT).to_pandas()
    clips = speakers[["spk"]].assign(filename=speakers["filenames"].str.split(","))
    clips = clips.explode("filename", ignore_index=True).astype("str")
    return clips.assign(path=find_audio_paths(clips["filename"], listing).fillna(""))


def _find_track2_file(listing: DirectoryListing, split: str, kind: str) -> Path:
    if split not in ("validation", "test"):
        raise ValueError(f"track 2 has a validation and a test split, but no {split!r}")
    name = f"ASVspoof5.{PARTS[split]}.track_2.{kind}.tsv"
    matches = listing.find(name, f"ASVspoof5.{PARTS[split]}.{kind}.t[sx][vt]")
    if not matches:
        raise create_missing_protocol_error(listing, name)
    return matches[0]


PUBLISHED_MD5 = {
    "flac_T_aa.tar": "b0cc86b14826a7701b52aad4f53daf9c",
    "flac_T_ab.tar": "d05be3f4be7a343fdbdd0ed29fdff2e1",
    "flac_T_ac.tar": "70d1ba4ad75a20aef3dae541fbd321e3",
    "flac_T_ad.tar": "c9bb56af2cc410d98338d74babcb95c9",
    "flac_T_ae.tar": "a3969816982f3e52300d6147ad796df7",
    "flac_D_aa.tar": "df0be44957623991028cce59792beb17",
    "flac_D_ab.tar": "1e8cd685d89b64502692f1bcf1a13db3",
    "flac_D_ac.tar": "5e0031f08c30e4bdbf0c59f91b2d662b",
    "flac_E_aa.tar": "a8c800766f3d4ef87971e2b4f29663e2",
    "flac_E_ab.tar": "c35064188f54f07c87aba58de22534a0",
    "flac_E_ac.tar": "ed7cbcd1b2847998b72472ddf6b445e3",
    "flac_E_ad.tar": "626a080e994b05df49c577d7b3dede8d",
    "flac_E_ae.tar": "05f19a5e64fa556714ae1b38eb2ea70b",
    "flac_E_af.tar": "2ca2f52a3bbf827f7ec155ecb47e85d6",
    "flac_E_ag.tar": "671200b5de2fc1e74a563b07b057af8f",
    "flac_E_ah.tar": "eaf885b1299a61eb07f71e82e96dba37",
    "flac_E_ai.tar": "b2625683bf440abae2af901a45542ad9",
    "flac_E_aj.tar": "c50281c8233af6f3b0899604d21ade44",
    "ASVspoof5_protocols.tar.gz": "865d0e894ea9f686f0f37e5ae3ae3616",
    "ASVspoof5.train.tsv": "cbfa08e2fab1423e828f102bc97a22f0",
    "ASVspoof5.dev.track_1.tsv": "e949dee1091a49b04943c548b5cf9860",
    "ASVspoof5.dev.track_2.enroll.tsv": "11d144e71599f455265bfaa229a3168f",
    "ASVspoof5.dev.track_2.trial.tsv": "86b20750e7df2c5607401a98225b8606",
    "ASVspoof5.eval.track_1.tsv": "50c0591d45a282cb787a5a4614394f67",
    "ASVspoof5.eval.track_2.enroll.tsv": "fb754cb8905e7d0816cccaca2d8ffd5f",
    "ASVspoof5.eval.track_2.trial.tsv": "de83d6de35d80b58e932fe4ecfccc6e4",
}


def verify(directory: Path) -> Iterator[str]:
    """Yield a status line for each archive and protocol file, then raise `ValueError` if any MD5 sum differs."""
    listing = scan_corpus(directory)
    files = listing.find(*PUBLISHED_MD5)
    if not files:
        raise FileNotFoundError(f"there is no ASVspoof 5 archive or protocol file in or below {listing.root}")
    corrupt_names = []
    with ThreadPoolExecutor(4) as pool:
        for path, digest in zip(files, pool.map(_compute_md5, files), strict=True):
            is_intact = digest == PUBLISHED_MD5[path.name]
            if not is_intact:
                corrupt_names.append(path.name)
            yield f"{'ok' if is_intact else 'DAMAGED':<8}{path.relative_to(listing.root)}"
    present = {path.name for path in files}
    if absent := [name for name in PUBLISHED_MD5 if name not in present]:
        yield f"Not there, so not checked: {', '.join(absent)}"
    if corrupt_names:
        raise ValueError(f"the MD5 sum is not the published one; download again: {', '.join(corrupt_names)}")


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
