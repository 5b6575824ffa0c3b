"""The dataset configs: corpora that are read in place, recipes that are built, and their directories."""

import json
import os
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from builders.schema import SPLITS
from real_or_clone.records import FORMAT_VERSION
from real_or_clone.utils.files import get_data_directory, write_if_changed
from real_or_clone.utils.locks import lock_task
from real_or_clone.utils.logging import logger

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Corpus:
    """A corpus that the user downloads. Its name is a `load_dataset` config and a data argument."""

    name: str
    description: str
    license: str
    url: str
    splits: tuple[str, ...]
    reader: str
    """`module:function`, imported on first use."""
    directory_patterns: tuple[str, ...] = ()
    """Patterns for its directory in `$DATA_DIR`, besides its name, in any letter case."""
    loose_patterns: tuple[str, ...] = ()
    """Patterns for the entries that its archives create when extracted directly into `$DATA_DIR`."""
    verifier: str = ""
    """`module:function` that checks its checksums, if any are published."""

    def locate(self, directory: str | Path | None = None) -> Path:
        """Return `directory` as an absolute path, or else the registered directory, or else that in `$DATA_DIR`."""
        directory = directory or _get_registered_directory(self.name)
        if directory is not None:
            return Path(directory).expanduser().absolute()
        entries = sorted(get_data_directory().glob("*"))
        for pattern in (self.name, *self.directory_patterns):
            for entry in entries:
                if Path(entry.name.lower()).match(pattern) and entry.is_dir() and any(entry.iterdir()):
                    return entry
        if any(entry.match(pattern) for entry in entries for pattern in self.loose_patterns):
            return get_data_directory()
        advice = f"Unpack the download ({self.url})" if self.url else "Put your data"
        raise FileNotFoundError(
            f"{self.name} is not in {get_data_directory() / self.name}. {advice} there, "
            f"or name its directory: real-or-clone build {self.name} --from DIRECTORY"
        )

    def read(self, folder: str | Path | None = None) -> pd.DataFrame:
        """Read the corpus.

        Args:
            folder: Its directory. By default the one that `build --from` registered, or else that in `$DATA_DIR`.

        Returns:
            One row per clip. `attrs["notes"]` says what is missing or left out.

        Raises:
            FileNotFoundError: If the corpus, its protocol or its audio is missing.
            ValueError: If a protocol file is malformed.
        """
        rows = pkgutil.resolve_name(self.reader)(self.locate(folder))
        rows.attrs.setdefault("notes", [])
        return rows

    def verify(self, directory: str | Path | None = None) -> Iterator[str]:
        """Check the download against its published checksums.

        Args:
            directory: As for `read`.

        Returns:
            An iterator of one status line for each file.

        Raises:
            ValueError: If the corpus has no checksums or, at the end of the iteration, if any differs.
        """
        if not self.verifier:
            raise ValueError(f"there are no checksums for {self.name}")
        return pkgutil.resolve_name(self.verifier)(self.locate(directory))


_HABLA_DIRECTORIES = ("habla", "latin_america_spanish*", "finaldataset_16khz")

CORPORA = {
    corpus.name: corpus
    for corpus in (
        Corpus(
            "asvspoof5",
            "ASVspoof 5: crowdsourced English speech, 32 attacks and 11 codecs",
            "ODC-By-1.0",
            "https://zenodo.org/records/14498691",
            SPLITS,
            "builders.asvspoof5:read",
            directory_patterns=("asvspoof[-_ ]5",),
            loose_patterns=("ASVspoof5[._]*", "flac_[TDE]*"),
            verifier="builders.asvspoof5:verify",
        ),
        Corpus(
            "asvspoof2019-la",
            "ASVspoof 2019 logical access: clean English speech and 19 attacks",
            "ODC-By-1.0",
            "https://datashare.ed.ac.uk/handle/10283/3336",
            SPLITS,
            "builders.asvspoof2019:read",
            directory_patterns=("asvspoof2019_la", "asvspoof2019", "la"),
            loose_patterns=("ASVspoof2019_LA_*",),
        ),
        Corpus(
            "asvspoof2021-la",
            "ASVspoof 2021 logical access: the 2019 attacks sent through telephone networks",
            "ODC-By-1.0",
            "https://zenodo.org/records/4837263",
            ("validation", "test"),
            "builders.asvspoof2021:read_la",
            directory_patterns=("asvspoof2021_la", "asvspoof2021"),
            loose_patterns=("ASVspoof2021_LA_*",),
        ),
        Corpus(
            "asvspoof2021-df",
            "ASVspoof 2021 deepfake: over 100 attacks, compressed with media codecs",
            "ODbL-1.0",
            "https://zenodo.org/records/4835108",
            ("validation", "test"),
            "builders.asvspoof2021:read_df",
            directory_patterns=("asvspoof2021_df", "asvspoof2021"),
            loose_patterns=("ASVspoof2021_DF_*",),
        ),
        Corpus(
            "in-the-wild",
            "In-the-Wild: real and faked speech of 54 public figures, found online",
            "CC-BY-SA-4.0",
            "https://huggingface.co/datasets/mueller91/In-The-Wild",
            ("test",),
            "builders.in_the_wild:read",
            directory_patterns=("itw", "in_the_wild", "release_in_the_wild"),
        ),
        Corpus(
            "mlaad",
            "MLAAD: speech from over 100 text-to-speech systems in over 40 languages",
            "CC-BY-NC-4.0",
            "https://huggingface.co/datasets/mueller91/MLAAD",
            ("test",),
            "builders.mlaad:read",
            directory_patterns=("mlaad-tiny",),
        ),
        Corpus(
            "habla",
            "HABLA: Spanish in five Latin American accents, real and from six systems",
            "per source",
            "https://zenodo.org/records/7370805",
            ("test",),
            "builders.habla:read",
            directory_patterns=_HABLA_DIRECTORIES,
        ),
        Corpus(
            "habla-split",
            "HABLA for training, split so that no speaker is in two splits",
            "per source",
            "https://zenodo.org/records/7370805",
            SPLITS,
            "builders.habla:read_split",
            directory_patterns=_HABLA_DIRECTORIES,
        ),
        Corpus(
            "x-voice",
            "X-Voice test set: human speech in 30 languages, and any clips generated for it",
            "per source",
            "https://huggingface.co/datasets/XRXRX/X-Voice-Testset",
            ("test",),
            "builders.x_voice:read",
            directory_patterns=("x[-_]voice*", "zero_shot"),
        ),
        Corpus(
            "custom",
            "Your own manifest, or a directory with real/ and clone/",
            "",
            "",
            SPLITS,
            "builders.manifest:read_user_data",
        ),
    )
}


