"""`check_files`: lists the inputs, scores them, and writes the results table and the case reports."""

import hashlib
import heapq
import itertools
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from airealnet.inference import map_with_prefetch
from airealnet.references import References, list_reference_sources
from audio_airealnet import AudioError
from audio_airealnet.limits import require_size
from audio_airealnet.raw_formats import get_headerless_suffix
from audio_airealnet.reading import get_file_name, translate_os_errors
from real_or_clone import models
from real_or_clone.batch import ResultCache, Shards, map_cached
from real_or_clone.inbox.listing import Entry, Inbox
from real_or_clone.inbox.results_file import ResultsFile, Row
from real_or_clone.reporting.directories import slugify
from real_or_clone.reporting.words import compute_suspicion_rank
from real_or_clone.utils.files import write_if_changed

MAX_SUSPECT_ROWS = 10

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

FILE_NAME_HASH_DIGITS = 12
TIMESTAMP_PATTERN = re.compile(rb"\d{4}-\d\d-\d\d \d\d:\d\d UTC")


class ReportTargetError(ValueError):
    """One `.html` file was requested for several recordings."""


@dataclass
class CheckSummary:
    """The counts of a run, and the recordings to look at first.

    Attributes:
        counts: The number of rows with each verdict, and under `error` the number without one.
        most_suspect: Up to ten `clone` and `uncertain` rows, the most suspect first.
        incomplete_count: The number of rows with `warnings`.
        voice_groups: The paths in each `voice_group`.
        not_audio: The paths of the files that were skipped because they hold no audio.
        hidden: The paths of the hidden files and directories, which were not examined.
        kept_row_count: The number of rows of earlier runs that remain in the results table.
    """

    counts: Counter[str] = field(default_factory=Counter)
    most_suspect: list[Row] = field(default_factory=list)
    incomplete_count: int = 0
    voice_groups: dict[int, list[str]] = field(default_factory=dict)
    not_audio: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    kept_row_count: int = 0

    def add_row(self, row: Row) -> None:
        """Count a row, which has a `path` and a result or an `error`."""
        self.counts[row.get("verdict", "error")] += 1
        self.incomplete_count += bool(row.get("warnings"))
        if row.get("verdict") in ("clone", "uncertain"):
            self.most_suspect = heapq.nlargest(MAX_SUSPECT_ROWS, [*self.most_suspect, row], key=compute_suspicion_rank)
        if row.get("voice_group") is not None:
            self.voice_groups.setdefault(row["voice_group"], []).append(row["path"])


