"""The transformers models that `generate` runs in this process: neural codecs and Whisper."""

import functools
import math
from pathlib import Path

import numpy as np
import soxr
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from transformers import AutoConfig, AutoModel, PreTrainedModel, WhisperForConditionalGeneration, WhisperProcessor

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from builders.recipe.lock_file import Lock

CODEC_MODEL_TYPES = ("mimi", "encodec", "dac")


def pin_revision(model: str, lock: Lock) -> str | None:
    """Return the commit of the Hub id `model`, adding it to `lock` on first use; None for a local directory."""
    if Path(model).is_dir():
        return None
    if model not in lock.revisions:
        try:
            lock.revisions[model] = Path(hf_hub_download(model, "config.json")).parent.name
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise FileNotFoundError(f"{model} is neither a directory nor an accessible Hub model") from error
    return lock.revisions[model]


class NeuralCodec:
    """Encodes and decodes speech with Mimi, EnCodec or DAC. The weights are loaded on first use.

    Args:
        model: A Hub id or a local model directory. No code from it is run.
        revision: The Hub commit to load.
        device: The torch device.

    Raises:
        ValueError: If `model` is not a supported codec.
    """

    def __init__(self, model: str, revision: str | None = None, device: torch.device | str = "cpu") -> None:
        self.name = Path(model).resolve().name
        self._location = model
        self._revision = revision
        self._device = device
        self._config = AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
        if self._config.model_type not in CODEC_MODEL_TYPES:
            raise ValueError(
                f"{model} has model_type {self._config.model_type!r}; "
                f"a codec must be one of {', '.join(CODEC_MODEL_TYPES)}"
            )

    @functools.cached_property
    def _model(self) -> PreTrainedModel:
        model = AutoModel.from_pretrained(
            self._location, revision=self._revision, dtype=torch.float32, trust_remote_code=False
        )
        return model.to(self._device)

    def get_bitrate_options(self, codebook_count: int) -> dict[str, float]:
        """Return the arguments of `forward` that keep `codebook_count` codebooks, or raise `ValueError`."""
        config = self._config
        if config.model_type == "encodec":
            codebook_kbps = config.frame_rate * math.log2(config.codebook_size) / 1000
            options = {int(kbps / codebook_kbps): {"bandwidth": kbps} for kbps in config.target_bandwidths}
        elif config.model_type == "dac":
            options = {count: {"n_quantizers": count} for count in range(1, config.n_codebooks + 1)}
        else:
            options = {count: {"num_quantizers": count} for count in range(1, config.num_quantizers + 1)}
        if codebook_count not in options:
            raise ValueError(f"codebooks must be one of {list(options)} for {self.name}, got {codebook_count}")
        return options[codebook_count]

    @torch.inference_mode()
    def resynthesize(self, waveform: Waveform, codebook_count: int | None = None) -> Waveform:
        """Return the decoded 16 kHz waveform, with the length of `waveform`."""
        options = {} if codebook_count is None else self.get_bitrate_options(codebook_count)
        rate_hz = self._config.sampling_rate
        # A codec may drop its last partial frame, so the input is padded and the output cropped.
        samples = soxr.resample(np.pad(waveform, (0, SAMPLE_RATE_HZ // 10)), SAMPLE_RATE_HZ, rate_hz)
        batch = torch.from_numpy(samples).expand(1, getattr(self._config, "audio_channels", 1), -1)
        decoded = self._model(batch.to(self._device), **options).audio_values
        mono = decoded.reshape(-1, decoded.shape[-1]).mean(0).float().cpu().numpy()
        return soxr.resample(mono, rate_hz, SAMPLE_RATE_HZ)[: len(waveform)]


class Transcriber:
    """Transcribes clips of up to 30 s with a Whisper model."""

    def __init__(self, model: str, revision: str | None = None, device: torch.device | str = "cpu") -> None:
        self._processor = WhisperProcessor.from_pretrained(model, revision=revision)
        self._model = WhisperForConditionalGeneration.from_pretrained(model, revision=revision).to(device)

    @torch.inference_mode()
    def transcribe(self, waveform: Waveform, lang: str = "") -> tuple[str, str]:
        """Return the text and its language code, which is detected if `lang` is empty."""
        inputs = self._processor(waveform, sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt")
        features = inputs.input_features.to(self._model.device, self._model.dtype)
        if getattr(self._model.generation_config, "is_multilingual", False):
            lang = lang or self._processor.decode(self._model.detect_language(features)).strip("<|>")
            tokens = self._model.generate(features, language=lang, task="transcribe")
        else:
            tokens = self._model.generate(features)
        text = self._processor.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.strip(), lang or "en"
