"""Evaluation conditions: registered effects applied deterministically, with the test sounds."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from audio_airealnet import Waveform
from real_or_clone.augmentation.catalog import EVALUATION_SUITE
from real_or_clone.augmentation.noise_corpus import NoiseCorpus
from real_or_clone.augmentation.registry import RESERVED_NAMES, EffectContext, get_effect, list_effects
from real_or_clone.records import ConditionSummary
from real_or_clone.utils.logging import logger

NO_CONDITION, ALL_CONDITIONS = RESERVED_NAMES
CONDITIONS = tuple(effect.name for effect in EVALUATION_SUITE)
EMPTY_NOISE_CORPUS = NoiseCorpus.create_for_test(None, ())


@dataclass(frozen=True)
class Condition:
    """The effect `name` with sounds from `noise_corpus`. `Condition(NO_CONDITION)` leaves clips unchanged."""

    name: str
    noise_corpus: NoiseCorpus = EMPTY_NOISE_CORPUS

    @cached_property
    def key(self) -> str:
        """A cache key, which is equal for conditions that process a clip identically."""
        if self.name == NO_CONDITION:
            return self.name
        effect = get_effect(self.name)
        if effect.is_builtin:
            return f"{self.name} {self.noise_corpus.digest}" if effect.sounds else self.name
        return f"{self.name} {self.noise_corpus.digest} {effect.compute_digest()}"

    def describe(self) -> ConditionSummary:
        """Return whether each kind of sound is `recorded` or `generated`, the SNR, and a summary of both."""
        effect = None if self.name == NO_CONDITION else get_effect(self.name)
        kinds = effect.sounds if effect else ()
        sounds = {kind: "recorded" if self.noise_corpus.files.get(kind) else "generated" for kind in kinds}
        snr_db = effect.snr_db if effect else None
        summary = " and ".join(f"{source} {kind}" for kind, source in sounds.items())
        return {"sounds": sounds, "snr_db": snr_db, "summary": summary + (f" at {snr_db:g} dB SNR" if snr_db else "")}

    def apply(self, waveform: Waveform) -> Waveform:
        """Return the processed waveform. The seed depends on the samples alone, not on the label or the order."""
        if self.name == NO_CONDITION:
            return waveform
        context = EffectContext(np.random.default_rng(zlib.crc32(waveform.tobytes())), self.noise_corpus)
        return get_effect(self.name).apply(waveform, context)


def select_conditions(
    names: Sequence[str], sounds: Path | None, real_paths: Sequence[str], suite: Iterable[str] | None = None
) -> list[Condition]:
    """Resolve condition names.

    Args:
        names: Effect names, or `all` for the available conditions of `suite`.
        sounds: A manifest or directory of recorded sounds, or None for generated ones.
        real_paths: The real clips under evaluation, which make the chatter.
        suite: What `all` stands for. The default is `CONDITIONS` and every user-registered effect.

    Returns:
        Each condition once.

    Raises:
        ValueError: If a name is unknown, or names a condition whose requirement is missing.
    """
    if suite is None:
        suite = [*CONDITIONS, *(name for name, effect in list_effects().items() if not effect.is_builtin)]
    noise_corpus = NoiseCorpus.create_for_test(sounds, sorted(real_paths))
    conditions = []
    for name in dict.fromkeys([*suite, *names] if ALL_CONDITIONS in names else names):
        if name == ALL_CONDITIONS:
            continue
        effect = get_effect(name)
        requirement = effect.find_missing_requirement()
        if "chatter" in effect.sounds and not noise_corpus.files["chatter"]:
            requirement = "real speech, among the clips or in --sounds"
        if not requirement:
            conditions.append(Condition(name, noise_corpus))
        elif name in names:
            raise ValueError(f"the {name} channel requires {requirement}")
        else:
            logger.warning(f"Skipped the {name} channel, which requires {requirement}.")
    return conditions
