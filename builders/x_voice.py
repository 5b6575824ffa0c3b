"""The X-Voice test set: human speech in 30 languages. https://huggingface.co/datasets/XRXRX/X-Voice-Testset

Alone it tests false alarms. Clips that a system generated for its prompts join it as clones.
"""

import re
from pathlib import Path
from typing import TypedDict

import pandas as pd

from builders.corpora import CORPORA
from builders.paths import get_relative_name, scan_corpus
from builders.schema import CLONE, REAL, validate_rows
from real_or_clone.utils.directories import describe_coverage

CORPUS = CORPORA["x-voice"]
PUBLISHED_CLIPS = 30 * 500
GENERATED = "generated"


class Row(TypedDict):
    """One clip. `pair` is the same for a real clip and those generated for its text."""

    path: str
    label: int
    generator: str
    lang: str
    id: str
    pair: str
    text: str
    prompt_path: str


def read(folder: Path, generated: str | Path | None = None) -> pd.DataFrame:
    """Read the ground truth, and any clips that were generated for it.

    Args:
        folder: The directory that holds `zero_shot/`.
        generated: The directory of generated clips. By default `generated/` beside `zero_shot/`.

    Returns:
        Validated rows, all in the `test` split.

    Raises:
        FileNotFoundError: If `folder` has no ground truth.
        ValueError: If no generated clip matches an utterance, or two match the same one.
    """
    listing = scan_corpus(folder, skip=(GENERATED,))
    # Only the language directories count: a system's output may hold a copy of `text`.
    texts = [text for text in listing.find("text") if text.with_name("prompt_wav.scp").exists()
             or text.with_name("ground_truth").is_dir()]  # fmt: skip
    utterances = {text.parent.name: _read_language(text.parent) for text in texts}
    rows = pd.DataFrame([clip for clips in utterances.values() for clip in clips.values() if clip["path"]])
    if rows.empty:
        raise FileNotFoundError(f"there is no zero_shot/<language>/ with text and ground_truth/ in {listing.root}")
    notes = describe_coverage("X-Voice", len(rows), max(PUBLISHED_CLIPS, sum(map(len, utterances.values()))))

    if generated is None:
        candidates = (listing.root / GENERATED, texts[0].parents[1].with_name(GENERATED))
        generated = next((candidate for candidate in candidates if candidate.is_dir()), None)
    if generated is not None:
        clones, clone_notes = _read_generated(Path(generated), utterances)
        rows = pd.concat([rows, clones])
        notes += clone_notes
    rows = rows.assign(split="test", source=CORPUS.name, licence=CORPUS.license)
    rows.attrs["notes"] = notes
    return validate_rows(rows)


def _read_language(directory: Path) -> dict[str, Row]:
    """Return a row for each listed id. `path` is "" where the audio is missing."""
    prompts = _read_index(directory / "prompt_wav.scp")
    recordings = _read_index(directory / "gt_wav.scp")
    clips: dict[str, Row] = {}
    for utterance, text in _read_index(directory / "text").items():
        # The indexes hold paths of the authors' machine, so only their last part is of use.
        path = _find_file(directory / "ground_truth", f"gt_{utterance.removeprefix('uttid_')}.wav")
        pair = f"{directory.name}/{utterance}"
        clips[utterance] = {
            "path": path or _find_file(directory / "ground_truth", recordings.get(utterance, "")),
            "label": REAL,
            "generator": "",
            "lang": directory.name,
            "id": pair,
            "pair": pair,
            "text": text,
            "prompt_path": _find_file(directory / "waveform", prompts.get(utterance, "")),
        }
    return clips


def _read_generated(directory: Path, utterances: dict[str, dict[str, Row]]) -> tuple[pd.DataFrame, list[str]]:
    """Pair `[<generator>/]<language>/uttid_<n>.wav` with the listed utterances."""
    listing = scan_corpus(directory)
    clones: dict[str, Row] = {}
    unpaired = []
    for parent, names in listing.audio.items():
        parts = parent.relative_to(listing.root).parts
        language = next((part for part in reversed(parts) if part in utterances), "")
        generator = parts[0] if parts and parts[0] not in (language, "zero_shot") else listing.root.name
        for name in sorted(names):
            real = utterances.get(language, {}).get(re.sub(r"^(gt_)?(?=\d)", "uttid_", Path(name).stem))
            if real is None:
                unpaired.append(parent / name)
                continue
            clip_id = f"{generator}/{real['id']}"
            path = str(parent / name)
            if clip_id in clones:
                raise ValueError(f"{clones[clip_id]['path']} and {path} are both {clip_id}; keep one")
            clones[clip_id] = real | {"path": path, "label": CLONE, "generator": generator, "id": clip_id}
    if not clones:
        raise ValueError(f"no clip in {listing.root} is named [<generator>/]<language>/uttid_<n> for a listed id")
    rows = pd.DataFrame(clones.values())
    total = sum(map(len, utterances.values()))
    notes = [
        f"X-Voice: {generator} has clips for {count:,} of the {total:,} listed utterances."
        for generator, count in rows["generator"].value_counts(sort=False).items()
        if count < total
    ]
    if unpaired:
        example = get_relative_name(unpaired[0], listing.root)
        notes.append(f"X-Voice: left out {len(unpaired):,} generated clips that match no listed id: {example}.")
    return rows, notes


def _read_index(path: Path) -> dict[str, str]:
    """Parse lines of `<id> <value>`."""
    lines = path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else []
    return {words[0]: "".join(words[1:]).strip() for line in lines if (words := line.split(maxsplit=1))}


def _find_file(directory: Path, indexed_path: str) -> str:
    path = directory / indexed_path.rpartition("/")[2]
    return str(path) if path.is_file() else ""
