"""The recipe's corpora in their real layouts, filled with synthetic speech.

The FLEURS tables, VoxPopuli files and MLAAD meta.csv are synthetic: only their columns follow the real ones.
"""

import csv
import functools
import hashlib
import io
import itertools
import tarfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
from huggingface_hub import hf_hub_download

from builders.recipe.engines import PIPER
from tests.support.fake_hub import FakeHub
from tests.support.voices import synthesize_speech

FLEURS = "google/fleurs"
MLAAD = "mueller91/MLAAD"
IN_THE_WILD = "mueller91/In-The-Wild"
VOXPOPULI = "facebook/voxpopuli"
MLAAD_GENERATORS = {
    "fr": ["OpenVoiceV2", "griffin_lim", "tts_models_fr_css10_vits"],
    "en": [
        "Chatterbox", "ElevenLabs-v3", "MeloTTS", "OpenVoiceV2", "Resemble.ai (April 12th, 2025)",
        "griffin_lim", "kokoro", "sesame_csm",
    ],
}  # fmt: skip
MLAAD_HEADER = (
    "path|original_file|language|is_original_language|duration|training_data|model_name|architecture|transcript"
)
ITW_SPEAKERS = ["2Pac", "Alan Watts", "Alec Guinness", "Barack Obama", "Billie Eilish", "Louis C.K.", "Tupac"]
VOXPOPULI_SPEAKERS = ["96779", "None", "124737", "28165", "4344"]
SENTENCES = ['"Wait here, she said to the driver.', "The river floods the lower fields every spring."]


def encode_wav(samples, subtype="PCM_16", rate_hz=16_000):
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(samples, 16_000, rate_hz), rate_hz, subtype, format="WAV")
    return file.getvalue()


def iterate_speech(first_seed):
    """Return an infinite iterator of distinct 6 s clips."""
    return (synthesize_speech(seed, 6.0) for seed in itertools.count(first_seed))


