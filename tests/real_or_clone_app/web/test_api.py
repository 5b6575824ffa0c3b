"""The HTTP API. Where the scores don't matter, the detector is a fake that only decodes."""

import base64
import contextlib
import hashlib
import http.client
import io
import json
import os
import re
import socket
import sys
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
import httpx2
import numpy as np
import pytest
import soundfile

from airealnet.result import OPTIONAL_KEYS
from audio_airealnet import load_audio
from real_or_clone_app.web import limits
from real_or_clone_app.web.scheduler import QUANTUM_S
from tests.support.fake_detector import TIMEOUT_S, encode_recording
from tests.support.marker_runner import create_marker_engine, synthesize_person
from tests.support.media import EXAMPLE, encode_with_soundfile, load_example_pcm
from tests.support.web_server import run_server, upload_file, wait_until

FORM_TYPE = "multipart/form-data; boundary=edge"
FORM_START = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'
FORM_END = b"\r\n--edge--\r\n"
ROUTES = ["/api/check", "/page/check"]


def start_upload(client, content=b"", declared_bytes=None, route="/api/check"):
    """Send `content` without reading the response. With `declared_bytes`, the body stays incomplete."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=TIMEOUT_S)
    body = FORM_START + content + (b"" if declared_bytes else FORM_END)
    connection.request("POST", route, body, {"Content-Type": FORM_TYPE, "Content-Length": declared_bytes or len(body)})
    return contextlib.closing(connection)


def get_request_count(client):
    return client.get("/health").json()["requests"]


def encode_silence(seconds, rate_hz=4_000):
    return encode_with_soundfile(np.zeros(rate_hz * seconds, np.int16), rate_hz, "FLAC")


def test_concurrent_clients_each_get_the_real_detectors_result_for_their_file(tiny_checkpoint):
    from real_or_clone.models import load_detector

    detector = load_detector(tiny_checkpoint)
    recordings = [encode_with_soundfile(load_example_pcm(seconds=2 + index / 8)) for index in range(20)]
    with run_server(detector) as url, httpx2.Client(base_url=url, timeout=TIMEOUT_S) as client:
        with ThreadPoolExecutor(len(recordings)) as pool:
            reports = list(pool.map(lambda content: upload_file(client, content, "../é <b>.txt").json(), recordings))
        extremes = [upload_file(client, EXAMPLE.read_bytes(), threshold=threshold).json() for threshold in (0, 1)]
        with_prior = upload_file(client, EXAMPLE.read_bytes(), prior=0.01).json()
    for content, report in zip(recordings, reports, strict=True):
        expected = detector.check(content).to_dict()
        assert report.keys() == {"format_version", "path", "sha256", "detector", *expected}
        assert (report["path"], report["sha256"]) == ("../é <b>.txt", hashlib.sha256(content).hexdigest())
        assert (report["seconds"], report["detector"]["fingerprint"]) == (expected["seconds"], detector.fingerprint)
        assert report["p_clone"] == pytest.approx(expected["p_clone"], abs=1e-4)
    assert [(report["verdict"], report["detector"]["clone_above"]) for report in extremes] == [
        ("clone", 0),
        ("real", 1),
    ]
    p_clone = with_prior["p_clone"]
    assert with_prior["p_clone_given_prior"] == pytest.approx(0.01 * p_clone / (0.01 * p_clone + 0.99 * (1 - p_clone)))


def test_engine_tells_the_known_voice_from_its_clone_and_from_a_stranger():
    engine = create_marker_engine(has_voices=True)
    engine.fingerprint = "marker-fp32"
    engine.directory = None

    def encode_person(person, seed, is_clone=False):
        return encode_with_soundfile(synthesize_person(person, seed, 6, is_clone))

    references = {"a.wav": encode_person(0, 1), "private/cloned.wav": encode_person(0, 2, is_clone=True)}
    recordings = [encode_person(0, 3), encode_person(0, 4, is_clone=True), encode_person(1, 5)]
    with run_server(engine) as url, httpx2.Client(base_url=url, timeout=TIMEOUT_S) as client:
        reports = [upload_file(client, content, references=references).json() for content in recordings]
        case_report = upload_file(client, recordings[1], route="/api/report", references=references).text
        corrupt_reference = upload_file(client, recordings[0], references={"notes.txt": b"text" * 99})
        streams = [upload_file(client, content, route="/page/check", return_voice=1) for content in recordings]
        voices = [json.loads(stream.text.splitlines()[-2])["voice"] for stream in streams]
        groups = upload_file(client, json.dumps(voices).encode(), route="/page/group").json()
    verdicts = [(report["reference_match"]["verdict"], report["verdict"]) for report in reports]
    assert verdicts == [("same", "real"), ("same", "clone"), ("different", "real")]
    assert "It may be a clone of that person" in case_report
    assert "The reference cloned.wav sounds cloned" in case_report
    assert (corrupt_reference.status_code, "notes.txt" in corrupt_reference.json()["error"]) == (422, True)
    assert groups == [0, 0, 1]


def test_health_and_openapi_schema_match_the_responses(client):
    assert client.get("/health").json() == {"status": "ok", "fingerprint": "fake-fp32", "requests": 0}
    schema = client.get("/openapi.json").json()
    assert schema["paths"].keys() == {"/health", "/metrics", "/api/check", "/api/report"}
    parameters = schema["paths"]["/api/check"]["post"]["parameters"]
    assert [parameter["name"] for parameter in parameters] == ["threshold", "aggregate", "prior", "playback"]
    report = upload_file(client, encode_recording(1), references={"a.wav": encode_recording(2)}, playback=1).json()
    assert schema["components"]["schemas"]["Report"]["properties"].keys() - OPTIONAL_KEYS == report.keys()


def test_every_option_is_applied_or_rejected(client, detector):
    content = encode_recording(1)
    report = upload_file(client, content, threshold=0.999, aggregate="max", prior=0.01).json()
    assert detector.calls[0].items() >= {"threshold": 0.999, "aggregate": "max", "prior": 0.01}.items()
    assert report["detector"].items() >= {"aggregate": "max", "real_below": 0.999, "clone_above": 0.999}.items()
    for name, value in [
        ("treshold", 0.5),
        ("threshold", 2),
        ("threshold", "nan"),
        ("aggregate", "x"),
        ("playback", 7),
        ("prior", 0),
        ("prior", "1%"),
    ]:
        response = upload_file(client, content, **{name: value})
        assert (response.status_code, response.json()["error"].partition(":")[0]) == (400, name)
    assert "twice" in upload_file(client, content, threshold=[0.1, 0.9]).json()["error"]
    assert "in the URL" in client.post("/api/check", files={"file": content}, data={"threshold": "1"}).json()["error"]
    assert len(detector.calls) == 1


def test_references_are_compared_and_named_without_their_directory(client):
    references = {"Smith, J/long.wav": encode_recording(4), "Smith, J/short.wav": encode_recording(1)}
    same, different = (upload_file(client, encode_recording(seconds), references=references) for seconds in (2, 3))
    assert same.json()["reference_match"]["verdict"] == "same"
    assert different.json()["reference_match"]["verdict"] == "different"
    assert [warning["reference"] for warning in same.json()["reference_match"]["warnings"]] == ["short.wav"]
    assert upload_file(client, encode_recording(2)).json()["reference_match"] is None


def test_references_are_rejected_by_a_detector_without_voices(client, detector, monkeypatch):
    monkeypatch.setattr(detector, "has_voices", False)
    response = upload_file(client, encode_recording(2), references={"a.wav": encode_recording(2)})
    assert response.status_code == 422
    assert "no voice projection" in response.json()["error"]


@pytest.mark.parametrize("route", [*ROUTES, "/api/report"])
def test_no_embedding_is_sent_by_default(client, route):
    response = upload_file(client, encode_recording(2), route=route, references={"a.wav": encode_recording(2)})
    assert "SHA256" in response.text.upper().replace("-", "")
    assert "embedding" not in response.text
    assert "embedding" in upload_file(client, encode_recording(2), route="/page/check", return_voice=1).text


def test_report_route_embeds_audio_only_on_request(client):
    content = encode_recording(12)
    response = upload_file(client, content, "o'brien/clients/a.wav", route="/api/report", threshold=0.9)
    assert response.headers["Content-Type"] == "text/html; charset=utf-8"
    assert all(text in response.text for text in (hashlib.sha256(content).hexdigest(), "Speaker 2", "threshold 0.9"))
    assert not re.search("brien|clients|<audio", response.text)

    html = upload_file(client, content, route="/api/report", playback=1).text
    samples = [load_audio(base64.b64decode(data)) for data in re.findall(r'audio/mpeg;base64,([^"]+)', html)]
    assert [len(sample) / 16_000 for sample in samples] == pytest.approx([10, 2], abs=0.1)


def test_wav_playback_is_the_normalized_recording(client):
    report = upload_file(client, encode_recording(3), playback=1).json()
    samples, rate_hz = soundfile.read(io.BytesIO(base64.b64decode(report["playback_wav_base64"])))
    assert (len(samples) / rate_hz, np.abs(samples).max()) == (3, pytest.approx(0.9, abs=0.02))


@pytest.mark.parametrize("route", ROUTES)
def test_upload_is_decoded_once(client, monkeypatch, route):
    modes = []
    open_container = av.open

    def record_mode(file, mode, *args, **kwargs):
        modes.append(mode)
        return open_container(file, mode, *args, **kwargs)

    monkeypatch.setattr(av, "open", record_mode)
    assert "sha256" in upload_file(client, encode_recording(3), route=route, playback=1).text
    assert modes.count("r") == 1


def test_headerless_telephone_file_is_identified_by_its_name(client):
    assert upload_file(client, bytes(range(250)) * 64, "call.ulaw").json()["seconds"] == 2


def test_errors_name_their_cause(client):
    too_many_references = {f"{index}.wav": b"1" for index in range(limits.MAX_REFERENCE_COUNT + 1)}
    for response, status, cause in [
        (upload_file(client, b""), 422, "empty"),
        (upload_file(client, b"Dear moderator" * 99), 422, "not audio"),
        (upload_file(client, b"Dear moderator" * 99, route="/api/report"), 422, "not audio"),
        (upload_file(client, encode_silence(limits.MAX_SECONDS + 1)), 422, "the limit is 3 hours"),
        (upload_file(client, encode_silence(601), playback=1), 422, "the limit is 10 minutes"),
        (upload_file(client, b"1", references={"a.flac": encode_silence(601)}), 422, "the limit is 10 minutes"),
        (upload_file(client, b"1", references=too_many_references), 400, "Too many files"),
        (upload_file(client, b'[{"embedding": 1}]', route="/page/group"), 400, "not from this server"),
        (upload_file(client, b"[1]", route="/page/table"), 400, "not from this server"),
        (client.post("/api/check", content=EXAMPLE.read_bytes()), 400, "form field 'file'"),
        (client.post("/api/check", files=[("file", b"1"), ("file", b"2")]), 400, "one recording"),
        (client.post("/api/check", files=[("file", b"1"), ("references", b"2")]), 400, "as 'reference'"),
        (client.get("/api/chek"), 404, "Not Found"),
    ]:
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


def test_uploads_over_a_limit_are_rejected(client, monkeypatch):
    with start_upload(client, declared_bytes=10**10) as connection:
        response = connection.getresponse()
        assert response.status == 413
        assert json.load(response) == {"error": "the file is too large: the limit is 2,000 MB"}
    monkeypatch.setattr(limits, "MAX_JSON_MB", 1)
    assert upload_file(client, bytes(10**6 + 1), route="/page/table").status_code == 413
    monkeypatch.setattr(limits, "MAX_TOTAL_UPLOAD_MB", 2)
    assert upload_file(client, bytes(3 * 10**6)).status_code == 503
    monkeypatch.setattr(limits, "MAX_UPLOAD_MB", 1)
    chunked_body = iter([FORM_START, bytes(3 * 10**6)])
    assert client.post("/api/check", content=chunked_body, headers={"Content-Type": FORM_TYPE}).status_code == 413
    monkeypatch.setattr(limits, "UPLOAD_IDLE_TIMEOUT_S", 0.05)
    with start_upload(client, declared_bytes=1000) as connection:
        assert connection.getresponse().status == 408


@pytest.mark.parametrize("route", ROUTES)
def test_disconnect_cancels_the_check_and_uploads_are_deleted(client, detector, monkeypatch, tmp_path, route):
    def list_temporary_files():
        descriptors = (f"/proc/self/fd/{descriptor}" for descriptor in range(1024))
        return [path for path in map(os.path.realpath, descriptors) if path.startswith(str(tmp_path))]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    spooled_content = encode_recording(80)
    detector.pause()
    with contextlib.ExitStack() as connections:
        for _ in range(limits.MAX_CONCURRENCY + 1):
            connections.enter_context(start_upload(client, spooled_content, route=route))
        wait_until(lambda: len(detector.paused_streams) == limits.MAX_CONCURRENCY)
        assert list_temporary_files() or sys.platform != "linux"
    wait_until(lambda: get_request_count(client) == 0)
    assert (detector.paused_streams, list_temporary_files()) == (set(), [])
    detector.resume()
    assert "sha256" in upload_file(client, spooled_content, route=route, references={"a.wav": spooled_content}).text
    assert "not audio" in upload_file(client, b"text" * 10**6, route=route).text
    wait_until(lambda: get_request_count(client) == 0)
    assert (list_temporary_files(), list(tmp_path.iterdir())) == ([], [])


def test_server_opens_neither_urls_nor_its_own_files(client, tmp_path):
    private_path = tmp_path / "private.wav"
    private_path.write_bytes(encode_recording(1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.wav", str(private_path)):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST\n"
            assert client.post("/api/check", data={"file": target}).status_code == 400
            assert client.post("/api/check", files={"file": b"1"}, data={"reference": target}).status_code == 400
            assert upload_file(client, target.encode(), target).status_code == 422
            assert upload_file(client, playlist.encode(), "a.m3u8").status_code == 422
        assert client.get(f"/static/{'..%2F' * 20}{private_path}").is_client_error
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_long_recordings_do_not_block_a_short_one(client, detector):
    long_content = encode_recording(QUANTUM_S + 10)
    detector.pause(after_s=QUANTUM_S)
    with ThreadPoolExecutor(19) as pool:
        futures = [pool.submit(upload_file, client, long_content) for _ in range(19)]
        wait_until(lambda: len(detector.calls) == 19)
        assert upload_file(client, encode_recording(5)).json()["seconds"] == 5
        assert not any(future.done() for future in futures)
        detector.resume()
        assert {future.result().json()["seconds"] for future in futures} == {QUANTUM_S + 10}


def test_concurrent_long_recordings_are_not_held_in_memory(client):
    # Decoded, these twenty would take 150 MB.
    recordings = [encode_silence(120, 16_000)] * 20
    tracemalloc.start()
    try:
        with ThreadPoolExecutor(len(recordings)) as pool:
            responses = pool.map(lambda content: upload_file(client, content), recordings)
            assert {response.json()["seconds"] for response in responses} == {120}
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_full_server_responds_503_and_recovers(client):
    with contextlib.ExitStack() as connections:
        for _ in range(limits.MAX_REQUESTS):
            connections.enter_context(start_upload(client, declared_bytes=10**6))
        wait_until(lambda: get_request_count(client) == limits.MAX_REQUESTS)
        response = upload_file(client, b"")
        assert (response.status_code, response.headers["Retry-After"]) == (503, "10")
    wait_until(lambda: get_request_count(client) == 0)
    assert upload_file(client, encode_recording(1)).status_code == 200
