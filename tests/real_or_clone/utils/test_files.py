import pytest

from real_or_clone.utils.files import create_directory_atomic, open_atomic, write_if_changed


def test_rewrite_keeps_mode_and_symbolic_link(tmp_path):
    target = tmp_path / "private.csv"
    target.write_bytes(b"old")
    target.chmod(0o600)
    link = tmp_path / "link.csv"
    link.symlink_to(target.name)
    write_if_changed(link, b"new")
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert target.stat().st_mode & 0o777 == 0o600


def test_failed_write_keeps_old_content(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_failed_attempt_does_not_block_directory_creation(tmp_path):
    with pytest.raises(KeyboardInterrupt), create_directory_atomic(tmp_path) as staging_directory:
        (staging_directory / "first").touch()
        raise KeyboardInterrupt
    with create_directory_atomic(tmp_path) as staging_directory:
        (staging_directory / "second").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["second"]
    with pytest.raises(FileExistsError, match="not empty"), create_directory_atomic(tmp_path):
        pass
