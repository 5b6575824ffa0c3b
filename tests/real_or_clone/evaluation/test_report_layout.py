"""The evaluation and audit reports in a real browser."""

import shutil

import pytest
import soundfile
from playwright.sync_api import sync_playwright

from real_or_clone.audit.run import audit
from real_or_clone.evaluation.run import evaluate
from tests.real_or_clone.evaluation.conftest import CLIPS, write_dataset
from tests.support.scored_clips import RuleDetector, decode_score_from_waveform, encode_score_as_waveform, patch_models

LONG_NAME = "tts_models_multilingual_multi_dataset_xtts_v2_finetuned_" * 4
OVERFLOW_SCRIPT = (
    """[...document.querySelectorAll("html, .scroll")].filter(box => box.scrollWidth > box.clientWidth).length"""
)
HEADINGS_SCRIPT = """cells => cells.map(cell => getComputedStyle(cell, "::before").content)"""


@pytest.fixture
def page():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable).new_page()


def test_reports_fit_phones_and_laptops_and_their_media_load(page, detector, output_directory, tmp_path, monkeypatch):
    detector.name = LONG_NAME
    patch_models(monkeypatch, "evaluation", detector, RuleDetector(decode_score_from_waveform))
    clips = CLIPS.assign(length_s=0.5)
    manifest = write_dataset(tmp_path / "data", clips, generator=[""] * 4 + [LONG_NAME] * 5, source=LONG_NAME)
    soundfile.write(manifest.parent / "clip3.wav", encode_score_as_waveform(2, 0.5), 16_000, format="AIFF")
    evaluate(manifest, output=output_directory, channels=["music"])
    audit(manifest, output=output_directory)
    for name in ("report.html", "audit.html"):
        page.goto((output_directory / name).as_uri())
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OVERFLOW_SCRIPT) == 0, (name, width)
    cue_cells = page.locator("tr", has_text="loudness").locator("td")
    assert cue_cells.evaluate_all(HEADINGS_SCRIPT)[1:3] == ['"typical real"', '"typical clone"']

    page.goto((output_directory / "report.html").as_uri())
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth > 0)") == [True] * 5
    page.keyboard.press("Tab")  # A browser plays audio only after user input.
    durations_s = page.locator("audio").evaluate_all(
        "players => Promise.all(players.map(player => player.play().then(() => player.duration)))"
    )
    assert durations_s == pytest.approx([0.5] * 4, abs=0.15)
