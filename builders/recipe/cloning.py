"""The fakes that the recipe generates: Chatterbox clones of FLEURS speakers, or Piper voices for `tiny`.

A seeded plan is written once and executed in shards. A shard is complete when its table exists and every clip
in it is intact. A data directory from the authors' scripts has such tables, but no plan.
"""

import functools
import random
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import pandas as pd
import soundfile
from tqdm.auto import tqdm

from builders.corpora import DEFAULT_CONFIG, get_recipe_directory
from builders.fleurs import Recording, list_recordings
from builders.recipe.engines import (
    CHATTERBOX,
    PIPER,
    Engine,
    RejectedRequestError,
    Worker,
    get_piper_generator,
    get_piper_voice,
)
from builders.recipe.lock_file import Lock
from builders.recipe.sources import RECIPE_COLUMNS, detect_corruption, join_safely
from builders.recipe.voice_notes import get_voice_note_path
from builders.schema import CLONE, REAL
from real_or_clone.tables.csv_files import read_csv, write_csv
from real_or_clone.utils.files import open_atomic
from real_or_clone.utils.locks import lock_each_task

PLAN_PATH = "clones/plan.csv"
PLAN_SEED = 1000
CLIPS_PER_SHARD = 100
REFERENCE_SECONDS = (5, 15)
TEST_CLIP_INTERVAL = 5
SHARD_COLUMNS = ("path", "lang", "split", "ref_path", "text", "seconds_to_generate")

# Half of the clones speak short, urgent requests of the kind that scam voice notes contain.
PEOPLE = {
    "en": ("Mum", "Grandpa", "Auntie", "Love", "Sis", "Uncle", "Nan"),
    "fr": ("Papi", "Tata", "Mon cœur", "Tonton", "Ma grande", "Frérot", "Marraine"),
}
AMOUNTS = {
    "en": ("ninety pounds", "two hundred and fifty", "four hundred dollars", "seven hundred", "three thousand"),
    "fr": ("quatre-vingt-dix euros", "deux cent cinquante", "quatre cents euros", "sept cents", "trois mille"),
}
REQUESTS = {
    "en": (
        "{person}, the car has been towed and they close in an hour. Could you cover {amount} until Friday?",
        "Sorry to call so late, {person}. The vet won't start before I pay {amount}.",
        "{person}, my wages haven't come through, and the power goes off tonight unless I find {amount}.",
        "Listen, {person}, my battery is nearly flat. Put {amount} on the link that I'm sending you.",
        "{person}, somebody took my bag on the train. The hotel is asking for {amount} up front.",
        "I feel awful asking, {person}, but my exam fee is due at noon and I'm short by {amount}.",
        "{person}, customs are holding my parcel. It's {amount}, and you'll have it back tomorrow.",
        "Are you there, {person}? A pipe has burst, and the plumber is standing here waiting for {amount}.",
        "{person}, the bank app has locked me out. Settle this one bill for me, it's only {amount}.",
        "Don't ring back, {person}, I'm in a meeting. The supplier has to have {amount} by five.",
    ),
    "fr": (
        "{person}, la voiture est à la fourrière et ils ferment bientôt. Tu m'avances {amount} ?",
        "Pardon pour l'heure, {person}. Le vétérinaire attend {amount} avant de commencer.",
        "{person}, mon salaire n'est pas tombé, et on me coupe le courant ce soir si je ne trouve pas {amount}.",
        "Écoute, {person}, je n'ai presque plus de batterie. Mets {amount} sur le lien que je te donne.",
        "{person}, on m'a pris mon sac dans le train. L'hôtel réclame {amount} d'avance.",
        "Ça me gêne, {person}, mais mon inscription se termine à midi et il me manque {amount}.",
        "{person}, la douane retient mon colis. C'est {amount}, et je te rembourse demain.",
        "Tu es là, {person} ? Un tuyau a lâché, et le plombier ne repart pas sans {amount}.",
        "{person}, l'appli de la banque ne me reconnaît plus. Règle cette facture pour moi, c'est {amount}.",
        "Ne me rappelle pas, {person}, je suis en réunion. Le fournisseur doit recevoir {amount} avant ce soir.",
    ),
}


class CloneJob(NamedTuple):
    """A row of the plan."""

    path: str
    lang: str
    split: str
    ref_path: str
    text: str
    watermarked_path: str
    """Where to write a watermarked copy of the reference, if this is the first job to use it."""


