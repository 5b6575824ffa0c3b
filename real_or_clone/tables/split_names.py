"""The one table of split words, and the inference of splits from cells, directory names and sheet names."""

import re
from collections.abc import Callable, Sequence

from real_or_clone.tables.cells import normalize_word

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "val", "valid", "dev", "development"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# Boolean columns, and the splits that TRUE and FALSE stand for.
SPLIT_FLAGS = {"is_test": ("test", "train"), "is_train": ("train", "test")}
_AFFIX = r"(?:(?:data)?sets?|data|split|part|clips|audio|files|wavs|samples|\d)*"
SPLIT_NAME = re.compile(rf"{_AFFIX}({'|'.join(SPLIT_WORDS)}){_AFFIX}")

type Location = tuple[str, ...]
"""The names of the directories above a clip, outermost first, or the name of its sheet."""


def parse_split_name(name: str) -> str:
    """Return the split that a name such as `Test`, `train_set` or `dev-data 2` stands for, or ""."""
    match = SPLIT_NAME.fullmatch(normalize_word(name))
    return SPLIT_WORDS[match[1]] if match else ""


def find_mentioned_split(name: str) -> str:
    """Return the one split that a word of `name` stands for, as in `test-clean` but also `Val Kilmer`, or ""."""
    splits = set(map(parse_split_name, re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))) - {""}
    return splits.pop() if len(splits) == 1 else ""


def infer_splits(locations: Sequence[Location], *, trust_names: bool = True) -> tuple[list[str], list[str]]:
    """Infer each clip's split from its location.

    A name that only mentions a split counts if such names cover every clip and give at least two splits.

    Args:
        locations: One entry per clip.
        trust_names: If false, exact split names must meet that condition too.

    Returns:
        Each clip's split or "", and notes. A note quotes only the one name that mentions a split, because
        notes reach published reports.
    """
    exact = {location: _find_first(location, parse_split_name) for location in set(locations)}
    mentioned = {
        location: exact[location] if exact[location][1] else _find_first(location, find_mentioned_split)
        for location in dict.fromkeys(locations)
    }
    mentioned_splits = {split for _, split in mentioned.values()}
    if len(mentioned_splits) > 1 and "" not in mentioned_splits:
        splits = {location: split for location, (_, split) in mentioned.items()}
    else:
        splits = {location: split if trust_names else "" for location, (_, split) in exact.items()}
    inferred = [
        f"Splits were inferred from names: {name} is {split}, and so on."
        for location, (name, split) in mentioned.items()
        if splits[location] and not (trust_names and exact[location][1])
    ]
    ignored = [
        f"{name} is not held out as a test split, since not all clips are named for a split. "
        "To hold it out, give a manifest a split column."
        for location, (name, split) in mentioned.items()
        if split == "test" and not splits[location] and len(mentioned_splits) > 1
    ]
    return [splits[location] for location in locations], inferred[-1:] + ignored[:1]


def _find_first(location: Location, get_split: Callable[[str], str]) -> tuple[str, str]:
    """Return the outermost name for which `get_split` gives a split, and that split."""
    return next(((name, split) for name in location if (split := get_split(name))), ("", ""))
