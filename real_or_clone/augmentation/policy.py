"""The training augmentation: a sequence of steps, each of which applies at most one randomly chosen effect."""

from collections.abc import Mapping

import numpy as np

from audio_airealnet import Waveform
from real_or_clone.augmentation.registry import EffectContext, get_effect


class AugmentationPolicy:
    """Applies random effects to a clip. It never receives the clip's label.

    An effect whose optional library is not installed is skipped, and listed in `missing_requirements`.

    Args:
        steps: For each step, in order of application, the probability of each effect by name. The remaining
            probability leaves the clip unchanged.

    Raises:
        ValueError: If an effect is unknown, or a step's probabilities are negative or sum to more than 1.
    """

    def __init__(self, steps: Mapping[str, Mapping[str, float]]) -> None:
        for name, probabilities in steps.items():
            if min(probabilities.values(), default=0) < 0 or sum(probabilities.values()) > 1 + 1e-9:
                raise ValueError(
                    f"the probabilities of augmentation.{name} must be non-negative and sum to at most 1, "
                    f"got {dict(probabilities)}"
                )
        self.steps = [(list(map(get_effect, step)), np.cumsum(list(step.values()))) for step in steps.values()]
        self.effects = {effect.name: effect for effects, _ in self.steps for effect in effects}
        requirements = {name: effect.find_missing_requirement() for name, effect in self.effects.items()}
        self.missing_requirements = {name: requirement for name, requirement in requirements.items() if requirement}

    def apply(self, waveform: Waveform, context: EffectContext) -> Waveform:
        """Return the augmented waveform, and record its degradation in `context`."""
        for effects, cumulative_probabilities in self.steps:
            index = np.searchsorted(cumulative_probabilities, context.rng.random(), side="right")
            if index < len(effects) and effects[index].name not in self.missing_requirements:
                waveform = effects[index].apply(waveform, context)
        return waveform
