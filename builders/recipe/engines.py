"""The speech engines' environments and weights, and the client of the worker process that runs one."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from rich import filesize

from builders.recipe.download import NETWORK_ERRORS, HubRepo, retry_on_server_error
from builders.recipe.lock_file import Lock
from builders.recipe.sources import compute_clip_key
from real_or_clone.utils.files import get_data_directory
from real_or_clone.utils.locks import lock_task
from real_or_clone.utils.logging import logger

WORKER_SCRIPT = Path(__file__).with_name("worker.py")
PIPER_VOICES = {
    "train": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "test": "en/en_US/john/medium/en_US-john-medium.onnx",
}
# About twice the normal speaking rate. Chatterbox ends a clip early when it repeats a token.
MAX_CHARACTERS_PER_S = 30


class RejectedRequestError(ValueError):
    """The engine failed on one request, and can take the next."""


@dataclass
class Worker:
    """A running engine. Each request returns float32 samples and their rate in Hz."""

    name: str
    process: subprocess.Popen[bytes]

    def synthesize_speech(self, clip: str, text: str, lang: str, voice: str) -> tuple[np.ndarray, int]:
        """Speak `text` in `voice`, seeded by the relative path `clip`. Output that was cut short is rejected."""
        seed = int(compute_clip_key(clip), 16) % 2**32
        samples, rate_hz = self._send_request("synthesize_speech", text=text, lang=lang, voice=voice, seed=seed)
        seconds = len(samples) / rate_hz
        if len(text) > MAX_CHARACTERS_PER_S * seconds:
            raise RejectedRequestError(f"too short for its text: {seconds:.1f} s for {len(text)} characters")
        return samples, rate_hz

    def add_watermark(self, path: Path) -> tuple[np.ndarray, int]:
        """Return the recording at `path` with the engine's watermark."""
        return self._send_request("add_watermark", path=str(path))

    def _send_request(self, method: str, **kwargs: str | int) -> tuple[np.ndarray, int]:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{json.dumps({'method': method, **kwargs})}\n".encode())
        response = json.loads(self.process.stdout.readline() or "{}")
        if "error" in response:
            raise RejectedRequestError(response["error"])
        payload = self.process.stdout.read(response.get("bytes", 0))
        if len(payload) != response.get("bytes"):
            raise ChildProcessError(f"{self.name} stopped; its finished clips are kept for the next run")
        return np.frombuffer(payload, np.float32), response["rate_hz"]


