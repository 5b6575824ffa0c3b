"""The plain-language text of a result, shared by the terminal, the page and the case report.

Every function takes the JSON data of `Result.to_dict()`, or one of its sides, speakers or spans.
"""

import math
from collections.abc import Mapping
from typing import Any

HEADLINES = {
    "real": "Probably a human voice",
    "clone": "Probably an AI voice",
    "uncertain": "Can't tell",
    "no_speech": "No speech found",
}
# These reasons for `uncertain` are positive findings, which "Can't tell" would hide in a list.
FINDING_HEADLINES = {"partly_fake": "Part of it may be AI", "declares_ai": "The file says that it is AI"}
SUSPICION_ORDER = ("no_speech", "real", "uncertain", "finding", "clone")
VERDICT_DESCRIPTIONS = {
    "real": "sounds like a human voice",
    "clone": "sounds AI-generated, in whole or in part",
    "no_speech": "there is no speech to judge",
}
REASON_DESCRIPTIONS = {
    "too_short": "there is too little speech to say",
    "poor_audio": "noise, echo or processing hides the evidence",
    "partly_fake": "a part of it may be AI-generated",
    "weak_segment": "a short part scores high, which also happens by chance",
    "declares_ai": "it sounds human, but the file says that AI made it",
    "incomplete": "not all of the recording could be checked",
    "many_speakers": "the evidence is too weak to single out one of so many speakers",
    "borderline": "the evidence is too weak to say",
}
LEAN_DESCRIPTIONS = {"real": "leans human", "clone": "leans AI"}
MATCH_DESCRIPTIONS = {
    "same": "sounds like the reference voice",
    "different": "does not sound like the reference voice",
    "uncertain": "may or may not be the reference voice",
}
MATCH_REASON_DESCRIPTIONS = {
    "no_speech": "there is no speech to compare",
    "too_short": "there is too little speech to compare",
    "bad_references": "the reference recordings can't be relied on",
    "uncalibrated": "this comparison of voices is not calibrated",
    "incomplete": "not all of the recording could be checked",
    "borderline": "the likeness is too weak to say",
}
CHANNEL_NAMES = {0: "left channel", 1: "right channel"}
CAVEAT = "A verdict is evidence, not proof. Confirm it another way before you act on it."
REAL_CAVEAT = "Sounding human does not show who is speaking, and an edit of a word or two would not be noticed."
REFERENCE_CAVEAT = (
    "A likeness of voices is not an identification. Relatives, impersonators and clones can sound alike, and illness "
    "or a bad line can make one person sound different."
)

type ResultData = Mapping[str, Any]


def get_headline(result: ResultData) -> str:
    """Return the verdict in a few words. An `uncertain` one has its finding, or else its lean."""
    if headline := _get_finding_headline(result):
        return headline
    if result["warnings"] and result["verdict"] != "clone" and result["lean"] != "clone":
        return "Not fully checked"
    headline = HEADLINES[result["verdict"]]
    return f"{headline}, {LEAN_DESCRIPTIONS[result['lean']]}" if result["lean"] else headline


def compute_suspicion_rank(result: ResultData) -> float:
    """Return a sort key that is higher for a more suspect result: by verdict first, and then by log-odds."""
    level = "finding" if _get_finding_headline(result) else result["verdict"]
    if level == "no_speech" and result["warnings"]:
        level = "uncertain"
    return SUSPICION_ORDER.index(level) + math.atan(result["log_odds"]) / math.pi


def _get_finding_headline(result: ResultData) -> str | None:
    """The file's own AI label counts whatever the reason for `uncertain` is."""
    declares_ai = result["verdict"] == "uncertain" and (result["provenance"] or {}).get("declares_ai")
    return FINDING_HEADLINES.get(result["reason"]) or (FINDING_HEADLINES["declares_ai"] if declares_ai else None)


def describe_verdict(result: ResultData) -> str:
    """Return what the verdict of a result, side or speaker means. `uncertain` gets its reason and its lean."""
    if result["verdict"] != "uncertain":
        return VERDICT_DESCRIPTIONS[result["verdict"]]
    description = REASON_DESCRIPTIONS[result["reason"] or "borderline"]
    if not (lean := result.get("lean")):
        return description
    subject = "the checked part" if result["reason"] == "incomplete" else "on balance it"
    return f"{description}; {subject} {LEAN_DESCRIPTIONS[lean]}"


def describe_score(p_clone: float, calibrated: bool) -> str:
    """Return `p_clone` with its unit, which is a probability only if the detector is `calibrated`."""
    score = format_score(p_clone, calibrated)
    return f"{score} probability of a clone" if calibrated else f"{score}, uncalibrated"


