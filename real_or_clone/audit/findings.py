"""An audit's measurements as sentences: what is wrong, what to do about it, and what could not be checked."""

from collections.abc import Iterable, Iterator

from real_or_clone.audit.record import AuditRecord, Cue, DatasetAudit, DuplicateGroup, Finding, Measurements, ModelAudit
from real_or_clone.audit.tables import build_unreadable_table, list_cue_tests, sort_cues
from real_or_clone.intervals import MIN_CLIP_COUNT

MAX_EXAMPLE_COUNT = 3
# For each numeric cue, the phrases for clones with a higher and with a lower value.
DIFFERENCE_PHRASES = {
    "length": ("are {:.1f} s longer", "are {:.1f} s shorter"),
    "leading silence": ("start with {:.2f} s more silence", "start with {:.2f} s less silence"),
    "trailing silence": ("end with {:.2f} s more silence", "end with {:.2f} s less silence"),
    "loudness": ("are {:.0f} dB louder", "are {:.0f} dB quieter"),
    "bandwidth": ("reach {:,.0f} Hz higher", "end {:,.0f} Hz lower"),
}
REMEDIES = {
    "length": "Cut both classes to the same lengths.",
    "leading silence": "Trim the silence of both classes.",
    "trailing silence": "Trim the silence of both classes.",
    "loudness": "Level both classes.",
    "bandwidth": "Filter both classes to the same band.",
    "sample rate": "Resample both classes to the lowest of the rates.",
    "codec": "Pass both classes through the same codecs.",
    "source": "Take real clips and clones from the same sources, or test on sources that training lacks.",
}
VERDICT_FAULTS = {
    ("real", "wrong"): "calls {wrong_after:,} of {clips:,} real clips clone ({wrong_before:,} before)",
    ("clone", "wrong"): "calls {wrong_after:,} of {clips:,} clones real ({wrong_before:,} before)",
    ("real", "undecided"): "can't decide on {undecided_after:,} of {clips:,} real clips ({undecided_before:,} before)",
    ("clone", "undecided"): "can't decide on {undecided_after:,} of {clips:,} clones ({undecided_before:,} before)",
}


def add_findings(record: Measurements) -> AuditRecord:
    """Return `record` with its `findings`, `not_checked`, `remarks` and `conclusion`."""
    dataset = record["dataset"]
    findings = [*_list_leak_findings(dataset), *_list_shortcut_findings(dataset["cues"])] if dataset else []
    findings += [finding for model in record["models"] for finding in _list_model_findings(model)]
    skipped_checks = _list_skipped_checks(record)
    if findings:
        conclusion = {"status": "faults", "message": f"The audit found {_format_count(len(findings), 'problem')}."}
    elif skipped_checks:
        message = "The audit is incomplete. The checks that could run found no fault."
        conclusion = {"status": "incomplete", "message": message}
    else:
        conclusion = {"status": "clean", "message": "Nothing was flagged."}
    remarks = _list_remarks(dataset) if dataset else []
    return {**record, "findings": findings, "not_checked": skipped_checks, "remarks": remarks, "conclusion": conclusion}


def _list_remarks(dataset: DatasetAudit) -> list[str]:
    generators = dataset["generators"]
    if not generators["crossing"]:
        return []
    return [
        f"More than one split has clips of {_format_count(len(generators['crossing']), 'generator')} "
        f"({_format_affected(generators['affected'])}). That is no fault, but only the EER on unseen generators "
        "says how a detector generalizes to new ones."
    ]


def _list_skipped_checks(record: Measurements) -> list[str]:
    """A check that could not run must not read as a pass."""
    messages = []
    models = record["models"]
    if dataset := record["dataset"]:
        if len(dataset["splits"]) < 2:
            messages.append("Leaks between splits: the data has fewer than two.")
        else:
            if count := record["data"]["clips"] - sum(dataset["splits"].values()):
                messages.append(f"Leaks through {count:,} clips that have no split; the trainer would train on them.")
            if count := record["data"]["clips"] - dataset["speakers"]["clips_named"]:
                messages.append(f"The speakers of {count:,} clips, which the data does not name.")
        tests = [test for cue in dataset["cues"] for test in list_cue_tests(cue).values()]
        min_class_size = min(record["data"]["real"], record["data"]["clone"])
        if min_class_size < MIN_CLIP_COUNT or not any(test["flag_below"] > 0 for test in tests):
            messages.append("Cues: there are too few clips of one class to tell a shortcut from chance.")
    else:
        messages.append("The data: --models-only skipped its leaks, copies and cues.")
    for model in models:
        if min(model["classes"].values()) < MIN_CLIP_COUNT:
            counts = "{real:,} real clips and {clone:,} clones".format(**model["classes"])
            messages.append(f"Small effects on {model['name']}: {counts} are too few to show any but large ones.")
    if any("chatter" not in (entry["condition"] for entry in model["conditions"]) for model in models):
        messages.append("Chatter: it is made from real speech, and there is none in the clips or the sounds.")
    if any("watermark" not in (entry["change"] for entry in model["changes"]) for model in models):
        messages.append("Watermark: there are no watermarked copies of real clips.")
    if unreadable_rows := build_unreadable_table(record).rows:
        messages.append(f"Unreadable clips: {len(unreadable_rows):,}.")
    return messages


