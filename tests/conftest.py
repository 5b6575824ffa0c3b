import os
from pathlib import Path

import pytest
from hypothesis import settings

from real_or_clone.utils.logging import logger

# Tests run two at a time; a thread pool in each would oversubscribe the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

CHECKOUT = Path(__file__).parents[1]
SHARED = CHECKOUT.parent / "shared"
SPEECH = SHARED / "speech"
NO_SHARED = "needs other people's recordings or vectors, from a directory named shared beside the checkout"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=NO_SHARED)


@pytest.fixture(autouse=True)
def redirect_logger_to_caplog(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])


@pytest.fixture(scope="session")
def speech_rows(tmp_path_factory):
    """Synthesized, labeled speech, with absolute paths, for tests that ignore accuracy."""
    from tests.support.voices import write_labelled_speech

    return write_labelled_speech(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="session")
def recorded_rows():
    """Real people's speech and real clones, with absolute paths, for tests of verdicts."""
    import pandas as pd

    if not SHARED.is_dir():
        pytest.skip(NO_SHARED)
    rows = pd.read_csv(SPEECH / "manifest.csv")
    return rows.assign(path=[str(SPEECH / path) for path in rows.path])


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """The directory of a tiny, randomly initialized wav2vec2."""
    from tests.support.tiny import create_pretrained_encoder

    directory = tmp_path_factory.mktemp("encoder") / "tiny-wav2vec2"
    create_pretrained_encoder("wav2vec2").save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory, tiny_encoder, speech_rows):
    """A complete checkpoint from a very short training run. Its scores are meaningless."""
    from tests.support.tiny import TINY_FLAGS, write_small_manifest
    from train_accelerate import main

    directory = tmp_path_factory.mktemp("tiny")
    manifest = write_small_manifest(speech_rows, directory)
    main(["--data", str(manifest), "--output", str(directory / "model"), "--encoder", str(tiny_encoder), *TINY_FLAGS])
    return directory / "model"


@pytest.fixture(scope="session")
def default_detector():
    from real_or_clone.models import load_detector

    return load_detector()
