"""Speaker verification, with our own voice embedding and with a small x-vector model of random weights."""

import json

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from transformers import AutoFeatureExtractor, Wav2Vec2ForXVector

from audio_airealnet import SAMPLE_RATE_HZ, load_audio
from real_or_clone.evaluation.run import evaluate
from real_or_clone.external.network import ExternalNetwork
from tests.real_or_clone.evaluation.conftest import run_evaluate
from tests.support.external_models import save_model
from tests.support.marker_runner import create_marker_engine, synthesize_person
from tests.support.scored_clips import write_clips
from tests.support.voices import synthesize_speech


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("verifier"), model_class=Wav2Vec2ForXVector)


@pytest.fixture(scope="module")
def cosine(verifier):
    """The cosine between a file and the centroid of others, computed with transformers alone."""
    model = Wav2Vec2ForXVector.from_pretrained(verifier)
    extractor = AutoFeatureExtractor.from_pretrained(verifier)

    @torch.no_grad()
    def embed_file(path):
        inputs = extractor(load_audio(path), sampling_rate=SAMPLE_RATE_HZ, return_tensors="pt")
        return torch.nn.functional.normalize(model(**inputs).embeddings.double())

    return lambda path, *others: float(torch.cosine_similarity(embed_file(path), sum(map(embed_file, others))))


def write_voice(path, index):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, synthesize_speech(index, 1.0), SAMPLE_RATE_HZ)
    return path


def test_track_2_uses_the_lists_of_asvspoof_5(verifier, cosine, detector, output_directory, tmp_path, monkeypatch):
    files = [write_voice(tmp_path / f"flac_E_eval/E_{index:010}.flac", index) for index in range(7)]
    a, b, c, d, *enrolled = (file.stem for file in files)
    keys = {a: "bonafide bonafide", b: "bonafide bonafide", c: "A17 spoof", d: "A17 spoof"}
    trials = [
        (1, a, "target"),
        (2, a, "nontarget"),
        (2, b, "target"),
        (1, c, "spoof"),
        (2, d, "spoof"),
        (3, d, "spoof"),
    ]
    lists = {
        "track_1": [f"E_0001 {name} F - 0 - - {key} -" for name, key in keys.items()],
        "track_2.trial": [f"E_000{spk} {name} F {keys[name].split()[0]} {kind}" for spk, name, kind in trials],
        "track_2.enroll": [f"E_0001 {enrolled[0]},{enrolled[1]}", f"E_0002 {enrolled[2]}", "E_0003 E_absent"],
    }
    for name, lines in lists.items():
        (tmp_path / f"ASVspoof5.eval.{name}.tsv").write_text("\n".join(lines))
    detector.rule = lambda _: 0
    assert (
        "3 distinct values"
        in evaluate(f"asvspoof5={tmp_path}", output=output_directory, verifier=verifier)[0]["models"][0]["warnings"][-1]
    )
    detector.rule = np.max
    detector.fingerprint = "peak"
    record, _ = evaluate(f"asvspoof5={tmp_path}", output=output_directory, verifier=verifier)
    assert record["models"][0]["track2"]["trials"] == {"target": 2, "nontarget": 1, "spoof": 2}
    assert "5 of 6 trials" in record["data"]["notes"][-1]
    written = pd.read_csv(output_directory / "asvspoof/rule/track2_scores.tsv", sep="\t")["asv-score"]
    assert written[:2].tolist() == pytest.approx([cosine(files[0], *files[4:6]), cosine(files[0], files[6])], abs=1e-9)
    assert np.ptp(written[:2]) > 1e-6

    with monkeypatch.context() as patch:
        patch.delattr(ExternalNetwork, "run")
        assert evaluate(f"asvspoof5={tmp_path}", output=output_directory, verifier=verifier)[0] == record
    detector.has_voices = True
    detector.embed_many = lambda paths: (np.array([0.6, 0.8]) for _ in paths)
    default_record, _ = evaluate(f"asvspoof5={tmp_path}", output=output_directory)
    assert default_record["models"][0]["track2"]["trials"] == record["models"][0]["track2"]["trials"]
    assert default_record["verifier"]["name"] == "rule"
    write_voice(files[6], 99)
    evaluate(f"asvspoof5={tmp_path}", output=output_directory, verifier=verifier)
    new_scores = pd.read_csv(output_directory / "asvspoof/rule/track2_scores.tsv", sep="\t")["asv-score"]
    assert new_scores[1] == pytest.approx(cosine(files[0], files[6]), abs=1e-9)
    assert new_scores[1] != written[1]


