"""Writes a checkpoint's model card from its records, and removes from those records what must not be published."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from huggingface_hub import EvalResult, ModelCardData

from airealnet.serialization import CARD_NAME, GENERATED_MARKER
from builders.corpora import CONFIG_NAMES, CORPORA
from real_or_clone.cards.licenses import LICENSE_FILE, get_allowed_terms, write_license
from real_or_clone.records import (
    CALIBRATION_FILE,
    CONFIG_FILE,
    EVALUATION_PATTERN,
    TRAINING_FILE,
    EvaluationRecord,
    read_record,
)
from real_or_clone.reporting.directories import slugify
from real_or_clone.reporting.evaluation_tables import (
    HEADINGS,
    build_breakdown_tables,
    build_headline_table,
    get_pooled_row,
)
from real_or_clone.reporting.pages import render_page
from real_or_clone.utils.files import read_json

CURVES = ("loss.png", "accuracy.png")
TASK = "audio-classification"
HUB = "https://huggingface.co"
SOURCE_URLS = {
    **{name: corpus.url for name, corpus in CORPORA.items() if corpus.url},
    "fleurs": f"{HUB}/datasets/google/fleurs",
    "voxpopuli": f"{HUB}/datasets/facebook/voxpopuli",
    "itw": CORPORA["in-the-wild"].url,
    "clones": f"{HUB}/ResembleAI/chatterbox",
    "piper": f"{HUB}/rhasspy/piper-voices",
}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
LANGUAGE_CODE = re.compile(r"(?!und)[a-z]{2,3}")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods", ".parquet", ".jsonl")


def write_model_card(directory: Path, repo_id: str | None = None) -> None:
    """Write README.md and LICENSE, keeping either one if the user wrote it.

    Args:
        directory: The checkpoint directory.
        repo_id: The Hub id that the card's examples use.

    Raises:
        ValueError: If a record is malformed.
    """
    config = read_json(directory / CONFIG_FILE)
    training = read_record(path) if (path := directory / TRAINING_FILE).exists() else {}
    calibration = read_record(path) if (path := directory / CALIBRATION_FILE).exists() else {}
    records = read_checkpoint_evaluations(directory, sorted(directory.glob(EVALUATION_PATTERN)))
    evaluations = list(map(anonymize_evaluation, records.values()))
    data = training.get("data", {})
    allowed = get_allowed_terms(data.get("licences", {}))
    terms = write_license(directory, allowed)
    card_path = directory / CARD_NAME
    if card_path.exists() and GENERATED_MARKER.encode() not in card_path.read_bytes():
        return

    encoder = config.get("encoder_name") or ""
    urls = [SOURCE_URLS.get(source, "") for source in data.get("sources", {})]
    datasets = {url.removeprefix(f"{HUB}/datasets/") for url in urls if url.startswith(f"{HUB}/datasets/")}
    results = [result for record in evaluations for result in _build_results(record)]
    # The Hub rejects a commit whose card has a malformed id or language, so those are left out.
    metadata = ModelCardData(
        base_model=encoder if HUB_ID.fullmatch(encoder) else None,
        datasets=sorted(datasets) or None,
        language=[code for code in data.get("languages", {}) if LANGUAGE_CODE.fullmatch(code)] or None,
        library_name="transformers",
        pipeline_tag=TASK,
        tags=["audio-deepfake", "anti-spoofing", "voice-cloning", "real-or-clone"],
        model_name=(repo_id or "real-or-clone").rpartition("/")[2] if results else None,
        eval_results=results or None,
        license=terms.hub_id,
        license_name=terms.name,
        license_link=LICENSE_FILE if terms.name else None,
    )
    text = render_page(
        __name__,
        "model_card.md",
        repo_id=repo_id,
        config=config,
        training=training,
        settings=training.get("settings", {}),
        validation=training.get("validation") or {},
        data=data,
        calibration=calibration,
        calibration_data_name=anonymize_data_name(calibration.get("data", "")),
        evaluations=[
            {
                "model": record["models"][0],
                "notes": record["data"].get("notes", []),
                "headline": build_headline_table(record),
                "breakdowns": build_breakdown_tables(record).values(),
            }
            for record in evaluations
        ],
        curves=[name for name in CURVES if (directory / name).exists()],
        base_model=metadata.base_model,
        encoder_name=PureWindowsPath(encoder).name,
        source_urls=SOURCE_URLS,
        terms=terms,
        allowed=allowed,
    )
    card_path.write_text(f"---\n{metadata.to_yaml()}\n---\n{GENERATED_MARKER}\n\n{text}", "utf-8")


def _build_results(record: EvaluationRecord) -> list[EvalResult]:
    data = record["data"]
    metrics = get_pooled_row(record["models"][0])
    return [
        EvalResult(
            task_type=TASK,
            task_name="Voice clone detection",
            dataset_type=slugify(re.sub(r"[^\w.]", "-", data["name"], flags=re.ASCII)),
            dataset_name=data["name"],
            dataset_split=data["split"],
            metric_type=name,
            metric_name=heading,
            metric_value=round(100 * value, 2) if "%" in heading else round(value, 3),
        )
        for name, heading in HEADINGS.items()
        if (value := metrics.get(name)) is not None
    ]


def read_checkpoint_evaluations(directory: Path, paths: Sequence[Path]) -> dict[Path, EvaluationRecord]:
    """Read the records in `paths` that scored the checkpoint in `directory`, without other models or clip names."""
    if not paths:
        return {}
    from real_or_clone.models import compute_fingerprints

    fingerprints = compute_fingerprints(directory)
    records = {}
    for path in paths:
        record: EvaluationRecord = read_record(path)
        model = next((model for model in record.get("models", []) if model.get("fingerprint") in fingerprints), None)
        if model:
            model.pop("unscored", None)
            model["intervals"].pop("eer_minus_first", None)
            model["name"] = "this model"
            record["models"] = [model]
            records[path] = record
    return records


def anonymize_evaluation(record: EvaluationRecord) -> EvaluationRecord:
    """Return a copy of `record` in which every dataset's name has passed through `anonymize_data_name`."""
    record = copy.deepcopy(record)
    record["data"]["name"] = anonymize_data_name(record["data"]["name"])
    for model in record["models"]:
        for number, row in enumerate(model.get("datasets", []), 1):
            # The record of a published model is already numbered.
            name = row["group"].removeprefix(f"{number}: ")
            row["group"] = f"{number}: {anonymize_data_name(name)}"
    return record


def anonymize_data_name(name: str) -> str:
    """Keep a config's or manifest's name, and replace a directory's. Several datasets are joined by ` + `."""
    parts = [Path(part.partition("=")[0]).name for part in name.split(" + ")]
    return " + ".join(
        part if part in CONFIG_NAMES or part.lower().endswith(TABLE_SUFFIXES) else "local data" for part in parts
    )