@dataclass(frozen=True)
class CloneSource:
    """The recipe's Chatterbox clones."""

    name = "clones"
    license = "CC-BY-NC-4.0"
    description = "Chatterbox Multilingual clones of FLEURS speakers, made locally"
    setup_advice = (
        "Either run `real-or-clone setup-cloner` on a machine with a GPU and access to Chatterbox's weights and "
        "build again, or use the config runC-no-clones."
    )

    engine: Engine = CHATTERBOX
    clip_count: int = 1_619
    langs: tuple[str, ...] = ("en", "fr")

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.engine.repo_id}"

    def prepare(self, data_directory: Path, lock: Lock, device: str | None = None) -> bool:
        """Return whether clips remain to be generated. Raise `OSError` if they are required and cannot be."""
        has_clips = any((data_directory / path).exists() for path, _, _ in _read_shard_tables(data_directory))
        if has_external_clones(data_directory):
            if not has_clips:
                raise FileNotFoundError(
                    f"{data_directory} has clones_shard tables but none of their clips. Restore clones/, or move the "
                    f"tables away. {self.setup_advice}"
                )
            return False
        shards = _read_plan(data_directory)
        if not shards and any(data_directory.glob("clones/*/*.wav")):
            # A new plan would reuse these files by name, whichever split they came from.
            raise FileExistsError(
                f"{data_directory} has clones but no clones_shard table that lists them. Restore the tables, or move "
                "clones/ away."
            )
        if shards and all(_is_shard_complete(data_directory, table) for table in shards):
            return False
        try:
            self.engine.prepare(lock)
            self.engine.check_device(device)
        except OSError as error:
            if has_clips and all((data_directory / table).exists() for table in shards):
                return False  # The corrupt clips will be listed in skipped.csv.
            raise type(error)(
                f"this config needs {self.engine.name} clips that are missing and can't be generated: "
                f"{str(error).removesuffix('.')}. {self.setup_advice}"
            ) from error
        return True

    def write_plan(self, data_directory: Path) -> None:
        """Draw the text and reference of every clone, unless `data_directory` already has a plan."""
        if (data_directory / PLAN_PATH).exists():
            return
        rng = random.Random(PLAN_SEED)
        list_candidates = functools.cache(functools.partial(self._list_candidates, data_directory))
        jobs = []
        used_references = set()
        for index in range(self.clip_count):
            round_index, lang_index = divmod(index, len(self.langs))
            lang = self.langs[lang_index]
            split = "test" if (round_index + 1) % TEST_CLIP_INTERVAL == 0 else "train"
            candidates = list_candidates(lang, split)
            text = _generate_urgent_request(lang, rng) if round_index % 2 else rng.choice(candidates).text
            reference = rng.choice(candidates).path
            name = f"{lang}/s{index // CLIPS_PER_SHARD}_{index % CLIPS_PER_SHARD:05d}.wav"
            watermarked_path = "" if reference in used_references else f"watermarked/{name}"
            jobs.append(self._adapt_job(CloneJob(f"clones/{name}", lang, split, reference, text, watermarked_path)))
            used_references.add(reference)
        write_csv(data_directory / PLAN_PATH, CloneJob._fields, jobs)

    def _list_candidates(self, data_directory: Path, lang: str, split: str) -> list[Recording]:
        min_s, max_s = REFERENCE_SECONDS
        candidates = [
            recording
            for recording in list_recordings(data_directory, lang, split)
            if min_s <= recording.seconds <= max_s and _is_readable(data_directory / recording.path)
        ]
        if not candidates:
            raise ValueError(f"FLEURS has no {lang} {split} clip of {min_s}-{max_s} s to clone in {data_directory}")
        return candidates

    def _adapt_job(self, job: CloneJob) -> CloneJob:
        return job

    def _get_voice(self, data_directory: Path, job: CloneJob) -> str:
        return str(data_directory / job.ref_path)

    def _get_generator(self, split: str) -> str:
        return "chatterbox-ours"

    def generate_clips(self, data_directory: Path, lock: Lock, device: str | None = None) -> None:
        """Execute the plan, sharing its shards with any other build of `data_directory`."""
        shards = _read_plan(data_directory)
        with ExitStack() as stack:
            get_worker = functools.cache(lambda: stack.enter_context(self.engine.start_worker(lock, device)))
            for table in lock_each_task(data_directory, shards):
                if not _is_shard_complete(data_directory, table):
                    self._generate_shard(data_directory, table, shards[table], get_worker())

    def _generate_shard(self, data_directory: Path, table: str, jobs: list[CloneJob], worker: Worker) -> None:
        generated = []
        rejected = []
        for job in tqdm(jobs, desc=table, unit="clip", disable=None):
            try:
                if job.watermarked_path and detect_corruption(data_directory / job.watermarked_path):
                    samples, rate_hz = worker.add_watermark(data_directory / job.ref_path)
                    _write_clip(data_directory, job.watermarked_path, samples, rate_hz)
                if detect_corruption(data_directory / job.path):
                    voice = self._get_voice(data_directory, job)
                    samples, rate_hz = worker.synthesize_speech(job.path, job.text, job.lang, voice)
                    _write_clip(data_directory, job.path, samples, rate_hz)
                # `seconds_to_generate` stays empty, so that builds are reproducible.
                generated.append((job.path, job.lang, job.split, job.ref_path, job.text, ""))
            except RejectedRequestError as error:
                rejected.append((job.path, str(error)))
        if not generated:
            raise ChildProcessError(f"{self.engine.name} rejected a whole shard: {rejected[0][1]}")
        write_csv(data_directory / "clones" / f"refused_{table}", ("path", "reason"), rejected)
        write_csv(data_directory / table, SHARD_COLUMNS, generated)

    def read_rejections(self, data_directory: Path) -> list[list[str]]:
        """Return the path and reason of each clip that the engine rejected."""
        tables = sorted(data_directory.glob("clones/refused_*.csv"))
        return [row for table in tables for row in read_csv(table, ("path", "reason"))]

    def read_rows(self, data_directory: Path) -> pd.DataFrame:
        rows = [
            (path, CLONE, self._get_generator(split), lang, split, "")
            for path, lang, split in _read_shard_tables(data_directory)
        ]
        return pd.DataFrame(rows, columns=RECIPE_COLUMNS)


