"""Runs codecs and speech engines over the planned clips, and writes the manifest."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import soxr
from tqdm.auto import tqdm

from airealnet.precision import select_device
from audio_airealnet import SAMPLE_RATE_HZ, Waveform, load_audio
from builders.generation import DEFAULT_CODEC, DEFAULT_TRANSCRIBER
from builders.generation.models import NeuralCodec, Transcriber, pin_revision
from builders.generation.plan import Clip, describe_splits, get_real_path, prepare_clips, read_recordings, write_clip
from builders.manifest import read_manifest
from builders.recipe.engines import (
    CHATTERBOX,
    ENGINES,
    Engine,
    RejectedRequestError,
    Worker,
    get_piper_generator,
    get_piper_voice,
)
from builders.recipe.lock_file import Lock
from real_or_clone.augmentation import effects
from real_or_clone.tables.csv_files import write_csv
from real_or_clone.utils.files import read_json, write_json
from real_or_clone.utils.locks import lock_directory

MANIFEST_FILE = "manifest.csv"
SKIPPED_FILE = "skipped.csv"
WORK_NAME = ".generate"
FIRST_COLUMNS = ("path", "label", "split", "generator", "speaker", "lang", "seconds", "pair", "text", "source_path")
OMITTED_COLUMNS = ("unseen", "id", "recording", "group")


def generate_fakes(
    source: str | Path,
    output_directory: str | Path,
    *,
    codecs: Sequence[str] = (),
    codebooks: Sequence[int] = (),
    engines: Sequence[str] = (),
    lang: str = "",
    transcriber: str = DEFAULT_TRANSCRIBER,
    device: str | None = None,
) -> pd.DataFrame:
    """Generate a fake of each real clip with each codec and engine, and write a manifest of both.

    A rerun generates only the missing files, and keeps the fakes and splits of earlier runs.

    Args:
        source: A directory of real speech, or a manifest with a `path` column.
        output_directory: A new or empty directory, or the output of an earlier run.
        codecs: Hub ids or directories of transformers codecs. Without codecs or engines, Mimi is used.
        codebooks: Codebook counts, each of which is applied to every codec. By default each codec's own.
        engines: Any of `chatterbox` and `piper`.
        lang: The language code of the clips for which `source` gives none.
        transcriber: The Whisper model that supplies the engines with missing transcripts and languages.
        device: The torch device. By default a GPU, if one works.

    Returns:
        The rows of the manifest. `attrs["notes"]` says what was skipped and how the splits were made.

    Raises:
        ValueError: If an argument is invalid, `source` has no usable speech, or an engine rejects every clip.
        OSError: If `output_directory` holds other files, or a model or engine is unavailable.
    """
    directory = Path(output_directory).expanduser().absolute()
    if unknown := [name for name in engines if name not in ENGINES]:
        raise ValueError(f"engine must be one of {', '.join(ENGINES)}, got {unknown[0]!r}")
    codecs = list(dict.fromkeys(codecs or ([] if engines else [DEFAULT_CODEC])))
    if codebooks and not codecs:
        raise ValueError("codebooks applies only to codecs, and none was named")
    if len({Path(codec).resolve().name for codec in codecs}) < len(codecs):
        raise ValueError(f"codecs must differ in their last path component, which names the generator; got {codecs}")
    if Path(source).expanduser().resolve().is_relative_to(directory.resolve()):
        raise ValueError(f"the output directory {directory} must not contain the source {source}")
    torch_device = select_device(device)
    recordings = read_recordings(Path(source).expanduser(), directory)
    recordings["lang"] = recordings["lang"].replace("", lang.lower())

    with lock_directory(directory, WORK_NAME, ["*"]):
        # Every generator is validated before the first clip is processed.
        lock = Lock.from_directory(directory)
        neural_codecs = [NeuralCodec(model, pin_revision(model, lock), torch_device) for model in codecs]
        for codec in neural_codecs:
            for count in codebooks:
                codec.get_bitrate_options(count)
        selected_engines = [ENGINES[name] for name in dict.fromkeys(engines)]
        for engine in selected_engines:
            engine.prepare(lock)
            engine.check_device(device)

        rows, skipped = prepare_clips(recordings, directory)
        clips: list[Clip] = rows.to_dict("records")

        @functools.cache
        def load_transcriber() -> Transcriber:
            revision = pin_revision(transcriber, lock)
            lock.save(directory)
            return Transcriber(transcriber, revision, torch_device)

        lock.save(directory)
        _add_transcripts(directory, clips, load_transcriber if engines else None)
        load_transcriber.cache_clear()
        while neural_codecs:
            _run_codec(directory, clips, neural_codecs.pop(0), codebooks)
        rejections = {engine.name: _run_engine(directory, clips, engine, lock, device) for engine in selected_engines}
        skipped += [rejection for engine_rejections in rejections.values() for rejection in engine_rejections]
        _write_manifest(directory, clips)
        write_csv(directory / SKIPPED_FILE, ("source_path", "reason"), skipped)

    for engine_rejections in rejections.values():
        if len(engine_rejections) == len(clips):
            raise ValueError(f"every clip was rejected by {engine_rejections[0][1]}")
    manifest = read_manifest(directory / MANIFEST_FILE)
    manifest.attrs["notes"] = [*recordings.attrs["notes"], *describe_splits(rows)]
    if skipped:
        manifest.attrs["notes"].append(f"Skipped {len(skipped):,} files or fakes; {SKIPPED_FILE} says why.")
    return manifest


def _add_transcripts(directory: Path, clips: list[Clip], load_transcriber: Callable[[], Transcriber] | None) -> None:
    """Fill in each missing `text` and `lang` from a stored transcript, or else with the transcriber, if any."""
    incomplete = [clip for clip in clips if not (clip["text"] and clip["lang"])]
    for clip in tqdm(incomplete, desc="transcripts", unit="clip", disable=None if load_transcriber else True):
        path = directory / "transcripts" / f"{clip['pair']}.json"
        transcript = read_json(path)
        if load_transcriber and (not transcript or clip["lang"] not in ("", transcript["lang"])):
            waveform = load_audio(directory / get_real_path(clip["pair"]))
            text, lang = load_transcriber().transcribe(waveform, _get_base_language(clip))
            transcript = {"text": text, "lang": clip["lang"] or lang}
            write_json(path, transcript)
        if transcript:
            clip["text"] = clip["text"] or transcript["text"]
            clip["lang"] = clip["lang"] or transcript["lang"]


def _get_base_language(clip: Clip) -> str:
    return re.split("[-_]", clip["lang"])[0]


def _get_fake_path(generator: str, clip: Clip) -> str:
    return f"clone/{generator}/{clip['pair']}.wav"


def _get_watermarked_path(clip: Clip) -> str:
    return f"watermarked/{clip['pair']}.wav"


def _run_codec(directory: Path, clips: list[Clip], codec: NeuralCodec, codebooks: Sequence[int]) -> None:
    counts: Sequence[int | None] = codebooks or (None,)
    for count in counts:
        generator = codec.name if count is None else f"{codec.name}-{count}-codebooks"
        pending = [clip for clip in clips if not (directory / _get_fake_path(generator, clip)).exists()]
        for clip in tqdm(pending, desc=generator, unit="clip", disable=None):
            waveform = codec.resynthesize(load_audio(directory / get_real_path(clip["pair"])), count)
            write_clip(directory / _get_fake_path(generator, clip), waveform)


def _run_engine(
    directory: Path, clips: list[Clip], engine: Engine, lock: Lock, device: str | None
) -> list[tuple[str, str]]:
    """Generate the engine's missing fakes, and return the source path and reason of each rejected clip."""

    def get_path(clip: Clip) -> str:
        return _get_fake_path(engine.name if engine is CHATTERBOX else get_piper_generator(clip["split"]), clip)

    pending = [clip for clip in clips if not (directory / get_path(clip)).exists()]
    if not pending:
        return []
    rejections = []
    with engine.start_worker(lock, device) as worker:
        for clip in tqdm(pending, desc=engine.name, unit="clip", disable=None):
            try:
                _synthesize_fake(directory, clip, get_path(clip), worker)
            except RejectedRequestError as error:
                rejections.append((clip["source_path"], f"{engine.name}: {error}"))
    return rejections


