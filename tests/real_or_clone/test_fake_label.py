import pytest

from real_or_clone.external.fake_label import find_fake_labels


@pytest.mark.parametrize(
    ("labels", "fakes"),
    [
        ("fake real", "fake"),
        ("bona-fide Spoof", "Spoof"),
        ("AIVoice HumanVoice", "AIVoice"),
        ("not_fake fake", "fake"),
        ("NotFake other", "other"),
        ("non-human human", "non-human"),
        ("0_real 1_AI-generated", "1_AI-generated"),
        ("bonafide tts deepfake", "tts deepfake"),
        ("LABEL_0 LABEL_1", ""),
        ("anti-spoof fake_free", ""),
        ("air rain", ""),
        ("real fake music", ""),
        ("fake spoof", ""),
    ],
)
def test_fake_labels_are_found_only_by_unambiguous_names(labels, fakes):
    assert find_fake_labels(labels.split()) == fakes.split()
