import pickle

import numpy as np
import pytest
import soundfile

from audio_airealnet import SAMPLE_RATE_HZ as RATE
from real_or_clone.augmentation import codecs, registry
from real_or_clone.augmentation.catalog import BUILTIN_EFFECTS, HELD_OUT_CONDITIONS
from real_or_clone.augmentation.conditions import CONDITIONS, Condition, select_conditions
from real_or_clone.augmentation.noise_corpus import BACKGROUNDS, NoiseCorpus, list_sound_files
from real_or_clone.augmentation.policy import AugmentationPolicy
from real_or_clone.augmentation.registry import EffectContext, register_effect, register_effects
from real_or_clone.training.settings import list_bundled_settings, read_settings
from tests.support.signals import find_peak_hz, generate_tone, measure_level_db
from tests.support.voices import synthesize_speech

SPEECH = synthesize_speech(0, 1.5)
LENGTH_FACTORS = {"1.5x": 1 / 1.5, "2x": 0.5}


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_effects", {})


def write_tone(path, hz):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, generate_tone(hz), RATE)


def invert_polarity(waveform, context):
    return -waveform


@pytest.mark.parametrize("name", BUILTIN_EFFECTS)
def test_builtin_effect_is_deterministic_and_changes_the_clip(name, speech_rows):
    if requirement := BUILTIN_EFFECTS[name].find_missing_requirement():
        pytest.skip(f"requires {requirement}")
    (condition,) = select_conditions([name], None, speech_rows.path)
    output = condition.apply(SPEECH)
    assert output.dtype == np.float32
    assert np.array_equal(output, condition.apply(SPEECH))
    if name in CONDITIONS:
        assert len(output) == pytest.approx(len(SPEECH) * LENGTH_FACTORS.get(name, 1), rel=0.03)
    length = min(len(output), len(SPEECH))
    assert name == "random-loop" or np.corrcoef(output[:length], SPEECH[:length])[0, 1] < 0.99999
    assert np.isfinite(condition.apply(np.float32([0.1]))).all()


def test_all_selects_the_suite_except_conditions_whose_library_is_missing(speech_rows, monkeypatch, caplog):
    monkeypatch.setattr(codecs, "load_amr_encoder", lambda: "installed")
    names = [condition.name for condition in select_conditions(["all"], None, speech_rows.path)]
    assert "amr" in names
    monkeypatch.setattr(codecs, "load_amr_encoder", lambda: None)
    without_amr = [condition.name for condition in select_conditions(["all"], None, speech_rows.path)]
    assert set(names) - set(without_amr) == {"amr"}
    assert "opencore-amrnb" in caplog.text
    with pytest.raises(ValueError, match="opencore-amrnb"):
        select_conditions(["amr"], None, [])
    policy = AugmentationPolicy({"codec": {"random-amr": 1.0}})
    assert list(policy.missing_requirements) == ["random-amr"]
    assert policy.apply(SPEECH, EffectContext(np.random.default_rng(0), None)) is SPEECH


@pytest.mark.parametrize("kind", BACKGROUNDS)
def test_background_has_the_described_snr(kind, speech_rows):
    (condition,) = select_conditions([kind], None, speech_rows.path)
    assert condition.describe()["snr_db"] == 12
    assert measure_level_db(SPEECH) - measure_level_db(condition.apply(SPEECH) - SPEECH) == pytest.approx(12, abs=0.01)


def test_description_states_whether_sounds_are_recorded(tmp_path):
    write_tone(tmp_path / "music" / "a.wav", 500)
    conditions = select_conditions(["loud-music", "denoised-fft", "g711"], tmp_path, [])
    summaries = [condition.describe()["summary"] for condition in conditions]
    assert summaries == ["recorded music at 3 dB SNR", "generated ambience at 12 dB SNR", ""]


def test_bundled_settings_do_not_train_on_held_out_conditions():
    for name in list_bundled_settings():
        effects = AugmentationPolicy(read_settings(name).augmentation).effects
        assert effects and not effects.keys() & {effect.name for effect in HELD_OUT_CONDITIONS}


