import gzip
import io
from pathlib import Path

import av
import numpy as np
import pytest

from audio_airealnet import AudioError
from real_or_clone.inbox.listing import Inbox, read_path_list
from tests.support.archives import make_email, make_tar
from tests.support.media import encode_with_ffmpeg, encode_with_soundfile, make_zip

NOTE = encode_with_soundfile(np.ones(800, np.int16))


def make_silent_video():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=5, width=32, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(stream.encode(None))
    return file.getvalue()


CHAT_EXPORT = {
    "note.wav": NOTE,
    "gif.mp4": make_silent_video(),
    "video.mp4": encode_with_ffmpeg("mp4", "aac", video=True),
    "broken.mp4": b"text",
    "letter.docx": make_zip({"word/document.xml": b"<a/>"}),
    "inner.zip": make_zip({"note.wav": NOTE}),
    "inner": make_zip({"note.wav": NOTE}),
    "inner.tgz": make_tar({"note.wav": NOTE}),
}
NESTED = "an archive inside an archive"
UNSUPPORTED = "extract its files"


@pytest.fixture(params=["path", "upload"])
def list_file(request, tmp_path, monkeypatch):
    """List one file from disk, as `check` does, or from a file object, as the web page does."""
    monkeypatch.chdir(tmp_path)

    def list_file(name, content, in_directory=False):
        if request.param == "upload":
            return Inbox.from_file(io.BytesIO(content), name, in_directory=in_directory)
        Path(name).write_bytes(content)
        return Inbox.from_paths(["." if in_directory else name])

    return list_file


@pytest.mark.parametrize(("name", "make_archive"), [("a.zip", make_zip), ("a.tgz", make_tar), ("a.eml", make_email)])
@pytest.mark.parametrize("in_directory", [False, True])
def test_every_archive_type_lists_alike(list_file, name, make_archive, in_directory):
    with list_file(name, make_archive(CHAT_EXPORT), in_directory) as inbox:
        errors = {entry.path.removeprefix(f"{name}/"): entry.error for entry in inbox.entries}
        assert [path for path, error in errors.items() if not error] == ["broken.mp4", "note.wav", "video.mp4"]
        assert [path for path, error in errors.items() if NESTED in (error or "")] == [
            "inner",
            "inner.tgz",
            "inner.zip",
        ]
        assert inbox.not_audio == [f"{name}/gif.mp4", f"{name}/letter.docx"]
        for entry in inbox.entries:
            if not entry.error:
                with inbox.open(entry) as file:
                    assert file.read() == CHAT_EXPORT[Path(entry.path).name]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.7z", b"7z\xbc\xaf\x27\x1c"),
        ("a.rar", b"Rar!\x1a\7"),
        ("a.mbox", b"From a\n"),
        ("a.wav.gz", gzip.compress(NOTE)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_container_is_an_error_with_advice(list_file, name, content):
    inbox = list_file(name, content, in_directory=True)
    [entry] = inbox.entries
    assert entry.path == name
    with pytest.raises(AudioError, match=UNSUPPORTED), inbox.open(entry):
        pass


@pytest.mark.parametrize(
    ("name", "content"),
    [("gif.mp4", make_silent_video()), ("a.eml", make_email({})), ("log.gz", gzip.compress(b"text"))],
    ids=["video", "email", "log"],
)
def test_file_without_audio_is_skipped_only_inside_a_directory(list_file, name, content):
    assert list_file(name, content, in_directory=True).not_audio == [name]
    assert [entry.path for entry in list_file(name, content).entries] == [name]


def test_upload_name_is_never_opened_as_a_path(tmp_path):
    path = tmp_path / "private.zip"
    path.write_bytes(make_zip({"private.wav": NOTE}))
    upload = io.BytesIO(NOTE)
    with Inbox.from_file(upload, str(path)) as inbox, inbox.open(inbox.entries[0]) as file:
        assert file is upload
    assert not upload.closed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["é 1.wav\nb.wav", '"é 1.wav"\r\n \r\n"b.wav"\r\n', "é 1.wav\0b.wav\0"])
def test_path_list_is_read_as_users_save_it(text, encoding):
    assert read_path_list(text.encode(encoding)) == ["é 1.wav", "b.wav"]


@pytest.mark.parametrize("paths", [[".", "./a.wav"], ["a", "b"], ["a"], ["abc", "line\nbreak.wav", '"quoted"', " "]])
def test_nul_separated_list_keeps_paths_verbatim(paths):
    assert read_path_list("".join(f"{path}\0" for path in paths).encode()) == paths
