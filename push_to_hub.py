"""Publish a checkpoint, the dataset or the web page on the Hugging Face Hub.

    python push_to_hub.py model user/name --model runs/mine
    python push_to_hub.py dataset user/name --config tiny
    python push_to_hub.py space user/name --public

Each is staged in a temporary directory, validated, and then uploaded in one commit or, in a dry run, copied.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from real_or_clone import DEFAULT_MODEL
from real_or_clone.publishing.staging import SPACE_SDK, stage_checkpoint, stage_space
from real_or_clone.publishing.validation import is_allowed_file, validate_upload
from real_or_clone.utils.files import require_empty_directory
from real_or_clone.utils.logging import logger


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    """Run the command.

    Args:
        argv: The command-line arguments. By default those of this process.
        prog: The program name in the help text.

    Raises:
        ValueError: If an argument is invalid, or a file must not be published.
        OSError: If the model is missing, or the Hub cannot be reached or rejects the upload.
    """
    options = parse_arguments(argv, prog)
    validate_repo_id(options.repo_id)
    if "/" not in options.repo_id:
        raise ValueError(f"name the repository with its owner, as in user/{options.repo_id}")
    try:
        print(publish_files(options))
    except httpx2.TransportError as error:
        raise ConnectionError(f"the Hub can't be reached: {error}") from error


def parse_arguments(argv: Sequence[str] | None, prog: str | None) -> argparse.Namespace:
    """Parse the command line of `push model`, `push dataset` or `push space`."""
    parser = argparse.ArgumentParser(prog, description="Publish on the Hugging Face Hub, in one commit.")
    subparsers = parser.add_subparsers(dest="kind", required=True)

    def add_subparser(name: str, description: str) -> argparse.ArgumentParser:
        # No abbreviations, so that --p can't be taken for --public.
        kind = subparsers.add_parser(name, help=description, description=f"Publish {description}.", allow_abbrev=False)
        kind.add_argument("repo_id", metavar="USER/NAME", help="created if it does not exist")
        kind.add_argument("--public", action="store_true", help="let anyone see it (default: private)")
        kind.add_argument("--dry-run", type=Path, metavar="DIRECTORY", help="write the files there instead")
        return kind

    model = add_subparser("model", "a checkpoint, with a card made from its records")
    dataset = add_subparser("dataset", "the dataset's card, rows and lock files, without audio")
    space = add_subparser("space", "the web page, with our code")
    for kind in (model, space):
        kind.add_argument(
            "--model", default=DEFAULT_MODEL, help="a checkpoint directory or Hub id (default: the built-in detector)"
        )
    model.add_argument(
        "--evaluation",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="an evaluation.json of this checkpoint, or its directory, for the card; may be repeated",
    )
    dataset.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="NAME",
        help="may be repeated (default: those already built, or else tiny)",
    )
    return parser.parse_args(argv)


def publish_files(options: argparse.Namespace) -> str:
    """Stage, validate and upload the files, and return a summary line."""
    dry_run_directory = options.dry_run
    repo = Destination(options.kind, options.repo_id, options.public)
    # The destination is checked first, since staging can take minutes.
    if dry_run_directory is None:
        repo.check_visibility()
    else:
        require_empty_directory(dry_run_directory)
    with TemporaryDirectory(prefix="real-or-clone-") as temporary_directory:
        directory = Path(temporary_directory, options.kind)
        directory.mkdir()
        if options.kind == "model":
            stage_checkpoint(directory, options.model, options.repo_id, options.evaluation)
        elif options.kind == "space":
            stage_space(directory, options.model, options.public)
        else:
            from real_or_clone_data import write_hub_directory  # Imports `datasets`, which takes seconds.

            write_hub_directory(directory, options.repo_id, list(dict.fromkeys(options.config)))
        names = validate_upload(directory, options.kind)
        size = f"{len(names)} files, {sum((directory / name).stat().st_size for name in names) / 1e6:.1f} MB"
        if dry_run_directory is not None:
            shutil.copytree(directory, dry_run_directory, dirs_exist_ok=True)
            return f"Wrote {size}, to {dry_run_directory}. Nothing was uploaded."
        url = repo.commit_files(directory, names)
    return f"Published {size}, {'publicly' if options.public else 'privately'}: {url}"


class Destination:
    """The Hub repository that a push writes to."""

    def __init__(self, kind: str, repo_id: str, public: bool) -> None:
        self.kind = kind
        self.repo_id = repo_id
        self.public = public
        self._api = HfApi()

    def check_visibility(self) -> bool:
        """Return whether the repository exists. Raise `ValueError` if its visibility is not the requested one."""
        if not get_token():
            raise PermissionError("publishing needs a write token: run `hf auth login`, or set HF_TOKEN")
        try:
            private = self._api.repo_info(self.repo_id, repo_type=self.kind).private
        except RepositoryNotFoundError:
            return False
        if private and self.public:
            raise ValueError(
                f"{self.repo_id} is private. Drop --public, or make it public in its settings on the Hub, "
                "which also shows its history"
            )
        if not private and not self.public:
            raise ValueError(f"{self.repo_id} is public. Add --public to publish to it")
        return True

    def commit_files(self, directory: Path, names: list[str]) -> str:
        """Upload `names`, delete the stale files of earlier pushes, and return the commit's URL."""
        if not self.check_visibility():
            self._create_repo()
        parent = self._api.repo_info(self.repo_id, repo_type=self.kind).sha
        remote_names = self._api.list_repo_files(self.repo_id, repo_type=self.kind, revision=parent)
        stale = [name for name in remote_names if is_allowed_file(name, self.kind) and name not in names]
        additions = [CommitOperationAdd(name, directory / name) for name in names]
        try:
            commit = self._api.create_commit(
                self.repo_id,
                [*additions, *map(CommitOperationDelete, stale)],
                commit_message=f"Publish the {self.kind} with real-or-clone",
                repo_type=self.kind,
                parent_commit=parent,
            )
        except RuntimeError as error:  # how the library reports a failed upload of a large file
            raise OSError(f"{error} Nothing was committed; run it again.") from error
        if stale:
            logger.info(f"Removed, as left from an earlier push: {', '.join(stale)}")
        return commit.commit_url

    def _create_repo(self) -> None:
        sdk = SPACE_SDK if self.kind == "space" else None
        try:
            self._api.create_repo(self.repo_id, repo_type=self.kind, private=not self.public, space_sdk=sdk)
        except HfHubHTTPError as error:
            if sdk and error.response.status_code == HTTPStatus.PAYMENT_REQUIRED:
                raise PermissionError(
                    f"the Hub did not make {self.repo_id}: a Space that runs a server needs a paid plan (PRO for a "
                    "person, Team or Enterprise for an organization). Without one, run `real-or-clone serve`, or "
                    "write the Space with --dry-run and run its Dockerfile on another host"
                ) from error
            raise


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