CARD_PATH = Path(__file__).parents[1] / "real_or_clone_data" / "README.md"
REGISTRY_FILE_NAME = "folders.json"
DEFAULT_CONFIG = "runC"
# Real clips with Chatterbox's watermark, which the clone step makes beside the published runs.
WATERMARKED = "watermarked"


@dataclass(frozen=True)
class Recipe:
    """A config that is built from sources, and the names of the sources that it trains on."""

    description: str
    training_sources: tuple[str, ...]


RECIPES = {
    "runA": Recipe("The published run A: trains on FLEURS and MLAAD", ("fleurs", "mlaad")),
    "runB": Recipe("The published run B: run A and Chatterbox clones", ("fleurs", "mlaad", "clones")),
    "runC": Recipe("The published run C: all five sources", ("fleurs", "mlaad", "itw", "clones", "voxpopuli")),
    "runC-no-clones": Recipe(
        "Run C without the Chatterbox clones, so without a GPU", ("fleurs", "mlaad", "itw", "voxpopuli")
    ),
    "tiny": Recipe(
        "A few English FLEURS and VoxPopuli clips and Piper fakes, to try things out", ("fleurs", "piper", "voxpopuli")
    ),
    WATERMARKED: Recipe("Real FLEURS clips that carry Chatterbox's watermark", (WATERMARKED,)),
}
CONFIG_NAMES = (*RECIPES, *CORPORA)


def validate_config_name(config: str) -> None:
    """Raise ValueError unless `config` is in `CONFIG_NAMES`."""
    if config not in CONFIG_NAMES:
        raise ValueError(f"there is no config {config!r}; choose from {', '.join(CONFIG_NAMES)}")


def _read_registry() -> dict[str, str]:
    path = get_data_directory() / REGISTRY_FILE_NAME
    return json.loads(path.read_bytes())["folders"] if path.exists() else {}


def _get_registry_key(config: str) -> str:
    """The published runs share one directory."""
    return DEFAULT_CONFIG if config in RECIPES and config != "tiny" else config


def _get_registered_directory(config: str) -> Path | None:
    """Return the directory that `--from` registered for `config`, or None."""
    directory = _read_registry().get(_get_registry_key(config))
    return Path(directory) if directory else None


def register_directory(config: str, directory: Path) -> None:
    """Record a config's directory, since `load_dataset` cannot pass one."""
    with lock_task(get_data_directory(), "folders"):
        registry = _read_registry() | {_get_registry_key(config): str(directory.expanduser().absolute())}
        content = json.dumps({"format_version": FORMAT_VERSION, "folders": registry}, indent=1)
        write_if_changed(get_data_directory() / REGISTRY_FILE_NAME, content.encode())


def get_recipe_directory(config: str, directory: Path | None = None) -> Path:
    """Return the directory in which a recipe config is built."""
    directory = directory or _get_registered_directory(config)
    if directory is None:
        return get_data_directory() / "tiny" if config == "tiny" else get_data_directory()
    if not directory.expanduser().is_dir():
        raise FileNotFoundError(
            f"there is no directory {directory}; name another: real-or-clone build {config} --from DIRECTORY"
        )
    return directory.expanduser().absolute()


def install_dataset_card() -> bool:
    """Copy the card into the working directory, where `load_dataset("real_or_clone_data")` looks for it.

    Returns whether it is there. A different file at that path is not overwritten.
    """
    local_path = Path(CARD_PATH.parent.name, CARD_PATH.name)
    if not local_path.exists() and os.access(".", os.W_OK):
        with lock_task(get_data_directory(), "card"):
            write_if_changed(local_path, CARD_PATH.read_bytes())
    if local_path.exists() and local_path.read_bytes() == CARD_PATH.read_bytes():
        return True
    logger.warning(
        f"For load_dataset, copy {CARD_PATH} to {local_path}, which this build could not or would not write."
    )
    return False
