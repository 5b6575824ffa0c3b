import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import ModelCard, SpaceCard
from PIL import Image, PngImagePlugin
from safetensors.numpy import save_file
from typer.testing import CliRunner

from push_to_hub import main
from real_or_clone.checkpoint import open_checkpoint
from real_or_clone.evaluation.run import evaluate
from real_or_clone.export import export_onnx
from real_or_clone.publishing.validation import EXAMPLE, SPACE_PACKAGES, validate_upload
from real_or_clone_app.cli import app
from tests.conftest import CHECKOUT
from tests.support.fake_hub import TOKEN
from tests.support.writable_hub import FIRST_FILES, WritableHub, read_directory_files

OTHER_TOKEN = "hf_" + "aB3" * 11


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with WritableHub() as hub:
        hub.use(monkeypatch, tmp_path / "hf")
        yield hub


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def onnx_export(tiny_checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    export_onnx(directory, tiny_checkpoint)
    return directory


@pytest.fixture
def model(kind, checkpoint, request):
    """A Space gets the shared export, since exporting takes seconds."""
    return checkpoint if kind == "model" else request.getfixturevalue("onnx_export")


def push(kind, model, *flags):
    main([kind, "user/name", "--model", str(model), *map(str, flags)])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", ["model", "space"])
def test_push_is_one_private_commit_of_the_dry_run_files(hub, model, tmp_path, kind):
    before = read_directory_files(model)
    push(kind, model, "--dry-run", tmp_path / "dry")
    assert not hub.requests
    push(kind, model)
    repo = hub.repos[kind, "user/name"]
    assert repo.private
    assert list(repo.commits.values()) == [FIRST_FILES, FIRST_FILES | read_directory_files(tmp_path / "dry")]
    assert hub.created[0].get("sdk") == {"model": None, "space": "docker"}[kind]
    assert before[{"model": "model.safetensors", "space": "model.onnx"}[kind]] in hub.large_files.values()
    push(kind, model)
    assert len(repo.commits) == 2
    assert read_directory_files(model) == before


def test_only_a_checkpoints_own_files_are_uploaded(hub, checkpoint, caplog):
    expected = read_directory_files(checkpoint).keys() | FIRST_FILES.keys()
    for name in ("optimizer.pt", "pytorch_model.bin", "a.wav", ".env", "notes.py", "step-9/config.json"):
        (checkpoint / name).parent.mkdir(exist_ok=True)
        (checkpoint / name).write_text(OTHER_TOKEN)
    push("model", checkpoint)
    files = hub.repos["model", "user/name"].files
    assert files.keys() == expected
    assert 'model="user/name"' in ModelCard(files["README.md"].decode()).text
    assert ".env, a.wav, notes.py, optimizer.pt, pytorch_model.bin, step-9" in caplog.text


@pytest.mark.parametrize(
    ("kind", "stale"),
    [
        ("model", ["old_airealnet.py", "evaluation.json", "calibration.json"]),
        ("space", ["old_airealnet.py", "real_or_clone_app/web_page/page.js", "model/old_airealnet.py"]),
    ],
)
def test_later_push_removes_our_stale_files_and_leaves_the_users(hub, model, kind, stale):
    user_files = dict.fromkeys([".gitattributes", "paper.pdf", "demo.py", "onnx/config.json"], b"theirs")
    repo = hub.add_repo("user/name", user_files | dict.fromkeys(stale, b"old"), kind, private=True)
    push(kind, model)
    assert len(repo.commits) == 2
    assert user_files.items() <= repo.files.items()
    assert not repo.files.keys() & stale


def test_public_repo_requires_the_flag_on_every_push(hub, checkpoint):
    push("model", checkpoint, "--public")
    repo = hub.repos["model", "user/name"]
    assert not repo.private
    edit_json(checkpoint / "config.json", threshold=0.6)
    with pytest.raises(ValueError, match="is public"):
        push("model", checkpoint)
    repo.private = True
    with pytest.raises(ValueError, match="is private"):
        push("model", checkpoint, "--public")
    assert len(repo.commits) == 2


def test_failed_upload_commits_nothing_and_can_be_repeated(hub, checkpoint):
    hub.storage_is_full = True
    with pytest.raises(OSError, match="Nothing was committed"):
        push("model", checkpoint)
    assert hub.repos["model", "user/name"].files == FIRST_FILES
    hub.storage_is_full = False
    push("model", checkpoint)
    assert "model.safetensors" in hub.repos["model", "user/name"].files


def test_invalid_push_is_rejected_before_the_repo_is_created(hub, checkpoint, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="with its owner"):
        main(["model", "name"])
    with pytest.raises(FileExistsError, match="not empty"):
        push("model", checkpoint, "--dry-run", checkpoint)
    for typo in (tmp_path / "typo", "runs/typo"):
        with pytest.raises(FileNotFoundError, match="neither a directory nor"):
            push("space", typo)
    with pytest.raises(ValueError, match="asvspoof5 can't be rebuilt"):
        main(["dataset", "user/name", "--config", "asvspoof5"])
    (checkpoint / "scoring_airealnet.py").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks scoring_airealnet\.py"):
        push("model", checkpoint)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(PermissionError, match="hf auth login"):
        push("model", checkpoint)
    assert not hub.repos


def test_space_push_on_a_free_plan_reports_the_cause(hub, onnx_export):
    hub.plan_is_free = True
    with pytest.raises(PermissionError, match=r"needs a paid plan.*real-or-clone serve"):
        push("space", onnx_export)
    assert not hub.repos


def test_unavailable_hub_gives_a_clear_error(checkpoint, tmp_path, monkeypatch):
    with WritableHub() as hub:
        hub.use(monkeypatch, tmp_path / "hf")
    with pytest.raises(ConnectionError, match="can't be reached"):
        push("model", checkpoint)


def test_named_evaluations_join_the_card_if_they_are_this_checkpoints(hub, checkpoint, speech_rows, tmp_path):
    manifest = Path(speech_rows.path[0]).with_name("manifest.csv")
    reports = {split: tmp_path / split for split in ("test", "validation")}
    for split, report in reports.items():
        record, _ = evaluate(manifest, [checkpoint], report, split=split)
    model_record = record["models"][0] | {"unscored": [{"id": "a private name.wav"}]}
    edit_json(report / "evaluation.json", models=[model_record | {"name": "a rival", "fingerprint": "0"}, model_record])
    push("model", checkpoint, "--evaluation", reports["test"], "--evaluation", report / "evaluation.json")
    files = hub.repos["model", "user/name"].files
    results = ModelCard(files["README.md"].decode()).data.eval_results
    assert {result.dataset_split for result in results} == set(reports)
    assert not re.search(b"a rival|a private name", files["evaluation-2.json"] + files["README.md"])

    edit_json(checkpoint / "config.json", clone_above=0.987)
    with pytest.raises(ValueError, match="not made with these weights"):
        push("model", checkpoint, "--evaluation", report)
    shutil.copy(report / "evaluation.json", checkpoint)
    push("model", checkpoint)
    assert not [name for name in hub.repos["model", "user/name"].files if name.startswith("evaluation")]


def test_published_model_names_no_private_directory(hub, checkpoint, speech_rows, tmp_path):
    directory = tmp_path / "o'brien" / "Smith, J (case 12)"
    directory.mkdir(parents=True)
    (directory / "corrupt.wav").write_text("not audio")
    rows = speech_rows.query("split == 'test'")[["path", "label"]]
    extra_paths = [directory / "corrupt.wav", directory / "gone.wav", "/Users/o'brien/clients/acme/a.wav"]
    pd.concat([rows, pd.DataFrame({"path": extra_paths, "label": 0})]).to_csv(directory / "manifest.csv", index=False)
    evaluate(directory / "manifest.csv", [checkpoint], tmp_path / "file")
    evaluate(directory, [checkpoint], tmp_path / "directory")
    calibration = {"data": directory.name, "clips": {"real": 8, "clone": 8}, "false_alarm_rate": 0.01}
    (checkpoint / "calibration.json").write_text(json.dumps({"format_version": 1, **calibration}))
    push("model", checkpoint, "--evaluation", tmp_path / "file", "--evaluation", tmp_path / "directory")
    files = hub.repos["model", "user/name"].files
    assert b"rows name a missing file" in files["README.md"]
    names = [json.loads(files[name])["data"]["name"] for name in ("evaluation.json", "evaluation-2.json")]
    assert names == ["manifest.csv", "local data"]
    assert not [name for name, content in files.items() if re.search(b"brien|Smith|acme", content)]


def write_to_json(directory, text):
    edit_json(directory / "training.json", settings={"data": [text]})
    return "training.json"


def write_to_png(directory, text):
    info = PngImagePlugin.PngInfo()
    info.add_text("Comment", text, zip=True)
    Image.new("L", (1, 1)).save(directory / "loss.png", pnginfo=info)
    return "loss.png"


def write_to_weights(directory, text):
    save_file({"weight": np.zeros(1)}, directory / "model.safetensors", {"from": text})
    return "model.safetensors"


def create_text_writer(name):
    def write_to_text(directory, text):
        with (directory / name).open("a") as file:
            file.write(f"# see {text}\n")
        return name

    return write_to_text


@pytest.mark.parametrize(
    "write_secret",
    [
        write_to_json,
        write_to_png,
        write_to_weights,
        *map(create_text_writer, ["scoring_airealnet.py", "requirements.txt", "LICENSE"]),
    ],
)
def test_token_or_local_path_in_any_file_stops_the_push(hub, tiny_checkpoint, checkpoint, write_secret):
    for text, problem in (("/home/someone/data", "a local path"), (TOKEN, "a token"), (OTHER_TOKEN, "a token")):
        name = write_secret(checkpoint, text)
        with pytest.raises(ValueError, match=f"{name} holds {problem}") as error_info:
            push("model", checkpoint)
        shutil.copytree(tiny_checkpoint, checkpoint, dirs_exist_ok=True)
        (checkpoint / "loss.png").unlink(missing_ok=True)
        assert "hf_" not in str(error_info.value)
    assert not hub.repos


@pytest.mark.parametrize(
    ("text", "is_rejected"),
    [
        *((text, True) for text in ("/data", "read from /srv/clips/a.csv", "tiny=/srv/x", "~/clips")),
        *((text, True) for text in (r"D:\clips", "c:/clips", r"\\server\share", "file:///srv/x")),
        *((text, True) for text in ("https://me:secret@example.org/a", "https://example.org?token=0123456789")),
        *((text, False) for text in ("fake/en/a (1)/b.wav", "roc://hub/u/n/a.wav", "TTS / VC", "1/2/3")),
        *((text, False) for text in ("https://example.org/home/a", "speech/manifest.csv", "é/à/a.wav")),
    ],
)
def test_private_values_are_detected_in_lock_files_and_tables(tmp_path, text, is_rejected):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/recipe.lock.json").write_text(json.dumps({"files": {"a/b": [text]}}))
    table = pa.table({"audio": [{"bytes": None, "path": text}]})
    pq.write_table(table, tmp_path / "tiny/test.parquet", compression="zstd")
    if is_rejected:
        with pytest.raises(ValueError, match=r"tiny/recipe\.lock\.json holds .*tiny/test\.parquet holds"):
            validate_upload(tmp_path, "dataset")
    else:
        assert validate_upload(tmp_path, "dataset") == ["tiny/recipe.lock.json", "tiny/test.parquet"]


def test_token_beside_a_path_is_not_printed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps([f"/srv/x/{n}" for n in range(9)] + [f"/a/{OTHER_TOKEN}"]))
    with pytest.raises(ValueError, match="holds a token"):
        validate_upload(tmp_path, "model")


