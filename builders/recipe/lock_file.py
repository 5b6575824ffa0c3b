"""The lock file, which pins the Hub revisions and sampled files of a build and records its library versions."""

import json
import re
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Self

from real_or_clone.records import FORMAT_VERSION
from real_or_clone.utils.files import write_if_changed

LOCK_NAME = "recipe.lock.json"
# The distributions that compute the samples of a voice note.
AUDIO_LIBRARIES = ("av", "numpy", "soxr")


def get_library_versions() -> dict[str, str]:
    """Return the installed version of each of `AUDIO_LIBRARIES`."""
    return {name: metadata.version(name) for name in AUDIO_LIBRARIES}


@dataclass
class Lock:
    """The content of `recipe.lock.json`.

    Attributes:
        revisions: The commit of each Hub repository.
        files: The sampled files of each repository, in order.
        libraries: The versions of `AUDIO_LIBRARIES` in the first build. Empty in files of 0.2.0 and earlier.
    """

    revisions: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=get_library_versions)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a lock file, raising `ValueError` if it is malformed."""
        try:
            content = json.loads(path.read_bytes())
            lock = cls(content["revisions"], content["files"], content.get("libraries", {}))
            is_valid = (
                content["format_version"] == FORMAT_VERSION
                and all(re.fullmatch("[0-9a-f]{40}", commit) for commit in lock.revisions.values())
                and all(isinstance(name, str) for names in lock.files.values() for name in names)
                and all(isinstance(version, str) for version in lock.libraries.values())
            )
        except ValueError, LookupError, TypeError, AttributeError:
            is_valid = False
        if not is_valid:
            raise ValueError(f"{path} is not a lock file of format_version {FORMAT_VERSION}")
        return lock

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Return the lock of `directory`, or an empty one."""
        return cls.read(directory / LOCK_NAME) if (directory / LOCK_NAME).exists() else cls()

    def save(self, directory: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        if not self.libraries:
            del content["libraries"]
        write_if_changed(directory / LOCK_NAME, f"{json.dumps(content, indent=1, sort_keys=True)}\n".encode())

    def find_conflicts(self, other: Self) -> list[str]:
        """Return the repositories that the two locks pin differently."""
        conflicts = {repo for repo, commit in self.revisions.items() if other.revisions.get(repo, commit) != commit}
        conflicts |= {repo for repo, names in self.files.items() if other.files.get(repo, names) != names}
        return sorted(conflicts)

    def describe_library_changes(self) -> str:
        """Explain why voice notes made now may differ from those of the first build; "" if no version changed."""
        installed = get_library_versions()
        if self.libraries:
            changes = [
                f"{name} {version} (now {installed[name]})"
                for name, version in self.libraries.items()
                if installed.get(name, version) != version
            ]
        else:
            changes = [f"version 0.2.0 or earlier, on av 18 (now {installed['av']})"]
        if not changes:
            return ""
        return (
            f"{LOCK_NAME} was written with {', '.join(changes)}. The clips, splits, conditions and durations are the "
            "same, but the voice notes that are made now need not be byte-identical to that build's."
        )