@dataclass(frozen=True)
class PiperSource(CloneSource):
    """The fakes of `tiny`, in one stock Piper voice for each split."""

    name = "piper"
    license = "CC-BY-4.0"
    description = "FLEURS sentences and urgent requests in two Piper voices, made locally"
    setup_advice = "The first build of tiny needs the Hub and a package index."

    engine: Engine = PIPER
    clip_count: int = 15
    langs: tuple[str, ...] = ("en",)

    def _list_candidates(self, data_directory: Path, lang: str, split: str) -> list[Recording]:
        return list_recordings(data_directory, lang, "dev" if split == "train" else split)

    def _adapt_job(self, job: CloneJob) -> CloneJob:
        return job._replace(ref_path="", watermarked_path="")

    def _get_voice(self, data_directory: Path, job: CloneJob) -> str:
        return get_piper_voice(job.split)

    def _get_generator(self, split: str) -> str:
        return get_piper_generator(split)


def has_external_clones(data_directory: Path) -> bool:
    """Return whether the clones came from the authors' scripts and not from our plan."""
    return not (data_directory / PLAN_PATH).exists() and any(data_directory.glob("clones_shard*.csv"))


def build_watermarked_rows(data_directory: Path) -> pd.DataFrame:
    """Return the real FLEURS clips with Chatterbox's watermark, each with the path of its `original`."""
    jobs = [job for jobs in _read_plan(data_directory).values() for job in jobs if job.watermarked_path]
    rows = [
        (job.watermarked_path, REAL, "real", job.lang, job.split, "", job.ref_path)
        for job in jobs
        if (data_directory / job.watermarked_path).exists()
    ]
    return pd.DataFrame(rows, columns=[*RECIPE_COLUMNS, "original"])


def load_watermarked_pairs() -> pd.DataFrame:
    """Return the absolute `path` and `original` of each watermarked copy in the default config's directory."""
    data_directory = get_recipe_directory(DEFAULT_CONFIG)
    return build_watermarked_rows(data_directory)[["path", "original"]].map(lambda path: str(data_directory / path))


def _generate_urgent_request(lang: str, rng: random.Random) -> str:
    """Return a request template in `lang`, filled with a random person and amount."""
    return rng.choice(REQUESTS[lang]).format(person=rng.choice(PEOPLE[lang]), amount=rng.choice(AMOUNTS[lang]))


def _write_clip(data_directory: Path, clip: str, samples: np.ndarray, rate_hz: int) -> None:
    # A voice note of an earlier clip with this name is stale.
    (data_directory / get_voice_note_path(clip)).unlink(missing_ok=True)
    with open_atomic(data_directory / clip) as file:
        soundfile.write(file, samples, rate_hz, "PCM_16", format="WAV")


def _read_plan(data_directory: Path) -> dict[str, list[CloneJob]]:
    """Return the jobs of each shard, keyed by the name of the table that lists them once they are done."""
    path = data_directory / PLAN_PATH
    shards = defaultdict(list)
    for index, row in enumerate(read_csv(path, CloneJob._fields) if path.exists() else []):
        shards[f"clones_shard{index // CLIPS_PER_SHARD}.csv"].append(CloneJob(*row))
    return shards


def _read_shard_tables(data_directory: Path, pattern: str = "clones_shard*.csv") -> list[tuple[str, str, str]]:
    # The authors' scripts wrote absolute paths, of which only the file name is valid after a move.
    return [
        (join_safely("clones", f"{lang}/{PureWindowsPath(path).name}"), lang, split)
        for table in sorted(data_directory.glob(pattern))
        for path, lang, split in read_csv(table, ("path", "lang", "split"))
    ]


def _is_shard_complete(data_directory: Path, table: str) -> bool:
    clips = (path for path, _, _ in _read_shard_tables(data_directory, table))
    return (data_directory / table).exists() and not any(detect_corruption(data_directory / path) for path in clips)


def _is_readable(path: Path) -> bool:
    try:
        soundfile.info(path)
    except soundfile.LibsndfileError:
        return False
    return not detect_corruption(path)