def test_audio_and_pickles_are_rejected_under_any_name(tmp_path, checkpoint):
    audio = (CHECKOUT / EXAMPLE).read_bytes()
    dataset = tmp_path / "dataset"
    (dataset / "tiny").mkdir(parents=True)
    (dataset / "tiny/a.opus").write_bytes(audio)
    pq.write_table(pa.table({"audio": [{"bytes": audio}]}), dataset / "tiny/test.parquet")
    with pytest.raises(ValueError, match=r"a\.opus is no part of a dataset.*test\.parquet .* may be audio"):
        validate_upload(dataset, "dataset")
    (checkpoint / "model.safetensors").write_bytes(pickle.dumps({"weight": [0.0]}))
    for name in ("loss.png", "requirements.txt"):
        (checkpoint / name).write_bytes(audio)
    with pytest.raises(ValueError, match=r"loss\.png can't.*model\.safetensors can't.*requirements\.txt can't"):
        validate_upload(checkpoint, "model")


def test_default_space_has_the_dockerfile_and_every_file_of_the_packages(hub, tmp_path):
    push("space", "default", "--dry-run", tmp_path / "space")
    assert not hub.requests
    for package in (*SPACE_PACKAGES, "lite"):
        files = read_directory_files(CHECKOUT / package)
        expected = {name: data for name, data in files.items() if "__pycache__" not in name}
        assert read_directory_files(tmp_path / "space" / package) == expected
    for name in ("Dockerfile", ".dockerignore"):
        assert (tmp_path / "space" / name).read_bytes() == (CHECKOUT / name).read_bytes()
    assert SpaceCard.load(tmp_path / "space/README.md").data.license == "other"


