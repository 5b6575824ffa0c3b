import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from builders.recipe import build
from builders.recipe.cloning import PiperSource
from real_or_clone.cards import GENERATED_MARKER, SOURCE_URLS, anonymize_evaluation, write_model_card
from real_or_clone.cards.licenses import DEFAULT_DETECTOR_LICENSE
from real_or_clone.evaluation.run import evaluate

DATA = {
    "clips": {"train": {"real": 1200, "clone": 3400}, "validation": {"real": 50, "clone": 60}},
    "hours": None,
    "sources": {"fleurs": 1250, "mlaad": 3400, "mine": 60},
    "generators": ["kokoro"],
    "languages": {"en": 4000, "no": 700, "und": 5, "": 3, "Français": 2},
    "licences": {"CC-BY-4.0": 4710},
    "notes": [],
}


def create_card(directory, config=None, training=None, **data):
    config = {"encoder_name": "facebook/w2v-bert-2.0", "threshold": 0.5, **(config or {})}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "training.json").write_text(json.dumps({"format_version": 1, "data": DATA | data, **(training or {})}))
    write_model_card(directory)
    return ModelCard.load(directory / "README.md")


def test_card_states_the_records_and_credits_its_sources(tmp_path):
    card = create_card(tmp_path, {"real_below": 0.125, "clone_above": 0.875, "calibration": {"scale": 1}})
    assert card.data.base_model == "facebook/w2v-bert-2.0"
    assert card.data.datasets == ["google/fleurs", "mueller91/MLAAD"]
    assert card.data.language == ["en", "no"]
    for fact in (
        "| train | 1,200 | 3,400 |", "`real` below 0.125, `clone` above 0.875", "mine (60)", "kokoro",
        "Silero VAD", "Modotte/AIRealNet-Audio", "A probability is not proof", "No evaluation",
    ):  # fmt: skip
        assert fact in card.text
    for absent_text in ("model-labelled", "not calibrated", "refitted", ".png", "None"):
        assert absent_text not in card.text
    assert "- Labels are model-labelled." in create_card(tmp_path, notes=["Labels are model-labelled."]).text


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        ({"settings": {"lora_rank": 16, "trainable_layers": 0}}, "fine-tuned with LoRA of rank 16"),
        ({"settings": {"lora_rank": 0, "trainable_layers": 2}}, "top layers (2) were fine-tuned"),
        ({"settings": {"lora_rank": 0}, "started_from": "digest"}, "with any fine-tuning that it had"),
        ({"settings": {"trainable_layers": 0}}, "encoder is frozen"),
    ],
)
def test_card_states_the_encoder_training_method(tmp_path, training, expected):
    text = create_card(tmp_path, training=training).text
    assert expected in text
    assert ("frozen" in text) == ("frozen" in expected)


@pytest.mark.parametrize("path", ["/Users/o'brien/acme/my-encoder", "C:\\Smith, J (case 12)\\my-encoder"])
def test_local_encoder_is_named_without_its_directories(tmp_path, path):
    assert "Pretrained encoder: my-encoder," in create_card(tmp_path, {"encoder_name": path}).text


def test_every_source_of_the_recipe_has_its_link():
    for source in (*build.PUBLISHED_SOURCES, PiperSource()):
        assert SOURCE_URLS[source.name] == source.url