def test_policy_draws_each_effect_with_its_probability_and_accumulates_degradation():
    register_effect("inverted", invert_polarity, degradation=0.5)
    register_effect("doubled", lambda waveform, context: 2 * waveform, degradation=0.5)
    policy = AugmentationPolicy({"first": {"inverted": 0.3}, "second": {"doubled": 1.0}})
    contexts = [EffectContext(np.random.default_rng(seed), None) for seed in range(2000)]
    outputs = np.array([policy.apply(np.float32([1]), context)[0] for context in contexts])
    assert (outputs == -2).mean() == pytest.approx(0.3, abs=0.03)
    assert [context.degradation for context in contexts] == np.where(outputs == 2, 0.5, 0.75).tolist()
    with pytest.raises(ValueError, match=r"augmentation\.first must be non-negative and sum to at most 1"):
        AugmentationPolicy({"first": {"inverted": 0.6, "doubled": 0.6}})


def test_registered_effect_is_a_condition_and_reaches_worker_processes():
    register_effects({"inverted": f"{__name__}:invert_polarity"})
    condition = select_conditions(["all"], None, [])[-1]
    assert np.array_equal(condition.apply(SPEECH), -SPEECH)
    policy = pickle.loads(pickle.dumps(AugmentationPolicy({"step": {"inverted": 1.0, "g711": 0.0}})))
    assert np.array_equal(policy.apply(SPEECH, EffectContext(np.random.default_rng(0), None)), -SPEECH)
    key = condition.key
    register_effect("inverted", lambda waveform, context: -0.5 * waveform)
    assert Condition("inverted", condition.noise_corpus).key != key


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"g711": "numpy:negative"}, "is built in"),
        ({"mine": "no_such_module:effect"}, "cannot import"),
        ({"mine": "numpy:pi"}, "not callable"),
        ({"mine": {"function": "numpy:negative", "degradation": 2}}, "degradation must be"),
        ({"mine": {"path": "numpy:negative"}}, "takes function"),
    ],
)
def test_invalid_effect_table_is_rejected(table, message):
    with pytest.raises(ValueError, match=message):
        register_effects(table)


def test_effect_with_invalid_output_is_named():
    register_effect("broken", lambda waveform, context: waveform * np.nan)
    with pytest.raises(ValueError, match="'broken' must return finite mono samples"):
        Condition("broken").apply(SPEECH)


def test_training_and_test_noise_files_are_disjoint(tmp_path):
    write_tone(tmp_path / "a.wav", 500)
    write_tone(tmp_path / "b.wav", 3000)
    (tmp_path / "manifest.csv").write_text("My sounds\n\nPath;Kind;Split\na.wav;Music;Training\nb.wav;music;TEST\n")
    assert list_sound_files(tmp_path, for_test=False) == {"music": [str(tmp_path / "a.wav")]}
    corpus = NoiseCorpus.create_for_test(tmp_path / "manifest.csv", ())
    assert find_peak_hz(corpus.draw_background("music", RATE, np.random.default_rng(0))) == 3000
    write_tone(tmp_path / "b.wav", 2000)
    changed_corpus = NoiseCorpus.create_for_test(tmp_path, ())
    assert find_peak_hz(changed_corpus.draw_background("music", RATE, np.random.default_rng(0))) == 2000
    assert changed_corpus.digest != NoiseCorpus.create_for_training(tmp_path, ()).digest


@pytest.mark.parametrize("names", [("train", "test"), ("training", "testing"), ("Train_set", "Evaluation")])
def test_sound_directories_are_split_by_name(names, tmp_path):
    paths = [tmp_path / name / "music" / "a.wav" for name in names]
    for path in paths:
        write_tone(path, 500)
    assert [list_sound_files(tmp_path, for_test) for for_test in (False, True)] == [
        {"music": [str(path)]} for path in paths
    ]


def test_musan_directory_is_read(tmp_path):
    for name in ("music/fma/1.wav", "noise/free-sound/2.wav", "speech/librivox/3.wav", "other/4.wav"):
        write_tone(tmp_path / "musan" / name, 500)
    files = list_sound_files(tmp_path / "musan", for_test=False)
    assert {kind: len(paths) for kind, paths in files.items()} == {"music": 1, "ambience": 1, "chatter": 1}
    with pytest.raises(ValueError, match="has no sounds"):
        list_sound_files(tmp_path / "musan" / "other", for_test=False)


def test_corrupt_sound_is_named_and_not_attributed_to_a_clip(tmp_path):
    (tmp_path / "music").mkdir()
    (tmp_path / "music" / "broken.wav").write_text("no sound")
    with pytest.raises(OSError, match=r"cannot decode the sound broken\.wav"):
        NoiseCorpus.create_for_test(tmp_path, ()).draw_background("music", RATE, np.random.default_rng(0))
