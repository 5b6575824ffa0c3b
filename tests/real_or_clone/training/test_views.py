import dataclasses

import numpy as np
import pandas as pd
import pytest

from real_or_clone.augmentation.noise_corpus import NoiseCorpus
from real_or_clone.augmentation.policy import AugmentationPolicy
from real_or_clone.training.batches import AudioSource, BalancedSampler, StepBatches, compute_clip_weights
from real_or_clone.training.settings import read_settings
from real_or_clone.training.views import ViewGenerator
from real_or_clone.utils.files import compute_file_sha256


@pytest.fixture
def generator(speech_rows):
    paths = list(speech_rows.path[:16])
    settings = read_settings(min_crop_s=1.0, crop_s=2.0)
    policy = AugmentationPolicy(settings.augmentation)
    return ViewGenerator(
        paths, list(map(compute_file_sha256, paths)), settings, policy, NoiseCorpus.create_for_training(None, paths)
    )


def test_one_of_three_views_is_unaugmented_and_some_are_splices(generator):
    views_by_clip = [[generator.create_view(clip, index) for index in range(3)] for clip in range(16)]
    assert {sum(view.is_unaugmented for view in views) for views in views_by_clip} == {1}
    splices = [view for views in views_by_clip for view in views if len(view.excerpts) == 4]
    assert 0 < len(splices) < 12
    for view in splices:
        first, before_boundary, second, after_boundary = view.excerpts
        assert (first.start, second.stop) == (0, len(view.waveform))
        assert first.stop == before_boundary.stop == second.start == after_boundary.start
        assert not any(row["is_whole"] for row in view.describe_excerpts())


def test_cached_utterances_give_the_same_views(generator, tmp_path):
    cached = dataclasses.replace(generator, cache_directory=tmp_path)
    without_audio = dataclasses.replace(cached, paths=["missing"] * 16)
    for index in range(8):
        expected = generator.create_view(0, index)
        for source in (cached, without_audio):
            actual = source.create_view(0, index)
            assert np.array_equal(actual.waveform, expected.waveform)
            assert actual.describe_excerpts() == expected.describe_excerpts()


def test_batch_is_independent_of_sharding_and_micro_batches(generator):
    source = AudioSource(generator, BalancedSampler(np.arange(16) % 2 == 1, np.ones(16)), 0)
    (whole,) = StepBatches(source, 0, 6, slice(None), 6)[3]
    micro_batches = StepBatches(source, 0, 6, slice(1, None, 2), 1)[3]
    assert (whole.clips[:, 0] % 2).tolist() == [1, 0] * 3
    for row, batch in zip((1, 3, 5), micro_batches, strict=True):
        (waveform,) = batch.inputs[0]
        assert waveform.equal(whole.inputs[0][row, : len(waveform)])


def test_sampler_down_weights_large_groups_and_skips_zero_weights():
    rows = pd.DataFrame({"label": [0] * 104 + [1] * 3, "source": ["big"] * 100 + ["small"] * 4 + ["any"] * 3})
    weights = compute_clip_weights(rows, ["source", "absent"]) * (np.arange(107) != 106)
    sampler = BalancedSampler(rows.label.to_numpy() == 1, weights)
    rng = np.random.default_rng(0)
    assert {sampler.draw_clip(True, rng) for _ in range(100)} == {104, 105}
    real_clips = [sampler.draw_clip(False, rng) for _ in range(12_000)]
    assert (rows.source[real_clips] == "small").mean() == pytest.approx(2 / 12, abs=0.01)
