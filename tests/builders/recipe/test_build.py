"""Whole builds, with the real download code talking to a fake Hub."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from builders.corpora import CARD_PATH
from builders.recipe import build, voice_notes
from builders.rows import load_rows
from real_or_clone.utils.locks import lock_task
from real_or_clone_app.cli import app
from tests.support.fake_hub import Reply
from tests.support.fake_sources import (
    FLEURS,
    IN_THE_WILD,
    MLAAD,
    VOXPOPULI,
    add_reference_clones,
    compute_digests,
    create_tar_gz,
    create_zip,
    encode_wav,
    get_corpus_files,
    serve_sources,
    write_reference_directory,
)

BIN = Path(sys.executable).parent
ZIP = "release_in_the_wild.zip"
KOKORO = "fake/en/kokoro/jane_eyre_18_f000000.wav"
OUTPUTS = ("vn/", "manifest.csv", "manifest_vn.csv", "skipped.csv")


@pytest.fixture(scope="module")
def first_build(tmp_path_factory):
    """A build of runC with rate limits, interrupted downloads and server errors."""
    directory = tmp_path_factory.mktemp("first")
    data_directory = directory / "data"
    add_reference_clones(data_directory)
    with serve_sources(directory) as hub, pytest.MonkeyPatch.context() as patch:
        hub.rate_limited = {("GET", "MLAAD/revision"), ("GET", "kokoro"), ("GET", "dev.tsv"), ("GET", "/storage/")}
        hub.cut_off.update([ZIP, KOKORO])
        hub.unavailable.update([KOKORO, "data/fr_fr/audio/dev.tar.gz"])
        patch.setattr(time, "sleep", lambda _: None)
        rows = build.build_recipe("runC", data_directory, workers=1)
    assert not hub.rate_limited and not hub.cut_off.total() and not hub.unavailable.total()
    return SimpleNamespace(data_directory=data_directory, rows=rows, hub=hub, files=compute_digests(data_directory))


@pytest.fixture
def hub(tmp_path):
    with serve_sources(tmp_path) as hub:
        yield hub


@pytest.fixture
def data_directory(tmp_path):
    add_reference_clones(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def built_directory(first_build, tmp_path):
    return shutil.copytree(first_build.data_directory, tmp_path / "data")


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def filter_outputs(files):
    return {name: digest for name, digest in files.items() if name.startswith(OUTPUTS)}


def stat_clips(data_directory):
    clips = (path for path in data_directory.rglob("*.wav") if ".build" not in path.parts)
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in clips}


def test_only_selected_files_are_downloaded(first_build):
    expected = {path for files in get_corpus_files().values() for path, data in files.items() if len(data) > 20}
    expected -= {path for path in expected if path.endswith("meta.csv")}
    assert first_build.hub.downloads == dict.fromkeys(expected, 1) | {ZIP: 2, KOKORO: 2}
    assert any("cursor" in request.query for request in first_build.hub.requests)
    assert not list(first_build.data_directory.glob(".build/download-*"))


def test_manifests_have_the_published_columns_order_and_values(first_build):
    manifest, notes = (pd.read_csv(first_build.data_directory / name) for name in ("manifest.csv", "manifest_vn.csv"))
    assert list(notes) == ["path", "label", "source", "generator", "lang", "split", "vn_path", "aug", "seconds"]
    assert manifest.equals(notes[list(notes)[:6]])
    assert list(manifest.groupby("source", sort=False).size().items()) == [
        ("fleurs", 26), ("mlaad", 22), ("itw", 14), ("clones", 10), ("voxpopuli", 17),
    ]  # fmt: skip
    generators = manifest.query("source != 'mlaad'").groupby("source", sort=False)["generator"].agg(set)
    assert generators.tolist() == [{"real"}, {"itw"}, {"chatterbox-ours"}, {"real"}]
    assert manifest["label"].tolist() == [0] * 26 + [1] * 22 + [0, 1] * 7 + [1] * 10 + [0] * 17
    fleurs = manifest.query("source == 'fleurs'")
    assert fleurs["path"].tolist() == [
        path.relative_to(first_build.data_directory).as_posix()
        for locale in ("en_us", "fr_fr")
        for split in ("train", "dev", "test")
        for path in sorted((first_build.data_directory / "fleurs" / locale / split).iterdir())
    ]
    assert (fleurs["split"] == "test").equals(fleurs["path"].str.contains("/test/"))
    assert first_build.rows["path"].tolist() == [str(first_build.data_directory / path) for path in notes["vn_path"]]
    assert load_rows(first_build.data_directory / "manifest_vn.csv")["path"].equals(first_build.rows["path"])


def test_configs_have_the_same_test_split_but_different_unseen_flags(built_directory, offline):
    runs = {name: build.build_recipe(name, built_directory) for name in ("runA", "runB", "runC", "runC-no-clones")}
    trained = {name: set(rows.query("split == 'train'")["source"]) for name, rows in runs.items()}
    tests = {name: rows.query("split == 'test'").set_index("path") for name, rows in runs.items()}
    assert trained["runA"] == {"fleurs", "mlaad"}
    assert trained["runB"] == trained["runA"] | {"clones"}
    assert trained["runC"] == set(tests["runA"]["source"]) == trained["runB"] | {"itw", "voxpopuli"}
    assert tests["runA"].index.equals(tests["runB"].index) and tests["runA"].index.equals(tests["runC"].index)
    assert tests["runC-no-clones"].index.equals(tests["runC"].query("source != 'clones'").index)
    assert tests["runA"].query("source == 'voxpopuli'")["unseen"].all()
    assert not tests["runC"].query("source == 'voxpopuli'")["unseen"].any()  # they speak both languages
    assert tests["runC"].query("source == 'itw' or generator == 'ElevenLabs-v3'")["unseen"].all()
    assert "clones" in set(pd.read_csv(built_directory / "manifest_vn.csv")["source"])


def test_moved_upstream_directory_loads_offline_with_identical_output(first_build, tmp_path, offline):
    data_directory = tmp_path / "moved here é"
    write_reference_directory(data_directory, pd.read_csv(first_build.data_directory / "mlaad_selected.csv")["path"])
    reference_manifest = b"path,label,source,generator,lang,split\r\n/data/fleurs/a.wav,0,fleurs,real,en,train\r\n"
    (data_directory / "manifest.csv").write_bytes(reference_manifest)
    before = compute_digests(data_directory)
    build.build_recipe("runC", data_directory, workers=3)
    after = compute_digests(data_directory)
    assert filter_outputs(after) == filter_outputs(first_build.files)
    assert {name for name in before if before[name] != after[name]} == {"manifest.csv"}
    assert [path.read_bytes() for path in data_directory.glob("manifest.kept-*.csv")] == [reference_manifest]


def test_partial_upstream_directory_loads_offline_and_reports_missing_splits(built_directory, offline):
    for name in ("fleurs/en_us", "voxpopuli/en"):
        shutil.rmtree(built_directory / name)
    with pytest.raises(ConnectionError, match="fleurs is not complete"):
        build.build_recipe("runC", built_directory)  # its lock file shows an interrupted download of ours
    (built_directory / "recipe.lock.json").unlink()
    rows = build.build_recipe("runC", built_directory)
    assert rows.query("source in ('fleurs', 'voxpopuli')")["lang"].tolist() == ["fr"] * (9 + 5)
    assert "fleurs is used without data/en_us/audio/train.tar.gz" in rows.attrs["notes"][0]
    assert "voxpopuli is used without en/" in rows.attrs["notes"][1]
    shutil.rmtree(built_directory / "itw")
    with pytest.raises(ConnectionError, match="itw is not complete"):
        build.build_recipe("runC", built_directory)


def test_lock_file_repeats_a_build_after_mlaad_has_grown(
    first_build, hub, data_directory, tmp_path, monkeypatch, caplog
):
    hub.repos["dataset", MLAAD].commit({"fake/fr/A new one/a.wav": encode_wav([0.1] * 32_000), KOKORO: b"replaced"})
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["build", "runC", "--lock", str(first_build.data_directory / "recipe.lock.json")])
    assert result.exit_code == 0, result.exception
    assert compute_digests(data_directory) == first_build.files
    assert "was written with" not in caplog.text
    assert "10.8 MB to download (fleurs 5.5 MB, mlaad 1.9 MB" in caplog.text
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["train", "all", "34", "27"] in lines and ["train", "published", "runC", "24,670", "26,344"] in lines
    assert ["test", "all", "16", "12"] in lines and ["test", "published", "runC", "4,120", "6,002"] in lines
    assert (tmp_path / "real_or_clone_data" / "README.md").read_bytes() == CARD_PATH.read_bytes()

    lock = json.loads((data_directory / "recipe.lock.json").read_text())
    assert lock["revisions"] == {name: next(iter(hub.repos["dataset", name].commits)) for name in get_corpus_files()}
    assert lock["files"] == {MLAAD: pd.read_csv(data_directory / "mlaad_selected.csv")["path"].tolist()}
    lock["revisions"][MLAAD] = hub.repos["dataset", MLAAD].head
    (tmp_path / "newer.json").write_text(json.dumps(lock))
    with pytest.raises(ValueError, match=f"another version of {MLAAD}"):
        build.adopt_lock(data_directory, tmp_path / "newer.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "not a lock file"),
        ({"format_version": 2, "revisions": {}, "files": {}}, "not a lock file"),
        ({"format_version": 1, "revisions": {MLAAD: "../x"}, "files": {}}, "not a lock file"),
        ({"format_version": 1, "revisions": {}, "files": {MLAAD: ["fake/../../x"]}}, "not a file name inside"),
    ],
)
def test_bad_lock_file_is_rejected(hub, data_directory, tmp_path, content, message):
    (tmp_path / "lock").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        build.adopt_lock(data_directory, tmp_path / "lock")
        build.build_recipe("runC", data_directory)
    assert not hub.downloads


@pytest.mark.parametrize("config", ["runA", "runC"])
def test_build_without_clones_fails_early_and_names_both_alternatives(hub, tmp_path, config):
    with pytest.raises(OSError, match=r"not set up.*real-or-clone setup-cloner.*runC-no-clones"):
        load_rows(config)
    assert not hub.requests


@pytest.mark.parametrize("token", ["", "hf_termsNotAccepted"])
def test_mlaad_token_is_checked_before_any_download(hub, data_directory, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(PermissionError, match=f"Accept its terms at https://huggingface.co/datasets/{MLAAD}"):
        build.build_recipe("runC", data_directory)
    assert not hub.downloads


def test_disk_is_checked_before_any_download(hub, data_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20e6))
    with pytest.raises(OSError, match=r"10\.8 MB to download.*only 20\.0 MB free"):
        build.build_recipe("runC", data_directory)
    assert not hub.downloads


def test_only_source_files_of_missing_or_truncated_clips_are_downloaded_again(first_build, hub, built_directory):
    next(built_directory.glob("fleurs/fr_fr/dev/*.wav")).unlink()
    for clip in (built_directory / "mlaad" / KOKORO, next(built_directory.glob("voxpopuli/en/*.wav"))):
        clip.write_bytes(clip.read_bytes()[:-100])
    intact = stat_clips(built_directory)
    build.build_recipe("runC", built_directory)
    assert set(hub.downloads) == {"data/fr_fr/audio/dev.tar.gz", KOKORO, "en/test-00000-of-00001.parquet"}
    assert compute_digests(built_directory) == first_build.files
    assert len(intact.items() - stat_clips(built_directory).items()) == 2


def test_next_build_resumes_from_the_middle_of_an_archive(first_build, hub, built_directory, monkeypatch):
    shutil.rmtree(built_directory / "itw")
    size = len(get_corpus_files()[IN_THE_WILD][ZIP])
    route = hub.route
    hub.cut_off[ZIP] = 1
    with monkeypatch.context() as patch, pytest.raises(OSError, match="503"):
        patch.setattr(time, "sleep", lambda _: None)
        patch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
        patch.setattr(hub, "route", lambda request: Reply(503) if hub.downloads else route(request))
        build.build_recipe("runC", built_directory)
    # Room for the rest of the archive and what follows, but not for the whole archive again.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2.1 * size))
    build.build_recipe("runC", built_directory)
    assert hub.requests[-1].headers["Range"] == f"bytes={size // 2 // 1024 * 1024}-"
    assert compute_digests(built_directory) == first_build.files


def test_offline_a_half_downloaded_source_is_rejected(built_directory, offline):
    (built_directory / "itw/release_in_the_wild/3.wav").unlink()
    with pytest.raises(ConnectionError, match="itw is not complete"):
        build.build_recipe("runC", built_directory)


def test_offline_a_corrupt_clip_is_skipped_and_listed_until_it_is_repaired(first_build, built_directory, offline):
    clips = [f"itw/release_in_the_wild/{n}.wav" for n in range(4)]
    originals = [(built_directory / clip).read_bytes() for clip in clips]
    corrupt_contents = [
        b"<html>Not found</html>",
        originals[1][:999],
        b"",
        encode_wav([float("nan")] * 32_000, "FLOAT"),
    ]
    for clip, content in zip(clips, corrupt_contents, strict=True):
        (built_directory / clip).write_bytes(content)
        (built_directory / voice_notes.get_voice_note_path(clip)).unlink()
    rows = build.build_recipe("runC", built_directory)
    skipped = pd.read_csv(built_directory / "skipped.csv")
    assert skipped["path"].tolist() == clips
    assert skipped["reason"].tolist()[1:3] == ["cut off", "empty"]
    assert "audio" in skipped["reason"][0] and "NaN" in skipped["reason"][3]
    assert len(rows) == len(first_build.rows) - 4
    assert "Skipped 4 clips" in rows.attrs["notes"][0]

    for clip, content in zip(clips, originals, strict=True):
        (built_directory / clip).write_bytes(content)
    build.build_recipe("runC", built_directory)
    assert compute_digests(built_directory) == first_build.files


def test_clip_that_was_published_corrupt_is_downloaded_once(hub, built_directory):
    hub.repos["dataset", MLAAD].files[KOKORO] = get_corpus_files()[MLAAD][KOKORO][:5_000]
    (built_directory / "mlaad" / KOKORO).unlink()
    (built_directory / voice_notes.get_voice_note_path(f"mlaad/{KOKORO}")).unlink()
    for _ in range(2):
        build.build_recipe("runC", built_directory)
    assert hub.downloads == {KOKORO: 1}
    assert pd.read_csv(built_directory / "skipped.csv").to_numpy().tolist() == [[f"mlaad/{KOKORO}", "cut off"]]


def test_archive_cannot_write_outside_its_directory(hub, built_directory, tmp_path):
    escaping_members = dict.fromkeys(
        ("../../../stray.wav", str(tmp_path / "stray.wav"), "dev/../../stray.wav"), b"stray"
    )
    clips = {f"dev/{clip.name}": clip.read_bytes() for clip in built_directory.glob("fleurs/fr_fr/dev/*.wav")}
    hub.repos["dataset", FLEURS].files["data/fr_fr/audio/dev.tar.gz"] = create_tar_gz(escaping_members | clips)
    metadata = {"release_in_the_wild/meta.csv": "file,speaker,label\n../../../stray.wav,A,spoof\n"}
    inside = {"release_in_the_wild/../../../stray.wav": b"stray"}
    hub.repos["dataset", IN_THE_WILD].files[ZIP] = create_zip(escaping_members | inside | metadata)
    shutil.rmtree(built_directory / "fleurs/fr_fr/dev")
    shutil.rmtree(built_directory / "itw")
    with pytest.raises(ValueError, match="is not a file name inside itw/"):
        build.build_recipe("runC", built_directory)
    assert len(list(built_directory.glob("fleurs/fr_fr/dev/*.wav"))) == len(clips)
    assert not list(tmp_path.rglob("stray.wav"))


def test_corrupt_archive_is_named_and_not_kept(first_build, hub, built_directory):
    files = hub.repos["dataset", VOXPOPULI].files
    name = "fr/test-00000-of-00001.parquet"
    files[name] = files[name][:-50]
    shutil.rmtree(built_directory / "voxpopuli" / "fr")
    with pytest.raises(OSError, match=f"{name} of {VOXPOPULI} is corrupt"):
        build.build_recipe("runC", built_directory)
    files[name] = get_corpus_files()[VOXPOPULI][name]
    build.build_recipe("runC", built_directory)
    assert compute_digests(built_directory) == first_build.files


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.002)


def test_builds_killed_at_every_stage_are_finished_by_two_concurrent_processes(
    first_build, hub, data_directory, tmp_path
):
    command = [BIN / "real-or-clone", "build", "runC", "--workers", "2"]
    finished_clips = {}
    # One batch of voice notes stays locked, so that no build can finish before it is killed.
    locked_batch = min(name[3:5] for name in first_build.files if name.startswith("vn/"))
    with lock_task(data_directory, f"notes-{locked_batch}"):
        for pattern, file_count in (("fleurs/*/*/*", 5), ("mlaad/*/*/*/*.wav", 3), ("itw/*/*", 1), ("vn/*", 20)):
            with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as build:
                wait_until(lambda: len(list(data_directory.glob(pattern))) >= file_count, build)  # noqa: B023
                os.killpg(build.pid, signal.SIGKILL)
            assert finished_clips.items() <= stat_clips(data_directory).items()
            if pattern == "itw/*/*":
                earlier_downloads = hub.downloads.copy()
            finished_clips = stat_clips(data_directory)
    builds = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [build.wait() for build in builds] == [0, 0]
    assert compute_digests(data_directory) == first_build.files
    assert finished_clips.items() < stat_clips(data_directory).items()
    assert earlier_downloads["data/en_us/audio/train.tar.gz"] == 1
    assert all(name.endswith(".parquet") for name in hub.downloads - earlier_downloads)


def test_accelerate_launch_shards_a_new_build(first_build, hub, data_directory, tmp_path):
    launch = [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes", "2", "--main_process_port", "0"]
    command = [*launch, "--no_python", BIN / "real-or-clone", "build", "runC"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert compute_digests(data_directory) == first_build.files
    assert set(hub.downloads.values()) == {1}
    assert result.stdout.count("From this directory") == 1
