from types import SimpleNamespace

import numpy as np
import pytest

from airealnet.labels import CLONE_WORDS, REAL_WORDS, clone_index, clone_margins, is_clone_label


@pytest.mark.parametrize(
    ("order", "expected"), [(("AIVoice", "HumanVoice"), 2), (("HumanVoice", "AIVoice"), -2), (("real", "clone"), -2)]
)
def test_labels_are_read_by_name(order, expected):
    config = SimpleNamespace(id2label={str(index): label for index, label in enumerate(order)})
    assert clone_margins(np.array([3.0, 1.0]), config) == expected


def test_every_manifest_label_is_a_valid_id2label():
    assert "deepfake" in CLONE_WORDS
    for real_word in REAL_WORDS:
        for clone_word in CLONE_WORDS:
            assert clone_index({0: real_word, 1: clone_word}) == 1
            assert clone_index({0: clone_word.upper(), 1: real_word.upper()}) == 0


@pytest.mark.parametrize("labels", [("LABEL_0", "LABEL_1"), ("fake", "spoof"), ("real", "fake", "music")])
def test_ambiguous_labels_are_rejected(labels):
    with pytest.raises(ValueError, match=labels[0]):
        clone_index(dict(enumerate(labels)))


@pytest.mark.parametrize(
    ("label", "expected"), [("not_fake", False), ("non-human", True), ("anti-spoof", None), ("Fake Audio", True)]
)
def test_compound_labels_are_parsed_whole(label, expected):
    assert is_clone_label(label) is expected