def describe_prior(result: ResultData) -> str | None:
    """Return a sentence on `p_clone_given_prior`, or None if the result has none."""
    if result.get("p_clone_given_prior") is None:
        return None
    probability = format_percent(result["p_clone_given_prior"])
    return (
        f"If {100 * result['prior']:.3g}% of such recordings are clones, the probability for this one is {probability}."
    )


def select_matched_voice(result: ResultData) -> ResultData:
    """Return the speaker that the result's `reference_match` is about, or `result` if it has only one voice.

    Another speaker's verdict must not be attributed to the voice that matches.
    """
    match = result["reference_match"]
    if len(result.get("speakers", ())) < 2 or match["speaker"] is None:
        return result
    return result["speakers"][match["speaker"]] | {"reference_match": match}


def describe_match_verdict(match: ResultData) -> str:
    """Return whether the voice is that of the references, from a `reference_match`."""
    description = MATCH_DESCRIPTIONS[match["verdict"]]
    return f"{description} ({MATCH_REASON_DESCRIPTIONS[match['reason']]})" if match["reason"] else description


def describe_reference_match(result: ResultData) -> str:
    """Return a sentence with both answers on a result or speaker: is it this voice, and is it synthetic."""
    if result["verdict"] == "no_speech":
        return "There is no speech to compare with the reference voice."
    voice = select_matched_voice(result)
    match = voice["reference_match"]
    subject = get_speaker_name(voice).capitalize() if "speaker" in voice else "It"
    if voice is not result and match["verdict"] == "different":
        return "None of the speakers sounds like the reference voice."
    if voice["verdict"] == "uncertain":
        lean = f" (it {LEAN_DESCRIPTIONS[voice['lean']]})" if voice.get("lean") else ""
        synthesis = f"may or may not be AI-generated{lean}"
    else:
        synthesis = "sounds AI-generated" if voice["verdict"] == "clone" else "sounds human"
    sentence = f"{subject} {describe_match_verdict(match)}, and {synthesis}."
    if (match["verdict"], voice["verdict"]) == ("same", "clone"):
        return f"{sentence} It may be a clone of that person."
    return sentence


def describe_provenance(provenance: ResultData) -> str:
    """Return a sentence on what the file's metadata claims."""
    if provenance["signature"] == "invalid" and provenance["kind"] == "aigc":
        return "This file has a tag that says that AI made it, but the tag is damaged."
    if provenance["signature"] == "invalid":
        claim = "says that AI made it" if provenance["declares_ai"] else "carries content credentials"
        return f"This file {claim}, but its signature is damaged or forged."
    if not provenance["declares_ai"]:
        return "This file carries content credentials, which make no claim of AI."
    producer = provenance["by"]
    possessive = "" if not producer else f"{producer}' " if producer.endswith("s") else f"{producer}'s "
    return f"This file says that {possessive}AI made it."


def get_side_name(side: ResultData) -> str:
    """Return the track and channel of a side, speaker or span, such as "track 2, left channel", or "" for neither."""
    names = []
    if side.get("track") is not None:
        names.append(f"track {side['track'] + 1}")
    if side.get("channel") is not None:
        names.append(CHANNEL_NAMES.get(side["channel"], f"channel {side['channel'] + 1}"))
    return ", ".join(names)


def get_speaker_name(speaker: ResultData) -> str:
    """Return a name such as "speaker 1". Names count from 1, and the `speaker` index from 0."""
    return f"speaker {speaker['speaker'] + 1}"


def format_percent(probability: float) -> str:
    """Return a whole percentage, clamped to "<1%" and ">99%", beyond which the calibration is not reliable."""
    return "<1%" if probability < 0.01 else ">99%" if probability > 0.99 else f"{probability:.0%}"


def format_score(p_clone: float, calibrated: bool) -> str:
    """Return a percentage if the detector is `calibrated`, and otherwise a text such as "score 0.92"."""
    return format_percent(p_clone) if calibrated else f"score {p_clone:.2f}"


def format_duration(seconds: float) -> str:
    """Return minutes and whole seconds, such as "1:05"."""
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes}:{remainder:02}"


def format_span(span: ResultData) -> str:
    """Return a time range, with its track and channel if it has them, such as "0:10.0-0:17.0 (right)"."""
    times = (divmod(round(span[key] * 10), 600) for key in ("start_s", "end_s"))
    time_range = "-".join(f"{minutes}:{tenths / 10:04.1f}" for minutes, tenths in times)
    side_name = get_side_name(span).removesuffix(" channel")
    return f"{time_range} ({side_name})" if side_name else time_range
