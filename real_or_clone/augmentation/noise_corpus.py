"""The source of backgrounds and impulse responses: the recordings that `--sounds` names, or else generators."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import soxr
from numpy.random import Generator

from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform, open_audio
from real_or_clone.augmentation import synthetic_sounds
from real_or_clone.augmentation.effects import apply_random_equalizer, set_level
from real_or_clone.tables.cells import normalize_word
from real_or_clone.tables.reading import read_table
from real_or_clone.tables.split_names import SPLIT_WORDS, parse_split_name
from real_or_clone.utils.directories import scan_directory
from real_or_clone.utils.files import compute_file_sha256

BACKGROUNDS = ("music", "ambience", "chatter")
KINDS = {
    "music": "music",
    **dict.fromkeys(("ambience", "ambient", "noise", "noises"), "ambience"),
    **dict.fromkeys(("chatter", "speech", "babble"), "chatter"),
    **dict.fromkeys(("room", "rooms", "rir", "rirs"), "room"),
    **dict.fromkeys(("device", "devices"), "device"),
}
COLUMN_ALIASES = {"path": ("file", "filename", "audio"), "kind": ("type", "category"), "split": ("set", "subset")}
MANIFEST_FILE = "manifest.csv"
MAX_CHATTER_CLIPS = 200
CHATTER_SPEAKER_COUNT = 6
# These two limits keep the decoded sounds under 500 MB.
MAX_SOUND_S = 20
CACHED_SOUND_COUNT = 384
MAX_RESPONSE_S = 1.5
# Training varies the recordings' pitch and spectrum, and replaces some with generated sounds.
GENERATED_PROBABILITY = 0.2
PITCH_RANGE = (0.75, 1.3)
EQUALIZER_SPREAD_DB = 3.0


class NoiseCorpus:
    """Backgrounds and impulse responses by kind.

    Args:
        files: The recordings of each kind. Kinds without recordings are generated.
        speech_paths: Clips of real speech, which make the chatter unless `files` has speech.
        is_randomized: Whether to vary the recordings, as training does.
    """

    def __init__(self, files: Mapping[str, Sequence[str]], speech_paths: Sequence[str], is_randomized: bool) -> None:
        chatter_paths = list(speech_paths)[:: max(1, len(speech_paths) // MAX_CHATTER_CLIPS)][:MAX_CHATTER_CLIPS]
        self.files = {"chatter": chatter_paths, **files}
        self.is_randomized = is_randomized

    @classmethod
    def create_for_training(cls, source: Path | None, speech_paths: Sequence[str]) -> NoiseCorpus:
        """Load the sounds of `source` that are not in its test split."""
        return cls(list_sound_files(source, for_test=False) if source else {}, speech_paths, is_randomized=True)

    @classmethod
    def create_for_test(cls, source: Path | None, speech_paths: Sequence[str]) -> NoiseCorpus:
        """Load the test split of `source`, or all of it if it has no splits."""
        return cls(list_sound_files(source, for_test=True) if source else {}, speech_paths, is_randomized=False)

    @cached_property
    def digest(self) -> str:
        """A hash of the content of every file."""
        contents = {kind: [compute_file_sha256(path) for path in paths] for kind, paths in sorted(self.files.items())}
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    def draw_background(self, kind: str, sample_count: int, rng: Generator) -> Waveform:
        """Return `sample_count` samples of a random background of a kind in `BACKGROUNDS`."""
        if kind == "chatter":
            return self._mix_chatter(sample_count, rng)
        if (recording := self._draw_recording(kind, rng)) is None:
            generate = synthetic_sounds.generate_music if kind == "music" else synthetic_sounds.generate_ambience
            return generate(sample_count, rng)
        if not self.is_randomized:
            return _crop_or_loop(recording, sample_count, rng)
        pitch = rng.uniform(*PITCH_RANGE)
        shifted = soxr.resample(_crop_or_loop(recording, round(sample_count * pitch) + 8, rng), pitch, 1)
        return apply_random_equalizer(shifted[:sample_count], EQUALIZER_SPREAD_DB, rng)

    def draw_response(self, kind: str, rng: Generator) -> Waveform:
        """Return a random impulse response of a `room` or a `device`, starting at its peak."""
        if (recording := self._draw_recording(kind, rng)) is not None:
            return recording[np.abs(recording).argmax() :][: round(MAX_RESPONSE_S * SAMPLE_RATE_HZ)]
        if kind == "room":
            return synthetic_sounds.generate_room_response(rng)
        return synthetic_sounds.generate_device_response(rng)

    def _draw_recording(self, kind: str, rng: Generator) -> Waveform | None:
        if not self.files.get(kind) or (self.is_randomized and rng.random() < GENERATED_PROBABILITY):
            return None
        path = self.files[kind][int(rng.integers(len(self.files[kind])))]
        try:
            return _load_sound(path)
        except AudioError as error:  # Callers would attribute an AudioError to the clip being processed.
            raise OSError(f"cannot decode the sound {Path(path).name}: {error}") from error

    def _mix_chatter(self, sample_count: int, rng: Generator) -> Waveform:
        target_count = CHATTER_SPEAKER_COUNT + (rng.integers(-3, 3) if self.is_randomized else 0)
        speakers: list[Waveform] = []
        for index in rng.permutation(len(self.files["chatter"])).tolist():
            try:
                speakers.append(set_level(_crop_or_loop(_load_sound(self.files["chatter"][index]), sample_count, rng)))
            except AudioError:  # The error is reported where the clip itself is scored.
                continue
            if len(speakers) == target_count:
                break
        if not speakers:
            raise ValueError("chatter requires real speech, and neither the clips nor the sounds have any")
        return np.sum(speakers, axis=0)


def list_sound_files(source: Path, for_test: bool) -> dict[str, list[str]]:
    """List the sounds of a manifest with `path` and `kind`, or of a directory laid out like MUSAN.

    Args:
        source: The manifest or directory.
        for_test: Whether to return the test split instead of the others. Files without a split are in both.

    Returns:
        Sorted paths by kind.

    Raises:
        ValueError: If no file qualifies.
    """
    source = source.expanduser().absolute()
    if (source / MANIFEST_FILE).is_file():
        source /= MANIFEST_FILE
    files = defaultdict(list)
    for path, kind, split in _scan_sound_directory(source) if source.is_dir() else _read_sound_manifest(source):
        if not split or (split == "test") == for_test:
            files[kind].append(str(path))
    if not files:
        raise ValueError(
            f"{source} has no sounds for {'testing' if for_test else 'training'}: it needs a manifest with `path` "
            "and `kind`, or directories named music, noise, speech, rir or device"
        )
    return {kind: sorted(paths) for kind, paths in files.items()}


def _read_sound_manifest(manifest: Path) -> list[tuple[Path, str, str]]:
    table = read_table(manifest, ("path", "kind"), COLUMN_ALIASES)
    paths = [manifest.parent / name.replace("\\", "/") for name in table.columns["path"].to_pylist()]
    table.require([path.is_file() for path in paths], "is not a file", "path")
    splits = table.parse_choices("split", SPLIT_WORDS).tolist() if "split" in table.columns else [""] * len(paths)
    return list(zip(paths, table.parse_choices("kind", KINDS).tolist(), splits, strict=True))


def _scan_sound_directory(sounds_directory: Path) -> list[tuple[Path, str, str]]:
    entries = []
    for directory, names in scan_directory(sounds_directory).audio.items():
        parts = directory.relative_to(sounds_directory.parent).parts[::-1]
        if kind := next(filter(None, (KINDS.get(normalize_word(part)) for part in parts)), None):
            split = next(filter(None, map(parse_split_name, parts)), "")
            entries += [(directory / name, kind, split) for name in names]
    return entries


@lru_cache(CACHED_SOUND_COUNT)
def _decode_sound(path: str, _ctime_ns: int) -> Waveform:
    stream = open_audio(path, allow_urls=False)
    blocks = []
    for block in stream:
        blocks.append(block)
        if stream.seconds >= MAX_SOUND_S:
            break
    return np.concatenate(blocks)


def _load_sound(path: str) -> Waveform:
    return _decode_sound(path, Path(path).stat().st_ctime_ns)


def _crop_or_loop(waveform: Waveform, sample_count: int, rng: Generator) -> Waveform:
    start = rng.integers(len(waveform) - sample_count + 1 if len(waveform) >= sample_count else len(waveform))
    return waveform.take(np.arange(start, start + sample_count), mode="wrap")
