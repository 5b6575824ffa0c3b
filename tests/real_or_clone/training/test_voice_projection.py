import numpy as np
import pandas as pd
import torch

from airealnet.network import Head
from airealnet.voices import normalize_embeddings
from configuration_airealnet import AIRealNetConfig
from real_or_clone.metrics import eer
from real_or_clone.models import load_detector
from real_or_clone.training.features import Features
from real_or_clone.training.voice_projection import add_voice_projection
from tests.support.tiny import STEP_FLAGS, TINY_FLAGS
from tests.support.voices import synthesize_speech
from train_accelerate import main

WIDTH = 48
VOICE_WIDTH = 16
VIEW_COUNT = 3


def synthesize_features(people, seed):
    """The first VOICE_WIDTH columns identify the person, and the others hold much stronger noise."""
    rng = np.random.default_rng(seed)
    clips = np.arange(len(people)).repeat(VIEW_COUNT)
    embeddings = rng.standard_normal((len(clips), WIDTH)) * np.where(np.arange(WIDTH) < VOICE_WIDTH, 0.3, 2)
    embeddings[:, :VOICE_WIDTH] += rng.standard_normal((people.max() + 1, VOICE_WIDTH))[people[clips]]
    is_first = np.arange(len(clips)) % VIEW_COUNT == 0
    metadata = pd.DataFrame({"clip": clips, "is_unaugmented": is_first, "is_whole": True, "speech_s": 4.0})
    metadata = metadata.assign(narrowband=0.0, degradation=0.0, changes_voice=False)
    return Features(torch.tensor(embeddings, dtype=torch.float16), metadata)


def fit_head(speaker_count, known_shift=0.0):
    """Fit on 200 clips of unknown speakers. Known speakers have three clips each."""
    people = np.concatenate([np.arange(speaker_count).repeat(3), speaker_count + np.arange(200)])
    speakers = [str(person) if person < speaker_count else "" for person in people]
    rows = pd.DataFrame({"speaker": speakers, "source": "corpus", "label": 0, "split": "train"})
    config = AIRealNetConfig(projection_size=4)
    head = Head(config, WIDTH)
    features = synthesize_features(people, 0)
    features.embeddings[: speaker_count * 3 * VIEW_COUNT] += known_shift
    add_voice_projection(head, config, features, rows.assign(sha256=rows.index.astype(str)), VOICE_WIDTH)
    return head, config


def test_projection_separates_new_speakers():
    head, config = fit_head(20)
    embeddings = synthesize_features(np.arange(50), 1).embeddings.float()
    is_same = np.eye(50, dtype=bool)
    error_rates = []
    for vectors in map(normalize_embeddings, (embeddings.numpy(), head.project_voice(embeddings).numpy())):
        cosines = vectors[::VIEW_COUNT] @ vectors[1::VIEW_COUNT].T
        error_rates.append(eer(cosines[is_same], cosines[~is_same]))
    assert error_rates[0] > 0.15 and error_rates[1] < 0.03
    assert config.voice_size == VOICE_WIDTH and 0.5 < config.voice_calibration["threshold"] < 1


def test_calibration_speakers_are_held_out_of_projection():
    head, config = fit_head(20)
    shifted_head, shifted_config = fit_head(20, known_shift=1.0)
    assert torch.equal(head.voice, shifted_head.voice)
    assert config.voice_calibration != shifted_config.voice_calibration


def test_too_few_speakers_leave_no_projection(caplog):
    head, config = fit_head(9)
    assert (head.voice, config.voice_size, config.voice_calibration) == (None, 0, None)
    assert "voice_size is set to 0" in caplog.text


def test_trained_checkpoint_matches_voices_until_its_encoder_is_adapted(tiny_encoder, speech_rows, tmp_path):
    rows = pd.concat([speech_rows.query("split != 'test'"), speech_rows.query("split == 'test'").assign(split="train")])
    rows.to_csv(tmp_path / "anonymous.csv", index=False)
    rows["speaker"] = rows["speaker"].mask(rows["label"] == "real", "person" + (rows.index // 6).astype(str))
    rows.to_csv(tmp_path / "speakers.csv", index=False)
    flags = ["--encoder", str(tiny_encoder), *TINY_FLAGS, "--voice-size", "8", "--workers", "0"]
    main(["--data", str(tmp_path / "speakers.csv"), "--output", str(tmp_path / "new"), *flags])
    flags = ["--data", str(tmp_path / "anonymous.csv"), "--init-from", str(tmp_path / "new"), "--no-augment"]
    flags += ["--workers", "0", "--cached-views", "3"]
    main([*flags, "--output", str(tmp_path / "head")])
    main([*flags, "--output", str(tmp_path / "encoder"), *STEP_FLAGS, "--lora-rank", "2", "--calibration-folds", "0"])
    note = synthesize_speech(0, 4)
    new, head, encoder = (
        load_detector(tmp_path / name).check(note, references=[note]).reference_match
        for name in ("new", "head", "encoder")
    )
    assert new.similarity > 0.999 and new.log_likelihood_ratio == head.log_likelihood_ratio is not None
    assert (encoder.reason, encoder.log_likelihood_ratio) == ("uncalibrated", None)
