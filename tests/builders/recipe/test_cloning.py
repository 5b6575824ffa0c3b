"""The clone step. Chatterbox is a fake with the real package's signatures; Piper is real."""

import shutil
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import soundfile
from typer.testing import CliRunner

from builders.fleurs import LOCALES, Fleurs
from builders.recipe import build, cloning
from builders.recipe.cloning import CloneJob, CloneSource, load_watermarked_pairs
from builders.recipe.engines import Worker
from builders.rows import load_rows
from real_or_clone.training.settings import read_settings
from real_or_clone.training.splits import select_training_rows
from real_or_clone_app.cli import app
from tests.conftest import CHECKOUT
from tests.support.fake_chatterbox import add_chatterbox_weights, install_fake_chatterbox
from tests.support.fake_sources import (
    SENTENCES,
    add_corpora,
    add_reference_clones,
    add_sources,
    compute_digests,
    encode_wav,
    serve_sources,
)


def add_chatterbox(hub):
    add_corpora(hub)
    add_chatterbox_weights(hub)


@pytest.fixture
def count_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "PUBLISHED_SOURCES", (Fleurs(), CloneSource(clip_count=20)))
    monkeypatch.setattr(cloning, "CLIPS_PER_SHARD", 8)
    return install_fake_chatterbox(tmp_path, monkeypatch)


def test_plan_follows_the_recipe(tmp_path):
    lengths_s = {"short": 4.99, "five": 5, "fifteen": 15, "long": 15.01, "corrupt": 9}
    for locale in LOCALES.values():
        for split in ("train", "test"):
            directory = tmp_path / "fleurs" / locale / split
            directory.mkdir(parents=True)
            lines = []
            for name, seconds in lengths_s.items():
                (directory / f"{name}.wav").write_bytes(b"nonsense" if name == "corrupt" else encode_wav([0.0]))
                lines.append(f"1\t{name}.wav\tFLEURS {locale}\t\t\t{round(seconds * 16_000)}\tMALE\n")
            directory.with_suffix(".tsv").write_text("".join(lines))
    CloneSource().write_plan(tmp_path)
    plan = pd.read_csv(tmp_path / cloning.PLAN_PATH)
    references = plan["ref_path"].str.split("/", expand=True)
    assert plan["lang"].tolist() == (["en", "fr"] * 810)[:1_619]
    assert plan["path"].is_unique and plan["path"].str.fullmatch(r"clones/(en|fr)/s\d+_\d{5}\.wav").all()
    assert references[1].equals(plan["lang"].map(LOCALES)) and references[2].equals(plan["split"])
    assert set(references[3]) == {"five.wav", "fifteen.wav"}
    from_fleurs = plan["text"] == "FLEURS " + references[1]
    assert (plan["split"] == "test").groupby(plan["lang"]).mean().tolist() == pytest.approx([0.2] * 2, abs=0.002)
    fractions = from_fleurs.groupby([plan["lang"], plan["split"]]).mean()
    assert fractions.tolist() == pytest.approx([0.5] * 4, abs=0.005)
    assert not plan["text"].str.contains("{", regex=False).any()
    assert plan.query("lang == 'fr'")["text"].str.contains("|".join(cloning.AMOUNTS["fr"])).sum() == 404


def test_clones_resume_after_a_crash_with_the_same_bytes(count_calls, tmp_path, monkeypatch):
    data_directory = tmp_path / "data"
    other_directory = tmp_path / "elsewhere"
    with serve_sources(tmp_path, add_chatterbox):
        assert load_watermarked_pairs().empty
        monkeypatch.setenv("FAIL_AT", "12")
        with pytest.raises(ChildProcessError, match="chatterbox stopped"):
            build.build_recipe("runC", data_directory)
        assert [path.name for path in data_directory.glob("clones_shard*")] == ["clones_shard0.csv"]
        clone_count = len(list(data_directory.glob("clones/*/*.wav")))
        call_count = count_calls()

        rows = build.build_recipe("runC", data_directory).query("source == 'clones'")
        skipped = pd.read_csv(data_directory / "skipped.csv")
        first_shard_rejection_count = skipped["path"].str.contains("/s0_").sum()
        assert count_calls() - call_count == 20 - clone_count - first_shard_rejection_count
        assert set(skipped["reason"]) == {"IndexError: text index out of range"}
        assert len(rows) + len(skipped) == 20
        assert set(rows["generator"]) == {"chatterbox-ours"}

        shutil.copytree(data_directory / "fleurs", other_directory / "fleurs")
        shutil.copy(data_directory / "recipe.lock.json", other_directory)
        build.build_recipe("runC", other_directory)
        assert compute_digests(other_directory) == compute_digests(data_directory)
        call_count = count_calls()

        pairs = load_watermarked_pairs()
        watermarked = load_rows("watermarked")
        published = load_rows("runC")
        training = load_rows("runC", for_training=True)
        explicit_rows = load_rows(["runC", "watermarked"], for_training=True)
        without_clones = load_rows("runA", for_training=True)
        assert count_calls() == call_count
    assert training["path"].tolist() == [*published["path"], *watermarked.query("split == 'train'")["path"]]
    assert training["unseen"][: len(published)].equals(published["unseen"])
    assert "with Chatterbox's watermark" in training.attrs["notes"][-1]
    assert len(explicit_rows) == len(published) + len(watermarked)
    assert "watermarked" not in {*published["source"], *without_clones["source"]}
    assert pairs["original"].is_unique and len(pairs) == len(watermarked) > 4
    for path, original in pairs.itertuples(index=False):
        assert np.allclose(2 * soundfile.read(path)[0], soundfile.read(original)[0], atol=1e-3)
    assert set(watermarked["label"]) == {0}
    assert watermarked["split"].tolist() == [path.split("/")[-2] for path in pairs["original"]]
    assert "watermarked" not in (data_directory / "manifest.csv").read_text()


