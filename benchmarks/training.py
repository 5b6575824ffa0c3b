"""Training steps beside `Trainer` with `Wav2Vec2ForSequenceClassification`.

Both get the same encoder, trainable layers, precision, clips, crops, augmentation and one loading process.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from transformers import (
    AutoFeatureExtractor,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    Wav2Vec2ForSequenceClassification,
)

from airealnet.precision import Precision, select_precision
from audio_airealnet import SAMPLE_RATE_HZ, load_audio
from benchmarks.harness import STOCK_ENCODER, print_header, print_row
from builders.rows import load_rows
from modeling_airealnet import AIRealNetForAudioClassification
from real_or_clone.augmentation.noise_corpus import NoiseCorpus
from real_or_clone.augmentation.policy import AugmentationPolicy
from real_or_clone.augmentation.registry import EffectContext
from real_or_clone.training.fitting import TrainingRun
from real_or_clone.training.loop import Objective, TrainingLoop, unfreeze_top_layers
from real_or_clone.training.settings import read_settings
from real_or_clone.utils.files import compute_file_sha256

CROP_S = 4.0
BATCH_CLIPS = 8
WARM_STEPS = 2
TIMED_STEPS = 5
LAYERS_RUN_AND_TRAINED = ((12, 12), (4, 2), (4, 0))
CACHED_CLIPS = 128
DRAWS_PER_CLIP = 16


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.step_times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_times.append(time.perf_counter())

    def compute_clips_per_s(self) -> float:
        return BATCH_CLIPS * TIMED_STEPS / (self.step_times[-1] - self.step_times[WARM_STEPS - 1])


class AugmentedCrops(torch.utils.data.Dataset):
    def __init__(self, rows: Any) -> None:
        self.rows = rows
        self.extractor = AutoFeatureExtractor.from_pretrained(STOCK_ENCODER)
        self.policy = AugmentationPolicy(read_settings().augmentation)
        self.noise_corpus = NoiseCorpus.create_for_training(None, rows["path"])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        crop = load_audio(self.rows["path"][index])[: round(CROP_S * SAMPLE_RATE_HZ)]
        augmented = self.policy.apply(crop, EffectContext(np.random.default_rng(index), self.noise_corpus))
        inputs = self.extractor(augmented, sampling_rate=SAMPLE_RATE_HZ)
        return {"input_values": inputs.input_values[0], "labels": self.rows["label"][index]}


def measure_trainer_rate(rows: Any, layers: int, trained: int, precision: Precision, directory: Path) -> float:
    # LayerDrop would skip a tenth of the layers, which is less work and not the same model.
    model = Wav2Vec2ForSequenceClassification.from_pretrained(STOCK_ENCODER, num_hidden_layers=layers, layerdrop=0.0)
    model.freeze_feature_encoder()
    model.freeze_base_model()
    for layer in model.wav2vec2.encoder.layers[layers - trained :]:
        layer.requires_grad_(True)
    arguments = TrainingArguments(
        directory,
        per_device_train_batch_size=BATCH_CLIPS,
        max_steps=WARM_STEPS + TIMED_STEPS,
        bf16=precision.bf16,
        use_cpu=not torch.cuda.is_available(),
        dataloader_num_workers=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    timer = StepTimer()
    crops = AugmentedCrops(rows)
    trainer = Trainer(model, arguments, train_dataset=crops, processing_class=crops.extractor)
    trainer.callback_handler.callbacks[1:] = [timer]
    trainer.train()
    return timer.compute_clips_per_s()


def measure_loop_rate(
    rows: Any, layers: int, trained: int, precision: Precision, accelerator: Accelerator, cache: Path | None = None
) -> float:
    """With a cache, the rate of a whole run, computing its features included."""
    steps = range(CACHED_CLIPS * DRAWS_PER_CLIP // BATCH_CLIPS if cache else WARM_STEPS + TIMED_STEPS)
    settings = read_settings(
        "card",
        batch_size=BATCH_CLIPS,
        steps=len(steps),
        min_crop_s=CROP_S,
        crop_s=CROP_S,
        context_s=CROP_S,
        trainable_layers=trained,
        cached_views=3 if cache else 0,
    )
    model = AIRealNetForAudioClassification.from_encoder(STOCK_ENCODER, encoder_layers=layers)
    network = model.to(accelerator.device).network
    unfreeze_top_layers(network, trained)
    rows = (rows[:CACHED_CLIPS] if cache else rows).assign(is_training=True)
    started = time.perf_counter()
    policy = AugmentationPolicy(settings.augmentation)
    noise_corpus = NoiseCorpus.create_for_training(None, rows["path"])
    run = TrainingRun(
        network, model.config, rows, settings, policy, noise_corpus, accelerator, True, cache or Path(), worker_count=1
    )
    source, _ = run.prepare_source()
    loop = TrainingLoop(Objective(network, model.config, settings, run.extractor.is_clone), precision, accelerator)
    timer = StepTimer()
    for step, micro_batches in zip(steps, run.load_batches(source, steps), strict=True):
        loop.run_step(step, micro_batches).tolist()
        timer.on_step_end()
    return len(steps) * BATCH_CLIPS / (time.perf_counter() - started) if cache else timer.compute_clips_per_s()


def benchmark_training(data: str, directory: Path) -> None:
    rows = load_rows(data)
    rows = rows[(rows["split"] != "test") & (rows["seconds"] >= CROP_S)].reset_index(drop=True)
    rows["sha256"] = rows["path"].map(compute_file_sha256)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    precision = select_precision("auto", accelerator.device, allow_int8=False)
    # Ours go first: Trainer replaces the state that every Accelerator shares.
    rates = [measure_loop_rate(rows, *layers, precision, accelerator) for layers in LAYERS_RUN_AND_TRAINED]
    cached = measure_loop_rate(rows, *LAYERS_RUN_AND_TRAINED[-1], precision, accelerator, directory / "features")
    print_header([f"layers run, {precision}", "layers trained", "Trainer, clips/s", "ours, clips/s"])
    for layers, rate in zip(LAYERS_RUN_AND_TRAINED, rates, strict=True):
        peer = measure_trainer_rate(rows, *layers, precision, directory)
        print_row(*layers, f"{peer:.1f}", f"{rate:.1f}, {rate / peer:.1f}x")
    print_row(layers[0], "0, with cached views", f"{peer:.1f}", f"{cached:.1f}, {cached / peer:.1f}x")
