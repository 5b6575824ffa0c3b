"""Tell a human voice from an AI clone: `load_detector().check("note.opus")`. docs/api.md lists the whole interface."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Type checkers and editors cannot read `_EXPORTS`.
# ruff: noqa: F401
if TYPE_CHECKING:
    from airealnet.result import Result
    from audio_airealnet import AudioError, LiveAudio, NotAudio, load_audio, open_audio
    from builders.rows import load_rows
    from real_or_clone.augmentation.registry import EffectContext, register_effect
    from real_or_clone.evaluation.run import evaluate
    from real_or_clone.export import export_detector, export_onnx
    from real_or_clone.hf_metrics import metric_path
    from real_or_clone.inbox.checking import CheckSummary, check_files
    from real_or_clone.models import Detector, ModelOptions, load_detector, load_models, open_model
    from real_or_clone.training.recalibration import calibrate
    from real_or_clone.training.settings import read_settings
    from real_or_clone.training.trainer import train

DEFAULT_MODEL = "default"
EXAMPLE_PATH = str(Path(__file__).absolute().with_name("example.opus"))
DISTRIBUTION_NAMES = ("real-or-clone", "real-or-clone-lite")

# Each name is imported on first use: torch takes seconds to import, and real-or-clone-lite does not have it.
_EXPORTS = {
    "load_detector": "real_or_clone.models",
    "open_model": "real_or_clone.models",
    "load_models": "real_or_clone.models",
    "ModelOptions": "real_or_clone.models",
    "Detector": "real_or_clone.models",
    "Result": "airealnet.result",
    "check_files": "real_or_clone.inbox.checking",
    "CheckSummary": "real_or_clone.inbox.checking",
    "load_audio": "audio_airealnet",
    "open_audio": "audio_airealnet",
    "LiveAudio": "audio_airealnet",
    "AudioError": "audio_airealnet",
    "NotAudio": "audio_airealnet",
    "load_rows": "builders.rows",
    "evaluate": "real_or_clone.evaluation.run",
    "train": "real_or_clone.training.trainer",
    "read_settings": "real_or_clone.training.settings",
    "calibrate": "real_or_clone.training.recalibration",
    "register_effect": "real_or_clone.augmentation.registry",
    "EffectContext": "real_or_clone.augmentation.registry",
    "metric_path": "real_or_clone.hf_metrics",
    "export_detector": "real_or_clone.export",
    "export_onnx": "real_or_clone.export",
}
__all__ = ["EXAMPLE_PATH", "get_version", *_EXPORTS]


def get_version() -> str:
    """Return the installed version.

    Returns:
        The version of either distribution, or "" if the source is used without being installed.
    """
    from importlib.metadata import distributions

    return next((match.version for name in DISTRIBUTION_NAMES for match in distributions(name=name)), "")


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
