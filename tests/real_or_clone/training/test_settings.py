import pytest

from real_or_clone.training.settings import list_bundled_settings, read_settings


def test_settings_files_load_and_invalid_values_are_reported(tmp_path):
    assert {read_settings(name).norm for name in list_bundled_settings()} == {"l1"}
    assert read_settings("card", steps=5).pooled_layers == [12]
    for text, message in (("step = 3", "no setting named step"), ("steps = '3'", "steps"), ("dropout = 2", "at most")):
        (tmp_path / "mine.toml").write_text(text)
        with pytest.raises(ValueError, match=message):
            read_settings(tmp_path / "mine.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_file_is_read_in_any_encoding(tmp_path, encoding):
    (tmp_path / "mine.toml").write_text("# Réglages de l'été\nseed = 7\n", encoding)
    assert read_settings(tmp_path / "mine.toml").seed == 7


def test_invalid_settings_file_is_named_in_the_error(tmp_path):
    (tmp_path / "mine.toml").write_bytes(bytes(range(256)))
    with pytest.raises(ValueError, match=r"mine\.toml is not a TOML file"):
        read_settings(tmp_path / "mine.toml")


def test_optimizer_setting_selects_gradient_training():
    assert read_settings().fits_ridge
    assert not any(read_settings(**overrides).fits_ridge for overrides in ({"steps": 2000}, {"trainable_layers": 1}))


def test_only_the_card_keeps_the_published_label_order():
    assert [name for name in list_bundled_settings() if read_settings(name).label_order == "card"] == ["card"]


def test_lora_starts_from_a_ridge_head():
    assert read_settings("finetune", steps=5).fits_ridge and read_settings(lora_rank=4, steps=5).fits_ridge
    with pytest.raises(ValueError, match="lora_rank requires head = ridge"):
        read_settings("card", lora_rank=4)


def test_augmentation_step_replaces_the_default_step_of_its_name():
    defaults = read_settings().augmentation
    steps = read_settings(augmentation={"codec": {"g711": 0.5}, "mine": {"gsm": 1}}).augmentation
    assert list(steps) == [*defaults, "mine"]
    assert (steps["codec"], steps["timing"]) == ({"g711": 0.5}, defaults["timing"])
    with pytest.raises(ValueError, match="augmentation must be of type"):
        read_settings(augmentation={"codec": 0.5})