def test_space_includes_a_hub_model_unless_that_would_publish_private_weights(hub, onnx_export, tmp_path):
    model = hub.add_repo("user/model", {"config.json": b'{"model_type": "airealnet"}'}, "model", private=True)
    with pytest.raises(ValueError, match="not a Real or Clone checkpoint"):
        push("space", "user/model")
    model.commit(read_directory_files(onnx_export))
    with pytest.raises(ValueError, match="would publish its weights"):
        push("space", "user/model", "--public")
    assert ("space", "user/name") not in hub.repos
    push("space", "user/model", "--dry-run", tmp_path / "space")
    assert not (tmp_path / "space/real_or_clone/default_detector").exists()
    assert SpaceCard.load(tmp_path / "space/README.md").data.models == ["user/model"]
    assert (tmp_path / "space/model/model.onnx").read_bytes() == (onnx_export / "model.onnx").read_bytes()


def test_local_path_in_an_onnx_model_stops_the_push(hub, onnx_export, tmp_path):
    export = shutil.copytree(onnx_export, tmp_path / "export")
    model = onnx.load(export / "model.onnx")
    model.graph.node[0].metadata_props.add(key="stack", value='File "/srv/acme/model.py", line 1')
    onnx.save(model, export / "model.onnx")
    with pytest.raises(ValueError, match=r"model/model\.onnx holds a local path"):
        push("space", export)


def test_command_delegates_to_the_script_and_no_model_means_the_default(hub, checkpoint, monkeypatch):
    monkeypatch.setattr("real_or_clone.export.open_checkpoint", create_recording_loader(requested := [], checkpoint))
    result = CliRunner().invoke(app, ["push", "model", "user/name"])
    repo = hub.repos["model", "user/name"]
    assert requested == ["default"]
    assert f"privately: {hub.url}/user/name/commit/{repo.head}" in result.stdout
    assert repo.files["model.safetensors"] == (checkpoint / "model.safetensors").read_bytes()
    assert "--dry-run" in CliRunner().invoke(app, ["push", "model", "--help"]).stdout
    assert CliRunner().invoke(app, ["push", "model", "user/name", "--pub"]).exit_code == 2


def create_recording_loader(requested, replacement):
    """The default detector's export is 400 MB, so a tiny checkpoint replaces it."""
    return lambda model, *_: requested.append(model) or open_checkpoint(replacement)
