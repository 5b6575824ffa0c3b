"""Imports point one way, also between subpackages and also inside functions. docs/architecture.md shows the layers."""

import ast
import graphlib
import re
from collections import defaultdict
from functools import cache

import pytest

from tests.conftest import CHECKOUT

LAYERS = [
    "real_or_clone_app",
    "train_accelerate push_to_hub",
    "real_or_clone",
    "real_or_clone_data",
    "builders",
    "real_or_clone.augmentation",
    "real_or_clone.tables",
    "real_or_clone.records",
    "real_or_clone.utils",
    "configuration_airealnet modeling_airealnet",
    "airealnet",
    "audio_airealnet",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
SOURCES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): path
    for name in DEPTHS
    if "." not in name
    for path in [*CHECKOUT.glob(f"{name}.py"), *(CHECKOUT / name).rglob("*.py")]
}


@cache
def list_imports():
    """Return (importer, imported) for the modules of this project, except for the package's own lazy exports."""
    pairs = set()
    for importer, path in SOURCES.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                pairs |= {(importer, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    pairs.add((importer, submodule if submodule in SOURCES else node.module))
    return sorted(pair for pair in pairs if pair[1] in SOURCES and pair[0] != "real_or_clone")


def get_subpackage(module):
    return ".".join(module.split(".")[:2])


def get_depth(module):
    return DEPTHS.get(get_subpackage(module), DEPTHS[module.partition(".")[0]])


def test_no_module_imports_a_higher_layer():
    assert list_imports()
    assert [
        (importer, imported) for importer, imported in list_imports() if get_depth(imported) < get_depth(importer)
    ] == []


def test_subpackages_of_the_library_form_no_cycle():
    graph = defaultdict(set)
    for importer, imported in list_imports():
        if importer.startswith("real_or_clone.") and get_subpackage(importer) != get_subpackage(imported):
            graph[get_subpackage(importer)].add(get_subpackage(imported))
    assert "real_or_clone.inbox" in graphlib.TopologicalSorter(graph).static_order()


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"os\.cpu_count|sched_getaffinity", "os.process_cpu_count, which respects CPU affinity"),
        (r"rich\.progress", "tqdm"),
        (r"^FORMAT_VERSION = |\"format_version\": \d", "real_or_clone.records.FORMAT_VERSION"),
    ],
    ids=["cpu count", "progress bar", "format version"],
)
def test_mechanism_exists_once(pattern, replacement):
    modules = [
        module
        for module, path in SOURCES.items()
        if module != "real_or_clone.records" and re.search(pattern, path.read_text("utf-8"), re.MULTILINE)
    ]
    assert modules == [], f"use {replacement}"