def test_each_x_voice_pair_gets_a_speaker_similarity(verifier, cosine, detector, output_directory, tmp_path):
    language = tmp_path / "zero_shot/en"
    prompts = [write_voice(language / f"waveform/p{index}.wav", index) for index in range(2)]
    real = [write_voice(language / f"ground_truth/gt_{index}.wav", 10 + index) for index in range(3)]
    clones = [write_voice(tmp_path / f"generated/tts/en/uttid_{index}.wav", 20 + index) for index in range(2)]
    (language / "text").write_text("".join(f"uttid_{index} words\n" for index in range(3)))
    (language / "prompt_wav.scp").write_text("".join(f"uttid_{index} /theirs/p{index}.wav\n" for index in range(2)))
    result = run_evaluate(f"x-voice={tmp_path}", "--output", output_directory, "--verifier", verifier)
    expected = [*map(cosine, real[:2], prompts, strict=False), np.nan, *map(cosine, clones, prompts, strict=False)]
    actual = pd.read_csv(output_directory / "clips.csv")["speaker_similarity"].tolist()
    assert actual == pytest.approx(expected, abs=1e-9, nan_ok=True)
    means = {
        row["generator"]: row["mean"]
        for row in json.loads((output_directory / "evaluation.json").read_text())["speaker_similarity"]
    }
    assert means == pytest.approx({"real": np.mean(expected[:2]), "tts": np.mean(expected[3:])}, abs=1e-9)
    assert "Speaker similarity" in result.stdout


def test_verifier_without_pairs_or_without_its_head_is_rejected(
    manifest, detector, verifier, output_directory, tmp_path
):
    with pytest.raises(ValueError, match="--verifier needs ASVspoof 5's enrolment lists, or clips with a prompt_path"):
        evaluate(manifest, output=output_directory, verifier=verifier)
    pd.read_csv(manifest).assign(prompt_path="clip0.wav").to_csv(manifest, index=False)
    with pytest.raises(ValueError, match="not a trained speaker verifier"):
        evaluate(manifest, output=output_directory, verifier=save_model(tmp_path / "classifier"))
    assert detector.scored_count == 0
    evaluate(manifest, output=output_directory, verifier=verifier)
    assert pd.read_csv(output_directory / "clips.csv")["speaker_similarity"][0] == pytest.approx(1)


def test_own_voice_embedding_is_the_default_verifier(detector, output_directory, tmp_path):
    waveforms = [synthesize_person(person, seed, 2.0) for seed, person in enumerate([0, 0, 1])]
    columns = {
        "label": ["real", "clone", "clone"],
        "generator": ["", "faithful", "poor"],
        "prompt_path": ["", "clip0.wav", "clip0.wav"],
    }
    manifest = write_clips(tmp_path / "data", waveforms, **columns)
    record, _ = evaluate(manifest, output=output_directory)
    assert record["data"]["notes"] == [
        "Speaker verification was skipped: the detector has no voice embedding; pass --verifier."
    ]
    detector.has_voices = True
    detector.embed_many = create_marker_engine(has_voices=True).embed_many
    record, _ = evaluate(manifest, output=output_directory)
    assert record["verifier"] == {"name": "rule", "fingerprint": "rule"}
    means = {row["generator"]: row["mean"] for row in record["speaker_similarity"]}
    assert means["faithful"] > 0.9 > 0.5 > means["poor"]
    assert "speaker_similarity" not in evaluate(manifest, output=output_directory, verifier="none")[0]
