"""The trainer's output directory: work in progress under `.training`, and finally the Hub model package."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from real_or_clone.records import TRAINING_FILE
from real_or_clone.utils.files import hash_source_code, open_atomic, read_json
from real_or_clone.utils.locks import lock_directory

WORK_DIRECTORY = ".training"


class OutputDirectory:
    """The directory of one run. `inputs` is everything but our code that determines the weights."""

    def __init__(self, directory: Path, inputs: object) -> None:
        self.directory = directory
        self.work_directory = directory / WORK_DIRECTORY
        self.run_id_path = self.work_directory / "run"
        self.run_id = hashlib.sha256(json.dumps([inputs, hash_source_code()]).encode()).hexdigest()[:16]

    @property
    def is_finished(self) -> bool:
        """Whether the directory holds the complete output of this run."""
        return not self.run_id_path.exists() and read_json(self.directory / TRAINING_FILE).get("run") == self.run_id

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock a new directory, or one in which this run was interrupted. A clean exit marks the run as finished.

        Raises:
            FileExistsError: If the directory holds other files or another run.
        """
        self._require_available()
        with lock_directory(self.directory, WORK_DIRECTORY):
            self._require_available()  # Another run may have finished before the lock was acquired.
            with open_atomic(self.run_id_path) as file:
                file.write(self.run_id.encode())
            yield
            self.run_id_path.unlink()
        # Windows and NFS cannot delete features that are still memory-mapped. They are no part of the model.
        shutil.rmtree(self.work_directory, ignore_errors=True)

    def _require_available(self) -> None:
        has_outputs = self.directory.exists() and any(path != self.work_directory for path in self.directory.iterdir())
        if not self.run_id_path.exists():
            if has_outputs:
                raise FileExistsError(f"{self.directory} is not empty; name a new directory")
        elif self.run_id_path.read_text() != self.run_id and (
            has_outputs or any(self.work_directory.glob("state-*")) or (self.work_directory / "utterances").exists()
        ):
            raise FileExistsError(
                f"{self.directory} holds an unfinished run with other data or settings, or of another version"
            )