def check_files(
    inputs: Paths,
    *,
    output: str | Path | None = None,
    report: str | Path | None = None,
    model: str | Path | None = None,
    aggregate: str | None = None,
    threshold: float | None = None,
    prior: float | None = None,
    references: Paths = (),
    verifier: str | None = None,
    group_voices: bool = False,
    on_row: Callable[[Row], object] | None = None,
    **model_options: Any,
) -> CheckSummary:
    """Check many recordings, as `real-or-clone check` does.

    Args:
        inputs: Files, directories, archives and URLs.
        output: A `.csv` or `.jsonl` results table. A rerun scores only the content that it has not scored before.
        report: An `.html` file for the case report of one recording, or a directory for a report per recording.
        model: The detector, as for `open_model`.
        aggregate: How chunk scores are combined: `mean`, `max` or `fusion`. The default is the model's.
        threshold: One threshold on `p_clone`, instead of the model's two.
        prior: The expected fraction of clones, for `p_clone_given_prior`.
        references: Recordings of one known person, or directories of them, for `reference_match`.
        verifier: An `AutoModelForAudioXVector` model that compares voices with `references`, instead of the detector.
        group_voices: Whether to give recordings of one voice the same `voice_group`. Rows then arrive at the end.
        on_row: Called with each row, in input order: its `path`, and the result's fields or an `error`.
        **model_options: The other arguments of `open_model`, such as `precision` and `device`.

    Returns:
        The counts of the run. Under `accelerate launch`, only the main process gets rows and counts.

    Raises:
        ValueError: If an argument is invalid. An unreadable input raises nothing; its row has an `error`.
        FileExistsError: If `output` or `report` would overwrite another file, or another run is writing `output`.
    """
    # Arguments are validated before the model is loaded, which is slow.
    table = ResultsFile(Path(output)) if output else None
    with ExitStack() as resources:
        output_paths = [table.path, table.cache_directory] if table else []
        inbox = resources.enter_context(Inbox.from_paths(_list_paths(inputs), ignore=output_paths))
        if report and _is_single_report(Path(report)) and (count := len(inbox.entries)) > 1:
            raise ReportTargetError(f"a report covers one recording: for {count:,}, give --report a directory")
        shards = Shards()
        model_options["device"] = shards.select_device(model_options.get("device"))
        if shards.count > 1:
            model_options["ask_label"] = None
        detector = models.open_model(model, **model_options)
        if group_voices:
            detector.group_voices([])  # A model without a voice projection raises now, not after scoring.
        reference_paths = _list_paths(references)
        reference_voice = load_reference_voice(detector, reference_paths, verifier, model_options)
        reference_names = [name for name, _ in list_reference_sources(reference_paths)] if reference_paths else []
        decision_options = {"aggregate": aggregate, "threshold": threshold, "prior": prior}
        references_fingerprint = reference_voice and reference_voice.fingerprint
        settings = {"detector": detector.fingerprint, **decision_options, "references": references_fingerprint}
        shards.require_same([zlib.crc32(json.dumps([entry.path for entry in inbox.entries]).encode()), settings])

        # Voice embeddings are biometric data, so a run that needs them caches nothing.
        cache = ResultCache(table.cache_directory, settings) if table and not group_voices else None
        check_options = {**decision_options, "references": reference_voice, "return_voice": group_voices}
        rows: Iterable[Row] = shards.map(
            lambda entries: _check_entries(detector, inbox, entries, check_options, cache, bool(output or report)),
            inbox.entries,
            "checking" if table or group_voices else None,
        )
        summary = CheckSummary()
        if not shards.is_main:
            list(rows)
            shards.close()
            return summary

        locations = [entry.resolve_location() for entry in inbox.entries]
        if group_voices:
            rows = _assign_voice_groups(detector, rows, locations, table)
        if table:
            rows = resources.enter_context(closing(table.record(zip(locations, rows, strict=True), settings)))
        for row in rows:
            summary.add_row(row)
            if on_row:
                on_row(row)
            if report and "error" not in row:
                _write_case_report(Path(report), row, detector, aggregate, threshold, reference_names)
        shards.close()
    summary.not_audio = inbox.not_audio
    summary.hidden = inbox.hidden
    summary.kept_row_count = table.kept_row_count if table else 0
    return summary


def load_reference_voice(
    detector: models.Detector, references: Sequence[str], verifier: str | None, model_options: Mapping[str, Any]
) -> References | None:
    """Prepare the `references` argument of `detector.check`, or return None if there are no references.

    Raises:
        ValueError: If `verifier` is given without `references`, or a reference can't be read.
    """
    if not references:
        if verifier:
            raise ValueError("--verifier needs --reference")
        return None
    if not verifier:
        return detector.load_references(references)
    from real_or_clone.external.network import Verifier

    options = {key: model_options[key] for key in ("device", "trust_remote_code") if key in model_options}
    return detector.load_references(references, verifier=Verifier(verifier, **options))


@dataclass
class _OpenedEntry:
    path: str
    file: IO[bytes] | None = None
    error: str | None = None
    sha256: str | None = None
    resources: ExitStack = field(default_factory=ExitStack)

    def get_cache_key(self) -> str | None:
        """Return a key that is equal for equal results. The suffix of a headerless file selects its decoder."""
        return self.sha256 and self.sha256 + get_headerless_suffix(getattr(self.file, "name", ""))


