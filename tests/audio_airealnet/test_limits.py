import contextlib
import json
import os
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from airealnet.serialization import write_flat_code
from audio_airealnet import AudioError, fetching, load_audio, open_audio
from audio_airealnet.limits import MAX_FILE_BYTES
from tests.conftest import CHECKOUT
from tests.support.labelled_media import append_riff_chunk, sign_with_c2pa
from tests.support.media import encode_with_ffmpeg, encode_with_soundfile, load_example_pcm


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested.append(self.path)
        with contextlib.suppress(ConnectionError):
            self.send_fixture(self.path.lstrip("/"))

    def send_fixture(self, name):
        redirects = {"moved": "/note.m4a", "loop": "/loop", "to-file": f"file://{self.server.wav_path}"}
        if name in redirects:
            self.wfile.write(f"HTTP/1.0 302 Found\r\nLocation: {redirects[name]}\r\n\r\n".encode())
            self.send_endlessly(bytes(2**16))
        elif name.startswith("note"):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + self.server.m4a)
        elif name.startswith(("signed.mp3", "call.ulaw")):
            content = sign_with_c2pa(encode_with_ffmpeg("mp3", "libmp3lame"), "mp3") if "mp3" in name else bytes(8_000)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + content)
        elif name in ("huge", "broken"):
            length = {"huge": 10**12, "broken": 10**6}[name]
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\nRIFF" % length)
        elif name in ("endless", "radio"):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            self.send_endlessly(*{"endless": (bytes(2**16),), "radio": (bytes(100), 0.02)}[name])
        elif name == "dripping-headers":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
            self.send_endlessly(b"x", 0.02)
        elif name == "stalled":
            self.server.stopping.wait()
        elif name == "page":
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n<!DOCTYPE html><title>Watch this</title>")
        else:
            self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")

    def send_endlessly(self, data, pause_s=0):
        while not self.server.stopping.is_set():
            self.wfile.write(data)
            time.sleep(pause_s)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requested = []
        server.stopping = threading.Event()
        server.m4a = encode_with_ffmpeg("ipod", "aac")
        server.wav_path = tmp_path_factory.mktemp("served") / "private.wav"
        server.wav_path.write_bytes(encode_with_soundfile(load_example_pcm()))
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.stopping.set()
        server.shutdown()


def get_error_message(source, **options):
    with pytest.raises(AudioError) as raised:
        load_audio(source, **options)
    [line] = str(raised.value).splitlines()
    return line


@pytest.mark.parametrize("name", ["note.m4a", "note à écouter.m4a?x=1", "moved"])
def test_url_decodes_like_its_file(server, name):
    assert server.m4a.index(b"moov") > server.m4a.index(b"mdat")
    np.testing.assert_array_equal(load_audio(f"{server.url}/{name}"), load_audio(server.m4a))


@pytest.mark.parametrize(
    ("name", "limits", "cause"),
    [
        ("missing", {}, "HTTP status 404"),
        ("page", {}, "a web page"),
        ("loop", {}, "redirects more than 10"),
        ("to-file", {}, "not http or https"),
        ("huge", {}, "too large"),
        ("broken", {}, "download failed"),
        ("endless", {"MAX_DOWNLOAD_BYTES": 2**24}, "limit is 16 MiB"),
        ("stalled", {"MAX_STALL_S": 0.2}, "stalled"),
        ("radio", {"START_UP_S": 0.2}, "endless or too slow"),
        ("radio", {"MAX_DOWNLOAD_S": 0.2}, "takes too long"),
        ("dripping-headers", {"START_UP_S": 0.2}, "endless or too slow"),
    ],
)
def test_bad_url_is_rejected(server, monkeypatch, name, limits, cause):
    for limit, value in limits.items():
        monkeypatch.setattr(fetching, limit, value)
    assert cause in get_error_message(f"{server.url}/{name}")


def test_url_keeps_label_and_extension_with_one_download(server):
    server.requested.clear()
    stream = open_audio(f"{server.url}/signed.mp3")
    list(stream)
    assert (stream.provenance["signature"], server.requested) == ("valid", ["/signed.mp3"])
    assert len(load_audio(f"{server.url}/call.ulaw?key=a.b")) == 16_000


def test_remote_manifest_is_not_fetched(server):
    with_remote_manifest = sign_with_c2pa(
        encode_with_soundfile(load_example_pcm()), "wav", remote_url=f"{server.url}/manifest.c2pa"
    )
    server.requested.clear()
    assert open_audio(with_remote_manifest).provenance is None
    assert open_audio(append_riff_chunk(with_remote_manifest, b"C2PA", b"")).provenance["signature"] == "invalid"
    assert server.requested == []


def test_urls_can_be_disabled(server):
    server.requested.clear()
    for source in (f"{server.url}/note.m4a", {"path": f"{server.url.upper()}/note.m4a"}):
        assert get_error_message(source, allow_urls=False) == "URLs are not accepted here"
    assert server.requested == []


def test_media_cannot_open_other_files_or_urls(server, monkeypatch):
    monkeypatch.chdir(server.wav_path.parent)
    server.requested.clear()
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
    for name, text in [
        ("local.m3u8", hls.format("private.wav")),
        ("remote.m3u8", hls.format(f"{server.url}/note.m4a")),
        ("list.wav", "ffconcat version 1.0\nfile private.wav\n"),
    ]:
        (path := server.wav_path.with_name(name)).write_text(text)
        assert "playlist" in get_error_message(path)
        assert "playlist" in get_error_message(text.encode())
    for name in ("concat:private.wav|private.wav", "file:private.wav", f"cache:{server.url}/note.m4a"):
        assert "no such file" in get_error_message(name)
    assert "only http and https" in get_error_message(f"file://{server.wav_path}")
    assert server.requested == []


