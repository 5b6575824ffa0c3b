"""A Python function from a waveform to a score, as a scorer of clips."""

import secrets
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from airealnet.contexts import require_finite
from audio_airealnet import SAMPLE_RATE_HZ, AudioError, Waveform
from real_or_clone.utils.logging import logger

FUNCTION_PREFIX = "python:"
MAX_INPUT_S = 30.0
# An external model scores one clip while the next one is decoded.
EXTERNAL_CONCURRENCY = 2

type ScoreFunction = Callable[[Waveform], SupportsFloat]


def build_model_error(error: Exception) -> AudioError:
    """Return the error of a clip on which an external model raised `error`.

    Reports, result files and the web page show its message, so it names only the type of `error`. The text of `error`
    can hold local paths, and goes to the log.
    """
    _log_once(f"An external model failed: {type(error).__name__}: {error}".splitlines()[0])
    return AudioError(f"the model failed with {type(error).__name__}")


@lru_cache
def _log_once(message: str) -> None:
    logger.warning(message)


def get_function_name(function: ScoreFunction) -> str:
    """Return `python:MODULE:NAME` for a function, or for the class of another callable."""
    owner = function if hasattr(function, "__qualname__") else type(function)
    return f"{FUNCTION_PREFIX}{owner.__module__}:{owner.__qualname__}"


class FunctionScorer:
    """Calls a function with one 16 kHz float32 waveform at a time. Its result is higher for a clone.

    Args:
        function: It returns a number, or an array or tensor with one element, which is read as log-odds.

    Raises:
        ValueError: If `function` is not callable.
    """

    rate_hz = SAMPLE_RATE_HZ
    max_input_s = MAX_INPUT_S
    calibration_path: Path | None = None

    def __init__(self, function: ScoreFunction) -> None:
        if not callable(function):
            raise ValueError(f"a Python model must be callable, got {type(function).__name__}")
        self.function = function
        # Nothing reveals which weights the function uses, so no cached score may outlive this object.
        self.fingerprint = f"python-{secrets.token_hex(8)}"
        self._lock = threading.Lock()

    def compute_log_odds(self, waveform: Waveform) -> float:
        """Return the function's result.

        Raises:
            AudioError: If it fails on this clip, or its result is not finite.
            ValueError: If one of its imports fails, or its result is not one number.
        """
        try:
            with self._lock:
                output = self.function(np.array(waveform, np.float32))
        except ImportError as error:
            raise ValueError(f"{get_function_name(self.function)} failed to import: {error}") from error
        except Exception as error:  # One failing clip must not stop a run.
            raise build_model_error(error) from error
        try:
            score = float(output.item() if hasattr(output, "item") else output)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{get_function_name(self.function)} must return one number: {error}") from error
        require_finite(score)
        return score

    def release_device(self) -> None:
        """The function manages its own devices."""

    def save(self, directory: Path) -> dict[str, object]:
        """Raise ValueError, since a function has no files."""
        raise ValueError("a Python function cannot be saved with a calibration")