@dataclass(frozen=True)
class Engine:
    """A speech synthesizer that runs in its own virtual environment.

    Attributes:
        name: Names the environment and selects the class in `worker.py`.
        module: The importable package.
        requirements: What the environment installs.
        smoke_test: Python source that fails unless the installation works.
        repo_id: The Hub repository of the weights.
        weights: The files to download from it.
        uses_torch: If true, the engine takes a device, and is too large to install without `setup-cloner`.
    """

    name: str
    module: str
    requirements: tuple[str, ...]
    smoke_test: str
    repo_id: str
    weights: tuple[str, ...]
    uses_torch: bool = False

    @property
    def environment_directory(self) -> Path:
        return get_data_directory() / "envs" / self.name

    @property
    def environment_python(self) -> Path:
        return self.environment_directory / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")

    @property
    def _marker_text(self) -> str:
        return "\n".join(self.requirements)

    def find_python(self) -> Path | None:
        """Return an interpreter that has the engine: that of an up-to-date environment, or else this one."""
        marker = self.environment_directory / "ready"
        if marker.exists() and marker.read_text() == self._marker_text:
            return self.environment_python
        return Path(sys.executable) if importlib.util.find_spec(self.module) else None

    def install(self) -> None:
        """Create the environment on this interpreter, replacing any earlier one."""
        uv = [sys.executable, "-m", "uv", "--quiet"]
        logger.info(f"Installing {self.requirements[0]} in {self.environment_directory}")
        shutil.rmtree(self.environment_directory, ignore_errors=True)
        for command in (
            [*uv, "venv", "--python", sys.executable, str(self.environment_directory)],
            [*uv, "pip", "install", "--python", str(self.environment_python), *self.requirements],
            [str(self.environment_python), "-P", "-W", "ignore", "-c", self.smoke_test],
        ):
            if subprocess.run(command, stdout=2).returncode:
                raise ChildProcessError(f"{self.name} could not be set up; the cause is printed above")
        (self.environment_directory / "ready").write_text(self._marker_text)

    def lock_environment(self) -> AbstractContextManager[object]:
        return lock_task(get_data_directory(), f"set-up-{self.name}")

    def prepare(self, lock: Lock) -> None:
        """Pin the weights in `lock`, and install a small engine if necessary.

        Raises:
            FileNotFoundError: If the engine needs `setup-cloner` first.
            ConnectionError: If the weights are not pinned yet and the Hub cannot be reached.
        """
        if self.uses_torch and not self.find_python():
            raise FileNotFoundError(f"{self.name} is not set up; run `real-or-clone setup-cloner`")
        if self.repo_id not in lock.revisions:
            try:
                repo = HubRepo(self.repo_id, repo_type="model")
                size = filesize.decimal(repo.get_total_size(self.weights))
            except (OSError, *NETWORK_ERRORS) as error:
                raise ConnectionError(f"{self.repo_id} can't be reached ({' '.join(str(error).split())})") from error
            logger.info(f"{self.name} needs {size} in the Hub's cache")
            lock.revisions[self.repo_id] = repo.revision
        with self.lock_environment():
            if not self.find_python():
                self.install()

    def check_device(self, device: str | None) -> None:
        """Raise `ChildProcessError` if the engine cannot use `device`, before anything is downloaded."""
        has_device = self.uses_torch and (device or shutil.which("nvidia-smi"))
        if has_device and subprocess.run(self._build_worker_command(device), stdout=2).returncode:
            raise ChildProcessError(
                f"{self.name} can't run on {device or 'this GPU'}; the cause is printed above. "
                "`--device cpu` clones slowly without a GPU."
            )

    def _build_worker_command(self, device: str | None, *arguments: str) -> list[str]:
        return [str(self.find_python()), "-P", str(WORKER_SCRIPT), self.name, *arguments, f"--device={device or ''}"]

    @contextmanager
    def start_worker(self, lock: Lock, device: str | None = None) -> Iterator[Worker]:
        """Download the weights that `lock` pins, and run the engine until the context exits."""
        download_file = retry_on_server_error(hf_hub_download)
        paths = [download_file(self.repo_id, name, revision=lock.revisions[self.repo_id]) for name in self.weights]
        weights_directory = Path(paths[0]).parents[self.weights[0].count("/")]
        command = self._build_worker_command(device, str(weights_directory))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield Worker(self.name, process)


def get_piper_voice(split: str) -> str:
    """Return the voice for `split`. The test voice is used in no other split."""
    return PIPER_VOICES["test" if split == "test" else "train"]


def get_piper_generator(split: str) -> str:
    """Return the `generator` value of the Piper voice of `split`."""
    return f"piper-{Path(get_piper_voice(split)).stem}"


CHATTERBOX = Engine(
    "chatterbox",
    "chatterbox",
    # Chatterbox's watermarker imports pkg_resources, and silently becomes None without it. Unconstrained, numba
    # resolves to a release from before it capped NumPy's version, which does not build.
    ("chatterbox-tts==0.1.7", "torch>=2.16", "setuptools<81", "numba>=0.68"),
    "import chatterbox.mtl_tts, perth, torch; perth.PerthImplicitWatermarker(); "
    "print(torch.cuda.device_count() or 'No', 'GPUs found.')",
    "ResembleAI/chatterbox",
    ("ve.pt", "t3_mtl23ls_v2.safetensors", "s3gen.pt", "grapheme_mtl_merged_expanded_v1.json", "conds.pt"),
    uses_torch=True,
)
PIPER = Engine(
    "piper",
    "piper_tts",
    ("piper-tts==1.9.4",),
    "import piper_tts",
    "rhasspy/piper-voices",
    tuple(voice + suffix for voice in PIPER_VOICES.values() for suffix in ("", ".json")),
)
ENGINES = {engine.name: engine for engine in (CHATTERBOX, PIPER)}
