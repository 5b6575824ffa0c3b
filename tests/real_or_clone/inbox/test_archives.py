import contextlib
import gzip
import io
import struct
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from audio_airealnet import AudioError, load_audio
from real_or_clone.inbox import archives
from real_or_clone.inbox.archives import Archive, ArchiveLimits, detect_archive_type
from tests.support.archives import make_email, make_tar
from tests.support.media import encode_with_ffmpeg, load_example_pcm, make_zip

MAKERS = {"zip": make_zip, "tar": make_tar, "email": make_email}


def read_members(content, archive_type):
    members = {}
    with Archive(io.BytesIO(content), archive_type) as archive:
        for member in archive.members:
            with archive.open(member) as file:
                members[member.name] = file.read()
    return members


@pytest.mark.parametrize(("name", "archive_type"), [("export", "zip"), ("a.TAR.GZ", "tar"), ("a.eml", "email")])
def test_members_decode_like_their_files_and_nothing_is_written(name, archive_type, tmp_path):
    note = encode_with_ffmpeg("ipod", "aac")
    files = {"../up.m4a": note, "chat/call.sln16": load_example_pcm().tobytes(), "__MACOSX/chat/._x": b"x"}
    path = tmp_path / name
    path.write_bytes(MAKERS[archive_type](files))
    with path.open("rb") as file:
        assert detect_archive_type(file, name) == archive_type
        for source in (path, str(path), file):
            with Archive(source, archive_type) as archive:
                assert [member.name for member in archive.members] == ["../up.m4a", "chat/call.sln16"]
                assert len(archive.hidden) == 1
                for member, expected in zip(archive.members, (note, load_example_pcm()), strict=True):
                    with archive.open(member) as unpacked:
                        np.testing.assert_array_equal(load_audio(unpacked), load_audio(expected))
        assert not file.closed
    assert list(tmp_path.iterdir()) == [path]
    assert detect_archive_type(io.BytesIO(note), name, is_explicit=True) is None


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz", "zst"])
def test_tar_is_read_with_every_compression(compression):
    content = make_tar({"./a": b"1"}, compression)
    assert detect_archive_type(io.BytesIO(content), f"a.tar.{compression}".rstrip(".")) == "tar"
    assert read_members(content, "tar") == {"a": b"1"}


def test_email_yields_unnamed_and_forwarded_attachments():
    content = (
        b"Content-Type: multipart/mixed; boundary=X\n\n--X\nContent-Type: text/plain\n\nHello\n"
        b"--X\nContent-Type: audio/mpeg\nContent-Transfer-Encoding: base64\n\nAAEC\n"
        b"--X\nContent-Type: message/rfc822\n\n" + make_email({"Голос.opus": b"\xff\0"}) + b"\n--X--\n"
    )
    assert read_members(content, "email") == {"attachment-1.mp3": b"\0\1\2", "Голос.opus": b"\xff\0"}


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_unflagged_zip_names_are_decoded(encoding):
    name = "Gravación.opus".encode(encoding)
    placeholder = "x" * len(name)
    content = make_zip({placeholder: b"1"}).replace(placeholder.encode(), name)
    assert list(read_members(content, "zip")) == ["Gravación.opus"]


@pytest.mark.parametrize("archive_type", ["zip", "tar"])
def test_limits_are_exact(archive_type):
    file = io.BytesIO(MAKERS[archive_type]({"a": bytes(2**20), "b": bytes(2**20)}))
    with Archive(file, archive_type, ArchiveLimits(2, 2**21)) as archive:
        assert len(archive.members) == 2
    with pytest.raises(AudioError, match="too many files: the limit is 1"):
        Archive(file, archive_type, ArchiveLimits(max_members=1))
    with pytest.raises(AudioError, match="the limit is 2 MiB unpacked"):
        Archive(file, archive_type, ArchiveLimits(max_unpacked_bytes=2**21 - 1))


def test_email_limits(monkeypatch):
    file = io.BytesIO(make_email(dict.fromkeys("abcdefgh", bytes(200))))
    with pytest.raises(AudioError, match="too many files"):
        Archive(file, "email", ArchiveLimits(max_members=2))
    monkeypatch.setattr(archives, "MAX_EMAIL_BYTES", 1_000)
    with pytest.raises(AudioError, match="save its attachments"):
        Archive(file, "email")


def test_oversized_tar_header_is_rejected_unread():
    info = tarfile.TarInfo("name")
    info.type = tarfile.GNUTYPE_LONGNAME
    info.size = 2**32
    with pytest.raises(AudioError, match="truncated or corrupt"):
        Archive(io.BytesIO(gzip.compress(info.tobuf() + bytes(2**20))), "tar")


@pytest.mark.parametrize("is_zip64", [False, True])
def test_oversized_zip_index_is_rejected_unread(is_zip64, monkeypatch):
    if is_zip64:
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    content = make_zip(dict.fromkeys(map(str, range(200)), b""))
    assert len(read_members(content, "zip")) == 200
    monkeypatch.delattr(zipfile, "ZipFile")
    with pytest.raises(AudioError, match="too many files"):
        Archive(io.BytesIO(content), "zip", ArchiveLimits(max_members=10))


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [(24, struct.pack("<I", 100), "can't be unpacked"), (8, b"\1", "password"), (10, b"\14", "other than Deflate")],
    ids=["understated size", "encrypted", "bzip2"],
)
def test_unreadable_zip_member_does_not_affect_others(offset, value, cause):
    content = bytearray(make_zip({"bad": bytes(2**20), "good": b"fine"}))
    start = content.index(b"PK\1\2") + offset
    content[start : start + len(value)] = value
    with Archive(io.BytesIO(content), "zip") as archive:
        with pytest.raises(AudioError, match=cause):
            archive.open(archive.members[0])
        with archive.open(archive.members[1]) as file:
            assert file.read() == b"fine"


@pytest.mark.parametrize("archive_type", MAKERS)
@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.9])
def test_truncated_archive_is_an_error(archive_type, fraction):
    content = MAKERS[archive_type](dict.fromkeys("ab", np.random.default_rng(0).bytes(5_000)))
    with pytest.raises(AudioError, match="truncated or corrupt"):
        Archive(io.BytesIO(content[: round(fraction * len(content))]), archive_type)


def test_tar_truncated_between_members_is_an_error():
    with pytest.raises(AudioError, match="truncated or corrupt"):
        Archive(io.BytesIO(make_tar({"a": b"1", "b": b"2"}, "")[:1024]), "tar")


def test_concatenated_tar_files_are_an_error():
    with pytest.raises(AudioError, match="data follows"):
        Archive(io.BytesIO(make_tar({"a": b"1"}) + make_tar({"b": b"2"})), "tar")


@pytest.mark.parametrize("archive_type", MAKERS)
@settings(max_examples=200)
@given(seed=st.integers(0, 2**32))
def test_corrupt_archive_raises_only_audio_error(archive_type, seed):
    rng = np.random.default_rng(seed)
    content = np.frombuffer(MAKERS[archive_type]({"é": b"ab" * 50}), np.uint8).copy()
    content[rng.integers(len(content), size=2)] = rng.integers(256, size=2)
    with contextlib.suppress(AudioError):
        members = read_members(content.tobytes(), archive_type)
        # An e-mail has no checksum.
        assert archive_type == "email" or set(members.values()) <= {b"ab" * 50}
