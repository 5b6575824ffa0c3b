"""Stages the files of a model repository or a Docker Space."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, SpaceCardData

from airealnet.vad import VAD_FILE, VAD_LICENSE_FILE
from real_or_clone import DEFAULT_MODEL
from real_or_clone.cards import anonymize_data_name, anonymize_evaluation, read_checkpoint_evaluations, write_model_card
from real_or_clone.cards.licenses import get_allowed_terms, write_license
from real_or_clone.checkpoint import open_checkpoint, validate_hub_checkpoint
from real_or_clone.publishing.validation import (
    DEFAULT_DETECTOR_PATH,
    ONNX_EXPORT,
    SPACE_MODEL_DIRECTORY,
    SPACE_PACKAGES,
    is_allowed_file,
)
from real_or_clone.records import (
    CALIBRATION_FILE,
    CONFIG_FILE,
    EVALUATION_FILE,
    EVALUATION_PATTERN,
    TRAINING_FILE,
    CalibrationRecord,
    EvaluationRecord,
    read_record,
)
from real_or_clone.reporting.pages import render_page
from real_or_clone.utils.files import read_json, write_json
from real_or_clone.utils.logging import logger

REQUIRED_DATA_FILES = (CONFIG_FILE, "model.safetensors", "requirements.txt", VAD_FILE, VAD_LICENSE_FILE)
SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)
SPACE_SDK = "docker"
SPACE_PORT = 7860
# A checkout, or site-packages.
PACKAGE_PARENT = Path(__file__).parents[2]
# The wheel's copies of the Dockerfile and lite/, which a checkout has at its top level.
PACKAGED_BUILD_FILES = Path(__file__).with_name("space_files")


def stage_checkpoint(directory: Path, model: str, repo_id: str, evaluations: Sequence[Path] = ()) -> None:
    """Write the files of a model repository, with a card generated from its records.

    Args:
        directory: The empty staging directory.
        model: A checkpoint directory, which is not modified; a Hub id; or `default`.
        repo_id: The Hub id that the card's examples use.
        evaluations: Further evaluation records of this checkpoint, or the directories that hold them.

    Raises:
        FileNotFoundError: If `model` does not exist or is incomplete.
        ValueError: If one of `evaluations` was made with other weights or another calibration.
    """
    source = Path(model).expanduser()
    if model != DEFAULT_MODEL and (source / CONFIG_FILE).is_file():
        _copy_checkpoint(source, directory)
    else:
        from real_or_clone.export import export_detector  # imports transformers, which takes seconds

        with TemporaryDirectory(dir=directory.parent) as export_directory:
            export_detector(Path(export_directory), model)
            _copy_checkpoint(Path(export_directory), directory)
    _stage_records(directory, evaluations)
    write_model_card(directory, repo_id)


def _copy_checkpoint(source: Path, directory: Path) -> None:
    entries = sorted(source.iterdir())
    copied_paths = [path for path in entries if path.is_file() and is_allowed_file(path.name, "model")]
    code = "\n".join(path.read_text("utf-8") for path in copied_paths if path.suffix == ".py")
    config = read_json(source / CONFIG_FILE)
    pipelines = config.get("custom_pipelines", {}).values()
    class_paths = [*config.get("auto_map", {}).values(), *(pipeline["impl"] for pipeline in pipelines)]
    modules = [*(path.partition(".")[0] for path in class_paths), *SIBLING_IMPORT.findall(code)]
    required_names = dict.fromkeys([*REQUIRED_DATA_FILES, *(f"{module}.py" for module in modules)])
    if missing := [name for name in required_names if source / name not in copied_paths]:
        raise FileNotFoundError(f"{source} is not a complete checkpoint: it lacks {', '.join(missing)}")
    for path in copied_paths:
        shutil.copyfile(path, directory / path.name)
    if omitted_names := [path.name for path in entries if path not in copied_paths]:
        suffix = f" and {len(omitted_names) - 10} more" if len(omitted_names) > 10 else ""
        logger.warning(f"Left out, as not part of a checkpoint: {', '.join(omitted_names[:10])}{suffix}")


def _stage_records(directory: Path, requested_paths: Sequence[Path] = ()) -> None:
    """Anonymize the records, and keep the evaluations of this checkpoint.

    An evaluation in `requested_paths` replaces an earlier one of the same dataset and split.
    """
    if (calibration_path := directory / CALIBRATION_FILE).exists():
        calibration: CalibrationRecord = read_record(calibration_path)
        write_json(calibration_path, {**calibration, "data": anonymize_data_name(calibration["data"])})
    existing_paths = sorted(directory.glob(EVALUATION_PATTERN))
    requested_paths = [path / EVALUATION_FILE if path.is_dir() else path for path in requested_paths]
    records = read_checkpoint_evaluations(directory, [*existing_paths, *requested_paths])
    reason = "was not made with these weights and this calibration; evaluate the checkpoint again"
    if mismatched := [path for path in requested_paths if path not in records]:
        raise ValueError(f"{mismatched[0]} {reason}")
    for path in existing_paths:
        path.unlink()
        if path not in records:
            logger.warning(f"Left out: {path.name} {reason}")
    selected: list[EvaluationRecord] = []
    for path, record in records.items():
        if path in requested_paths:
            selected = [other for other in selected if _get_data_key(other) != _get_data_key(record)]
        selected.append(record)
    for index, record in enumerate(selected, 1):
        name = EVALUATION_FILE if index == 1 else f"evaluation-{index}.json"
        write_json(directory / name, anonymize_evaluation(record))


def _get_data_key(record: EvaluationRecord) -> tuple[str, str]:
    return record["data"]["name"], record["data"]["split"]


def stage_space(directory: Path, model: str, public: bool = False) -> None:
    """Write the files of a Space: the Dockerfile, and the build context from which it installs the lite package.

    Args:
        directory: The empty staging directory.
        model: A checkpoint directory or Hub id, which is included as an ONNX export; or `default`.
        public: Whether the Space will be public.

    Raises:
        FileNotFoundError: If `model` does not exist.
        ValueError: If it is not one of our checkpoints, or is a private Hub model and `public` is true.
    """
    is_default = model == DEFAULT_MODEL
    hub_id = None if is_default or Path(model).expanduser().is_dir() else model
    if hub_id:
        validate_hub_checkpoint(hub_id)
        info = HfApi().model_info(hub_id)
        if public and (info.private or info.gated):
            raise ValueError(
                f"{hub_id} is private or gated, and a public Space would publish its weights. Drop --public, make "
                "the model public, or pass a local copy as --model"
            )
    _copy_build_context(directory, include_default_detector=is_default)
    if not is_default:
        _stage_onnx_model(directory / SPACE_MODEL_DIRECTORY, model)
        dockerfile = directory / "Dockerfile"
        text = dockerfile.read_text("utf-8").replace(f"ARG MODEL={DEFAULT_MODEL}", f"ARG MODEL={SPACE_MODEL_DIRECTORY}")
        dockerfile.write_text(text, "utf-8", newline="\n")
    shutil.copyfile(directory / "lite" / "LICENSE", directory / "LICENSE")
    metadata = SpaceCardData(
        title="Real or Clone",
        short_description="Tell a human voice from an AI clone",
        sdk=SPACE_SDK,
        app_port=SPACE_PORT,
        models=[hub_id] if hub_id else None,
        license="other",
        license_name="mit-code-and-separate-weights",
    )
    weights_path = DEFAULT_DETECTOR_PATH if is_default else SPACE_MODEL_DIRECTORY
    text = render_page(__package__, "space_card.md", hub_id=hub_id, weights_path=weights_path)
    (directory / "README.md").write_text(f"---\n{metadata.to_yaml()}\n---\n\n{text}", "utf-8")


def _stage_onnx_model(directory: Path, model: str) -> None:
    """The lite package has no torch, so it can run a checkpoint only as an ONNX export."""
    checkpoint = open_checkpoint(model)
    directory.mkdir()
    with TemporaryDirectory(dir=directory.parent.parent) as temporary_directory:
        export_directory = checkpoint.directory if checkpoint.is_onnx_export else Path(temporary_directory)
        if not checkpoint.is_onnx_export:
            from real_or_clone.export import export_onnx  # Imports torch, which takes seconds.

            export_onnx(export_directory, model)
        for path in export_directory.iterdir():
            if re.fullmatch(ONNX_EXPORT, path.name):
                shutil.copyfile(path, directory / path.name)
    _stage_records(directory)
    data_licenses = read_json(directory / TRAINING_FILE).get("data", {}).get("licences", {})
    write_license(directory, get_allowed_terms(data_licenses))


def _copy_build_context(directory: Path, include_default_detector: bool) -> None:
    build_directory = PACKAGED_BUILD_FILES if PACKAGED_BUILD_FILES.is_dir() else PACKAGE_PARENT
    paths = {
        path.relative_to(PACKAGE_PARENT).as_posix(): path
        for package in SPACE_PACKAGES
        for path in (PACKAGE_PARENT / package).rglob("*")
        if not path.is_relative_to(PACKAGED_BUILD_FILES)
    }
    for pattern in ("Dockerfile", ".dockerignore", "lite/*"):
        paths |= {path.relative_to(build_directory).as_posix(): path for path in build_directory.glob(pattern)}
    for name, path in paths.items():
        if is_allowed_file(name, "space") and (include_default_detector or not name.startswith(DEFAULT_DETECTOR_PATH)):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, directory / name)