def test_our_clones_inherit_neither_clips_nor_voice_notes_from_the_authors(count_calls, tmp_path):
    data_directory = tmp_path / "data"
    add_reference_clones(data_directory)
    with serve_sources(tmp_path, add_chatterbox):
        reference_rows = build.build_recipe("runC", data_directory).query("source == 'clones'")
        assert "may learn Chatterbox's watermark" in load_rows("runC", for_training=True).attrs["notes"][-1]
        before = {path: Path(path).read_bytes() for path in reference_rows["path"]}
        for table in data_directory.glob("clones_shard*.csv"):
            table.unlink()
        with pytest.raises(FileExistsError, match="no clones_shard table"):
            build.build_recipe("runC", data_directory)
        shutil.rmtree(data_directory / "clones")
        same_names = before.keys() & set(build.build_recipe("runC", data_directory)["path"])
    assert same_names and all(Path(path).read_bytes() != before[path] for path in same_names)


def test_clone_too_short_for_its_text_is_rejected_and_listed(tmp_path, monkeypatch):
    jobs = [CloneJob(f"clones/en/{n}.wav", "en", "train", "a.wav", "x" * n, "") for n in (60, 61)]
    monkeypatch.setattr(Worker, "_send_request", lambda *_, **__: (np.zeros(48_000), 24_000))
    CloneSource()._generate_shard(tmp_path, "clones_shard0.csv", jobs, Worker("chatterbox", None))
    assert CloneSource().read_rows(tmp_path)["path"].tolist() == ["clones/en/60.wav"]
    assert CloneSource().read_rejections(tmp_path) == [
        ["clones/en/61.wav", "too short for its text: 2.0 s for 61 characters"]
    ]
    assert not (tmp_path / "clones/en/61.wav").exists()


def test_device_that_does_not_work_stops_the_build_before_any_download(count_calls, tmp_path, capfd):
    with serve_sources(tmp_path, add_chatterbox) as hub:
        result = CliRunner().invoke(app, ["build", "runC", "--device", "cuda:99"])
    assert "can't run on cuda:99" in str(result.exception)
    assert "can't use cuda:99" in capfd.readouterr().err
    assert not hub.downloads


def test_weights_that_are_unavailable_stop_the_build_before_any_download(count_calls, tmp_path):
    with serve_sources(tmp_path) as hub, pytest.raises(OSError, match=r"can't be reached.*setup-cloner.*no-clones"):
        load_rows("runC")
    assert not hub.downloads


def test_tiny_needs_no_token_and_speaks_with_piper(tmp_path, monkeypatch):
    with serve_sources(tmp_path, add_sources) as hub, monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "")
        patch.chdir(CHECKOUT)
        data = datasets.load_dataset("real_or_clone_data", "tiny", cache_dir=tmp_path / "cache")
        data_directory = tmp_path / "data" / "tiny"
        before = compute_digests(data_directory)
        (data_directory / "clones/en/s0_00009.wav").unlink()
        rows = load_rows("tiny")
    assert compute_digests(data_directory) == before
    assert {path.name for path in data_directory.parent.iterdir()} == {"tiny", "parquet", ".build"}
    assert Counter(rows["source"]) == {"fleurs": 12, "piper": 15, "voxpopuli": 10}
    assert rows.groupby(["split", "label"]).size().tolist() == [8, 3, 14, 12]
    assert data.num_rows == {"train": 26, "test": 11}
    training_rows = select_training_rows(rows, read_settings(validation_share=0.15))
    assert [set(part["label"]) for _, part in training_rows.groupby("is_training")] == [{0, 1}] * 2
    fakes = rows.query("label == 1")
    assert fakes["unseen"].equals(fakes["split"] == "test")
    assert fakes["seconds"].between(1, 8).all() and fakes["seconds"].nunique() > 3
    assert set(pd.read_csv(data_directory / "clones_shard0.csv")["text"]) > set(SENTENCES)
    archives = [request for request in hub.requests if request.path.endswith((".tar.gz", ".parquet"))]
    assert archives and all("Range" in request.headers for request in archives)
    assert not any("mueller91" in request.path for request in hub.requests)
