import pytest

from real_or_clone.models import load_detector
from real_or_clone.training.recalibration import calibrate
from real_or_clone.training.settings import read_settings
from real_or_clone.utils.files import read_json


def write_manifest(rows, path):
    rows.assign(split="validation").to_csv(path, index=False)
    return str(path)


def test_default_false_alarm_rate_is_that_of_the_default_detector(speech_rows, default_detector, tmp_path):
    rate = default_detector.training_record["settings"]["false_alarm_rate"]
    assert read_settings().false_alarm_rate == rate
    with pytest.raises(ValueError, match=f"false_alarm_rate of {rate} needs at least {round(1 / rate) - 1} real"):
        calibrate(write_manifest(speech_rows, tmp_path / "clips.csv"), tmp_path / "output")


def test_second_run_keeps_the_hashes_of_the_first(tiny_checkpoint, speech_rows, tmp_path):
    model = tiny_checkpoint
    hashes = []
    for split in ("test", "train"):
        manifest = write_manifest(speech_rows[speech_rows.split == split], tmp_path / f"{split}.csv")
        calibrate(manifest, tmp_path / split, str(model), 0.25, 0.25)
        model = tmp_path / split
        hashes.append(set(read_json(model / "calibration.json")["calibration_sha256"]))
    assert hashes[0] < hashes[1] == set(load_detector(model).training_record["data"]["calibration_sha256"])
