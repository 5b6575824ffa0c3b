"""The terms that a model's training data allows for its weights."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

TEMPLATES = Path(__file__).with_name("templates")
LICENSE_FILE = "LICENSE"
DEFAULT_DETECTOR_LICENSE = Path(__file__).parents[1] / "default_detector" / LICENSE_FILE

# Matched against a whole name without its punctuation, so that "CC-BY-4.0, research only" matches neither.
OPEN_DATA = re.compile(r"(cc0|publicdomain|pddl|unlicense|mit|apache|bsd([23]clause)?|ccby|odcby)v?\d*")
SHARE_ALIKE_DATA = re.compile(r"(ccbysa|odbl)v?\d*")


@dataclass(frozen=True)
class LicenseTerms:
    """A license for the weights, with its id in the Hub's metadata."""

    summary: str
    hub_id: str = "other"
    name: str | None = None
    """The `license_name` of a license that has no id on the Hub."""

    @property
    def text(self) -> bytes:
        return (TEMPLATES / f"{self.name or self.hub_id}.txt").read_bytes()


ATTRIBUTION = LicenseTerms("any use with credit (CC BY 4.0)", "cc-by-4.0")
SHARE_ALIKE = LicenseTerms("any use with credit and under the same terms (CC BY-SA 4.0)", "cc-by-sa-4.0")
RESEARCH = LicenseTerms("research and non-commercial use only", name="research-non-commercial")
BY_STRICTNESS = (ATTRIBUTION, SHARE_ALIKE, RESEARCH)
CUSTOM = LicenseTerms("the uses that its publisher's terms name", name="custom")


def get_allowed_terms(data_licenses: Iterable[str]) -> LicenseTerms:
    """Return the strictest terms that any data license requires. An unstated or unknown license is the strictest."""
    return max(map(_get_terms, data_licenses), key=BY_STRICTNESS.index, default=RESEARCH)


def write_license(directory: Path, allowed: LicenseTerms) -> LicenseTerms:
    """Write LICENSE and return its terms. An existing file is replaced only if it is our own and less strict."""
    path = directory / LICENSE_FILE
    if path.exists():
        terms_by_text = {terms.text: terms for terms in BY_STRICTNESS}
        existing = (terms_by_text | {DEFAULT_DETECTOR_LICENSE.read_bytes(): RESEARCH}).get(path.read_bytes())
        if existing is None:
            return CUSTOM
        if BY_STRICTNESS.index(existing) >= BY_STRICTNESS.index(allowed):
            return existing
    path.write_bytes(allowed.text)
    return allowed


def _get_terms(data_license: str) -> LicenseTerms:
    name = re.sub(r"[\W_]", "", data_license.lower())
    if OPEN_DATA.fullmatch(name):
        return ATTRIBUTION
    return SHARE_ALIKE if SHARE_ALIKE_DATA.fullmatch(name) else RESEARCH
