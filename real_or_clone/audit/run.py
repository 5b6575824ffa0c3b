"""`audit`: from datasets, and optionally models, to a directory of findings."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from audio_airealnet import Waveform
from builders.paths import resolve_paths
from real_or_clone.audit.dataset import audit_dataset
from real_or_clone.audit.findings import add_findings
from real_or_clone.audit.model import AUDITED_CONDITIONS, DEFAULT_SAMPLE_SIZE, audit_model, sample_rows
from real_or_clone.audit.record import AuditRecord, Measurements
from real_or_clone.audit.tables import build_detail_tables, build_summary_tables
from real_or_clone.augmentation.conditions import ALL_CONDITIONS, select_conditions
from real_or_clone.clips import ALL_SPLITS, load_clips
from real_or_clone.external.fake_label import LabelPrompt
from real_or_clone.models import ModelOptions, PrecisionName, load_models
from real_or_clone.records import AUDIT_FILE, FORMAT_VERSION
from real_or_clone.reporting.directories import build_run_directory
from real_or_clone.reporting.evaluation_tables import format_data_summary
from real_or_clone.reporting.pages import write_page
from real_or_clone.tables.reading import read_table
from real_or_clone.utils.files import write_json
from real_or_clone.utils.locks import lock_directory

WORK_DIRECTORY = ".audit"
REPORT_FILE = "audit.html"


def audit(
    data: str | Path | Sequence[str | Path],
    models: Sequence[str | Path | Callable[[Waveform], float]] = (),
    output: str | Path | None = None,
    *,
    cues: Sequence[str] = (),
    models_only: bool = False,
    split: str | None = None,
    sample_size: int = DEFAULT_SAMPLE_SIZE,
    watermarked: str | Path | None = None,
    sounds: Path | None = None,
    precision: PrecisionName = "auto",
    device: str | None = None,
    fake_labels: Sequence[str] = (),
    trust_remote_code: bool = False,
    ask_label: LabelPrompt | None = None,
) -> tuple[AuditRecord, Path]:
    """Look for leakage and shortcuts in datasets, and for irrelevant changes that move a model's scores.

    Args:
        data: The datasets, as for `evaluate`. The dataset audit covers all of their splits.
        models: The models to audit as well, as for `evaluate`.
        output: The output directory. The default is named for the run, under `audits/`.
        cues: Manifest columns to test as cues, beside the standard ones.
        models_only: Whether to skip the dataset audit.
        split: The split from which the models' sample is drawn.
        sample_size: The number of clips that each model scores.
        watermarked: A table of watermarked copies (`path`) of real clips (`original`). The default is the pairs that
            a dataset build left in the data directory.
        sounds: A manifest or directory of recorded backgrounds.
        precision: `fp32` turns the fast path off.
        device: Where the models run. The default is a GPU if one works.
        fake_labels: For external models, the labels that mean fake, each as `LABEL` or `MODEL=LABEL`.
        trust_remote_code: Whether external models may run their own code or load pickles.
        ask_label: Called to choose the fake label of a model whose label names are ambiguous.

    Returns:
        The content of `audit.json`, and the output directory.

    Raises:
        ValueError: If the data, a model or an option is invalid.
        FileExistsError: If `output` has files of the same names that `audit` did not write, or is in use.
    """
    for option, value in {"--models-only": models_only, "--watermarked": watermarked, "--sounds": sounds}.items():
        if value and not models:
            raise ValueError(f"{option} needs a model; the default detector is --model default")
    data = [data] if isinstance(data, str | Path) else data
    clips, is_selected = load_clips(data, split)
    clips = clips.assign_ids()
    sample = sample_rows(clips.rows[is_selected], sample_size)
    conditions = []
    detectors = []
    pairs = pd.DataFrame()
    if models:
        real_paths = clips.select(is_selected).list_real_files()
        conditions = select_conditions([ALL_CONDITIONS], sounds, real_paths, AUDITED_CONDITIONS)
        pairs = _load_watermarked_pairs(watermarked).sample(frac=1, random_state=0).head(sample_size // 2)
        detectors = load_models(models, ModelOptions(precision, device, fake_labels, trust_remote_code, ask_label))
    tags = [split or "", "+".join(detector.name for detector in detectors), "models-only" if models_only else ""]
    directory = Path(output or build_run_directory("audits", data, tags, [*data, *models]))

    with lock_directory(directory, WORK_DIRECTORY, (AUDIT_FILE, REPORT_FILE)):
        measurements: Measurements = {
            "format_version": FORMAT_VERSION,
            "data": clips.describe() | {"split": ALL_SPLITS},
            "dataset": None if models_only else audit_dataset(clips, cues),
            "models": [audit_model(detector, sample, pairs, conditions) for detector in detectors],
        }
        record = add_findings(measurements)
        write_json(directory / AUDIT_FILE, record)
        write_page(
            directory / REPORT_FILE,
            __package__,
            record=record,
            data_summary=format_data_summary(record["data"]),
            tables=build_summary_tables(record),
            details=build_detail_tables(record),
        )
    return record, directory


def _load_watermarked_pairs(table_path: str | Path | None) -> pd.DataFrame:
    if table_path is None:
        from builders.recipe.cloning import load_watermarked_pairs

        return load_watermarked_pairs()
    columns = read_table(table_path, ["path", "original"]).columns
    directory = Path(table_path).absolute().parent
    return pd.DataFrame({name: resolve_paths(columns[name].to_pylist(), directory)[0] for name in ("path", "original")})
