"""What the page shows, in Chromium."""

import csv
import hashlib
import io
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from real_or_clone_app.web import API_KEY_VARIABLE, limits
from tests.support.fake_detector import FakeDetector, encode_recording
from tests.support.media import encode_with_soundfile, make_amr, make_zip, mux_tracks
from tests.support.page_actions import choose_files, download_file, drop_paths, expect_open, get_button
from tests.support.web_server import run_server, wait_until

NOT_AUDIO = b"not a sound" * 9


def get_played_ranges(page):
    script = "({ played }) => Array.from(played, (_, index) => [played.start(index), played.end(index)])"
    return page.locator("[open] audio").evaluate(script)


def record_statuses(page):
    """Collect every text that a status line shows in `window.statuses`."""
    page.evaluate("""() => {
        window.statuses = [];
        const record = (mutations) => statuses.push(...mutations
            .filter(({ target }) => target.matches(".status"))
            .map(({ addedNodes }) => addedNodes[0]?.textContent));
        new MutationObserver(record).observe(document.body, { subtree: true, childList: true });
    }""")


def download_table(page):
    return list(csv.DictReader(io.StringIO(download_file(page, "Download the table").decode("utf-8-sig"))))


def test_result_shows_its_reason_sides_provenance_and_spans(page, client):
    name = '<img src=x onerror="window.ran=1"> {{x}} %41 é' + "w" * 80 + ".wav"
    content = encode_recording(20)
    choose_files(page, {name: content})
    expect_open(page, name, "Part of it may be AI")
    for text in ("a part of it may be AI-generated", "Left channel: sounds like a human", "<b>Acme</b>'s AI made it"):
        expect(page.locator(".verdict")).to_contain_text(text)
    assert page.evaluate("window.ran") is None

    def is_marked(channel, second):
        path = page.locator("path.suspect").nth(channel)
        return path.evaluate("(path, x) => path.isPointInFill({ x, y: 0.99 })", second)

    assert [is_marked(0, 2.5), is_marked(1, 11.5), is_marked(1, 14), is_marked(1, 18.5)] == [False, True, False, False]
    expect(page.locator(".spans button")).to_have_text(["0:10.0-0:17.0 (right) · 96%"])
    page.locator(".spans button").click()
    wait_until(lambda: get_played_ranges(page))
    assert get_played_ranges(page)[0][0] == pytest.approx(10, abs=0.2)

    api_report = client.post("/api/check", files={"file": content}).json()
    assert json.loads(download_file(page, "Download as JSON")) == api_report | {"path": name}
    assert hashlib.sha256(content).hexdigest() in download_file(page, "Download the report").decode()


def test_files_are_listed_most_suspect_first(page):
    files = {"phone.amr": make_amr(), "silence": encode_recording(9), "notes.txt": NOT_AUDIO}
    choose_files(page, files | {"call": encode_recording(20), "clone": encode_recording(8)})
    expect(page.locator("#summary")).to_have_text("4 checked, most suspect first · 1 not checked")
    expect(page.locator(".name")).to_have_text(["clone", "call", "phone.amr", "silence", "notes.txt"])
    expect(page.get_by_role("alert")).to_contain_text("Couldn't check “notes.txt”: not audio")

    # No browser plays AMR itself.
    page.get_by_text("phone.amr").click()
    page.wait_for_function("() => Math.round(document.querySelector('[open] audio')?.duration) === 3")
    page.locator("[open] .timeline").click()
    wait_until(lambda: get_played_ranges(page))
    assert get_played_ranges(page)[0][0] == pytest.approx(1.5, abs=0.2)


def test_uncertain_rows_show_their_lean_score_and_warnings(page):
    choose_files(page, {f"{seconds}.wav": encode_recording(seconds) for seconds in (13, 14, 15)})
    expect(page.locator(".outcome")).to_have_text(
        [
            "Part of it may be AI 94% probability of a clone",
            "Can't tell, leans human 15% probability of a clone",
            "Not fully checked <1% probability of a clone in the checked part",
        ]
    )
    page.get_by_text("15.wav").click()
    expect(page.locator("[open] .warning")).to_have_text("Warning: 8.5 s of <b>audio</b> could not be decoded.")


def test_speaker_button_plays_only_that_speakers_turns(page):
    choose_files(page, {"interview.wav": encode_recording(12)})
    expect(page.locator(".lane-name")).to_have_text(["Speaker 1", "Speaker 2"])
    expect(page.locator(".speakers li")).to_contain_text(["Speaker 1: sounds like a human", "Speaker 2: sounds AI"])
    get_button(page, "Play speaker 2").click()
    page.wait_for_function(
        "() => (({ paused, currentTime }) => paused && currentTime > 9)(document.querySelector('audio'))"
    )
    assert [round(start_s) for start_s, _ in get_played_ranges(page)] == [3, 9]
    assert page.locator("audio").evaluate("audio => audio.ended") is False

    assert b"<audio" not in download_file(page, "Download the report")
    with page.context.new_page() as report_page:
        report_page.set_content(download_file(page, "Download it with voice samples").decode())
        report_page.wait_for_function("() => Math.round(document.querySelectorAll('audio')[1].duration) === 2")


