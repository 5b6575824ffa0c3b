"""The README's snippets are run as written, and the docs' links and reference pages are current."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import AutoConfig, AutoModel

from benchmarks.make_reference import REFERENCE_PAGES
from tests.conftest import CHECKOUT
from tests.support.fake_sources import add_reference_clones, add_sources
from tests.support.tiny import LAYERS
from tests.support.writable_hub import WritableHub

README = CHECKOUT / "README.md"
PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted((CHECKOUT / "docs").glob("*.md"))]


def extract_snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_readme_and_docs_snippets_run(default_detector, tmp_path):
    """The Hub is a fake, with small corpora and a small encoder under the real names."""
    (tmp_path / "real_or_clone").mkdir()
    (tmp_path / "real_or_clone" / "example.opus").symlink_to(CHECKOUT / "real_or_clone" / "example.opus")
    add_reference_clones(tmp_path / "data")
    encoder = AutoModel.from_config(AutoConfig.for_model("wav2vec2-bert", **{**LAYERS, "num_hidden_layers": 4}))
    encoder.save_pretrained(tmp_path / "encoder")
    commands = [shlex.split(line, comments=True) for line in extract_snippets(README, "sh")[1].splitlines()]
    programs = [
        code
        for page in ("README.md", "docs/checking.md", "docs/audio.md", "docs/transformers.md")
        for code in extract_snippets(CHECKOUT / page, "python")
        if "Trainer" not in code
    ]
    checks = [
        "assert data.keys() == {'train', 'test'} and data['test'].features['label'].names == ['real', 'clone']",
        "assert pipe('real_or_clone/example.opus')[0]['label'] == 'AIVoice'",
    ]
    with WritableHub() as hub:
        add_sources(hub)
        files = {path.name: path.read_bytes() for path in (tmp_path / "encoder").iterdir()}
        hub.add_repo("facebook/w2v-bert-2.0", files, kind="model")
        env = hub.env(tmp_path / "hf") | {
            "DATA_DIR": str(tmp_path / "data"),
            "HF_ASSETS_CACHE": constants.HF_ASSETS_CACHE,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        outputs = []
        for command in [*commands, [sys.executable, "-c", "\n".join([*programs, *checks])]]:
            process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            assert process.returncode == 0, (command, process.stderr)
            assert "leaked" not in process.stderr, command
            outputs.append(process.stdout)
        assert "model.safetensors" in hub.repos["model", "user/name"].files
    assert "example.opus: clone" in outputs[0]
    assert list(tmp_path.glob("evaluations/*/report.html")) and list(tmp_path.glob("audits/*/audit.html"))


def test_make_demo_does_not_expand_the_file_name(default_detector, tmp_path):
    note = tmp_path / "it's $(false) `false` 12:30; é.opus"
    note.symlink_to(CHECKOUT / "real_or_clone" / "example.opus")
    command = ["make", "--assume-old=.venv/.installed", "demo", f"BIN={Path(sys.executable).parent}", f"FILE={note}"]
    assert f"{note}: clone" in subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        linked_page = page.parent / name if name else page
        assert linked_page.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_page.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


@pytest.mark.parametrize("name", REFERENCE_PAGES)
def test_reference_page_matches_the_code(name):
    assert (CHECKOUT / "docs" / name).read_text() == REFERENCE_PAGES[name](), (
        "run `python -m benchmarks.make_reference`"
    )