def test_directory_with_only_a_config_gets_a_cautious_card(tmp_path):
    (tmp_path / "config.json").write_text('{"encoder_name": "my-encoder", "threshold": 0.5}')
    write_model_card(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.license_name == "research-non-commercial"
    assert card.data.base_model is None
    assert "No record of the training data" in card.text
    assert "not calibrated" in card.text


@pytest.mark.parametrize(
    ("licenses", "expected"),
    [
        (["CC0-1.0", "cc by 4.0", "MIT", "Apache-2.0", "ODC-By 1.0", "public domain"], "cc-by-4.0"),
        (["CC-BY-4.0", "CC-BY-SA-4.0"], "cc-by-sa-4.0"),
        (["ODbL-1.0"], "cc-by-sa-4.0"),
        *(
            (["CC0-1.0", "CC-BY-SA-4.0", strict], "other")
            for strict in ("CC-BY-NC-4.0", "CC-BY-ND-4.0", "", "unstated", "per source", "MIT, research only")
        ),
        ([], "other"),
    ],
)
def test_license_is_the_strictest_required_by_the_data(tmp_path, licenses, expected):
    assert create_card(tmp_path, licences=dict.fromkeys(licenses, 1)).data.license == expected
    assert ("non-commercial use only" in (tmp_path / "LICENSE").read_text()) == (expected == "other")


def test_our_license_text_only_ever_gets_stricter(tmp_path):
    assert create_card(tmp_path).data.license == "cc-by-4.0"
    assert create_card(tmp_path, licences={"CC-BY-NC-4.0": 1}).data.license_name == "research-non-commercial"
    assert create_card(tmp_path).data.license_name == "research-non-commercial"


@pytest.mark.parametrize(
    ("text", "name"),
    [(b"Ask me first.", "custom"), (DEFAULT_DETECTOR_LICENSE.read_bytes(), "research-non-commercial")],
    ids=["the user's", "the default detector's"],
)
def test_existing_license_is_kept(tmp_path, text, name):
    (tmp_path / "LICENSE").write_bytes(text)
    assert create_card(tmp_path).data.license_name == name
    assert (tmp_path / "LICENSE").read_bytes() == text


def test_card_that_the_user_edited_is_kept(tmp_path):
    edited = str(create_card(tmp_path)).replace(GENERATED_MARKER, "My own words.")
    (tmp_path / "README.md").write_text(edited, "utf-8")
    write_model_card(tmp_path)
    assert (tmp_path / "README.md").read_text("utf-8") == edited


def test_names_from_the_data_stay_text(tmp_path):
    name = "<img src=x> [a](b) **c** _d_ `e` | f\n# g &amp;"
    card = create_card(tmp_path, sources={name: 1}, generators=[name], licences={name: 1}, notes=[name])
    page = MarkdownIt().enable("table").render(card.text)
    assert page.count("&lt;img src=x&gt; [a](b) **c** _d_ `e` | f # g &amp;amp;") == 4


@pytest.mark.parametrize(("miss_rate", "ending"), [(0.05, " and a miss rate of 5.00%."), (None, ".")])
def test_refitted_thresholds_are_declared(tmp_path, miss_rate, ending):
    record = {"data": "calls.csv", "clips": {"real": 300, "clone": 7}, "false_alarm_rate": 0.01}
    record |= {"format_version": 1, "miss_rate": miss_rate}
    (tmp_path / "calibration.json").write_text(json.dumps(record))
    text = create_card(tmp_path, {"calibration": {"scale": 1}}).text
    assert "calls.csv (300 real clips and 7 clones)" in text
    assert f"false alarm rate of 1.00%{ending}" in text


@pytest.mark.parametrize("content", ["{", "[]", '{"format_version": 2}'])
def test_unreadable_record_is_named(tmp_path, content):
    (tmp_path / "calibration.json").write_text(content)
    with pytest.raises(ValueError, match=r"calibration\.json is not"):
        create_card(tmp_path)


def test_evaluation_is_shown_only_for_matching_weights_and_thresholds(tiny_checkpoint, speech_rows, tmp_path):
    directory = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    record, _ = evaluate(Path(speech_rows.path[0]).with_name("manifest.csv"), [directory], directory)
    (directory / "loss.png").touch()
    write_model_card(directory, "user/name")
    card = ModelCard.load(directory / "README.md")
    metrics = record["models"][0]["metrics"]
    results = {result.metric_type: result for result in card.data.eval_results}
    assert results["eer"].metric_value == pytest.approx(100 * metrics["eer"], abs=0.005)
    assert results["cllr"].metric_value == pytest.approx(metrics["cllr"], abs=0.0005)
    assert (card.data.model_name, results["eer"].dataset_split) == ("name", "test")
    page = MarkdownIt().enable("table").render(card.text)
    assert f">{100 * metrics['eer']:.2f} [" in page
    assert page.count("<table>") == 2 + len(record["models"][0]["breakdowns"]) > 2
    assert '<img src="loss.png"' in page

    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"clone_above": 0.987}))
    write_model_card(directory)
    assert ModelCard.load(directory / "README.md").data.eval_results is None


def test_published_dataset_rows_name_no_directory_and_survive_a_second_push():
    rows = [{"group": "Smith, J (case 12)"}, {"group": "acme/calls.csv"}, {"group": "runC"}]
    record = {"data": {"name": "Smith, J (case 12) + acme/calls.csv + runC"}, "models": [{"datasets": rows}]}
    expected = {
        "data": {"name": "local data + calls.csv + runC"},
        "models": [{"datasets": [{"group": "1: local data"}, {"group": "2: calls.csv"}, {"group": "3: runC"}]}],
    }
    assert anonymize_evaluation(record) == expected
    assert anonymize_evaluation(expected) == expected