def test_span_plays_its_own_track_at_the_players_time(page):
    second = np.full(16_000, 1000, np.int16)
    content = mux_tracks("matroska", "pcm_s16le", [[(0, np.tile(second, 16))], [(3, np.tile(second, 2))]])
    choose_files(page, {"video.mkv": content})
    page.wait_for_function("() => Math.round(document.querySelector('audio')?.duration) === 16")
    get_button(page, "0:03.0-0:04.0 (track 2) · 99%").click()
    wait_until(lambda: get_played_ranges(page))
    assert get_played_ranges(page)[0][0] == pytest.approx(3, abs=0.2)
    assert page.locator("audio").evaluate("audio => audio.duration") == pytest.approx(5, abs=0.2)


def test_references_apply_to_earlier_and_later_results(page):
    choose_files(page, {"note.wav": encode_recording(8)})
    expect_open(page, "note.wav", "Probably an AI voice")
    choose_files(page, {"mum.wav": encode_recording(4), "hello.wav": encode_recording(1)}, "Add known recordings")
    comparison = page.locator("[open] .comparison-result")
    expect(comparison).to_contain_text("It sounds like the reference voice, and sounds AI-generated.")
    for text in ("The reference hello.wav is too short.", "Compared with mum.wav, hello.wav", "not an identification"):
        expect(comparison).to_contain_text(text)

    choose_files(page, {"stranger.wav": encode_recording(3)})
    expect(comparison).to_contain_text("It does not sound like the reference voice, and sounds human.")
    matches = [(row["reference_match"], row["references"]) for row in download_table(page)]
    assert matches == [("same", "mum.wav; hello.wav"), ("different", "mum.wav; hello.wav")]
    get_button(page, "Clear").click()
    expect(page.locator(".match")).to_have_count(0)
    expect(page.locator(".name")).to_have_text(["note.wav", "stranger.wav"])


def test_grouping_by_voice_requests_embeddings_only_once_it_is_selected(page):
    urls = []
    page.on("request", lambda request: request.method == "POST" and urls.append(request.url))
    choose_files(page, {f"{seconds}.wav": encode_recording(seconds) for seconds in (2, 8, 9, 13)})
    expect(page.locator("#summary")).to_contain_text("4 checked")
    expect(page.locator(".name")).to_have_text(["8.wav", "13.wav", "2.wav", "9.wav"])
    assert [url.endswith("return_voice=false") for url in urls] == [True] * 4

    page.get_by_label("Group by voice").check()
    expect(page.locator("#summary")).to_have_text("4 checked, grouped by voice")
    expect(page.locator(".name, .group-heading")).to_have_text(
        ["2 recordings whose voices sound alike", "8.wav", "2.wav", "Other files", "13.wav", "9.wav"]
    )
    groups = {row["path"]: row["voice_group"] for row in download_table(page)}
    assert groups == {"8.wav": "0", "2.wav": "0", "13.wav": "1", "9.wav": ""}
    page.get_by_text("8.wav").click()
    assert b"embedding" not in download_file(page, "Download as JSON")
    page.get_by_label("Group by voice").uncheck()
    expect(page.locator(".name, .group-heading")).to_have_text(["8.wav", "13.wav", "2.wav", "9.wav"])


def test_files_with_one_name_are_distinguished_removable_and_in_the_table(page):
    choose_files(page, {"=a.wav": encode_recording(2)})
    expect(page.locator(".result .file-description")).to_be_hidden()
    choose_files(page, {"=a.wav": encode_recording(8), "notes.txt": NOT_AUDIO})
    expect(page.locator(".result .name")).to_have_text(["=a.wav (2)", "=a.wav"])
    expect(page.locator(".file-description:visible")).to_contain_text(["129 kB, modified", "33 kB, modified"])
    expect(page.locator("#summary")).to_contain_text("1 not checked")
    rows = [(row["path"], row["verdict"], bool(row["error"])) for row in download_table(page)]
    assert rows == [("'=a.wav (2)", "clone", False), ("'=a.wav", "real", False), ("notes.txt", "", True)]

    page.get_by_text("=a.wav (2)").click()
    get_button(page.locator("[open]"), "Remove").click()
    expect(page.locator(".name")).to_have_text(["=a.wav", "notes.txt"])
    expect(page.locator("summary")).to_be_focused()


