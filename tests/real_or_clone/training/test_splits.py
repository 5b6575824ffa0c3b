import numpy as np
import pandas as pd
import pytest

from builders.schema import validate_rows
from real_or_clone.training.record import describe_data
from real_or_clone.training.settings import read_settings
from real_or_clone.training.splits import assign_folds, hold_out_validation, select_training_rows


@pytest.fixture
def rows(speech_rows):
    return validate_rows(speech_rows.assign(label=(speech_rows.label == "clone").astype(int)))


@pytest.mark.parametrize("head", ["ridge", "gradient"])
def test_test_rows_are_never_used(rows, head):
    for data in (rows, rows[rows.split != "validation"]):
        assert sorted(select_training_rows(data, read_settings(head=head)).path) == sorted(
            data.path[data.split != "test"]
        )


def test_validation_rows_are_trained_on_only_on_request(rows):
    assert set(select_training_rows(rows, read_settings()).query("is_training").path) == set(
        rows.path[rows.split == "train"]
    )
    train = select_training_rows(rows, read_settings(train_on_validation=True))
    assert set(train.path) == set(rows.path[rows.split != "test"]) and train.is_training.all()
    data = describe_data(train, [], {})
    assert (len(data["clip_sha256"]), data["calibration_sha256"]) == (train.sha256.nunique(), [])


def test_folds_keep_origins_whole_and_hold_both_classes(rows, caplog):
    train = select_training_rows(rows, read_settings()).query("is_training")
    folds = pd.Series(assign_folds(train, 0), train.index)
    assert (folds.groupby(train.origin).nunique() == 1).all()
    assert train.label.groupby(folds).nunique().tolist() == [2] * 5
    assert not caplog.messages
    one_voice = train.assign(origin="mine", speaker="me", generator="")
    assert len(set(assign_folds(one_voice, 0))) == 5
    assert "optimistic" in caplog.text


def test_clips_without_ids_cause_a_warning_and_duplicates_are_in_one_fold(rows, caplog):
    nameless = rows.drop(columns="origin").assign(speaker="", generator="")
    train = select_training_rows(pd.concat([nameless, nameless], ignore_index=True), read_settings()).query(
        "is_training"
    )
    assert (pd.Series(assign_folds(train, 0), train.index).groupby(train.sha256).nunique() == 1).all()
    assert "real and clone clips can't be split" in caplog.text


@pytest.mark.parametrize("seed", range(3))
def test_held_out_validation_shares_no_speaker_or_generator(seed):
    rng = np.random.default_rng(seed)
    wild = {"source": "wild", "label": rng.integers(2, size=600), "speaker": rng.integers(30, size=600)}
    engines = {"source": "engines", "label": 1, "generator": rng.integers(25, size=500)}
    parts = [pd.DataFrame(part).astype({key: str}) for part, key in ((wild, "speaker"), (engines, "generator"))]
    rows = validate_rows(pd.concat([*parts, pd.DataFrame({"source": "read", "label": [0] * 200})]).assign(path="x"))
    rows["sha256"] = rows.index.astype(str)
    held_out = hold_out_validation(rows, 0.1, seed)
    for column in ("speaker", "generator"):
        assert set(rows[column][held_out]) & set(rows[column][~held_out]) <= {""}
    assert held_out.groupby([rows.source, rows.label]).mean().between(0.1, 0.25).all()


def test_paired_clips_share_a_fold(rows):
    paired = rows.drop(columns="origin").assign(speaker="", generator="", pair=(rows.index // 2).astype(str))
    train = select_training_rows(paired, read_settings(train_on_validation=True))
    assert (pd.Series(assign_folds(train, 0)).groupby(train.pair).nunique() == 1).all()