def create_tar_gz(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def create_zip(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def _create_fleurs(real):
    files = {}
    rng = np.random.default_rng(0)
    for locale, split in itertools.product(("en_us", "fr_fr"), ("train", "dev", "test")):
        clips = {}
        lines = []
        for index in range(7 if locale == "en_us" and split != "train" else 3):
            samples = next(real)[: 84_000 if index < 2 else 32_000]
            name = f"{rng.integers(2**64, dtype='u8')}.wav"
            clips[f"{split}/{name}"] = encode_wav(samples, "FLOAT")
            text = SENTENCES[index % 2]
            lines.append(f"{index % 2}\t{name}\t{text}\t{text.lower()}\tw a i t |\t{len(samples)}\tFEMALE\n")
        files[f"data/{locale}/{split}.tsv"] = "".join(lines).encode()
        files[f"data/{locale}/audio/{split}.tar.gz"] = create_tar_gz(clips)
    return files | {"data/de_de/audio/train.tar.gz": b"not in the recipe"}


def _create_mlaad(clone):
    files = {"README.md": b"MLAAD", "fake/de/griffin_lim/x.wav": b"not in the recipe"}
    for lang, generators in MLAAD_GENERATORS.items():
        for generator in generators:
            paths = [f"fake/{lang}/{generator}/jane_eyre_18_f00000{index}.wav" for index in range(2)]
            files |= {path: encode_wav(next(clone)[:32_000], rate_hz=22_050) for path in paths}
            lines = [f"./{path}|en_US/x.wav|{lang}|True|2.0|unknown|{generator}|vits|{SENTENCES[0]}" for path in paths]
            files[f"fake/{lang}/{generator}/meta.csv"] = "\n".join([MLAAD_HEADER, *lines]).encode()
    return files


def _create_in_the_wild(real, clone):
    rows = list(itertools.product(ITW_SPEAKERS, ("bona-fide", "spoof")))
    files = {f"{index}.wav": encode_wav(next(clone if index % 2 else real)[:32_000]) for index in range(len(rows))}
    lines = [f"{index}.wav,{speaker},{label}\n" for index, (speaker, label) in enumerate(rows)]
    files |= {"meta.csv": "".join(["file,speaker,label\n", *lines]), "attribution.txt": "credits"}
    return {"release_in_the_wild.zip": create_zip({f"release_in_the_wild/{name}": files[name] for name in files})}


def _create_voxpopuli(real):
    files = {"en/train-00000-of-00030.parquet": b"not in the recipe"}
    for lang, row_count in (("en", 13), ("fr", 6)):
        rows = [
            {
                "audio_id": f"20180206-0900-PLENARY-15-{lang}_20180206-16:10:06_{index}",
                "language": 0,
                "audio": {
                    "bytes": encode_wav(next(real)[: 31_999 if index == 1 else 32_000], "FLOAT"),
                    "path": f"{index}.wav",
                },
                "raw_text": "",
                "gender": "female",
                "speaker_id": VOXPOPULI_SPEAKERS[index % len(VOXPOPULI_SPEAKERS)],
                "accent": "None",
            }
            for index in range(row_count)
        ]
        file = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=4)
        files[f"{lang}/test-00000-of-00001.parquet"] = file.getvalue()
    return files


@functools.cache
def get_corpus_files():
    real = iterate_speech(1_000)
    clone = iterate_speech(2_000)
    return {
        FLEURS: _create_fleurs(real),
        MLAAD: _create_mlaad(clone),
        IN_THE_WILD: _create_in_the_wild(real, clone),
        VOXPOPULI: _create_voxpopuli(real),
    }


def add_corpora(hub):
    for repo_id, files in get_corpus_files().items():
        hub.add_repo(repo_id, files, gated=repo_id == MLAAD)


def add_sources(hub):
    add_corpora(hub)
    add_piper_voices(hub)


def add_piper_voices(hub):
    """Add the real Piper voices. Call it before `hub.use`, which hides the real Hub."""
    voices = {name: Path(hf_hub_download(PIPER.repo_id, name)).read_bytes() for name in PIPER.weights}
    hub.add_repo(PIPER.repo_id, voices, kind="model")


def _write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


@functools.cache
def _create_clones():
    return [encode_wav(samples[:32_000], "FLOAT", 24_000) for samples in itertools.islice(iterate_speech(3_000), 10)]


def add_reference_clones(data_directory):
    """Write clones as the authors' script does, as if their directory had then been moved."""
    for shard in (0, 1):
        rows = [["path", "lang", "split", "ref_path", "text", "seconds_to_generate"]]
        for index, data in enumerate(_create_clones()[shard::2]):
            lang = ("en", "fr")[index % 2]
            path = f"clones/{lang}/s{shard}_{index:05d}.wav"
            _write_file(data_directory / path, data)
            rows.append([f"/home/gpu/roc_data/{path}", lang, "train" if index else "test", "/x.wav", "Hi, you", "3.1"])
        _write_table(data_directory / f"clones_shard{shard}.csv", rows)


def write_reference_directory(data_directory, selection):
    """Write a data directory as the authors do. `selection` lists the MLAAD files that they sampled."""
    add_reference_clones(data_directory)
    for path, data in get_corpus_files()[FLEURS].items():
        locale = path.split("/")[1]
        if path.endswith(".tsv"):
            _write_file(data_directory / "fleurs" / locale / Path(path).name, data)
        elif locale != "de_de":
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                archive.extractall(data_directory / "fleurs" / locale, filter="data")
    zipfile.ZipFile(io.BytesIO(get_corpus_files()[IN_THE_WILD]["release_in_the_wild.zip"])).extractall(
        data_directory / "itw"
    )
    for path in selection:
        _write_file(data_directory / "mlaad" / path, get_corpus_files()[MLAAD][path])
    rows = [[*path.split("/")[1:3], path] for path in selection]
    _write_table(data_directory / "mlaad_selected.csv", [["lang", "generator", "path"], *rows])
    for lang in ("en", "fr"):
        rows = [["path", "lang", "speaker"]]
        for row in pq.read_table(
            io.BytesIO(get_corpus_files()[VOXPOPULI][f"{lang}/test-00000-of-00001.parquet"])
        ).to_pylist():
            samples, _ = soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")
            if len(samples) >= 32_000:
                path = f"voxpopuli/{lang}/{row['audio_id']}.wav"
                (data_directory / path).parent.mkdir(parents=True, exist_ok=True)
                soundfile.write(data_directory / path, samples, 16_000)
                rows.append([f"/home/gpu/roc_data/{path}", lang, row["speaker_id"]])
        _write_table(data_directory / "voxpopuli" / lang / "meta.csv", rows)


def compute_digests(data_directory):
    """Return the SHA-1 of each output file by its relative path."""
    files = (path for path in sorted(data_directory.rglob("*")) if path.is_file() and ".build" not in path.parts)
    return {path.relative_to(data_directory).as_posix(): hashlib.sha1(path.read_bytes()).hexdigest() for path in files}


@contextmanager
def serve_sources(directory, add_repos=add_corpora):
    """Serve the sources on a fake Hub that this process uses, with `directory / "data"` as `DATA_DIR`."""
    with FakeHub() as hub, pytest.MonkeyPatch.context() as patch:
        add_repos(hub)
        hub.use(patch, directory / "hf")
        patch.setenv("DATA_DIR", str(directory / "data"))
        yield hub
