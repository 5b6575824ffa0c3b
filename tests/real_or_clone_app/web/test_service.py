"""What a deployment depends on: the command, the API key, metrics and logs."""

import logging
import subprocess
import sys

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from real_or_clone_app.cli import app
from real_or_clone_app.web import API_KEY_VARIABLE, build_app
from tests.conftest import CHECKOUT
from tests.support.fake_detector import TIMEOUT_S, FakeDetector, encode_recording
from tests.support.media import make_zip
from tests.support.web_server import run_server, upload_file, wait_until

UPLOAD_ROUTES = ("/api/check", "/api/report", "/page/check", "/page/group", "/page/table")


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("real_or_clone_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_serve_passes_its_options(monkeypatch):
    calls = []
    monkeypatch.setattr("real_or_clone.models.load_detector", lambda model, device: (model, device))
    monkeypatch.setattr("real_or_clone_app.web.serve_page", lambda *args, **kwargs: calls.append((args, kwargs)))
    CliRunner().invoke(app, ["serve", "--model", "custom", "--device", "cuda:1", "--port", "0", "--access-log"])
    assert calls == [((("custom", "cuda:1"), "127.0.0.1", 0), {"access_log": True})]


def test_web_package_imports_nothing_that_the_lite_install_lacks():
    program = "import sys, real_or_clone_app.cli, real_or_clone_app.web; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=CHECKOUT, text=True).split()
    assert "real_or_clone.reporting.case_report" in modules
    assert not {"torch", "transformers", "pandas", "pyarrow", "matplotlib", "scipy", "soundfile"} & set(modules)


def test_api_key_protects_every_route_that_takes_data(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "s3cret\n")
    detector = FakeDetector()
    content = encode_recording(1)
    with run_server(detector) as url, httpx2.Client(base_url=url, timeout=TIMEOUT_S) as client:
        for header in (None, b"Bearer s3cre", b"Bearer ", b"Basic s3cret", "Bearer é".encode()):
            client.headers = {"Authorization": header.strip()} if header else {}
            responses = [
                client.get("/metrics"),
                *(upload_file(client, content, route=route) for route in UPLOAD_ROUTES),
            ]
            assert {(response.status_code, response.headers["WWW-Authenticate"]) for response in responses} == {
                (401, "Bearer")
            }
        assert detector.calls == []
        assert client.get("/health").is_success
        assert "s3cret" not in client.get("/").text + client.get("/openapi.json").text
        client.headers = {"Authorization": "Bearer s3cret"}
        assert upload_file(client, content).json()["verdict"] == "real"
        assert client.get("/metrics").is_success


@pytest.mark.parametrize("api_key", ["", " ", "clé"])
def test_unusable_api_key_stops_the_server_from_starting(monkeypatch, api_key):
    monkeypatch.setenv(API_KEY_VARIABLE, api_key)
    with pytest.raises(ValueError, match=API_KEY_VARIABLE):
        build_app(FakeDetector())


def test_metrics_count_verdicts_and_requests_with_bounded_labels():
    with run_server(FakeDetector()) as url, httpx2.Client(base_url=url, timeout=TIMEOUT_S) as client:
        upload_file(client, encode_recording(2), "private.wav")
        upload_file(client, b"text" * 99, "private.txt")
        archive = make_zip({"private.wav": encode_recording(8), "private.opus": b"text" * 99})
        upload_file(client, archive, "private.zip", route="/page/check")
        client.get("/private")
        wait_until(lambda: ("http_requests_total", "other", "404") in read_metrics(client))
        expected = {
            ("recordings_total", "real"): 1,
            ("recordings_total", "clone"): 1,
            ("recordings_total", "uncertain"): 0,
            ("recordings_total", "error"): 2,
            ("audio_seconds_total",): 10,
            ("http_requests_total", "/api/check", "200"): 1,
            ("http_requests_total", "/api/check", "422"): 1,
            ("http_request_duration_seconds_count", "/api/check"): 2,
        }
        assert read_metrics(client).items() >= expected.items()
        assert "private" not in client.get("/metrics").text
        wait_until(lambda: read_metrics(client)["requests_in_progress",] == 0)


def test_no_file_name_is_logged_at_any_level(client, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    for route in UPLOAD_ROUTES:
        for content in (encode_recording(2), b"text" * 99, make_zip({"private.opus": b"text" * 99})):
            upload_file(client, content, "private.wav", route, references={"private.flac": encode_recording(1)})
    assert any(record.name == "uvicorn.access" for record in caplog.records)
    assert "private" not in caplog.text + "".join(capfd.readouterr())