def test_invalid_input_error_names_the_cause(tmp_path):
    silent_video = encode_with_ffmpeg("mp4", "aac", samples=np.zeros((1, 0), np.int16), video=True)
    wav = encode_with_soundfile(load_example_pcm())
    (tmp_path / "a.wav").write_bytes(wav)
    with (tmp_path / "a.wav").open() as text_file:
        assert "text mode" in get_error_message(text_file)
    with (tmp_path / "a.wav").open("rb") as closed_file:
        pass
    for source, cause in [
        (b"", "the file is empty"),
        (b"path,label\na.wav,real\n" * 50, "not audio"),
        (np.random.default_rng(0).bytes(200_000), "not audio"),
        ((CHECKOUT / "LICENSE"), "not audio"),
        (silent_video, "no audio track"),
        (wav[:44], "no decodable audio"),
        (wav[:20] + b"\x34\x12" + wav[22:], "codec is not supported"),
        (encode_with_soundfile(load_example_pcm()[:99], 1), "sampling rate is 1 Hz"),
        (encode_with_soundfile(np.zeros((9, 40))), "40 channels"),
        (tmp_path, "a directory"),
        (os.devnull, "a device"),
        (tmp_path / "two\nlines.wav", "no such file"),
        ("a\0.wav", "null character"),
        (closed_file, "closed"),
        ("http://", "download failed"),
    ]:
        assert cause in get_error_message(source)


@pytest.mark.parametrize("options", [{}, {"to_pipe": True, "live": "1"}])
def test_length_limit_applies_on_open_without_declared_duration(options):
    webm = encode_with_ffmpeg("webm", "libopus", **options)
    assert len(load_audio(webm, max_seconds=3.1)) > 47_000
    with pytest.raises(AudioError, match="too long"):
        open_audio(webm, max_seconds=2.5)


def test_wrong_declared_duration_is_ignored():
    flac = bytearray(encode_with_soundfile(load_example_pcm(), format="FLAC"))
    flac[22:26] = struct.pack(">I", 100)
    assert "too long" in get_error_message(flac, max_seconds=2.5)
    flac[22:26] = struct.pack(">I", 2**32 - 1)
    assert len(load_audio(flac)) == 48_000


def test_abandoned_stream_closes_its_file(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encode_with_soundfile(np.tile(load_example_pcm(), 4)))
    descriptor_count = len(os.listdir("/dev/fd"))  # noqa: PTH208
    for _ in range(20):
        open_audio(path)
        next(iter(open_audio(path)))
    assert len(os.listdir("/dev/fd")) <= descriptor_count  # noqa: PTH208


MEMORY_LIMITED_SCRIPT = """
import json, resource, sys
from exported.audio_airealnet import AudioError, open_audio

with open("/proc/self/statm") as status:
    limit_bytes = int(status.read().split()[0]) * resource.getpagesize() + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, limit_bytes))
outcomes = []
for source in [*sys.argv[1:], sys.stdin.buffer]:
    try:
        stream = open_audio(source)
        for block in stream:
            pass
        outcomes.append([round(stream.seconds), stream.truncated])
    except AudioError as error:
        outcomes.append(str(error))
unexpected_modules = {"torch", "transformers", "datasets", "audio_airealnet", "limits_airealnet"} & sys.modules.keys()
print(json.dumps([*outcomes, sorted(unexpected_modules)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and sparse files")
def test_large_inputs_as_remote_code_stay_under_memory_limit(tmp_path, server):
    (package := tmp_path / "exported").mkdir()
    write_flat_code("audio_airealnet", package, as_package=True)

    def write_sparse_file(name, start, size_bytes):
        (tmp_path / name).write_bytes(start)
        os.truncate(tmp_path / name, size_bytes)
        return name

    def write_sparse_wav(name, hours, rate_hz, channels, declared_bytes=None):
        size_bytes = hours * 3600 * rate_hz * 4 * channels
        header = encode_with_soundfile(np.zeros((0, channels)), rate_hz, subtype="PCM_32")[:40]
        return write_sparse_file(name, header + struct.pack("<I", declared_bytes or size_bytes), 44 + size_bytes)

    sources = [
        write_sparse_wav("3h.wav", 3, 16_000, 1),
        write_sparse_wav("30h.wav", 30, 4_000, 1),
        write_sparse_file("huge.wav", b"RIFF", MAX_FILE_BYTES + 1),
        write_sparse_file("zeros.wav", b"", 2**31),
        write_sparse_file("unfinished-download.mp3", encode_with_ffmpeg("mp3", "libmp3lame", write_xing="0"), 2**31),
        f"{server.url}/endless",
    ]
    # Longer than both our limit for files and the length in its header, as a recorder's output becomes.
    live = write_sparse_wav("live.wav", 10, 16_000, 1, declared_bytes=0x7FFFF000)
    with subprocess.Popen(["cat", live], cwd=tmp_path, stdout=subprocess.PIPE) as recorder:
        command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *sources]
        environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
        output = subprocess.check_output(command, cwd=tmp_path, stdin=recorder.stdout, env=environment)
    assert json.loads(output) == [
        [3 * 3600, False],
        "the recording is too long: the limit is 6 hours",
        "the file is too large: the limit is 8,192 MiB",
        "not audio in a supported format, or its header is corrupt",
        [3, True],
        "the file is too large: the limit is 512 MiB",
        [10 * 3600, False],
        [],
    ]