def test_archive_accounts_for_every_member(page):
    members = {
        "_chat.txt": "hello",
        "a.opus": encode_recording(2),
        "b": encode_recording(8),
        "c.opus": "corrupt",
        "d.jpg": "photo",
        "e.zip": make_zip({"f.wav": encode_recording(8)}),
    }
    record_statuses(page)
    choose_files(page, {"chat.zip": make_zip(members)})
    expect(page.locator("#list")).to_contain_text("Files in it that were hidden or not audio: 2.")
    expect(page.locator(".name")).to_have_text(
        [f"chat.zip{path}" for path in ("/b", "/a.opus", "/c.opus", "/e.zip", "")]
    )
    expect(page.locator("li", has_text="e.zip")).to_contain_text("inside an archive")
    expect(page.locator("#summary")).to_have_text("2 checked, most suspect first · 2 not checked")
    statuses = page.evaluate("statuses")
    assert {f"Checking… {count} of 4 done" for count in range(4)} <= set(statuses)
    assert "Uploading… 100%" not in statuses

    choose_files(page, {"text only.zip": make_zip({"_chat.txt": "hello"})})
    expect(page.get_by_text(re.compile("Couldn't check it: .* no audio"))).to_be_in_viewport()


def test_dropped_directory_counts_its_other_files_in_one_row(page, tmp_path):
    document = make_zip({"word/document.xml": "<a/>"})
    files = {
        "a.jpg": NOT_AUDIO,
        "b.docx": document,
        "._c.wav": NOT_AUDIO,
        "c.wav": encode_recording(2),
        "d.wav": NOT_AUDIO,
    }
    (tmp_path / "case").mkdir()
    for name, content in files.items():
        (tmp_path / "case" / name).write_bytes(content)
    drop_paths(page, tmp_path / "case")
    expect(page.locator("#list")).to_contain_text("Files in it that were hidden or not audio: 3.")
    expect(page.locator(".name")).to_have_text(["case/c.wav", "case/d.wav", "case"])
    page.get_by_text("case/c.wav").click()
    with page.expect_download() as download:
        get_button(page, "Download the report").click()
    assert download.value.suggested_filename == "c.wav.html"
    assert b"case/" not in download.value.path().read_bytes()


def test_archive_over_a_limit_keeps_its_results_and_a_retry_adds_the_rest(page, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARCHIVE_RECORDINGS", 1)
    choose_files(page, {"chat.zip": make_zip({"a": encode_recording(1), "b": encode_recording(8)})})
    expect(page.locator(".task")).to_contain_text("as much of one export as it can hold")
    expect(page.locator(".result .name")).to_have_text(["chat.zip/a"])
    monkeypatch.setattr(limits, "MAX_ARCHIVE_RECORDINGS", 2)
    get_button(page, "Try again").click()
    expect(page.locator(".name")).to_have_text(["chat.zip/b", "chat.zip/a"])


def test_long_recording_shows_its_progress(page, detector):
    detector.pause(after_s=64)
    choose_files(page, {"interview.wav": encode_recording(130)})
    expect(page.locator(".status")).to_have_text(re.compile(r"Checking… 1:0\d done"))
    assert page.locator("progress").evaluate("bar => bar.value") == pytest.approx(0.5, abs=0.05)
    detector.resume()
    expect_open(page, "interview.wav", "Probably a human voice")
    page.wait_for_function("() => Math.round(document.querySelector('audio').duration) === 130")


def test_file_over_a_limit_is_rejected_before_upload(page, tmp_path):
    uploads = []
    page.on("request", lambda request: request.method == "POST" and uploads.append(request))
    with (tmp_path / "film.mp4").open("wb") as file:
        file.truncate(limits.MAX_UPLOAD_MB * 10**6 + 1)
    drop_paths(page, tmp_path / "film.mp4")
    expect(page.get_by_text("it is 2,001 MB, and the limit is 2,000 MB. Save only its sound")).to_be_in_viewport()
    silence = np.zeros(4_000 * (limits.MAX_SECONDS + 1), np.int16)
    choose_files(page, {"day.flac": encode_with_soundfile(silence, 4_000, "FLAC")})
    expect(page.get_by_text("longer than the limit of 3 hours. Cut it into parts")).to_be_in_viewport()
    assert uploads == []


def test_page_asks_for_the_api_key_of_a_protected_server(page, monkeypatch):
    expect(page.get_by_label("API key")).to_have_count(0)
    monkeypatch.setenv(API_KEY_VARIABLE, "s3cret")
    with run_server(FakeDetector()) as url:
        page.goto(url)
        choose_files(page, {"a.wav": encode_recording(2)})
        expect(page.locator(".status")).to_contain_text("this server needs its API key")
        page.get_by_label("API key").fill("s3cret")
        get_button(page, "Try again").click()
        expect_open(page, "a.wav", "Probably a human voice")
