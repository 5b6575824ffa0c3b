import pytest

from real_or_clone.utils.locks import lock_directory


def test_lock_is_exclusive_until_released(tmp_path):
    with lock_directory(tmp_path, ".work", ["*"]) as work_directory:
        assert work_directory == tmp_path / ".work"
        (tmp_path / "report.html").touch()
        with pytest.raises(FileExistsError, match="another run"), lock_directory(tmp_path, ".work"):
            pass
    with lock_directory(tmp_path, ".work", ["*"]):
        pass


def test_files_without_a_work_directory_are_protected(tmp_path):
    (tmp_path / "report.html").touch()
    with pytest.raises(FileExistsError, match="overwritten"), lock_directory(tmp_path, ".work", ["*.html"]):
        pass
    assert not (tmp_path / ".work").exists()