def _list_paths(paths: Paths) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _check_entries(
    detector: models.Detector,
    inbox: Inbox,
    entries: Sequence[Entry],
    check_options: Mapping[str, Any],
    cache: ResultCache | None,
    with_hashes: bool,
) -> Iterator[Row]:
    """Yield the row of each entry, lazily and in order."""

    def compute_outcomes(opened_entries: Iterator[_OpenedEntry]) -> Iterator[Row]:
        pending, read_ahead = itertools.tee(opened_entries)
        results = detector.check_many((opened.file for opened in read_ahead if not opened.error), **check_options)
        for opened in pending:
            result = AudioError(opened.error) if opened.error else next(results)
            opened.resources.close()
            yield {"error": str(result)} if isinstance(result, AudioError) else result.to_dict()

    for opened, outcome in map_cached(
        compute_outcomes,
        map_with_prefetch(lambda entry: _open_entry(inbox, entry, with_hashes), entries),
        _OpenedEntry.get_cache_key,
        cache,
        is_cacheable=lambda outcome: "error" not in outcome,
        on_hit=lambda opened: opened.resources.close(),
    ):
        yield {"path": opened.path, **({"sha256": opened.sha256} if opened.sha256 else {}), **outcome}


def _open_entry(inbox: Inbox, entry: Entry, with_hash: bool) -> _OpenedEntry:
    """The hash and the score come from one open file, so that they can't describe two versions of it."""
    opened = _OpenedEntry(entry.path)
    try:
        if with_hash and not entry.archive and Path(entry.path).is_fifo():
            raise AudioError("a pipe can't be hashed: save it to a file first")
        file = opened.resources.enter_context(inbox.open(entry))
        opened.file = file
        if with_hash:
            with translate_os_errors():
                require_size(file.seek(0, os.SEEK_END))
                file.seek(0)
                opened.sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except AudioError as error:
        opened.error = str(error)
    return opened


def _assign_voice_groups(
    detector: models.Detector, rows: Iterable[Row], locations: Sequence[str], table: ResultsFile | None
) -> Iterator[Row]:
    """Replace each row's `voice` embedding with a `voice_group` that no row kept in `table` has."""
    rows = list(rows)
    groups = detector.group_voices([row.pop("voice", None) for row in rows])
    scored_locations = [location for location, row in zip(locations, rows, strict=True) if "error" not in row]
    first_group = table.find_free_voice_group(scored_locations) if table else 0
    for row, group in zip(rows, groups, strict=True):
        yield row if "error" in row else row | {"voice_group": None if group is None else first_group + group}


def _write_case_report(
    target: Path,
    row: Row,
    detector: models.Detector,
    aggregate: str | None,
    threshold: float | None,
    reference_names: Sequence[str],
) -> None:
    """Write the report of one row to `target`, which is an `.html` file or a directory.

    Raises:
        FileExistsError: If the file exists and is not this detector's report on this recording.
    """
    from real_or_clone.reporting.case_report import render_case_report  # A run without reports does not need it.

    name = get_file_name(row["path"])
    sha256 = row["sha256"]
    path = target if _is_single_report(target) else target / f"{slugify(name)}-{sha256[:FILE_NAME_HASH_DIGITS]}.html"
    existing_report = path.read_bytes() if path.exists() else None
    if existing_report and not all(key.encode() in existing_report for key in (sha256, detector.fingerprint)):
        raise FileExistsError(f"{path} exists and would be overwritten; choose another --report")
    report = render_case_report(
        row,
        file_name=name,
        sha256=sha256,
        detector=detector,
        aggregate=aggregate,
        threshold=threshold,
        reference_names=reference_names,
    ).encode()
    # A rerun with the same findings keeps the timestamp of the first check.
    if TIMESTAMP_PATTERN.sub(b"", existing_report or b"") != TIMESTAMP_PATTERN.sub(b"", report):
        write_if_changed(path, report)


def _is_single_report(target: Path) -> bool:
    return target.suffix.lower() in (".html", ".htm")