def _list_leak_findings(dataset: DatasetAudit) -> Iterator[Finding]:
    speakers = dataset["speakers"]
    duplicates = dataset["duplicates"]
    groups = duplicates["groups"]
    if count := len(speakers["crossing"]):
        yield Finding(
            kind="leak",
            subject="speakers",
            message=f"More than one split has the voice of {_format_count(count, 'speaker')} "
            f"({_format_affected(speakers['affected'])}), so a detector can pass by recognizing the voice. "
            "Keep each speaker in one split. "
            f"Speakers: {_format_examples([speaker['name'] for speaker in speakers['crossing']])}.",
        )
    if count := duplicates["crossing"]:
        yield Finding(
            kind="leak",
            subject="duplicates",
            message=f"More than one split has a copy of {_format_count(count, 'recording')} "
            f"({_format_affected(duplicates['affected'])}), so a detector is tested on what it was trained on. "
            "Remove the copies from the later split. "
            + _format_duplicates((group for group in groups if group["crosses_splits"]), "split"),
        )
    if count := duplicates["across_datasets"]:
        yield Finding(
            kind="leak",
            subject="datasets",
            message=f"More than one of the datasets given has a copy of {_format_count(count, 'recording')}, so "
            "they are not independent. Remove the copies before you train on one and test on another. "
            + _format_duplicates((group for group in groups if group["crosses_datasets"]), "dataset"),
        )
    if duplicates["within_splits"]:
        counts = [
            f"{_format_count(count, 'clip')} {f'in {split}' if split else 'without a split'}"
            for split, count in duplicates["within_splits"].items()
        ]
        yield Finding(
            kind="copies",
            subject="duplicates",
            message=f"Some clips repeat another ({' and '.join(counts)}), so those recordings count more than once. "
            "Keep one copy of each. " + _format_duplicates(filter(_has_repeat_within_split, groups), "split"),
        )
    if count := duplicates["mixed_labels"]:
        yield Finding(
            kind="labels",
            subject="duplicates",
            message=f"Copies of {_format_count(count, 'recording')} are labelled both real and clone. Listen to "
            "them, and correct the labels unless the clone is a vocoded or converted copy. "
            + _format_duplicates((group for group in groups if group["mixed_labels"]), "label"),
        )


def _has_repeat_within_split(group: DuplicateGroup) -> bool:
    return len({(clip["dataset"], clip["split"], clip["label"]) for clip in group["clips"]}) < len(group["clips"])


def _format_duplicates(groups: Iterable[DuplicateGroup], key: str) -> str:
    """Name the files of each group, with each one's value of `key`."""
    descriptions = []
    for group in groups:
        names = [f"{clip['path']} ({clip[key]})" if clip[key] else clip["path"] for clip in group["clips"]]
        descriptions.append(_format_examples(names, " = "))
    return f"Files: {_format_examples(descriptions, '; ')}."


def _format_examples(names: list[str], separator: str = ", ") -> str:
    remainder = [f"{len(names) - MAX_EXAMPLE_COUNT:,} more"] if len(names) > MAX_EXAMPLE_COUNT else []
    return separator.join([*names[:MAX_EXAMPLE_COUNT], *remainder])


def _list_shortcut_findings(cues: list[Cue]) -> Iterator[Finding]:
    for cue in sort_cues(cues):
        if cue["flagged"] and "explained_by" not in cue:
            side_effects = [other["cue"] for other in cues if other.get("explained_by") == cue["cue"]]
            yield Finding(kind="shortcut", subject=cue["cue"], message=_describe_shortcut(cue, side_effects))


def _describe_shortcut(cue: Cue, side_effects: list[str]) -> str:
    name = cue["cue"]
    eer, protocol = min(
        (test["eer"], protocol) for protocol, test in list_cue_tests(cue).items() if test["eer"] <= test["flag_below"]
    )
    if name in DIFFERENCE_PHRASES and (difference := cue["clone_minus_real"]):
        phrase = DIFFERENCE_PHRASES[name][difference < 0].format(abs(difference))
        observation = f"Clones {phrase} than real clips (typically {cue['clone']} against {cue['real']})."
    elif counts := cue["most_telling"]:
        value = f"{counts['value']} {cue['unit']}".strip()
        observation = (
            f"The classes differ in {name}: it is {value} for {_format_count(counts['real'], 'real clip')} "
            f"and {_format_count(counts['clone'], 'clone')}."
        )
    else:
        observation = (
            f"The classes differ in the distribution of {name} (clones {cue['clone']}, real clips {cue['real']})."
        )
    sentences = [observation, f"That alone tells them apart with an EER of {eer:.1%} {protocol}, where 50% is chance."]
    if side_effects:
        sentences.append(f"It also explains their difference in {' and '.join(side_effects)}.")
    sentences.append(REMEDIES.get(name.removesuffix(" column"), f"Give both classes the same mix of {name}."))
    return " ".join(sentences)


def _list_model_findings(model: ModelAudit) -> Iterator[Finding]:
    for condition in model["conditions"]:
        faults = [
            VERDICT_FAULTS[label, fault].format_map(entry)
            for label, entry in condition["classes"].items()
            for fault in entry["faults"]
        ]
        if faults:
            yield Finding(
                kind="model",
                subject=condition["condition"],
                message=f"Under the {condition['condition']} condition ({condition['channel']['summary']}), "
                f"{model['name']} {' and '.join(faults)}. Don't rely on it for such recordings until it has been "
                "trained with that condition in both classes.",
            )
    for change in model["changes"]:
        if change["flagged"]:
            yield Finding(
                kind="model",
                subject=change["change"],
                message=f'The change "{change["change"]}" says nothing of who spoke, yet it moves the p_clone of '
                f"{model['name']} by {100 * change['p_clone_change']:.0f} points on average, and takes "
                f"{change['flipped']:.0%} of clips across 50%. Train with that change applied to both classes.",
            )


def _format_affected(counts: dict[str, int]) -> str:
    return " and ".join(_format_count(count, f"{split} clip") for split, count in counts.items() if count)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
