"""Which of a model's outputs means what. The order differs between checkpoints, so it is always read by name."""

import re
from collections.abc import Mapping
from typing import Any

from airealnet.config import ModelConfig

CLONE_LABEL = "AIVoice"
REAL_LABEL = "HumanVoice"
NO_SPEECH_LABEL = "NoSpeech"
# The order of our datasets, and that of the published AIRealNet card.
LABEL_ORDERS = {"data": (REAL_LABEL, CLONE_LABEL), "card": (CLONE_LABEL, REAL_LABEL)}

# The class names of manifests, directories and models. Fine-tuning recipes copy a dataset's names into `id2label`.
REAL_WORDS = ("real", "bonafide", "bona-fide", "human", "genuine", "authentic", REAL_LABEL)
CLONE_WORDS = (
    "clone", "fake", "spoof", "cloned", "spoofed", "deepfake", "synthetic", "ai", "ai-generated", CLONE_LABEL,
)  # fmt: skip


def _normalize_label(label: str) -> str:
    return re.sub(r"[\W\d_]", "", label.lower())


# Published models also use these words, alone or in compounds. In a manifest they are too ambiguous.
_REAL = "|".join([*map(_normalize_label, REAL_WORDS), "natural|original"])
_CLONE = "|".join(
    [*map(_normalize_label, CLONE_WORDS), "(?:deep)?faked|synth(?:esi[sz]ed)?|generated|tts|artificial|machine"]
)
_FILLER = "voice|speech|audio|sample|recording|label|class|made|is"
# The whole name must match: `anti-spoof` and `fake_free` contain a clone word and mean the opposite.
_LABEL_PATTERN = rf"(?:{_FILLER})*(?P<negated>not|non|no|un)?(?:(?P<clone>{_CLONE})+|(?:{_REAL})+)(?:{_FILLER})*"


def is_clone_label(label: str) -> bool | None:
    """Return True for `spoof` or `AIVoice`, False for `bona-fide` or `not_fake`, and None for `LABEL_0`."""
    match = re.fullmatch(_LABEL_PATTERN, _normalize_label(label))
    return None if match is None else bool(match["clone"]) != bool(match["negated"])


def clone_index(id2label: Mapping[Any, str]) -> int:
    """Find the output that means a clone.

    Args:
        id2label: A model config's label names by output index.

    Returns:
        The index of the clone label, 0 or 1.

    Raises:
        ValueError: If there are not two labels, exactly one of which names a clone.
    """
    indices = [int(index) for index, name in id2label.items() if is_clone_label(str(name))]
    if len(id2label) != 2 or len(indices) != 1:
        raise ValueError(f"id2label must have two labels, one named clone or {CLONE_LABEL}, got {dict(id2label)}")
    return indices[0]


def clone_margins(logits: Any, config: ModelConfig) -> Any:
    """Subtract the real logit from the clone logit.

    Args:
        logits: An array or tensor whose last axis starts with the two logits.
        config: The model's config, which has `id2label`.

    Returns:
        The margins, without the last axis. Higher means more likely a clone.

    Raises:
        ValueError: As `clone_index` does.
    """
    index = clone_index(config.id2label)
    return logits[..., index] - logits[..., 1 - index]
