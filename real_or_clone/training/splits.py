"""Selects the training and validation rows, and assigns cross-validation folds. Test rows are dropped here."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airealnet.inference import map_with_prefetch
from builders.schema import CLONE, LABEL_NAMES
from real_or_clone.training.settings import Settings
from real_or_clone.utils.files import compute_file_sha256
from real_or_clone.utils.logging import logger

MAX_VALIDATION_CLIPS_PER_CLASS = 1500
FOLD_COUNT = 5
CLIP_GROUP_PREFIX = "clip "
# A grouping is too coarse for folds if one group exceeds this fraction of a class.
MAX_GROUP_FRACTION = 0.7


def select_training_rows(rows: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """Drop the test rows, and add the columns `sha256` and `is_training`, which is false for validation rows.

    The result is sorted by `sha256`, so that neither file names nor row order change a model.

    Raises:
        FileNotFoundError: If an audio file is missing.
        ValueError: If a class has too few clips.
    """
    rows = rows[rows["split"] != "test"]
    if missing_paths := [path for path in rows["path"] if not Path(path).is_file()]:
        raise FileNotFoundError(f"{len(missing_paths)} of the audio files are missing, such as {missing_paths[0]}")
    rows = rows.assign(sha256=list(map_with_prefetch(compute_file_sha256, rows["path"])))
    rows = rows.sort_values("sha256", kind="stable", ignore_index=True)
    is_validation = (rows["split"] == "validation") & (not settings.train_on_validation)
    require_both_classes(rows[~is_validation], "train", 1 if is_validation.any() and not settings.fits_ridge else 2)
    if not settings.fits_ridge or (settings.lora_rank and not settings.calibration_folds):
        # Without cross-validation, calibration needs validation rows.
        if not is_validation.any():
            is_validation = hold_out_validation(rows, settings.validation_share, settings.view_seed)
        require_both_classes(rows[is_validation], "validation", 1)
    is_excess = is_validation & (is_validation.groupby(rows["label"]).cumsum() > MAX_VALIDATION_CLIPS_PER_CLASS)
    return rows.assign(is_training=~is_validation)[~is_excess].reset_index(drop=True)


def assign_folds(rows: pd.DataFrame, seed: int) -> NDArray[np.int64]:
    """Return each row's fold. A fold has whole origins if the rows name them, or else whole generators and speakers."""
    groupings = [_assign_groups(rows), CLIP_GROUP_PREFIX + rows["sha256"]]
    if "origin" in rows:
        groupings.insert(0, ("origin " + rows["origin"].astype("str").replace("", None)).fillna(groupings[0]))
    for groups in groupings:
        sizes = pd.crosstab(groups, rows["label"])
        if (sizes.max() <= MAX_GROUP_FRACTION * sizes.sum()).all():
            break
    _warn_if_ungrouped(groups, rows["label"])
    fractions = (sizes / sizes.sum()).sample(frac=1, random_state=seed)
    fold_fractions = np.zeros((FOLD_COUNT, len(LABEL_NAMES)))
    fold_by_group = {}
    for group, fraction in sorted(
        zip(fractions.index, fractions.to_numpy(), strict=True), key=lambda pair: -pair[1].sum()
    ):
        fold_by_group[group] = int((fold_fractions @ fraction).argmin())
        fold_fractions[fold_by_group[group]] += fraction
    return groups.map(fold_by_group).to_numpy()


def require_both_classes(rows: pd.DataFrame, split: str, min_count: int) -> None:
    """Raise ValueError if a class has fewer than `min_count` of the rows."""
    for label, name in enumerate(LABEL_NAMES):
        if (count := int((rows["label"] == label).sum())) < min_count:
            raise ValueError(f"the {split} rows have {count} {name} clips; training needs at least {min_count}")


def hold_out_validation(rows: pd.DataFrame, fraction: float, seed: int) -> pd.Series:
    """Return a mask of whole generators and speakers that covers about `fraction` of each class of each source."""
    groups = _assign_groups(rows)
    held_out_groups = set[str]()
    for _, members in groups.groupby([rows["source"], rows["label"]]):
        held_out_groups |= _select_groups(members, held_out_groups, fraction, seed)
    mask = groups.isin(held_out_groups)
    for _, members in groups.groupby(rows["label"]):
        if not mask[members.index].any():
            held_out_groups |= _select_groups(members, held_out_groups, fraction, seed)
            mask = groups.isin(held_out_groups)
    for _, members in groups.groupby(rows["label"]):
        if mask[members.index].nunique() == 1:
            clips = CLIP_GROUP_PREFIX + rows["sha256"][members.index]
            groups[members.index] = clips
            mask[members.index] = clips.isin(_select_groups(clips, set(), fraction, seed))
    _warn_if_ungrouped(groups, rows["label"])
    return mask


def _warn_if_ungrouped(groups: pd.Series, labels: pd.Series) -> None:
    fractions = groups.str.startswith(CLIP_GROUP_PREFIX).groupby(labels).mean()
    if names := [LABEL_NAMES[label] for label, fraction in fractions.items() if fraction > 0.5]:
        logger.warning(
            f"The {' and '.join(names)} clips can't be split by speaker or generator, so one voice may be in both "
            "training and validation, and the error rate below is optimistic."
        )


def _assign_groups(rows: pd.DataFrame) -> pd.Series:
    """Group by a clone's generator if its source has several, or else by speaker, `pair` or content."""
    generators = rows["generator"].where((rows["label"] == CLONE) & (rows["generator"] != ""))
    has_several = generators.groupby(rows["source"]).transform("nunique") > 1
    speakers = rows["speaker"].where(rows["speaker"] != "")
    # `generate` gives a real clip and its fakes one `pair`.
    clips = CLIP_GROUP_PREFIX + rows.get("pair", rows["sha256"]).astype("str").replace("", None).fillna(rows["sha256"])
    return ("generator " + generators.astype("str").where(has_several)).fillna("speaker " + speakers).fillna(clips)


def _select_groups(members: pd.Series, held_out_groups: set[str], fraction: float, seed: int) -> set[str]:
    """Select further groups until `fraction` of `members` are held out, but never more than half of them."""
    sizes = members.value_counts().to_dict()
    count = sum(sizes.get(group, 0) for group in held_out_groups)
    selected_groups = set()
    for group in sorted(
        sizes.keys() - held_out_groups, key=lambda name: hashlib.sha1(f"{seed} {name}".encode()).digest()
    ):
        if count < fraction * len(members) and count + sizes[group] <= len(members) / 2:
            count += sizes[group]
            selected_groups.add(group)
    return selected_groups
