import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import fsspec
import pandas as pd
import pytest
from huggingface_hub import DatasetCard, constants
from typer.testing import CliRunner

from builders.corpora import CARD_PATH, CONFIG_NAMES, CORPORA
from builders.recipe import build
from builders.rows import load_rows
from real_or_clone_app.cli import app
from real_or_clone_data import PATH, RealOrCloneData, write_hub_directory
from tests.conftest import CHECKOUT
from tests.support.fake_sources import add_reference_clones, compute_digests, serve_sources


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The literal call, from the checkout, with nothing downloaded yet."""
    directory = tmp_path_factory.mktemp("built")
    add_reference_clones(directory / "data")
    with serve_sources(directory), pytest.MonkeyPatch.context() as patch:
        patch.chdir(CHECKOUT)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", directory / "cache")
        return directory / "data", datasets.load_dataset("real_or_clone_data", "runC")


@pytest.fixture
def data_directory(built, tmp_path, monkeypatch):
    """A copy of that directory, offline, with the cache that the first call filled."""
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", built[0].parent / "cache")
    return shutil.copytree(built[0], tmp_path / "data")


def get_audio_paths(split):
    """Without decoding, which needs the system's FFmpeg."""
    return [row["audio"]["path"] for row in split.cast_column("audio", datasets.Audio(decode=False))]


def get_expected_paths(data_directory, split, sources=None):
    notes = pd.read_csv(data_directory / "manifest_vn.csv").query("split == @split")
    return [str(data_directory / row.vn_path) for row in notes.itertuples() if not sources or row.source in sources]


def test_load_dataset_returns_train_and_test_in_the_schema(built):
    data_directory, data = built
    assert list(data) == ["train", "test"]
    assert data["test"].column_names == [
        "audio", "label", "split", "source", "generator", "speaker", "lang", "condition", "seconds",
        "licence", "unseen", "source_path",
    ]  # fmt: skip
    assert data["test"].features["label"] == datasets.ClassLabel(names=["real", "clone"])
    assert data["test"].features["audio"] == datasets.Audio()
    for split in data:
        assert get_audio_paths(data[split]) == get_expected_paths(data_directory, split)
    labelled = set(zip(data["test"]["source"], data["test"]["label"], data["test"]["licence"], strict=True))
    assert {("fleurs", 0, "CC-BY-4.0"), ("mlaad", 1, "CC-BY-NC-4.0"), ("voxpopuli", 0, "CC0-1.0")} < labelled


@pytest.mark.parametrize("streaming", [False, True])
def test_offline_load_returns_this_directorys_rows_and_not_the_cached_ones(data_directory, streaming):
    data = datasets.load_dataset("real_or_clone_data", streaming=streaming)
    assert list(data) == ["train", "test"]
    assert get_audio_paths(data["train"]) == get_expected_paths(data_directory, "train")


@pytest.mark.parametrize("streaming", [False, True])
def test_data_directory_may_be_hidden_or_oddly_named(data_directory, tmp_path, monkeypatch, streaming):
    moved = shutil.move(data_directory, tmp_path / ".cache" / "__mine" / "é [1] #2")
    monkeypatch.setenv("DATA_DIR", str(moved))
    test = datasets.load_dataset("real_or_clone_data", "runC", split="test", streaming=streaming)
    assert (
        get_audio_paths(test) == get_audio_paths(pickle.loads(pickle.dumps(test))) == get_expected_paths(moved, "test")
    )


