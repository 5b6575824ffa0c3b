"""Which of a model's labels mean fake. A wrong guess inverts every metric, so ambiguous names are never guessed."""

from collections.abc import Callable, Sequence
from pathlib import Path

from airealnet.labels import is_clone_label

type LabelPrompt = Callable[[str, list[str]], str]
"""Given a model's name and its labels, returns the label that means fake."""


def find_fake_labels(labels: Sequence[str]) -> list[str]:
    """Return the labels whose names mean fake, or an empty list if any name is ambiguous."""
    meanings = [is_clone_label(label) for label in labels]
    if len(labels) == 2 and meanings.count(None) == 1:
        is_unknown_fake = False in meanings
        meanings = [is_unknown_fake if meaning is None else meaning for meaning in meanings]
    if None in meanings or (len(labels) > 1 and False not in meanings):
        return []
    return [label for label, is_fake in zip(labels, meanings, strict=True) if is_fake]


def match_label_options(options: Sequence[str], labels: Sequence[str], location: str) -> dict[str, str]:
    """Map the `--fake-label` values that apply to the model at `location` to the labels that they name.

    A value is `LABEL` or `MODEL=LABEL`, where `MODEL` may be the last components of the model's path.
    """
    absolute_path = Path(location).expanduser().resolve().as_posix()
    matches = {}
    for option in options:
        model, separator, label = option.rpartition("=")
        if separator and label in labels and (model == location or absolute_path.endswith(f"/{model}")):
            matches[option] = label
    return matches or {option: option for option in options if option in labels}


def select_fake_labels(
    name: str, labels: list[str], requested_labels: Sequence[str], ask_label: LabelPrompt | None
) -> list[str]:
    """Return `requested_labels`, else those found by name, else the one that `ask_label` returns.

    The list is empty for a model whose single output means real.

    Raises:
        ValueError: If no label is selected, or every label is.
    """
    fake_labels = list(requested_labels) or find_fake_labels(labels)
    if not fake_labels and len(labels) == 1 and is_clone_label(labels[0]) is False:
        return []
    if not fake_labels and ask_label:
        fake_labels = [ask_label(name, labels)]
    if not fake_labels:
        raise ValueError(
            f"can't tell which label of {name} means fake; name one of {', '.join(labels)} with --fake-label"
        )
    if len(labels) > 1 and set(fake_labels) == set(labels):
        raise ValueError(f"--fake-label names every label of {name}; use --fake-label MODEL=LABEL")
    return fake_labels
