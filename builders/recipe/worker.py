"""Speech engines, run in their own interpreter: Chatterbox pins other library versions, and Piper is GPL.

This script imports nothing of ours. It reads one JSON request per line, and responds to each with a JSON line
followed by float32 samples. It exits at the end of its input. Without a weights directory, it only tests the device.
"""

import argparse
import functools
import json
import os
import random
import sys
from pathlib import Path

import numpy as np

type Audio = tuple[np.ndarray, int]


def select_device(requested: str | None) -> str:
    """Return the device type after running a kernel on it, since torch also reports GPUs that it cannot use."""
    import torch

    if not requested and not torch.cuda.is_available():
        print("Chatterbox found no GPU and will run on the CPU, which is slow.", file=sys.stderr)
        return "cpu"
    try:
        device = torch.device(requested or "cuda")
        if device.type == "cuda":
            rank = int(os.environ.get("LOCAL_RANK", 0)) % max(1, torch.cuda.device_count())
            torch.cuda.set_device(rank if device.index is None else device.index)
        torch.ones(1, device=device).exp().item()
    except (RuntimeError, AssertionError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        sys.exit(f"torch {torch.__version__} can't use {requested or 'the GPU'}: {cause}")
    return device.type


class Chatterbox:
    """The Chatterbox multilingual voice cloning engine."""

    def __init__(self, weights_directory: Path, device: str | None) -> None:
        from chatterbox.models.tokenizers import tokenizer
        from chatterbox.mtl_tts import ChatterboxMultilingualTTS

        # Only Chinese needs it, and making one downloads from GitHub and from the Hub's newest revision.
        tokenizer.ChineseCangjieConverter = lambda model_dir: None
        self.model = ChatterboxMultilingualTTS.from_local(weights_directory, select_device(device))

    def synthesize_speech(self, text: str, lang: str, voice: str, seed: int) -> Audio:
        """`voice` is the reference clip. Chatterbox has no seed of its own, and watermarks its output."""
        import torch

        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            return self.model.generate(text, language_id=lang, audio_prompt_path=voice)[0].numpy(), self.model.sr
        finally:
            self._remove_attention_hooks()

    def _remove_attention_hooks(self) -> None:
        """Remove the three hooks that each `generate` leaks with its attention maps, but not those of transformers."""
        for module in self.model.t3.modules():
            for key, hook in list(module._forward_hooks.items()):
                if hook.__module__.startswith("chatterbox."):
                    del module._forward_hooks[key]

    def add_watermark(self, path: str) -> Audio:
        import soundfile

        samples, rate_hz = soundfile.read(path, dtype="float32")
        return self.model.watermarker.apply_watermark(samples, sample_rate=rate_hz), rate_hz


class Piper:
    """The Piper text-to-speech engine."""

    def __init__(self, weights_directory: Path, device: str | None) -> None:
        from piper_tts import PiperVoice

        self._load_voice = functools.cache(lambda voice: PiperVoice.load(weights_directory / voice))

    def synthesize_speech(self, text: str, lang: str, voice: str, seed: int) -> Audio:
        """`voice` is a model file. Piper's noise can't be seeded a clip at a time, so it is turned off."""
        from piper_tts import SynthesisConfig

        sentences = list(self._load_voice(voice).synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0)))
        return np.concatenate([sentence.audio_float_array for sentence in sentences]), sentences[0].sample_rate


def serve_requests(engine_name: str, weights_directory: Path, device: str | None) -> None:
    """Load an engine, and answer each JSON line of standard input on standard output."""
    # The engines print to standard output, which must carry only the responses.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    engine = {"chatterbox": Chatterbox, "piper": Piper}[engine_name](weights_directory, device)
    for line in sys.stdin:
        request = json.loads(line)
        response: dict[str, int | str]
        try:
            samples, rate_hz = getattr(engine, request.pop("method"))(**request)
            payload = np.asarray(samples, np.float32).tobytes()
            response = {"rate_hz": rate_hz, "bytes": len(payload)}
        except (ValueError, IndexError, AssertionError) as error:
            # These are specific to one text or reference. Others, such as out-of-memory, must stop the build.
            payload = b""
            response = {"error": f"{type(error).__name__}: {error}"}
        responses.write(json.dumps(response).encode() + b"\n" + payload)
        responses.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("engine")
    parser.add_argument("weights", type=Path, nargs="?")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    if arguments.weights:
        serve_requests(arguments.engine, arguments.weights, arguments.device)
    else:
        select_device(arguments.device)