def test_installed_path_loads_from_an_empty_working_directory(data_directory, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert get_audio_paths(datasets.load_dataset(PATH, "runC")["test"]) == get_expected_paths(data_directory, "test")
    assert not list(Path().iterdir())


def test_datasets_that_would_return_cached_rows_is_rejected(data_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="RealOrCloneData"):
        patch.setattr(datasets.DatasetBuilder, "hash", property(lambda _: "card", lambda *_: None), False)
        datasets.load_dataset("real_or_clone_data", "runC")
    with pytest.raises(RuntimeError, match="RealOrCloneData"):
        fsspec.filesystem("roc").glob("roc://runC/train.parquet")  # asked by no builder


def test_dataset_loads_inside_another_builder_and_does_not_modify_it(data_directory):
    def generate_labels():
        yield from datasets.load_dataset("real_or_clone_data", "runC", split="test").select_columns("label")

    assert len(datasets.Dataset.from_generator(generate_labels, split="mine")) == len(
        get_expected_paths(data_directory, "test")
    )


def test_builder_is_usable_directly(data_directory):
    for shard in ("clones_shard1.csv", None):
        builder = RealOrCloneData(config_name="runB")
        builder.download_and_prepare()
        data = builder.as_dataset()
        streamed = builder.as_streaming_dataset()
        assert data["train"].features["label"].names == ["real", "clone"]
        assert get_audio_paths(data["train"]) == get_expected_paths(
            data_directory, "train", {"fleurs", "mlaad", "clones"}
        )
        assert (
            get_audio_paths(data["test"])
            == get_audio_paths(streamed["test"])
            == get_expected_paths(data_directory, "test")
        )
        if shard:
            (data_directory / shard).unlink()


def test_card_lists_every_config_and_sources_downloads_nothing(tmp_path, monkeypatch):
    configs = {config["config_name"]: config for config in DatasetCard.load(CARD_PATH).data["configs"]}
    assert list(configs) == ["sources", *CONFIG_NAMES]
    for name in CONFIG_NAMES:
        splits = CORPORA[name].splits if name in CORPORA else ("train", "test")
        assert configs[name]["data_files"] == [{"split": s, "path": f"roc://{name}/{s}.parquet"} for s in splits]
    monkeypatch.chdir(CHECKOUT)
    with serve_sources(tmp_path) as hub:
        table = datasets.load_dataset("real_or_clone_data", "sources", cache_dir=tmp_path / "cache")["train"]
    assert list(table["source"]) == ["fleurs", "mlaad", "itw", "clones", "voxpopuli", *CORPORA]
    assert not hub.requests


def test_build_outside_the_checkout_records_a_directory_and_keeps_the_card(
    data_directory, tmp_path, monkeypatch, speech_rows
):
    monkeypatch.chdir(tmp_path)
    for name in ("real", "clone"):
        (tmp_path / "mine" / name).mkdir(parents=True)
        (tmp_path / "mine" / name / "=a.wav").touch()
    assert CliRunner().invoke(app, ["build", "custom", "--from", "mine"]).exit_code == 0
    data = datasets.load_dataset("real_or_clone_data", "custom")
    assert list(data) == list(datasets.load_dataset("real_or_clone_data", "custom", streaming=True))
    assert list(data) == ["train"]
    assert get_audio_paths(data["train"]) == [str(tmp_path / "mine" / name / "=a.wav") for name in ("real", "clone")]

    assert CliRunner().invoke(app, ["build", "custom", "--from", str(Path(speech_rows.path[0]).parent)]).exit_code == 0
    data = datasets.load_dataset("real_or_clone_data", "custom")
    assert data.num_rows == speech_rows.split.value_counts().to_dict()
    assert data["test"].features["origin"] == datasets.Value("string")
    assert len(datasets.load_dataset("real_or_clone_data", "custom", split="test[:10]")) == 10


def test_corpus_is_read_in_place_or_error_names_its_source(data_directory):
    data = datasets.load_dataset("real_or_clone_data", "in-the-wild")
    assert get_audio_paths(data["test"]) == [
        str(data_directory / f"itw/release_in_the_wild/{n}.wav") for n in range(14)
    ]
    with pytest.raises(FileNotFoundError, match="real-or-clone build asvspoof5 --from DIRECTORY"):
        datasets.load_dataset("real_or_clone_data", "asvspoof5")


def test_load_rows_takes_names_directories_and_mixtures(built, data_directory, tmp_path):
    other_rows = load_rows(f"runA={built[0]}")
    assert other_rows["path"].str.startswith(str(built[0])).all()
    assert set(other_rows.query("source != 'mlaad'")["generator"]) == {"", "chatterbox-ours"}
    assert "ElevenLabs-v3" in set(other_rows.query("unseen")["generator"])

    (tmp_path / "more.csv").write_text(f"path,label,split,generator\n{other_rows['path'][0]},1,train,ElevenLabs-v3")
    mixed = load_rows(["runA", tmp_path / "more.csv", "in-the-wild"])
    assert len(mixed) == len(other_rows) + 1 + 14
    assert "ElevenLabs-v3" not in set(mixed.query("unseen")["generator"])
    assert len(mixed.attrs["notes"]) == 2
    with pytest.raises(FileNotFoundError, match="runD is not a file, a directory or a config"):
        load_rows("runD")


def test_loading_a_manifest_imports_no_slow_dependency(speech_rows):
    script = (
        f"import sys; from builders.rows import load_rows; load_rows({str(Path(speech_rows.path[0]).parent)!r}); "
        "print(sorted({'datasets', 'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_clones_that_no_reader_could_rebuild_are_not_published(data_directory, tmp_path):
    with pytest.raises(ValueError, match=r"runA .* not made by us.*runC-no-clones"):
        write_hub_directory(tmp_path / "repo", "user/name")
    assert write_hub_directory(tmp_path / "repo", "user/name", ["runC-no-clones"]) == ["runC-no-clones"]


def test_published_rows_are_not_given_other_clones_of_the_same_names(data_directory):
    note = pd.read_csv(data_directory / "manifest_vn.csv").query("source == 'clones'")["vn_path"].iloc[0]
    with pytest.raises(FileExistsError, match="other clones than user/name"):
        fsspec.filesystem("roc").open(f"roc://hub/user/name/runC/{note}")


def test_hub_repo_without_audio_rebuilds_it_on_first_access(tmp_path):
    script = """
import datasets, fsspec, hashlib
row = datasets.load_dataset("user/name", "runC-no-clones")["test"].data["audio"][0].as_py()
with fsspec.open(row["path"]) as file:
    print(row["path"].split("/")[-1], hashlib.sha1(file.read()).hexdigest())
"""
    with serve_sources(tmp_path) as hub:
        build.build_recipe("runC-no-clones", tmp_path / "data")
        assert write_hub_directory(tmp_path / "repo", "user/name") == ["runC-no-clones"]
        files = {name: (tmp_path / "repo" / name).read_bytes() for name in compute_digests(tmp_path / "repo")}
        hub.add_repo("user/name", files)
        hub.repos["dataset", "mueller91/MLAAD"].commit({"fake/fr/Newer/a.wav": b"after publishing"})
        env = hub.env(tmp_path / "other cache") | {"DATA_DIR": str(tmp_path / "other")}
        name, digest = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
    publisher_digests = compute_digests(tmp_path / "data")
    reader_digests = compute_digests(tmp_path / "other")
    assert digest == publisher_digests[f"vn/{name}"]
    assert reader_digests == publisher_digests
    assert len(files) == 4
    assert b'load_dataset("user/name", "runC-no-clones")' in files["README.md"]
    assert b"real_or_clone_data" not in files["README.md"]
    assert str(tmp_path) not in pd.read_parquet(tmp_path / "repo/runC-no-clones/train.parquet").to_csv()
