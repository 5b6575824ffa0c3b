"""A training run from data to a calibrated Hub model directory."""

import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import transformers
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object

from airealnet.precision import select_device
from airealnet.serialization import compute_weights_checksum
from builders.rows import load_rows
from builders.schema import REAL
from modeling_airealnet import AIRealNetForAudioClassification
from real_or_clone.augmentation.noise_corpus import NoiseCorpus
from real_or_clone.augmentation.policy import AugmentationPolicy
from real_or_clone.augmentation.registry import register_effects
from real_or_clone.batch import PROCESS_GROUP_TIMEOUT
from real_or_clone.cards import write_model_card
from real_or_clone.checkpoint import LICENSE_FILE, Checkpoint, open_checkpoint
from real_or_clone.records import FORMAT_VERSION, TRAINED_ON, TRAINING_FILE, TrainingRecord
from real_or_clone.reporting.charts import write_training_curves
from real_or_clone.training.fitting import TrainingResult, TrainingRun
from real_or_clone.training.output import OutputDirectory
from real_or_clone.training.record import describe_data, describe_settings
from real_or_clone.training.settings import Settings, read_settings
from real_or_clone.training.splits import select_training_rows
from real_or_clone.training.start import create_initial_model, inherit_architecture
from real_or_clone.training.validation import calibrate_model, drop_known_clips, summarize_validation
from real_or_clone.training.voice_projection import add_voice_projection, calibrate_voice_projection
from real_or_clone.utils.files import read_json, write_json
from real_or_clone.utils.logging import logger


def train(
    data: str | Path | Sequence[str | Path],
    output: str | Path,
    settings: Settings | None = None,
    *,
    init_from: str | Path | None = None,
    sounds: Path | None = None,
    feature_cache: Path | None = None,
    workers: int | None = None,
    device: str | None = None,
    notes: Sequence[str] = (),
    trust_remote_code: bool = False,
) -> None:
    """Train a detector and write it as a Hub model directory. The same call resumes an interrupted run.

    Args:
        data: One or more configs, manifests, or directories with `real/` and `clone/`. Test rows are never read.
        output: A new directory for the checkpoint.
        settings: The result of `read_settings`, or None for the defaults.
        init_from: A detector to adapt: `default`, a directory or a Hub id. It determines the architecture.
        sounds: Recorded music, noise and rooms for the augmentation: a manifest or a MUSAN directory.
        feature_cache: A directory that keeps a frozen encoder's features for later runs.
        workers: The number of processes that decode and augment.
        device: A torch device, or None for a GPU if one works.
        notes: Lines about the data, for the model card.
        trust_remote_code: Whether to import the custom modules of `init_from`, if it has any.

    Raises:
        ValueError: If the data or the settings are invalid, or training diverges.
        OSError: If a file is missing, or `output` holds anything but this run.
    """

    accelerator = _start_processes(device)
    checkpoint = None if init_from is None else open_checkpoint(init_from, trust_remote_code)
    settings = settings or read_settings()
    if checkpoint:
        settings = inherit_architecture(settings, checkpoint)
    register_effects(settings.effects)
    policy = AugmentationPolicy(settings.augmentation if settings.augment else {})
    rows = load_rows(data, for_training=True)
    skipped_effects = [
        f"The augmentation skipped {name}, which requires {requirement}."
        for name, requirement in policy.missing_requirements.items()
    ]
    for warning in (*rows.attrs.get("notes", []), *skipped_effects):
        logger.warning(warning)
    rows = select_training_rows(rows, settings)
    noise_corpus = NoiseCorpus.create_for_training(
        sounds, list(rows["path"][rows["is_training"] & (rows["label"] == REAL)])
    )
    inputs = [
        asdict(settings),
        rows.drop(columns="path").to_csv(),
        noise_corpus.digest,
        skipped_effects,
        [effect.compute_digest() for effect in policy.effects.values() if not effect.is_builtin],
        checkpoint and checkpoint.compute_digest(),
    ]
    directory = OutputDirectory(Path(output), inputs)
    if directory.is_finished:
        return logger.info(f"{output} already holds this run, finished.")
    accelerator.wait_for_everyone()

    with directory.lock() if accelerator.is_main_process else nullcontext():
        accelerator.wait_for_everyone()
        if not all(gather_object([directory.run_id_path.exists()])):
            raise ValueError(f"{output} must be on a file system that all the machines share")
        model = create_initial_model(settings, checkpoint).to(accelerator.device)
        run = TrainingRun(
            model.network,
            model.config,
            rows,
            settings,
            policy,
            noise_corpus,
            accelerator,
            is_new=checkpoint is None,
            work_directory=directory.work_directory,
            feature_cache=feature_cache,
            worker_count=workers,
        )
        result = run.run()
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            save_trained_model(model, result, rows, settings, directory, checkpoint, [*notes, *skipped_effects])
    accelerator.end_training()


def _start_processes(device: str | None) -> Accelerator:
    """Join the process group, if there is one, on `device`."""

    # Its loading report would list every pretrained layer that is omitted on purpose.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    selected_device = select_device(device)
    if selected_device.index is not None:
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(selected_device)
    # The loop does its own autocast. Without a GPU, several processes find each other only if told `cpu`.
    # Feature extraction can keep a rank at the barrier for longer than NCCL's default timeout.
    process_group_options = InitProcessGroupKwargs(backend=None, timeout=PROCESS_GROUP_TIMEOUT)
    return Accelerator(cpu=selected_device.type == "cpu", mixed_precision="no", kwargs_handlers=[process_group_options])


def save_trained_model(
    model: AIRealNetForAudioClassification,
    result: TrainingResult,
    rows: pd.DataFrame,
    settings: Settings,
    output: OutputDirectory,
    initial_checkpoint: Checkpoint | None,
    notes: Sequence[str],
) -> None:
    """Put the network of `result` into `model`, calibrate it, and write it to `output`."""
    model.network = result.network
    head = model.network.head
    if settings.voice_size and head.voice is None:
        add_voice_projection(head, model.config, result.features, rows, settings.voice_size)
    elif settings.voice_size and (settings.lora_rank or settings.trainable_layers):
        model.config.voice_calibration = calibrate_voice_projection(head, result.features, rows)
    inherited_data = (
        read_json(initial_checkpoint.directory / TRAINING_FILE).get("data", {}) if initial_checkpoint else {}
    )
    scores = drop_known_clips(result.scores, rows, inherited_data.get(TRAINED_ON, []))
    validation = calibrate_model(model.config, scores, rows, settings, result.method)
    model.config.calibrated_weights = compute_weights_checksum(model.network)
    model.save_pretrained(output.directory)
    if initial_checkpoint and (initial_checkpoint.directory / LICENSE_FILE).exists():
        shutil.copyfile(initial_checkpoint.directory / LICENSE_FILE, output.directory / LICENSE_FILE)
    record: TrainingRecord = {
        "format_version": FORMAT_VERSION,
        "run": output.run_id,
        "settings": describe_settings(settings),
        "started_from": initial_checkpoint.compute_digest() if initial_checkpoint else None,
        "data": describe_data(rows, notes, inherited_data),
        "history": result.history,
        "validation": validation,
    }
    write_json(output.directory / TRAINING_FILE, record)
    write_training_curves(result.history, output.directory)
    write_model_card(output.directory)
    logger.info("\n".join([f"Wrote {output.directory}.", *summarize_validation(validation)]))