def _synthesize_fake(directory: Path, clip: Clip, fake_path: str, worker: Worker) -> None:
    is_chatterbox = worker.name == CHATTERBOX.name
    lang = _get_base_language(clip)
    if not any(map(str.isalnum, clip["text"])):
        raise RejectedRequestError("the transcript has no words")
    if not is_chatterbox and lang != "en":
        raise RejectedRequestError(f"its voices speak only en, and lang is {lang}")
    real_path = directory / get_real_path(clip["pair"])
    voice = str(real_path) if is_chatterbox else get_piper_voice(clip["split"])
    fake = _resample(*worker.synthesize_speech(fake_path, clip["text"], lang, voice))
    if is_chatterbox and clip["split"] != "test":
        # Chatterbox watermarks every clone, so training also needs real clips with that watermark.
        write_clip(directory / _get_watermarked_path(clip), _resample(*worker.add_watermark(real_path)))
    write_clip(directory / fake_path, effects.trim_silence(fake))


def _resample(samples: np.ndarray, rate_hz: int) -> Waveform:
    return soxr.resample(samples, rate_hz, SAMPLE_RATE_HZ)


def _write_manifest(directory: Path, clips: list[Clip]) -> None:
    """List each real clip with all of its fakes, including those that earlier runs generated."""
    generators = sorted(path.name for path in directory.glob("clone/*/"))
    rows = []
    for clip in clips:
        variants = [
            {"path": get_real_path(clip["pair"]), "label": "real", "generator": ""},
            {"path": _get_watermarked_path(clip), "label": "real", "generator": "", "condition": "watermarked"},
            *({"path": _get_fake_path(name, clip), "label": "clone", "generator": name} for name in generators),
        ]
        rows += [
            {**clip, **variant, "seconds": round(soundfile.info(path).duration, 2)}
            for variant in variants
            if (path := directory / variant["path"]).exists()
        ]
    table = pd.DataFrame(rows).drop(columns=list(OMITTED_COLUMNS), errors="ignore").fillna("")
    extra_columns = [name for name in table if name not in FIRST_COLUMNS and (table[name] != "").any()]
    columns = [*FIRST_COLUMNS, *extra_columns]
    write_csv(directory / MANIFEST_FILE, columns, table[columns].itertuples(index=False))
