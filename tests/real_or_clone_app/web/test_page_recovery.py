"""The page recovers from failures and input errors without losing or swapping results, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from audio_airealnet import load_audio
from real_or_clone_app.web import limits
from tests.support.fake_detector import encode_recording
from tests.support.media import make_zip
from tests.support.page_actions import choose_files, download_file, drop_paths, expect_open, get_button
from tests.support.web_server import wait_until

REAL_HEADLINE = "Probably a human voice"
CLONE_HEADLINE = "Probably an AI voice"
RECORDING_NAME = "Your recording 1.webm"
EXAMPLE_NAME = "Example of an AI voice.opus"


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def check_first_file(page):
    choose_files(page, {"first.wav": encode_recording(2)})
    expect_open(page, "first.wav", REAL_HEADLINE)


def start_recording(page):
    get_button(page, "Record").tap()
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"Recording… (?!0:00)"))


def deny_microphone(page):
    page.evaluate("() => { navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException()) }")
    get_button(page, "Record").click()


def test_double_tap_on_stop_checks_the_recording_once(page):
    start_recording(page)
    x, y = get_center(get_button(page, "Stop and check"))
    # The timestamps are explicit, since a busy machine could delay the second tap.
    session = page.context.new_cdp_session(page)
    now_s = page.evaluate("Date.now() / 1000")
    for delay_s in (0, 0.2):
        for event_type, points in (("touchStart", [{"x": x, "y": y}]), ("touchEnd", [])):
            touch = {"type": event_type, "touchPoints": points, "timestamp": now_s + delay_s}
            session.send("Input.dispatchTouchEvent", touch)
        expect(get_button(page, "Record")).to_be_visible()
    expect_open(page, RECORDING_NAME, REAL_HEADLINE)
    expect(page.locator(".name")).to_have_count(1)
    expect(page.get_by_role("timer")).to_be_hidden()


def test_slow_example_does_not_replace_a_later_result(page):
    pending_routes = []
    page.route("**/example.opus", lambda route: pending_routes.append(route))
    get_button(page, "Try an example").click()
    check_first_file(page)
    pending_routes[0].continue_()
    expect(page.locator(".result .name")).to_have_text([EXAMPLE_NAME, "first.wav"])
    expect_open(page, "first.wav", REAL_HEADLINE)
    get_button(page, "Try an example").click()
    expect_open(page, EXAMPLE_NAME, CLONE_HEADLINE)


def test_open_result_stays_open_when_another_arrives(page, detector):
    check_first_file(page)
    detector.pause()
    choose_files(page, {"later.wav": encode_recording(8)})
    page.locator(".timeline").click()
    detector.resume()
    expect(page.locator(".result")).to_have_count(2)
    expect(page.locator("[open] .name")).to_have_text("first.wav")


def test_result_survives_a_drag_a_denied_microphone_a_drop_and_a_reload(page, tmp_path):
    check_first_file(page)
    (report := get_button(page, "Download the report")).scroll_into_view_if_needed()
    x, y = get_center(report)
    with page.expect_download():
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + 6, y + 6, steps=3)
        page.mouse.up()

    deny_microphone(page)
    expect(page.get_by_role("alert")).to_contain_text("The microphone isn't available")
    link = page.evaluate_handle(
        "() => { const data = new DataTransfer(); data.setData('text/uri-list', 'a:b'); return data }"
    )
    page.dispatch_event("body", "drop", {"dataTransfer": link})
    expect(page.get_by_role("alert")).to_contain_text("Links aren't fetched")
    (tmp_path / "inbox/old").mkdir(parents=True)
    drop_paths(page, tmp_path / "inbox")
    expect(page.get_by_role("alert")).to_contain_text("That folder holds no files")

    (tmp_path / "inbox/a.wav").write_bytes(encode_recording(9))
    (tmp_path / "inbox/old/a.wav").write_bytes(encode_recording(8))
    drop_paths(page, tmp_path / "inbox")
    expect(page.locator(".result .name")).to_have_text(["inbox/old/a.wav", "first.wav", "inbox/a.wav"])
    expect(page.locator("[open] .name")).to_have_text("first.wav")

    with page.expect_event("dialog") as dialog:
        page.evaluate("setTimeout(() => location.reload())")
    dialog.value.dismiss()
    expect(page.locator(".result")).to_have_count(3)


def test_recording_can_be_saved_and_retried_after_a_failed_upload(page):
    page.route("**/page/check*", lambda route: route.abort(), times=1)
    start_recording(page)
    get_button(page, "Stop and check").tap()
    expect(page.locator(".status")).to_contain_text("the connection to the server failed")
    saved_content = download_file(page, "Save the recording")
    assert len(load_audio(saved_content)) > 8_000
    get_button(page, "Try again").click()
    expect_open(page, RECORDING_NAME, REAL_HEADLINE)
    assert download_file(page, "Save the recording") == saved_content


def test_stop_and_reload_release_the_scheduler_slots(page, detector):
    detector.pause()
    choose_files(page, {f"{index}.wav": encode_recording(2) for index in range(limits.MAX_CONCURRENCY)})
    wait_until(lambda: len(detector.paused_streams) == limits.MAX_CONCURRENCY)
    get_button(page, "Stop").first.click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    expect(get_button(page, "Try again")).to_be_focused()
    wait_until(lambda: len(detector.paused_streams) == limits.MAX_CONCURRENCY - 1)
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    wait_until(lambda: not detector.paused_streams)


def test_errors_are_in_the_viewport_in_landscape(page):
    page.set_viewport_size({"width": 640, "height": 280})
    check_first_file(page)
    choose_files(page, {"notes.txt": b"not a sound" * 9})
    expect(page.get_by_text("Couldn't check it: not audio")).to_be_in_viewport(ratio=1)
    deny_microphone(page)
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    ("status", "body", "expected_message"),
    [
        (502, '{"message": "Bad Gateway"}', "HTTP 502"),
        (504, "<html>Gateway Timeout</html>", "HTTP 504"),
        (200, "<html>\nSign in</html>", "something other than the detector answered"),
        (200, '{"type": "progress", "decoded_s": 1, "fraction": 0.1}\n{"ty', "the answer broke off"),
    ],
)
def test_proxy_response_fails_the_check_and_allows_a_retry(page, status, body, expected_message):
    page.route("**/page/check*", lambda route: route.fulfill(status=status, body=body), times=1)
    choose_files(page, {"first.wav": encode_recording(2)})
    expect(page.locator(".status")).to_contain_text(expected_message)
    get_button(page, "Try again").click()
    expect_open(page, "first.wav", REAL_HEADLINE)


def test_idle_connection_times_out(page):
    page.clock.install()
    page.route("**/page/check*", lambda route: None)
    with page.expect_request("**/page/check*"):
        choose_files(page, {"first.wav": encode_recording(2)})
    page.clock.fast_forward("02:00")
    expect(page.locator(".status")).to_contain_text("the server stopped answering")


def test_open_result_keeps_its_viewport_position_as_rows_arrive_above_it(page, detector):
    # Safari has no scroll anchoring, and Chromium's does not apply at the top of the page.
    page.evaluate("document.body.style.overflowAnchor = 'none'")
    check_first_file(page)
    detector.pause()
    archive = make_zip({f"{index}.wav": encode_recording(8) for index in range(12)})
    choose_files(page, {"chat.zip": archive, "clone.wav": encode_recording(8)})
    wait_until(lambda: len(detector.paused_streams) == 2)
    timeline = page.locator("[open] .timeline")
    timeline.scroll_into_view_if_needed()
    expected_y = timeline.bounding_box()["y"]
    detector.resume()
    expect(page.locator("#summary")).to_have_text("14 checked, most suspect first")
    assert timeline.bounding_box()["y"] == pytest.approx(expected_y, abs=10)


def test_successful_retry_clears_the_error_notice(page):
    page.route("**/page/check*", lambda route: route.abort(), times=1)
    choose_files(page, {"a.wav": encode_recording(2), "b.wav": encode_recording(3)})
    expect(page.get_by_role("alert")).to_contain_text("the connection to the server failed")
    get_button(page, "Try again").click()
    expect(page.locator(".result")).to_have_count(2)
    expect(page.locator("#notice")).to_be_hidden()


def test_deleted_file_is_not_reported_as_a_server_failure(page, tmp_path):
    path = tmp_path / "a.wav"
    path.write_bytes(encode_recording(2))
    page.route("**/page/check*", lambda route: route.abort(), times=1)
    drop_paths(page, path)
    expect(page.locator(".status")).to_contain_text("the connection to the server failed")
    path.unlink()
    get_button(page, "Try again").click()
    expect(page.locator(".status")).to_contain_text("“a.wav” was moved, changed or deleted")
