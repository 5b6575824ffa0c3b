import pytest
from safetensors import SafetensorError
from transformers import PreTrainedModel

from real_or_clone.export import export_detector
from real_or_clone.models import load_detector
from real_or_clone.training.recalibration import calibrate
from real_or_clone.utils.files import PARTIAL_SUFFIX
from tests.support.voices import synthesize_speech


@pytest.fixture
def held_out(speech_rows, tmp_path):
    speech_rows.query("split != 'train'").assign(split="validation").to_csv(tmp_path / "clips.csv", index=False)
    return str(tmp_path / "clips.csv")


@pytest.mark.parametrize("command", ["export", "calibrate"])
def test_failed_or_killed_attempt_does_not_block_retry(command, tiny_checkpoint, held_out, tmp_path, monkeypatch):
    def run_command():
        if command == "export":
            return export_detector(tmp_path / "out", tiny_checkpoint)
        return calibrate(held_out, tmp_path / "out", str(tiny_checkpoint), 0.2, 0.2)

    def raise_disk_full(*_):
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(PreTrainedModel, "save_pretrained", raise_disk_full)
        run_command()
    (tmp_path / "out" / PARTIAL_SUFFIX).mkdir()
    (tmp_path / "out" / PARTIAL_SUFFIX / "model.safetensors").write_text("what a kill left")
    run_command()
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    assert load_detector(tmp_path / "out").check(synthesize_speech(0)).calibrated


def test_calibrate_changes_probabilities_only_on_request(tiny_checkpoint, held_out, tmp_path):
    before = load_detector(tiny_checkpoint).check(synthesize_speech(0)).p_clone
    for probabilities in (False, True):
        calibrate(held_out, directory := tmp_path / str(probabilities), str(tiny_checkpoint), 0.2, 0.2, probabilities)
        assert (load_detector(directory).check(synthesize_speech(0)).p_clone != before) == probabilities


def test_calibrate_skips_training_clips(tiny_checkpoint, speech_rows, tmp_path, caplog):
    speech_rows.query("split == 'train'").to_csv(tmp_path / "clips.csv", index=False)
    outcome = calibrate(str(tmp_path / "clips.csv"), tmp_path / "out", str(tiny_checkpoint), 0.2, 0.2)
    assert "Skipped 12 clips that the model was trained on" in caplog.text
    assert [len(recordings) for recordings in outcome.recordings.values()] == [10, 10]
    assert len(load_detector(tmp_path / "out").training_record["data"]["calibration_sha256"]) == 4 + 20
