"""A fake `chatterbox` package with the signatures of the real one."""

from builders.recipe.engines import CHATTERBOX

TTS_SOURCE = """
import os
from pathlib import Path

import soundfile
import torch

from .models.tokenizers import tokenizer

print("library output on stdout")


class Watermarker:
    def apply_watermark(self, signal, sample_rate, **_):
        return signal / 2


class ChatterboxMultilingualTTS:
    sr = 24_000
    watermarker = Watermarker()
    t3 = torch.nn.Sequential(torch.nn.Identity())
    t3[0].register_forward_hook(print)  # stands for a hook of transformers, which is added only once

    @classmethod
    def from_local(cls, ckpt_dir, device):
        assert (Path(ckpt_dir) / "t3_mtl23ls_v2.safetensors").exists()
        tokenizer.load(ckpt_dir)
        return cls()

    def generate(self, text, language_id, audio_prompt_path=None):
        if list(self.t3[0]._forward_hooks.values()) != [print]:
            raise MemoryError("hooks accumulate, or were all removed")
        self.t3[0].register_forward_hook(lambda *_: None)
        with open(os.environ["CALL_LOG"], "a+") as log:
            log.write(f"{language_id}\\n")
            if log.tell() == 3 * int(os.environ.get("FAIL_AT", -1)):
                raise RuntimeError("CUDA out of memory")
        if language_id == "fr" and text.startswith('"Wait'):
            raise IndexError("text index out of range")
        voice = torch.from_numpy(soundfile.read(audio_prompt_path, dtype="float32")[0])
        return voice.repeat(2)[None, :120_000] + 0.01 * torch.randn(1, 120_000)
"""
TOKENIZER_SOURCE = """
def ChineseCangjieConverter(model_dir):
    raise ConnectionError("this fetches pkuseg's data")


def load(model_dir):
    return ChineseCangjieConverter(model_dir)
"""


def add_chatterbox_weights(hub):
    hub.add_repo(CHATTERBOX.repo_id, dict.fromkeys(CHATTERBOX.weights, b"weights"), kind="model")


def install_fake_chatterbox(directory, monkeypatch):
    """Make the package importable here and in the worker. Return a function that counts `generate` calls."""
    package = directory / "packages" / "chatterbox"
    (package / "models/tokenizers").mkdir(parents=True)
    (package / "models/tokenizers/tokenizer.py").write_text(TOKENIZER_SOURCE)
    (package / "mtl_tts.py").write_text(TTS_SOURCE)
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.setenv("CALL_LOG", str(directory / "calls"))
    return lambda: len((directory / "calls").read_text().split())
