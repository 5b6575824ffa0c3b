"""The one effect signature, and the registry of effects by name.

Any registered effect can be a step of the training augmentation or an evaluation condition.
"""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from audio_airealnet import SAMPLE_RATE_HZ, Waveform
from real_or_clone.augmentation.noise_corpus import NoiseCorpus
from real_or_clone.utils.imports import import_object

DEFAULT_DEGRADATION = 0.1
RESERVED_NAMES = ("none", "all")


@dataclass
class EffectContext:
    """The state that the effects applied to one clip share.

    Attributes:
        rng: The only source of randomness that an effect may use.
        noise_corpus: Backgrounds and impulse responses.
        background: The noise that the previous effect added, if any.
        degradation: The approximate fraction of the evidence that the effects have removed so far.
        changes_voice: Whether an effect has changed the speaker's apparent identity.
    """

    rng: Generator
    noise_corpus: NoiseCorpus
    background: Waveform | None = None
    degradation: float = 0.0
    changes_voice: bool = False

    def add_degradation(self, fraction: float) -> None:
        """Record that `fraction` of the remaining evidence is lost."""
        self.degradation = 1 - (1 - self.degradation) * (1 - fraction)


type EffectFunction = Callable[[Waveform, EffectContext], Waveform]


@dataclass(frozen=True)
class Effect:
    """A named effect.

    `sounds` has the kinds of sound that it takes from the noise corpus, and `find_missing_requirement` describes an
    optional library that it requires and that is not installed.
    """

    name: str
    function: EffectFunction
    degradation: float = 0.0
    changes_voice: bool = False
    sounds: tuple[str, ...] = ()
    snr_db: float | None = None
    find_missing_requirement: Callable[[], str] = str
    is_builtin: bool = True

    def apply(self, waveform: Waveform, context: EffectContext) -> Waveform:
        """Return the processed waveform, and update `context`.

        Raises:
            ValueError: If the function's output is not a non-empty, finite, one-dimensional array.
        """
        output = np.asarray(self.function(waveform, context), np.float32)
        if output.ndim != 1 or not output.size or not np.isfinite(output).all():
            raise ValueError(f"effect {self.name!r} must return finite mono samples, got shape {output.shape}")
        context.add_degradation(self.degradation)
        context.changes_voice |= self.changes_voice
        return output

    def compute_digest(self) -> str:
        """Hash the function's source file, and its response to a test signal, which reflects bound parameters."""
        signal = np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE_HZ).astype(np.float32)
        context = EffectContext(np.random.default_rng(0), NoiseCorpus.create_for_test(None, ()))
        digest = hashlib.sha256(self.apply(signal, context).tobytes())
        if source_file := getattr(inspect.getmodule(self.function), "__file__", None):
            digest.update(Path(source_file).read_bytes())
        return digest.hexdigest()[:16]

    def __reduce__(self) -> tuple[Any, ...]:
        # Built-in effects are closures, which worker processes look up by name.
        if self.is_builtin:
            return get_effect, (self.name,)
        return partial(Effect, **vars(self)), ()


_user_effects: dict[str, Effect] = {}


def list_effects() -> dict[str, Effect]:
    """Return the built-in and the registered effects by name."""
    from real_or_clone.augmentation.catalog import BUILTIN_EFFECTS

    return BUILTIN_EFFECTS | _user_effects


def get_effect(name: str) -> Effect:
    """Return the effect `name`.

    Raises:
        ValueError: If no effect has that name.
    """
    effects = list_effects()
    if name not in effects:
        raise ValueError(f"there is no effect or channel {name!r}; choose from {', '.join(effects)}")
    return effects[name]


def register_effect(
    name: str, function: EffectFunction | str, degradation: float = DEFAULT_DEGRADATION, changes_voice: bool = False
) -> None:
    """Add an effect for use in the training augmentation and as an evaluation condition.

    Args:
        name: Its name in settings files and in `evaluate --channel`. An earlier registration is replaced.
        function: `function(waveform, context)`, or its import path as `MODULE:FUNCTION`. It takes mono float32
            samples at 16 kHz and an `EffectContext`, and returns samples at 16 kHz.
        degradation: The approximate fraction of the evidence that it removes, in [0, 1).
        changes_voice: Whether it changes the speaker's apparent identity, as a pitch shift does.

    Raises:
        ValueError: If `name` is built in, `function` cannot be imported, or `degradation` is out of range.
    """
    existing = list_effects().get(name)
    if name in RESERVED_NAMES or (existing and existing.is_builtin):
        raise ValueError(f"effect name {name!r} is built in")
    if not 0 <= degradation < 1:
        raise ValueError(f"degradation must be in [0, 1), got {degradation}")
    resolved = import_object(function) if isinstance(function, str) else function
    if not callable(resolved):
        raise ValueError(f"effect {name!r}: {function!r} is not callable")
    _user_effects[name] = Effect(name, resolved, degradation, changes_voice, is_builtin=False)


def register_effects(table: Mapping[str, Any]) -> None:
    """Register the `[effects]` table of a settings file.

    Args:
        table: For each name, `MODULE:FUNCTION`, or a table of `register_effect`'s arguments.

    Raises:
        ValueError: If an entry is invalid.
    """
    for name, entry in table.items():
        try:
            register_effect(name, **(entry if isinstance(entry, dict) else {"function": entry}))
        except TypeError as error:
            raise ValueError(f"effects.{name} takes function, degradation and changes_voice, got {entry}") from error
