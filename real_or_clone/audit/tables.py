"""The tables behind an audit's findings."""

from collections.abc import Mapping

from builders.schema import SPLITS
from real_or_clone.audit.model import MAX_MOVEMENT, MAX_VERDICT_CHANGE
from real_or_clone.audit.record import Cue, CueTest, DatasetAudit, DuplicateGroup, Measurements, ModelAudit
from real_or_clone.reporting.pages import MISSING, TextTable


def list_cue_tests(cue: Cue) -> dict[str, CueTest]:
    """Return the tests of `cue` that could run, each by a phrase that describes it."""
    tests = {"on held-out clips": cue["held_out"], "from train to test": cue["train_to_test"]}
    return {phrase: test for phrase, test in tests.items() if test}


def sort_cues(cues: list[Cue]) -> list[Cue]:
    """Return the flagged cues first and the strongest of them first, with those that another explains after them."""

    def rank_cue(cue: Cue) -> tuple[bool, bool, float]:
        eer = min((test["eer"] for test in list_cue_tests(cue).values()), default=0.5)
        return not cue["flagged"], "explained_by" in cue, eer

    return sorted(cues, key=rank_cue)


def build_summary_tables(record: Measurements) -> list[TextTable]:
    """Return the tables of leaks and cues, and two for each model."""
    dataset = record["dataset"]
    tables = [_build_leak_table(dataset), _build_cue_table(dataset)] if dataset else []
    for model in record["models"]:
        tables += [_build_condition_table(model), _build_perturbation_table(model)]
    return tables


def build_detail_tables(record: Measurements) -> list[TextTable]:
    """Return the nonempty lists of leaked names, duplicates and unreadable clips."""
    tables = []
    if dataset := record["dataset"]:
        for noun, overlap in {"speaker": dataset["speakers"], "generator": dataset["generators"]}.items():
            rows = [[row["name"], *(f"{row.get(split):,}" for split in SPLITS)] for row in overlap["crossing"]]
            tables.append(TextTable(f"{noun.capitalize()}s that cross splits", [noun, *SPLITS], rows, "Clips."))
        tables.append(_build_duplicate_table(dataset["duplicates"]["groups"]))
    return [table for table in [*tables, build_unreadable_table(record)] if table.rows]


def build_unreadable_table(record: Measurements) -> TextTable:
    """Return the clips that the dataset audit or a model could not read."""
    sections: list[DatasetAudit | ModelAudit | None] = [record["dataset"], *record["models"]]
    reasons = {clip["id"]: clip["reason"] for section in sections if section for clip in section["unreadable"]}
    return TextTable("Unreadable clips", ["clip", "reason"], list(map(list, reasons.items())), text_columns=2)


def _build_duplicate_table(groups: list[DuplicateGroup]) -> TextTable:
    rows = []
    for number, group in enumerate(groups, 1):
        first, *others = ([clip[key] for key in ("path", "dataset", "split", "label")] for clip in group["clips"])
        rows.append([f"group {number}", *first, f"{group['similarity']:.2f}"])
        rows += [["", *cells, ""] for cells in others]
    note = "Groups that cross splits come first. Similarity is 0.5 by chance and 1 for an exact copy."
    return TextTable("Duplicates", ["", "file", "dataset", "split", "label", "similarity"], rows, note, 5)


def _build_leak_table(dataset: DatasetAudit) -> TextTable:
    later_splits = [split for split in SPLITS[1:] if split in dataset["splits"]]

    def build_row(title: str, total: int, crossing_count: int, affected: dict[str, int]) -> list[str]:
        cells = (f"{affected[split]:,} of {dataset['splits'][split]:,}" for split in later_splits)
        return [title, f"{total:,}", f"{crossing_count:,}", *cells]

    speakers = dataset["speakers"]
    generators = dataset["generators"]
    duplicates = dataset["duplicates"]
    rows = [
        build_row("speakers", speakers["names"], len(speakers["crossing"]), speakers["affected"]),
        build_row("generators", generators["names"], len(generators["crossing"]), generators["affected"]),
        build_row("recordings with copies", len(duplicates["groups"]), duplicates["crossing"], duplicates["affected"]),
    ]
    header = ["", "in all", "in several splits", *(f"{split} clips affected" for split in later_splits)]
    note = "A clip is affected if its speaker, generator or recording is also in an earlier split."
    return TextTable("Leaks", header, rows, note)


def _build_cue_table(dataset: DatasetAudit) -> TextTable:
    def format_eer(test: CueTest | None) -> str:
        return f"{100 * test['eer']:.1f} [{max(100 * test['flag_below'], 0):.1f}]" if test else MISSING

    rows = []
    for cue in sort_cues(dataset["cues"]):
        eers = map(format_eer, (cue["held_out"], cue["train_to_test"]))
        rows.append([cue["cue"], cue["real"], cue["clone"], *eers, _format_flag(cue)])
    header = ["cue", "typical real", "typical clone", "EER %, held out", "EER %, train to test", ""]
    note = (
        "The strongest cue comes first; 50% is chance. "
        "In brackets: the EER below which a cue is flagged, given the amount of data."
    )
    return TextTable("EER from one trivial cue", header, rows, note, 3)


def _build_condition_table(model: ModelAudit) -> TextTable:
    count_keys = ("clips", "wrong_before", "wrong_after", "undecided_before", "undecided_after")
    rows = []
    for condition in model["conditions"]:
        for index, (label, entry) in enumerate(condition["classes"].items()):
            counts = (f"{entry.get(key):,}" for key in count_keys)
            rows.append(["" if index else condition["condition"], label, *counts, _format_flag(entry)])
    header = ["condition", "class", *(key.replace("_", " ") for key in count_keys), ""]
    notes = [
        "A verdict is wrong if it names the other class; uncertain and no speech are undecided.",
        "A class is flagged if significantly more than {wrong:.0%} of it became wrong, or {undecided:.0%} "
        "undecided.".format(**MAX_VERDICT_CHANGE),
        *(f"{condition['condition']}: {condition['channel']['summary']}." for condition in model["conditions"]),
    ]
    title = f"Verdicts of {model['name']} with backgrounds and a denoiser"
    return TextTable(title, header, rows, " ".join(notes), 2)


def _build_perturbation_table(model: ModelAudit) -> TextTable:
    def format_percent(fraction: float | None) -> str:
        return MISSING if fraction is None else f"{100 * fraction:.1f}"

    rows = [["unchanged", str(model["clips"]), *[MISSING] * 4, format_percent(model["eer"]), ""]]
    for change in model["changes"]:
        sizes = [f"{change['movement']:.2f}", f"{change['shift']:+.2f}", f"{change['p_clone_change']:.3f}"]
        rates = [format_percent(change["flipped"]), format_percent(change["eer"])]
        rows.append([change["change"], str(change["clips"]), *sizes, *rates, _format_flag(change)])
    header = ["change", "clips", "movement", "shift", "change in p_clone", "flipped %", "EER %", ""]
    note = (
        "Movement is the mean absolute change in log-odds, over their standard deviation between clips "
        f"({model['spread']:.1f}). It is flagged if significantly above {MAX_MOVEMENT}. "
        "A positive shift is towards clone."
    )
    return TextTable(f"Scores of {model['name']} after changes that should not matter", header, rows, note)


def _format_flag(entry: Mapping[str, object]) -> str:
    if "explained_by" in entry:
        return f"from {entry['explained_by']}"
    return "FLAGGED" if entry["flagged"] else ""
